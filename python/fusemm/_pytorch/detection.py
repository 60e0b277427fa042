"""Tells which calls PyTorch must take part in, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from .buffers import QuantizedInput


def is_compiling() -> bool:
    """Whether torch.compile is reading the caller's bytecode."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_distributed(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_symbols(values: Sequence[Any]) -> bool:
    """Whether a number or a size is symbolic, as while a graph is exported."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    symbols = (torch.SymInt, torch.SymFloat, torch.SymBool)
    for value in values:
        kind = type(value)
        is_unusual = (
            kind is not torch.Tensor and kind is not torch.nn.Parameter and issubclass(kind, torch.Tensor)
        )
        if kind in symbols or (is_unusual and torch.SymInt in map(type, value.shape)):
            return True
    return False


def records_gradients(values: Sequence[Any]) -> bool:
    """Whether a call would be a node of autograd's graph."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def needs_dispatch(values: Sequence[Any]) -> bool:
    """Whether PyTorch must see a call: for gradients, for a tensor that is not memory, or to record it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    tensor, parameter, records = torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled()
    found = False
    for value in values:
        kind = type(value)
        if kind is not tensor and kind is not parameter:
            if kind is QuantizedInput:
                return True
            if not issubclass(kind, tensor):
                continue
            if value.__torch_dispatch__ is not tensor.__torch_dispatch__:
                return True
        if records and value.requires_grad:
            return True
        found = True
    return found and (torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing())
