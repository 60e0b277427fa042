"""A quantized weight in a state_dict: the parts that its constructor takes, and never its layout in memory.

The weight's own key has its description, as the bytes of JSON. So code that expects a plain weight finds one
of the wrong shape and fails, where it would only warn of a missing one.
src/quantization/checkpoints/state_dicts.cpp reads the same from files.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from .._native import Error, InvalidArgument, Unsupported
from .._pytorch.operands import aligned
from .._quantized import Quantized

_VERSION = 1
PARTS = ("data", "scales", "zero_points", "tensor_scale", "column_order")


def entries_of(key: str, weight: Quantized) -> dict[str, Any]:
    """Of a weight as [outputs, inputs]. All are on the host."""
    held, parts = weight._held, weight._parts()
    description = {
        "version": _VERSION,
        "type": held.type,
        "block": held.block,
        "scale_dtype": held.scale_type,
        "shape": (weight.mT if held.is_transposed else weight).shape,
        "dtype": held.dtype,
        "transposed": held.is_transposed,
        "parts": list(parts),
    }
    text = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device="cpu")
    return {key: text} | {f"{key}.{name}": part for name, part in parts.items()}


def weight_from(key: str, entries: Mapping[str, Any]) -> Quantized:
    """It is on the device of the entries."""
    try:
        return _weight_from(entries[key], {name: entries.get(f"{key}.{name}") for name in PARTS})
    except Error as error:
        raise type(error)(f"cannot load '{key}': {error}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgument(f"cannot load '{key}': its description is damaged ({error!r})") from None


def _weight_from(text: Any, found: dict[str, Any]) -> Quantized:
    if not isinstance(text, torch.Tensor) or text.dtype != torch.uint8 or text.ndim != 1:
        raise InvalidArgument("it is not a quantized weight: load plain weights first, and then quantize")
    description = json.loads(bytes(text.tolist()))
    if description["version"] != _VERSION:
        raise Unsupported(f"it has version {description['version']}, but this release reads only {_VERSION}")
    parts = {name: aligned(part) for name, part in found.items() if part is not None}
    if sorted(parts) != sorted(description["parts"]):
        raise InvalidArgument(f"it was saved with the parts {description['parts']}, but has {list(parts)}")
    weight = from_parts(parts, *(description[field] for field in ("type", "block", "shape", "dtype")))
    if weight.scale_dtype != description["scale_dtype"]:
        raise InvalidArgument(f"its scales are {weight.scale_dtype}, but were {description['scale_dtype']}")
    return weight.mT if description["transposed"] else weight


def from_parts(parts: dict[str, Any], type: str, block: Any, shape: Any, dtype: Any) -> Quantized:
    given = {name: float(part) if name == "tensor_scale" else part for name, part in parts.items()}
    return Quantized(**given, type=type, block=block, shape=shape, dtype=dtype)
