"""Turns a graph over whole tensors into the graph of one rank, with collectives where it needs the others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple

from .. import _native
from .._libraries import Shape

REDUCTIONS = {"sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp", "sumexp"}
_SPELLINGS = {"equal": "eq"}
_INDEXED = {"gather_along", "scatter_along", "sum_along", "grouped_mm"}
_LAYOUTS = {"reshape", "permute", "expand", "slice", "concat"}
NOT_POINTWISE = {"matmul", "quantize", "topk_positions", *REDUCTIONS, *_INDEXED, *_LAYOUTS}
# A graph is differentiated before it is split, so these are just their first operands.
ANNOTATIONS = {"with_gradient", "with_zero_gradient"}


class Primitive(NamedTuple):
    """A node, as src/ir/graph.hpp describes it."""

    op: str
    dtype: str
    shape: Shape
    operands: tuple[int, ...]
    attributes: tuple[int, ...]
    literal: float


@dataclass(eq=False)
class Local:
    """An operation of the language, or one of "argument", "all_reduce" and "all_gather"."""

    op: str
    terms: tuple[Any, ...]  # Its operands, among which values are Locals.

    @property
    def operands(self) -> list[Local]:
        flat = [item for term in self.terms for item in (term if isinstance(term, list) else [term])]
        return [item for item in flat if isinstance(item, Local)]


class Part(NamedTuple):
    """This rank's share of a node: an equal part along an axis, or with None the whole."""

    value: Local
    axis: int | None
    is_partial: bool = False  # Of a result only: it is the sum of all ranks' values.


def _needed(nodes: list[Primitive], results: Iterable[int]) -> list[int]:
    found = set(results)
    for index in filter(found.__contains__, reversed(range(len(nodes)))):
        node = nodes[index]
        found.update(node.operands[:1] if node.op in ANNOTATIONS else node.operands)
    return sorted(found)


class EvenSharding:
    """The rules for equal parts. `order` has every Local after its operands, and `results` the graph's."""

    def __init__(
        self, program: _native.Specialization, axes: list[int | None], rank: int, ranks: int
    ) -> None:
        nodes, results = _native.list_nodes(program)
        self._nodes = [Primitive(*node) for node in nodes]
        self._axes, self._rank, self._ranks = axes, rank, ranks
        self.order: list[Local] = []
        self._parts: dict[int, Part] = {}
        self._wholes: dict[int, Local] = {}
        self._reduced: dict[tuple[str, Local, Shape], Local] = {}
        for index in _needed(self._nodes, results):
            self._parts[index] = self._visit(index)
        self.results = [self._result(result) for result in results]
        used = {result.value for result in self.results}
        for value in filter(used.__contains__, reversed(self.order)):
            used.update(value.operands)
        self.order = [value for value in self.order if value in used]

    def _visit(self, index: int) -> Part:
        return self._shard(self._nodes[index])

    def _result(self, index: int) -> Part:
        return self._parts[index]

    def _emit(self, op: str, *terms: Any) -> Local:
        self.order.append(Local(op, terms))
        return self.order[-1]

    def _whole(self, index: int) -> Local:
        value, axis, _ = self._parts[index]
        if axis is not None and index not in self._wholes:
            self._wholes[index] = self._emit("all_gather", value, axis)
        return self._wholes.get(index, value)

    def _split(self, index: int, axis: int | None) -> Local:
        """The node's part along `axis`, however it is held."""
        if self._parts[index].axis == axis:
            return self._parts[index].value
        if axis is None:
            return self._whole(index)
        size = self._nodes[index].shape[axis] // self._ranks
        return self._emit("narrow", self._whole(index), axis, self._rank * size, size)

    def _shard(self, node: Primitive) -> Part:
        if not node.operands:
            return self._source(node)
        if node.op in ANNOTATIONS:
            return self._parts[node.operands[0]]
        if node.op == "matmul":
            return self._product(node)
        if node.op in REDUCTIONS:
            return self._reduction(node)
        if node.op == "reshape":
            return self._reshape(node)
        if node.op == "quantize":
            raise _native.Unsupported("quantize does not take a DTensor: quantize each rank's local tensor")
        if node.op == "topk_positions":
            return self._topk_positions(node)
        if node.op in _INDEXED:  # An index or a group may lead anywhere.
            return Part(self._local(node, [*map(self._whole, node.operands)], None), None)
        # The latest operand is the likeliest to come from a product, whose epilogue should stay local.
        held = (self._parts[operand].axis for operand in sorted(node.operands, reverse=True))
        axis = next((axis for axis in held if axis is not None), None)
        if node.op in ("slice", "concat") and axis == node.attributes[0]:
            axis = None
        operands = [self._split(operand, axis) for operand in node.operands]
        after = node.attributes.index(axis) if node.op == "permute" and axis is not None else axis
        return Part(self._local(node, operands, axis), after)

    def _source(self, node: Primitive) -> Part:
        dtype = _native.DType(node.dtype)
        if node.op == "constant":
            return Part(self._emit("full", [], node.literal, dtype), None)
        if node.op == "arange":
            start, step = node.attributes
            return Part(self._emit("arange", start, start + node.shape[0] * step, step), None)
        position = node.attributes[0]
        return Part(self._emit("promote", self._emit("argument", position), dtype), self._axes[position])

    def _local(self, node: Primitive, operands: list[Local], axis: int | None) -> Local:
        if node.op in ("expand", "reshape"):
            return self._emit(node.op, *operands, self._part_shape(node, axis))
        if node.op == "permute":
            return self._emit("permute", *operands, list(node.attributes))
        if node.op in REDUCTIONS:
            return self._emit(node.op, *operands, list(node.attributes), True)
        if node.op in _INDEXED and node.attributes:
            size = [node.shape[node.attributes[0]]] if node.op == "sum_along" else []
            return self._emit(node.op, *operands, *size, node.attributes[0], bool(node.attributes[1]))
        if node.op == "concat":
            return self._emit("cat", operands, node.attributes[0])
        if node.op == "slice":
            along, start, step = node.attributes
            stop = start + node.shape[along] * step
            return self._emit("slice", *operands, along, start, stop if stop >= 0 else None, step)
        if node.op in ("cast", "promote"):
            word = "as_stored" if node.attributes else node.op
            return self._emit(word, *operands, _native.DType(node.dtype))
        return self._emit(_SPELLINGS.get(node.op, node.op), *operands)

    def _part_shape(self, node: Primitive, axis: int | None) -> list[int]:
        return [size // self._ranks if index == axis else size for index, size in enumerate(node.shape)]

    def _reshape(self, node: Primitive) -> Part:
        """A part stays one if some new axis starts where its own did, as the heads of a projection do."""
        value, before, _ = self._parts[node.operands[0]]
        after = None
        if before is not None:
            outer = prod(self._nodes[node.operands[0]].shape[:before])
            fitting = (
                axis
                for axis, size in enumerate(node.shape)
                if prod(node.shape[:axis]) == outer and size % self._ranks == 0
            )
            after = next(fitting, None)
        if after is None:
            value = self._whole(node.operands[0])
        return Part(self._local(node, [value], after), after)

    def _product(self, node: Primitive) -> Part:
        """The right operand, usually the weight, stays as it is held, and the left one adapts."""
        rows, columns = len(node.shape) - 2, len(node.shape) - 1
        left, right = (self._parts[operand].axis for operand in node.operands)
        if right is None:
            right = {rows: None, columns: rows}.get(left, left)  # type: ignore[arg-type]
        else:
            left = {rows: columns, columns: None}.get(right, right)
        product = self._emit(
            "matmul", self._split(node.operands[0], left), self._split(node.operands[1], right)
        )
        if right == rows:
            return Part(self._emit("all_reduce", product), None)
        return Part(product, left if right is None else right)

    def _topk_positions(self, node: Primitive) -> Part:
        value, axis, _ = self._parts[node.operands[0]]
        if axis == len(node.shape) - 1:
            value, axis = self._whole(node.operands[0]), None
        return Part(self._emit("topk", value, node.shape[-1], -1, bool(node.attributes[0])), axis)

    def _reduction(self, node: Primitive) -> Part:
        """Across ranks, each reduces its part, and then all reduce the results in rank order."""
        value, axis, _ = self._parts[node.operands[0]]
        axes = list(node.attributes)
        is_position = node.op in ("argmax", "argmin")
        if is_position and axis in axes and len(axes) > 1:
            value, axis = self._whole(node.operands[0]), None
        if axis is None or axis not in axes:
            return Part(self._local(node, [value], axis), axis)

        def gathered(op: str) -> Local:
            if (key := (op, value, node.attributes)) not in self._reduced:
                self._reduced[key] = self._emit("all_gather", self._emit(op, value, axes, True), axis)
            return self._reduced[key]

        emit, each = self._emit, gathered(node.op)
        if is_position:
            size = self._nodes[node.operands[0]].shape[axis] // self._ranks
            ranks = emit("reshape", emit("arange", self._ranks), [-1] + [1] * (len(node.shape) - 1 - axis))
            winner = emit(node.op, gathered(node.op.replace("arg", "a")), axes, True)
            chosen = emit("where", emit("eq", ranks, winner), emit("add", each, emit("mul", ranks, size)), 0)
            return Part(emit("sum", chosen, axes, True), None)
        if node.op == "sumexp":
            tops = gathered("amax")
            scaled = emit("mul", each, emit("exp", emit("sub", tops, emit("amax", tops, axes, True))))
            # A part that is all masked has no maximum to subtract, and adds nothing.
            return Part(emit("sum", emit("where", emit("eq", tops, -inf), 0, scaled), axes, True), None)
        return Part(emit(node.op, each, axes, True), None)
