"""Layers whose weights are Quantized.

A layer stays the object that it was, and only its class changes, to a subclass. So its hooks and all
references to it last, and code that looks for an nn.Linear or a Conv1D, as peft does, still finds one.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from .._blas import run_formula
from .._kinds import name_of_dtype
from .._native import Error
from .._pytorch.linear_layers import conv1d, linear
from .._pytorch.operands import aligned
from .._quantized import Quantized
from . import experts
from .stored import PARTS, entries_of, weight_from


class QuantizedLayer(torch.nn.Module):  # type: ignore[misc]
    """A layer that moves, saves and loads its Quantized attributes as a plain one does its parameters."""

    plain_class: type
    jit_options: dict[str, Any]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        for name, weight in quantized_weights(self).items():
            like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if like.is_meta:  # There are no codes without values.
                set_plain(self, name, torch.nn.Parameter(like.new_empty(weight.shape), requires_grad=False))
            else:
                setattr(self, name, converted(weight, like.device, like.dtype))
        return torch.nn.Module._apply(self, fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in quantized_weights(self).items():
            destination.update(entries_of(prefix + name, oriented(self, weight)))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        entries: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        # This runs the hooks that may rename entries, so it comes first.
        super()._load_from_state_dict(entries, prefix, metadata, strict, missing, unexpected, errors)
        for name, old in quantized_weights(self).items():
            key = prefix + name
            if key not in entries:
                missing.append(key)
                continue
            own = {key, *(f"{key}.{part}" for part in PARTS)}
            unexpected[:] = [other for other in unexpected if other not in own]
            try:
                new = oriented(self, weight_from(key, entries))
            except Error as error:
                errors.append(str(error))
                continue
            if new.shape != old.shape:
                errors.append(f"'{key}' has shape {list(new.shape)}, but the layer's is {list(old.shape)}")
                continue
            dtype = new.dtype if metadata.get("assign_to_params_buffers") else old.dtype
            setattr(self, name, converted(new, old.device, dtype))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """The class has no name to be imported by."""
        weights = {name: _Placed(weight) for name, weight in quantized_weights(self).items()}
        state: Any = self.__getstate__()
        return _new_layer, (self.plain_class,), state | weights

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = {name: value.weight for name, value in state.items() if type(value) is _Placed}
        super().__setstate__(state | weights)

    def __repr__(self) -> str:
        weights = [f"{name}={weight!r}" for name, weight in quantized_weights(self).items()]
        children = [f"{name}={child!r}" for name, child in self.named_children()]
        return f"{type(self).__name__}({', '.join(weights + children)})"


class _Placed:
    """A weight that torch.load puts where it puts tensors, under `map_location` too."""

    def __init__(self, weight: Quantized, beside: Any = None) -> None:
        self.weight = weight if beside is None else weight.to(beside.device)

    def __deepcopy__(self, memo: object) -> _Placed:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Placed, (self.weight.to("cpu"), torch.empty(1, device=self.weight.device))


class _Linear(QuantizedLayer):
    def forward(self, input: Any) -> Any:
        return run_formula(linear, self.jit_options, None, input, self.weight, self.bias)


class _Conv1D(QuantizedLayer):
    def forward(self, x: Any) -> Any:
        return run_formula(conv1d, self.jit_options, None, x, self.weight, self.bias)


class _Experts(QuantizedLayer):
    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        return experts.forward(self, hidden_states, top_k_index, top_k_weights)


def _kind_of(plain_class: Any) -> type[QuantizedLayer] | None:
    """A class with a `forward` of its own may do anything with its weight."""
    if plain_class.forward is torch.nn.Linear.forward:
        return _Linear
    home = getattr(plain_class.forward, "__globals__", {}).get("__name__", "")
    return {"transformers.pytorch_utils": _Conv1D, "transformers.integrations.moe": _Experts}.get(home)


@cache
def _class_for(plain_class: Any) -> Any:
    members = {"plain_class": plain_class, "__module__": __name__}
    return type(f"Quantized{plain_class.__name__}", (_kind_of(plain_class), plain_class), members)  # type: ignore[arg-type]


def _new_layer(plain_class: type) -> Any:
    return object.__new__(_class_for(plain_class))


def weight_names(layer: Any) -> tuple[str, ...]:
    return experts.weight_names(layer) if hasattr(layer, "is_transposed") else ("weight",)


def replaceable_weights(module: Any) -> list[str]:
    """The names of those that may be Quantized, because only the `forward` of this file would read them."""
    is_layer = isinstance(module, QuantizedLayer) or _kind_of(type(module)) is not None
    if (
        not is_layer
        or "forward" in vars(module)
        # It is nn.MultiheadAttention's, which never calls it.
        or isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
        or getattr(module, "_is_expert_parallel", False)
    ):
        return []
    # Not one that is computed at each call, lazy or distributed.
    return [name for name in weight_names(module) if _is_whole(module, name)]


def _is_whole(layer: Any, name: str) -> bool:
    return name in quantized_weights(layer) or type(layer._parameters.get(name)) is torch.nn.Parameter


def oriented(module: Any, weight: Any) -> Any:
    """From [outputs, inputs] to the order in which the module holds its weights, or back."""
    is_conv1d = any(_kind_of(base) is _Conv1D for base in type(module).__mro__ if hasattr(base, "forward"))
    return weight.mT if is_conv1d or getattr(module, "is_transposed", False) else weight


def quantized_weights(module: Any) -> dict[str, Quantized]:
    return {name: value for name, value in vars(module).items() if type(value) is Quantized}


def converted(weight: Quantized, device: Any, dtype: Any) -> Quantized:
    """Another type takes no copy: the codes and scales stay."""
    if dtype != weight.dtype:
        weight = weight._like(weight._held.acting_as(name_of_dtype(dtype)))
    return weight.to(device)


def set_quantized(layer: Any, name: str, weight: Quantized, options: dict[str, Any]) -> None:
    if not isinstance(layer, QuantizedLayer):
        layer.__class__ = _class_for(layer.__class__)
    delattr(layer, name)
    setattr(layer, name, weight)
    layer.jit_options = options
    for parameter in layer.parameters(recurse=False):
        parameter.data = aligned(parameter.data)


def set_plain(module: Any, name: str, tensor: Any) -> None:
    setattr(module, name, tensor)
    if isinstance(module, QuantizedLayer) and not quantized_weights(module):
        del module.jit_options
        module.__class__ = module.plain_class
