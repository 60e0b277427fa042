"""A Quantized as an input of a graph: its memory is a tensor of bytes, and its form is a constant."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

# A Quantized without memory, for each form that a graph has.
_BLANKS: dict[str, Any] = {}
# By address and form, a Quantized that lives as long as its buffer. It keeps the memory safe on any stream.
_OWNERS: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


def buffer_of(quantized: Any) -> Any:
    """No copy. As a parameter, its size is never dynamic, and CUDA graphs read it where it is."""
    import torch

    held = quantized._held
    owner = _OWNERS.setdefault((held.address, held.form), quantized._like(held))
    with torch.inference_mode(False):  # A later call may save it for a backward pass.
        return torch.nn.Parameter(torch.from_dlpack(held.export(owner)), requires_grad=False)


def form_of(quantized: Any) -> str:
    """The same in every process, so PyTorch's caches on disk find the graph again."""
    form: str = quantized._held.form
    _BLANKS.setdefault(form, quantized._like(quantized._held.blank()))
    return form


def is_of_form(operand: Any, form: str) -> bool:
    return type(operand) is type(_BLANKS[form]) and operand._held.form == form


def quantized_in(buffer: Any, form: str) -> Any:
    """The buffer may be a copy, as when a hook has moved what was saved for the backward pass."""
    return _OWNERS.get((buffer.data_ptr(), form)) or _BLANKS[form]._over(buffer)


@dataclass(frozen=True, eq=False)
class QuantizedInput:
    """What stands for it among a program's operands, down to the operator. The buffer may be fake."""

    buffer: Any
    form: str

    @property
    def dtype(self) -> Any:
        return _BLANKS[self.form].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_BLANKS[self.form].shape)
