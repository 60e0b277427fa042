"""quantize_: a model's own weights, quantized in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch.hub import tqdm

from .._native import Error, InvalidArgument
from .._program import Options
from .._pytorch.operands import aligned
from .._quantized import Block, Quantized, quantize
from . import hugging_face
from .layers import oriented, replaceable_weights, set_quantized

Model = TypeVar("Model")


def quantize_(
    model: Model,
    type: str,
    block: Block,
    scale_dtype: Any = "f32",
    *,
    skip: str | Iterable[str] = (),
    progress: bool = True,
    **options: Any,
) -> Model:
    """Quantizes the weights of the model's linear layers and experts, in place, and returns the model.

    `type`, `block` and `scale_dtype` are as for `fusemm.quantize`. `skip` names modules to leave as they are,
    such as "lm_head" or "layers.0". `options` are those of `jit`, for each layer.
    If it fails, nothing changes.
    """
    check_call(model, options)
    chosen = _weights_to_quantize(model, [skip] if isinstance(skip, str) else list(skip))
    done: list[tuple[Any, str, Quantized]] = []
    total = sum(getattr(*place).numel() for place in chosen.values())
    with tqdm(total=total or None, desc="Quantizing", unit="", unit_scale=True, disable=not progress) as bar:
        for key, (layer, name) in chosen.items():
            plain = oriented(layer, aligned(getattr(layer, name).detach()))
            try:
                weight = quantize(plain, type, block, scale_dtype)
            except Error as error:
                raise error.__class__(f"cannot quantize '{key}': {error}") from None
            done.append((layer, name, oriented(layer, weight)))
            bar.update(plain.numel())
    for layer, name, weight in done:
        set_quantized(layer, name, weight, options)
    hugging_face.save_as_it_is(model)
    return model


def check_call(model: object, options: dict[str, Any]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"model is a {type(model).__name__}, but it must be a torch.nn.Module")
    Options(options)


def _weights_to_quantize(model: Any, skip: list[str]) -> dict[str, tuple[Any, str]]:
    """The layer and the attribute of each, by its key."""
    skipped = {inner for pattern in skip for inner in _modules_under(model, pattern)}
    holders = Counter(id(weight) for module in model.modules() for weight in module._parameters.values())
    chosen = {}
    for path, module in model.named_modules():
        for name in () if module in skipped else replaceable_weights(module):
            weight, key = getattr(module, name), f"{path}.{name}".lstrip(".")
            # A tied weight would be held twice, with two values.
            if type(weight) is Quantized or holders[id(weight)] > 1:
                continue
            if weight.is_meta:
                raise InvalidArgument(f"'{key}' is on the meta device, so it has no values: load them first")
            chosen[key] = module, name
    if not chosen:
        raise InvalidArgument(
            "the model has no layer to quantize: those that are skipped, quantized already or tied are left, "
            "and so are those with a forward of their own"
        )
    return chosen


def _modules_under(model: Any, pattern: str) -> list[Any]:
    """A pattern matches the end of a module's name, from a dot on."""
    named = model.named_modules(remove_duplicate=False)
    found = [module for name, module in named if fnmatchcase(f".{name}", f"*.{pattern}")]
    if not found:
        raise InvalidArgument(f"skip has {pattern!r}, but no module's name ends so")
    return [inner for module in found for inner in module.modules()]
