"""Checks of updated tensors, for calls in which PyTorch copies them before fusemm sees their addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._native import InvalidArgument
from .._program import Program


def check_apart(program: Program, operands: Sequence[Any]) -> None:
    labels = program.labels(len(operands))
    for place in program.updates:
        if not isinstance(tensor := operands[place], torch.Tensor):
            raise InvalidArgument(f"{labels[place]} is immutable")
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise InvalidArgument(f"{labels[place]} is updated, and shares memory with itself")
        for other, operand in enumerate(operands):
            if other != place and isinstance(operand, torch.Tensor) and _may_overlap(tensor, operand):
                raise InvalidArgument(
                    f"{labels[place]} is updated, and may share memory with {labels[other]}: "
                    "pass it once, and take views of it in the function"
                )


def check_autograd_allows(program: Program, operands: Sequence[Any]) -> None:
    """Refuses now what copy_ would refuse after other tensors have been written."""
    labels, autograd = program.labels(len(operands)), torch._C._autograd
    for place in program.updates if torch.is_grad_enabled() else ():
        tensor = operands[place]
        base = tensor if tensor._base is None else tensor._base
        if base.requires_grad and base.is_leaf:
            raise InvalidArgument(
                f"{labels[place]} is a leaf that requires a gradient: update it under no_grad"
            )
        if any(other < place and torch._C._is_alias_of(tensor, operands[other]) for other in program.updates):
            raise InvalidArgument(
                f"{labels[place]} and another view of its tensor are updated: pass the whole"
            )
        is_special_view = (
            base is not tensor and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
        )
        if is_special_view or tensor.is_inference():
            raise InvalidArgument(
                f"autograd cannot follow an update of {labels[place]}, which comes from a split, no_grad or "
                "inference mode: clone it"
            )


def _may_overlap(a: Any, b: Any) -> bool:
    a, b = (getattr(tensor, "_local_tensor", tensor) for tensor in (a, b))
    has_addresses = {type(a), type(b)} <= {torch.Tensor, torch.nn.Parameter}
    if a.numel() == 0 or b.numel() == 0 or not (has_addresses or torch._C._is_alias_of(a, b)):
        return False

    def span(tensor: Any) -> tuple[int, int]:
        start = tensor.data_ptr() if has_addresses else tensor.storage_offset() * tensor.element_size()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return start, start + (last + 1) * tensor.element_size()

    (start, end), (other_start, other_end) = span(a), span(b)
    return bool(start < other_end and other_start < end)
