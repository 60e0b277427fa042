"""The operands of a program as PyTorch hands them over: perhaps without data, or with symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._kinds import KINDS, is_held
from .._libraries import Torch
from .._native import Unsupported
from .._program import Program, TensorType
from .._tracing.outline import Number, cached_name_of_dtype
from .buffers import QuantizedInput

TORCH: Torch = KINDS[torch.Tensor]  # type: ignore[assignment]

Run = Callable[[Program, tuple[Any, ...]], tuple[Any, ...]]


def tensor_of(operand: Any) -> Any:
    """The tensor that PyTorch sees of an operand, or None."""
    if type(operand) is QuantizedInput:
        return operand.buffer
    return operand if isinstance(operand, torch.Tensor) else None


def is_aligned(tensor: Any) -> bool:
    """A tensor that is mapped from a file can start at any byte."""
    return bool(tensor.data_ptr() % tensor.element_size() == 0)


def aligned(tensor: Any) -> Any:
    return tensor if is_aligned(tensor) else tensor.clone()


def is_symbolic(value: object) -> bool:
    sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def hint_of(size: Any) -> int:
    """A size's value in the example that is being compiled. Asking adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is None:
        raise Unsupported(
            f"the size {size} depends on a tensor's contents, so no program can be traced for it"
        )
    return int(size.node.hint)


def type_of(value: Any, number: Number = int) -> TensorType | int | None:
    if isinstance(value, torch.Tensor | QuantizedInput) or is_held(value):
        return TensorType(cached_name_of_dtype(value.dtype), tuple(map(number, value.shape)))
    return None if isinstance(value, float) else number(value)
