"""All that quantize_ and load_ know of transformers' models. For any other model, none of it applies."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .._kinds import is_subclass
from .._native import Unsupported


class Target(NamedTuple):
    """Where a checkpoint's tensor goes. It is the whole of a model's tensor, or some rows of one expert."""

    key: str
    expert: int | None = None
    piece: int = 0
    pieces: int = 1


def _is_pretrained(module: object) -> bool:
    return is_subclass(type(module), "transformers.modeling_utils", "PreTrainedModel")


def save_as_it_is(model: Any) -> None:
    """Keeps save_pretrained from writing the names and the quantization config of the original checkpoint."""
    for module in filter(_is_pretrained, model.modules()):
        module._weight_conversions = []
        for name in ("quantization_config", "compression_config"):
            vars(module.config).pop(name, None)


def renamer(model: Any, keys: Collection[str]) -> Callable[[str], Target]:
    """From a checkpoint's names to the model's keys, by the rules of from_pretrained."""
    if not _is_pretrained(model):
        return Target
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    known = dict.fromkeys(keys, True)

    def target_of(name: str) -> Target:
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if key not in known or pattern is None:
            return Target(key if key in known else name)
        rule = next(rule for rule in converters if pattern in rule.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            done = " and ".join(step for step, _ in steps)
            raise Unsupported(f"'{name}' becomes '{key}' through {done}, but load_ only stacks experts")
        expert = int(re.findall(r"\.(\d+)\.", name)[-1])
        return Target(key, expert, rule.source_patterns.index(pattern), len(rule.source_patterns))

    return target_of


def is_ignored(model: Any, name: str) -> bool:
    """Whether from_pretrained passes over such a tensor in silence."""
    if not _is_pretrained(model):
        return False
    patterns = [
        r"rotary_emb\.inv_freq$",
        r"\.position_ids$",
        *(model._keys_to_ignore_on_load_unexpected or ()),
    ]
    return any(re.search(pattern, name) for pattern in patterns)


def computed_buffer(model: Any, path: str, name: str) -> Any:
    """One that checkpoints leave out, such as RoPE's frequencies. None if nothing computes it."""
    steps = path.split(".")
    ancestors = [model.get_submodule(".".join(steps[:count])) for count in range(len(steps), -1, -1)]
    owner = next(filter(_is_pretrained, ancestors), None)
    if owner is None:
        return None

    def initialized(fill: int) -> Any:
        # _init_weights overwrites parameters too, so it gets ones without memory.
        blanks = {id(old): torch.nn.Parameter(old.to("meta"), False) for old in ancestors[0].parameters()}
        twin = copy.deepcopy(ancestors[0], blanks)
        buffers = twin.named_buffers(recurse=False, remove_duplicate=False)
        twin._buffers |= {key: torch.full_like(old, fill, device="cpu") for key, old in buffers}
        with torch.no_grad(), torch.device("cpu"):
            owner._init_weights(twin)
        return twin._buffers[name]

    values = initialized(0)  # If nothing writes to it, the two differ.
    return values if torch.equal(values, initialized(1)) else None
