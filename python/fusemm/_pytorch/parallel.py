"""Runs a program on DTensors, as local programs with collectives between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .. import _native
from .._native import InvalidArgument, Unsupported
from .._program import Program
from .operands import Run, type_of
from .sharding import REDUCTIONS, Local, Part
from .uneven_sharding import Sharding

_COLLECTIVES = {"all_reduce", "all_gather"}
_VIEWS = {"reshape", "permute", "expand", "slice", "narrow"}
_COSTLY = {"matmul", "grouped_mm", *REDUCTIONS}
_REGISTERS = dict.fromkeys(("e4m3", "e5m2", "f16", "bf16"), "f32") | dict.fromkeys(
    ("uint8", "int8", "int16"), "int32"
)


def call(program: Program, values: Sequence[Any], run: Run) -> tuple[Any, ...]:
    """`run` runs each local program."""
    mesh, types = _mesh_of(program, values), tuple(map(type_of, values))
    graph = program.graph(types)
    given = [values[position] for position in graph.positions]
    arguments = [_in_equal_parts(value) if isinstance(value, DTensor) else value for value in given]
    axes = [_axis_of(argument) for argument in arguments]
    place = (mesh.get_local_rank(), mesh.size())
    schedule = program.derived(
        ("ranks", types, *axes, place),
        lambda: _Schedule(program, Sharding(graph.specialization, axes, *place)),
    )
    local = [argument.to_local() if isinstance(argument, DTensor) else argument for argument in arguments]
    return schedule.run(mesh, local, run)


def sum_over_ranks(local: Any, mesh: Any) -> Any:
    parts = DTensor.from_local(local, mesh, [Partial()] * mesh.ndim, run_check=False)
    return parts.redistribute(placements=[Replicate()] * mesh.ndim)


def _mesh_of(program: Program, values: Sequence[Any]) -> Any:
    mesh = next(value.device_mesh for value in values if isinstance(value, DTensor))
    if mesh.ndim != 1:
        raise Unsupported(
            f"the device mesh has {mesh.ndim} axes, but must have one: pass mesh['tp'] or the like"
        )
    for label, value in zip(program.labels(len(values)), values, strict=True):
        if not isinstance(value, int | float) and getattr(value, "device_mesh", None) != mesh:
            raise InvalidArgument(f"{label} must be a DTensor on {mesh}, as other arguments are")
    return mesh


def _axis_of(value: Any) -> int | None:
    if not isinstance(value, DTensor) or value.device_mesh.size() == 1:
        return None
    placement = value.placements[0]
    return placement.dim % value.ndim if type(placement) is Shard else None


def _in_equal_parts(tensor: Any) -> Any:
    axis = _axis_of(tensor)
    if axis is not None and tensor.shape[axis] % tensor.device_mesh.size() == 0:
        return tensor
    return tensor.redistribute(placements=[Replicate()])


def _distributed(local: Any, mesh: Any, placement: Any) -> Any:
    return DTensor.from_local(local, mesh, [placement], run_check=False)


def _placement_of(part: Part) -> Any:
    if part.is_partial:
        return Partial()
    return Replicate() if part.axis is None else Shard(part.axis)


def _source_of(value: Local) -> Local:
    """What an earlier stage writes for one of a stage's inputs."""
    return value.operands[0] if value.op in _COLLECTIVES else value


def _applied(op: str, terms: list[Any]) -> Any:
    found: Any = _native.apply(op, terms, {})
    return found[1] if op == "topk" else found  # Its values are gathered by a node of their own.


def _promoted(value: _native.Value, dtype: str) -> Any:
    return _native.apply("promote", [value, _native.DType(dtype)], {})


def _unrounded(built: _native.Value, value: Local) -> Any:
    """Widened to the type that it has in registers, unless it is only a view of an argument."""
    while value.op in _VIEWS:
        value = value.operands[0]
    is_given = value.op == "promote" and value.operands[0].op == "argument"
    return built if is_given else _promoted(built, _REGISTERS.get(built.dtype, built.dtype))


class _Stage:
    """What runs between two rounds of collectives."""

    def __init__(self, program: Program, types: dict[Local, str]) -> None:
        self._types = types  # Of the values that stages have passed on, before they were widened.
        self.inputs: list[Local] = []
        self.body: list[Local] = []
        self.passed_on: list[Local] = []
        self.results: list[Local] = []
        self.program = Program(self._build, program.options)

    def _build(self, given: list[Any]) -> Any:
        count = len(given) - len(self.inputs)
        built = {
            value: _promoted(passed, self._types[_source_of(value)])
            for value, passed in zip(self.inputs, given[count:], strict=True)
        }

        def term(item: Any) -> Any:
            return [term(part) for part in item] if isinstance(item, list) else built.get(item, item)

        for value in self.body:
            is_argument = value.op == "argument"
            terms = term(list(value.terms))
            built[value] = given[terms[0]] if is_argument else _applied(value.op, terms)
        self._types.update({value: built[value].dtype for value in self.passed_on})
        passed_on = [_unrounded(built[value], value) for value in self.passed_on]
        return [built[value] for value in self.results] + passed_on


class _Schedule:
    def __init__(self, program: Program, sharding: Sharding) -> None:
        self._results = sharding.results
        # None for what is cheap, and so made in every stage that needs it.
        stage_of: dict[Local, int | None] = {}
        for value in sharding.order:
            latest = max(
                (found for item in value.operands if (found := stage_of[item]) is not None), default=None
            )
            if value.op in _COLLECTIVES:
                latest = (latest or 0) + 1
            stage_of[value] = (latest or 0) if value.op in _COSTLY else latest

        types: dict[Local, str] = {}
        self._stages = [
            _Stage(program, types) for _ in range(1 + max(stage or 0 for stage in stage_of.values()))
        ]
        for value, _, _ in self._results:
            self._stages[stage_of[value] or 0].results.append(value)
        for index in reversed(range(len(self._stages))):
            stage = self._stages[index]
            needed = {*stage.results, *stage.passed_on}
            for value in filter(needed.__contains__, reversed(sharding.order)):
                if value.op in _COLLECTIVES or (
                    stage_of[value] not in (None, index) and value.op not in _VIEWS
                ):
                    stage.inputs.append(value)
                    source = _source_of(value)
                    if source not in (passed_on := self._stages[stage_of[source] or 0].passed_on):
                        passed_on.append(source)
                else:
                    stage.body.insert(0, value)
                    needed.update(value.operands)

    def run(self, mesh: Any, arguments: list[Any], run: Run) -> tuple[Any, ...]:
        passed: dict[Local, Any] = {}
        results: dict[Local, Any] = {}
        for stage in self._stages:
            for value in stage.inputs:
                if value not in passed:
                    placement = Partial() if value.op == "all_reduce" else Shard(value.terms[1])
                    passed[value] = _distributed(passed[value.operands[0]], mesh, placement).full_tensor()
            outputs = run(stage.program, (*arguments, *(passed[value] for value in stage.inputs)))
            results.update(zip(stage.results, outputs, strict=False))
            passed.update(zip(stage.passed_on, outputs[len(stage.results) :], strict=True))
        return tuple(_distributed(results[part.value], mesh, _placement_of(part)) for part in self._results)
