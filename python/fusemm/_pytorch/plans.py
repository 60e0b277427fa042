"""The plans of a call that records gradients. No result or gradient is allocated for them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from .._libraries import Shape
from .._native import Plan
from .._program import Compiled, Program, TensorType, Types
from .operands import TORCH
from .passes import passes_of


class ForwardPlan(Plan):
    """The forward pass as autograd runs it. After the function's results, it writes those that it saves."""

    def __init__(self, program: Program, operands: tuple[Any, ...], types: Types) -> None:
        wanted = tuple(getattr(operand, "requires_grad", False) for operand in operands)
        self._passes = passes_of(program.without_updates() if program.updates else program, types, wanted)
        self._operands = operands
        plan, compiled = _plan(self._passes.forward, operands)
        super().__init__(plan)
        self._gpu = compiled.gpu
        self._outputs = [TensorType(*kind) for kind in compiled.specialization.result_types]

    @property
    def saved(self) -> dict[str, tuple[str, Shape] | None]:
        """The type and shape of what the backward pass takes before the gradients. A float has None."""
        passes = self._passes
        names = passes.forward.names(len(self._operands))
        kinds = {names[place]: passes.types[place] for place in passes.kept_arguments}
        kinds |= {f"result {index}": self._outputs[index] for index in passes.kept_outputs}
        return {name: kind if isinstance(kind, TensorType) else None for name, kind in kinds.items()}

    @cached_property
    def backward(self) -> Plan | None:
        """With a row-major gradient for each result that can have one, and no graph retained."""
        passes = self._passes
        seeded = passes.all_seeded
        if not any(seeded):
            return None
        kept = [self._operands[place] for place in passes.kept_arguments]
        new = [self._outputs[index] for index in passes.kept_outputs]
        new += [kind for kind, on in zip(self._outputs, seeded, strict=True) if on]
        operands = (*kept, *map(self._stand_in, new))
        return _plan(passes.backward(seeded, spends=True), operands, range(len(kept), len(operands)))[0]

    def _stand_in(self, kind: TensorType) -> Any:
        one = torch.empty((), dtype=TORCH.dtype(kind.dtype), device=TORCH.device(self._gpu))
        return one.expand(kind.shape)

    def __str__(self) -> str:
        lines = (
            f"saves {name} ({f'{kind[0]} {list(kind[1])}' if kind else 'a float'}), "
            f"as arg{index} of the backward pass\n"
            for index, (name, kind) in enumerate(self.saved.items())
        )
        return super().__str__() + "".join(lines)


def _plan(program: Program, operands: tuple[Any, ...], new: Iterable[int] = ()) -> tuple[Plan, Compiled]:
    """The operands at the positions `new` stand for row-major tensors."""
    call, compiled = program.bind(operands, runs=False)
    for position in new:
        call.assume_new(position)
    return call.plan(compiled.specialization, compiled.labels, ()), compiled
