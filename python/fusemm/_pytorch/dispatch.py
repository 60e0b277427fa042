"""Takes a call through PyTorch's layers, one at a time: autograd, then DTensor, then the operator."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._kinds import KINDS
from .._native import InvalidArgument, Unsupported
from .._program import Program, Types
from . import autograd, operator
from .buffers import QuantizedInput
from .detection import is_distributed, needs_dispatch, records_gradients
from .operands import aligned, is_aligned, tensor_of
from .updates import check_apart, check_autograd_allows


def run(program: Program, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    if (results := program.run_if_warm(operands)) is not NotImplemented:
        return results  # type: ignore[no-any-return]
    return call(program, operands) if needs_dispatch(operands) else program.run(operands)


def call(
    program: Program, operands: tuple[Any, ...], out: tuple[Any, ...] = (), types: Types = ()
) -> tuple[Any, ...]:
    """For a call that `needs_dispatch`. `types` are the operands', if they are known."""
    if torch._C._is_tracing():
        raise Unsupported("torch.jit.trace cannot record fusemm: use torch.export or torch.compile")
    if torch._C._are_functorch_transforms_active():
        operator.refuse_transform()
    tensors = {place: tensor for place, tensor in enumerate(map(tensor_of, operands)) if tensor is not None}
    if len(tensors) < len(operands):
        operands = tuple(
            float(operand) if KINDS.get(type(operand)) is float else operand for operand in operands
        )

    first = min(tensors)
    for place, tensor in tensors.items():
        if tensor.device != tensors[first].device:
            labels = program.labels(len(operands))
            raise InvalidArgument(
                f"{labels[place]} is on {tensor.device}, but {labels[first]} is on {tensors[first].device}: "
                "all tensors of a call must be on one device"
            )
    wanted = (
        [place for place, tensor in tensors.items() if tensor.requires_grad]
        if torch.is_grad_enabled()
        else []
    )
    if wanted and out:
        label = program.labels(len(operands))[wanted[0]]
        raise Unsupported(f"{label} requires a gradient, so out cannot be given outside torch.no_grad()")

    is_parallel = any(map(is_distributed, tensors.values()))
    if program.updates and (wanted or is_parallel):
        return _update_by_copies(program, operands, out, types)
    if wanted:
        return autograd.call(program, operands, run, types)
    if is_parallel:
        from . import parallel

        results = parallel.call(program, operands, run)
    else:
        results = operator.call(program, operands)
    return _copied(results[: len(out)], out) + results[len(out) :] if out else results


def _update_by_copies(
    program: Program, operands: tuple[Any, ...], out: tuple[Any, ...], types: Types
) -> tuple[Any, ...]:
    """Autograd and DTensor cannot follow our updates, so they see new values and then a copy_."""
    check_apart(program, operands)
    check_autograd_allows(program, operands)
    updated = tuple(operands[place] for place in program.updates)
    # The backward pass may keep the old contents.
    old = tuple(x.clone() if place in program.updates else x for place, x in enumerate(operands))
    results = call(program.without_updates(), old, (), types)
    count = len(results) - len(updated)
    return (_copied(results[:count], out) if out else results[:count]) + _copied(results[count:], updated)


def _copied(results: tuple[Any, ...], out: tuple[Any, ...]) -> tuple[Any, ...]:
    for index, (source, target) in enumerate(zip(results, out, strict=True)):
        if not isinstance(target, torch.Tensor) or _description(target) != _description(source):
            raise InvalidArgument(f"output {index} must be a tensor with {_description(source)}")
    for source, target in zip(results, out, strict=True):
        target.copy_(source)
    return out


def _description(tensor: Any) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.device


def _with_alignment(run_on: Callable[[list[Any]], Any], tensors: list[Any]) -> Any:
    """Weights that are mapped from a file can start at any byte, and PyTorch's own kernels take them."""
    try:
        return run_on(tensors)
    except InvalidArgument:
        if all(map(is_aligned, tensors)):
            raise
    warnings.warn(
        "fusemm copies a tensor at every call, since its address is no multiple of its element size: "
        "clone such weights once, after loading them",
        stacklevel=1,
    )
    return run_on(list(map(aligned, tensors)))


def _kernel(description: str, tensors: list[Any], sizes: list[int]) -> list[Any]:
    """Where a graph's `torch.ops.fusemm.run` comes back to us."""
    read = operator.read(description)
    results = list(_with_alignment(lambda each: run(read.program, read.operands(each, sizes)), tensors))
    found = [(result.dtype, result.shape) for result in results] if read.is_fitted else None
    if found is not None and found != read.results(sizes):
        raise Unsupported(
            f"the function gives {found} at these sizes, but was compiled to give {read.results(sizes)}: "
            "compile it with dynamic=False"
        )
    return results


def _updating_kernel(description: str, tensors: list[Any], outputs: list[Any], sizes: list[int]) -> None:
    read = operator.read(description)
    count = len(outputs) - len(read.program.updates)
    given, updated = tuple(outputs[:count]), outputs[count:]
    if records_gradients(tensors + outputs):
        _copied(call(read.program, read.operands(tensors, sizes, updated))[:count], given)
    else:
        _with_alignment(lambda each: read.program.run(read.operands(each, sizes, updated), given), tensors)


def _region(description: str, tensors: list[Any], updated: list[Any], sizes: list[Any]) -> list[Any]:
    read = operator.read(description)
    if records_gradients(tensors):
        return list(autograd.call(read.program, read.operands(tensors, sizes, (), QuantizedInput), run))
    if updated:
        return operator.call_updating(description, tensors, updated, sizes, len(read.results(sizes)))
    return operator.RUN(description, tensors, sizes)  # type: ignore[no-any-return]


operator.LIBRARY.impl("region", _region, "CompositeImplicitAutograd")
for _device in ("CPU", "CUDA"):
    operator.LIBRARY.impl("run", _kernel, _device)
    operator.LIBRARY.impl("run_into", _updating_kernel, _device)
