"""Why a region should stay with Inductor: it cannot run, or the planner expects it to be slower."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ... import _native
from ..._libraries import Shape, row_major_strides
from ..._native import Error
from ..._program import Program, TensorType, Types
from .. import sizes
from ..buffers import QuantizedInput
from ..operands import hint_of, is_symbolic, type_of
from ..passes import passes_for, passes_of
from .nodes import storages_of
from .regions import Region

# Estimates of equal kernels differ by about this factor.
_MARGIN = 1.15


def objection_to(region: Region) -> str | None:
    if not region.outputs and not region.updates:
        return "nothing uses it"
    if region.updates and region.has_gradient:
        return "it both updates an input and needs gradients"
    others = [x for x in region.inputs if isinstance(x, Node) and x not in region.updates.values()]
    if any(storages_of(x) & storages_of(target) for x in others for target in region.updates.values()):
        return "it updates memory that it also reads through a view"
    operands = region.examples()
    try:
        programs = programs_of(region)
        if region.has_gradient and any(map(is_symbolic, operands)):
            passes = passes_for(region.program, operands, region.wanted)
            if not sizes.follow_formulas(passes.forward, operands):
                return "what it would save depends on a dynamic size"
        is_quantized = any(type(operand) is QuantizedInput for operand in operands)
        times = [] if is_quantized or _must_be_ours(region.options) else _times(region, operands, programs)
    except Error as error:
        return str(error)
    ours, theirs = (sum(time[side] for time in times) / 1000 for side in (0, 1))
    if ours > _MARGIN * theirs:
        return f"it would take about {ours:.0f} us, and Inductor with the vendor's products {theirs:.0f}"
    return None


def programs_of(region: Region) -> list[tuple[Program, Types]]:
    """The forward pass, and the backward pass if there is one."""
    types = tuple(type_of(operand, hint_of) for operand in region.examples())
    if not region.has_gradient:
        return [(region.program, types)]
    passes = passes_of(region.program, types, region.wanted)
    return [(passes.forward, types), passes.whole_backward()]


def _must_be_ours(options: dict[str, Any]) -> bool:
    """With these the user asks for our numbers or our kernels, whatever their speed."""
    return bool(
        options.get("batch_invariant")
        or options.get("precision") in ("fp8", "split")
        or options.get("backend") == "model"
        or options.get("strategy") in ("naive", "residue_first")
    )


def _times(
    region: Region, operands: list[Any], passes: list[tuple[Program, Types]]
) -> list[tuple[float, float]]:
    """For each pass, in nanoseconds: the estimate of our kernels, and that of the same work unfused."""
    gpu = region.device.index if region.device.type == "cuda" else None
    given = tuple(tuple(map(hint_of, x.stride())) for x in operands if isinstance(x, torch.Tensor))
    (forward, types), *backward = passes
    return [_estimate(forward, types, given, gpu)] + [
        _estimate(
            program, kinds, tuple(row_major_strides(x.shape) for x in kinds if isinstance(x, TensorType)), gpu
        )
        for program, kinds in backward
    ]


def _estimate(
    program: Program, types: Types, strides: tuple[Shape, ...], gpu: int | None
) -> tuple[float, float]:
    def plan() -> tuple[float, float]:
        return _native.estimate_times(program.graph(types).specialization, list(strides), gpu) or (0, 0)

    return program.derived(("times", types, strides, gpu), plan)
