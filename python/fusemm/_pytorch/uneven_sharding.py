"""Shards what an index or the ends of groups deal out, in shares that only the device knows."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from .. import _native
from .._libraries import Shape
from .sharding import ANNOTATIONS, NOT_POINTWISE, REDUCTIONS, EvenSharding, Local, Part, Primitive

# Those that every back end of torch.distributed can add.
_SUMMED_TYPES = {"f16", "bf16", "f32", "f64"}


@dataclass(eq=False)
class Groups:
    """This rank's groups. Its first group must start at row 0, so it holds all rows rotated by `start`."""

    start: Local
    ends: Local
    order: Local  # For each rotated row, its place in the whole.
    count: Local  # Of its own rows. The last rank also owns those past the last end.


class Rows(NamedTuple):
    """A node that is rotated along an axis, and right only in the rows of this rank's groups."""

    value: Local
    axis: int
    groups: Groups


class Masked(NamedTuple):
    """A node that is right only where `mask` holds, which for each element is on exactly one rank."""

    value: Local
    mask: Local


class Sharding(EvenSharding):
    """Adds the rules for nodes whose elements each have one owner.

    Such a node also has a Part: the sum over the ranks of what each owns. It is dropped if nothing reads it.
    """

    def __init__(
        self, program: _native.Specialization, axes: list[int | None], rank: int, ranks: int
    ) -> None:
        self._owned: dict[int, Rows | Masked] = {}
        self._groups: dict[tuple[int, int], Groups] = {}
        self._whole_groups: set[int] = set()  # The ends of products that every rank makes in full.
        self._rotations: dict[tuple[int, int, Groups], Local] = {}
        super().__init__(program, axes, rank, ranks)

    def _visit(self, index: int) -> Part:
        node = self._nodes[index]
        found = self._by_owner(node) if node.operands else None
        if not isinstance(found, Rows | Masked):
            return found or self._shard(node)
        self._owned[index] = found
        if node.op in ("reshape", "permute", "expand"):  # Views share their operand's sum.
            return self._shard(node)
        total = self._emit("all_reduce", self._addend(self._masked(index), node.dtype))
        return Part(self._emit("not_equal", total, 0) if node.dtype == "bool" else total, None)

    def _result(self, index: int) -> Part:
        """Rows are many, and those that are saved for a backward pass may never be read."""
        dtype = self._nodes[index].dtype
        if isinstance(self._owned.get(index), Rows) and dtype in _SUMMED_TYPES:
            return Part(self._addend(self._masked(index), dtype), None, is_partial=True)
        return self._parts[index]

    def _by_owner(self, node: Primitive) -> Part | Rows | Masked | None:
        """None where only the rules for equal parts apply."""
        first = self._owned.get(node.operands[0])
        if node.op in ANNOTATIONS:
            return first
        if node.op == "grouped_mm":
            return self._grouped(node)
        if node.op == "gather_along":
            return self._gather(node)
        if node.op not in NOT_POINTWISE or node.op == "concat":
            return self._side_by_side(node)
        if first is None:
            return None
        if isinstance(first, Rows) and (axis := self._axis_after(node, first.axis)) is not None:
            return Rows(self._local(node, [first.value], None), axis, first.groups)
        if node.op in ("reshape", "permute", "slice"):
            return Masked(*(self._local(node, [each], None) for each in self._masked(node.operands[0])))
        return self._sum(node, first) if node.op in ("sum", "mean", "sum_along") else None

    def _axis_after(self, node: Primitive, axis: int) -> int | None:
        """Where an axis of the first operand goes, if the node keeps its rows apart and in order."""
        before = self._nodes[node.operands[0]].shape
        if node.op == "permute":
            return node.attributes.index(axis)
        if node.op == "reshape":
            wanted = prod(before[:axis]), before[axis]
            return next(
                (at for at, size in enumerate(node.shape) if (prod(node.shape[:at]), size) == wanted), None
            )
        if node.op in ("slice", "concat"):
            return None if node.attributes[0] == axis else axis
        if node.op in REDUCTIONS:
            return None if axis in node.attributes else axis
        keeps = node.shape[axis] == before[axis] if node.op == "expand" else node.op not in NOT_POINTWISE
        return axis if keeps else None

    def _side_by_side(self, node: Primitive) -> Rows | Masked | None:
        """The latest operand that has owners sets them for the others."""
        found = [self._owned[at] for at in sorted(node.operands, reverse=True) if at in self._owned]
        rows = next((each for each in found if isinstance(each, Rows)), None)
        if rows is not None and self._axis_after(node, rows.axis) is not None:
            operands = [self._rotated(at, rows.axis, rows.groups) for at in node.operands]
            return rows._replace(value=self._local(node, operands, None))
        # With a split operand, summing the others first is cheaper than gathering it.
        if not found or node.op == "concat" or any(self._parts[at].axis is not None for at in node.operands):
            return None
        assert isinstance(found[0], Masked)
        mask = found[0].mask
        operands = [
            own.value
            if isinstance(own := self._owned.get(at), Masked) and own.mask is mask
            else self._whole(at)
            for at in node.operands
        ]
        return Masked(self._local(node, operands, None), mask)

    def _sum(self, node: Primitive, owned: Rows | Masked) -> Part:
        source, *indices = node.operands
        shape, dtype = self._nodes[source].shape, self._nodes[source].dtype
        if isinstance(owned, Rows) and (not indices or node.attributes[0] == owned.axis):
            # A sum across the rows takes them in any order.
            rows = self._along(self._emit("arange", shape[owned.axis]), owned.axis, len(shape))
            masked = Masked(owned.value, self._emit("less", rows, owned.groups.count))
            places = [self._rotated(at, owned.axis, owned.groups) for at in indices]
        else:
            masked, places = self._masked(source), [self._whole(at) for at in indices]
        total = self._local(node, [self._addend(masked, dtype), *places], None)
        return Part(self._emit("all_reduce", total), None)

    def _gather(self, node: Primitive) -> Masked | None:
        source = node.operands[0]
        axis, shape = node.attributes[0], self._nodes[source].shape
        rows = self._owned.get(source)
        if isinstance(rows, Rows) and rows.axis == axis:
            return self._picked(rows, self._places(node), shape[axis], node.shape)
        # A source that is no larger than the result is cheaper to gather.
        if shape[axis] <= node.shape[axis] or (dealt := self._dealt_along(source, axis)) is None:
            return None
        emit, place, (part, run) = self._emit, self._places(node), dealt
        is_own = emit("eq", emit("remainder", emit("floor_divide", place, run), self._ranks), self._rank)
        earlier = emit("mul", emit("floor_divide", place, run * self._ranks), run)
        value = emit("gather_along", part, emit("add", earlier, emit("remainder", place, run)), axis, False)
        return Masked(value, emit("expand", is_own, list(node.shape)))

    def _dealt_along(self, index: int, axis: int) -> tuple[Local, int] | None:
        """This rank's part, if the ranks take runs of the axis in turn, and the length of a run.

        There are several turns where `logits[rows, labels]` has merged the split axis with the one before.
        """
        node, (value, held, _) = self._nodes[index], self._parts[index]
        if held is not None:
            return (value, node.shape[axis] // self._ranks) if held == axis else None
        if node.op != "reshape" or 0 in node.shape:
            return None
        value, held, _ = self._parts[node.operands[0]]
        if held is None:
            return None
        elements = prod(self._nodes[node.operands[0]].shape[held:]) // self._ranks
        run, rest = divmod(elements, prod(node.shape[axis + 1 :]))
        if rest or node.shape[axis] % (run * self._ranks):
            return None
        return self._local(node, [value], axis), run

    def _places(self, gather: Primitive) -> Local:
        """Every rank looks the whole index up among its places, so all refuse a bad one, and none waits."""
        (axis, wraps), (source, index) = gather.attributes, gather.operands
        shape = self._nodes[index].shape
        places = self._emit("arange", self._nodes[source].shape[axis])
        flat = self._emit("reshape", self._whole(index), [prod(shape)])
        return self._emit("reshape", self._emit("gather_along", places, flat, 0, bool(wraps)), list(shape))

    def _grouped(self, node: Primitive) -> Part | Rows | None:
        left, right, ends = node.operands
        splits_rows = len(node.shape) == 2
        if splits_rows:
            if self._parts[right].axis != 0:
                self._whole_groups.add(ends)
                return None
            groups = self._groups_of(ends, node.shape[0])
            operands = self._rotated(left, 0, groups), self._parts[right].value
            return Rows(self._emit("grouped_mm", *operands, groups.ends), 0, groups)
        # This is a gradient of the experts' weights, which a backward pass need not be given. So they are
        # taken to be split, unless another product has shown that they are not.
        size = self._nodes[right].shape[0]
        is_whole = ends in self._whole_groups and (ends, size) not in self._groups
        if is_whole or self._ranks == 1 or node.shape[0] % self._ranks:
            return None
        groups = self._groups_of(ends, size)
        operands = self._rotated(left, 1, groups), self._rotated(right, 0, groups)
        return Part(self._emit("grouped_mm", *operands, groups.ends), 0)

    def _groups_of(self, index: int, rows: int) -> Groups:
        if (index, rows) in self._groups:
            return self._groups[index, rows]
        emit, ends, total = self._emit, self._whole(index), self._nodes[index].shape[0]
        f32, int64, own = _native.DType("f32"), _native.DType("int64"), total // self._ranks
        # The earlier ranks' rows are counted by a product with all the ends, so every rank refuses a bad one.
        is_earlier = emit("less", self._along(emit("arange", total), 0, 3), self._rank * own)
        marks = emit("grouped_mm", emit("full", [rows, 1], 1.0, f32), emit("cast", is_earlier, f32), ends)
        start = emit("sum", emit("cast", marks, int64), [0], False)
        own_ends = emit("sub", emit("narrow", ends, 0, self._rank * own, own), start)
        order = emit("remainder", emit("add", emit("arange", rows), start), rows)
        is_last = self._rank == self._ranks - 1
        count = emit("sub", rows, start) if is_last else emit("narrow", own_ends, 0, own - 1, 1)
        return self._groups.setdefault((index, rows), Groups(start, own_ends, order, count))

    def _rotated(self, index: int, axis: int, groups: Groups) -> Local:
        """A gather of a computed value would store it, so the rotation moves back to what it is made from."""
        path = [(index, axis)]
        while path:
            at, along = path[-1]
            sources = self._rotated_sources(at, along)
            if missing := [source for source in sources if (*source, groups) not in self._rotations]:
                path.append(missing[0])
                continue
            path.pop()
            if (at, along, groups) not in self._rotations:
                operands = [self._rotations[source, to, groups] for source, to in sources]
                self._rotations[at, along, groups] = self._rotation(at, along, groups, operands)
        return self._rotations[index, axis, groups]

    def _rotated_sources(self, index: int, axis: int) -> list[tuple[int, int]]:
        """The operands, with their axes, whose rotation gives the node's. None if it must be gathered."""
        node = self._nodes[index]
        if not node.operands or node.op in ANNOTATIONS or index in self._owned:
            return []
        if node.op == "gather_along":
            return [(node.operands[1], axis)] if node.attributes[0] == axis else []
        if node.op in REDUCTIONS or self._parts[index].axis is not None:
            return []
        axes = range(len(self._nodes[node.operands[0]].shape))
        before = next((at for at in axes if self._axis_after(node, at) == axis), None)
        return [] if before is None else [(operand, before) for operand in node.operands]

    def _rotation(self, index: int, axis: int, groups: Groups, sources: list[Local]) -> Local:
        node, rows = self._nodes[index], self._owned.get(index)
        if isinstance(rows, Rows) and (rows.axis, rows.groups) == (axis, groups):
            return rows.value
        if sources:
            table = [self._whole(node.operands[0])] if node.op == "gather_along" else []
            return self._local(node, table + sources, None)
        if node.op == "expand" and self._nodes[node.operands[0]].shape[axis] == 1:
            return self._whole(index)
        order = self._along(groups.order, axis, len(node.shape))
        return self._emit("gather_along", self._whole(index), order, axis, False)

    def _masked(self, index: int) -> Masked:
        owned, shape = self._owned[index], self._nodes[index].shape
        if isinstance(owned, Masked):
            return owned
        place = self._along(self._emit("arange", shape[owned.axis]), owned.axis, len(shape))
        return self._picked(owned, place, shape[owned.axis], shape)

    def _picked(self, rows: Rows, place: Local, size: int, shape: Shape) -> Masked:
        """The rows at these places in the whole."""
        rotated = self._emit("remainder", self._emit("sub", place, rows.groups.start), size)
        is_own = self._emit("expand", self._emit("less", rotated, rows.groups.count), list(shape))
        return Masked(self._emit("gather_along", rows.value, rotated, rows.axis, False), is_own)

    def _addend(self, masked: Masked, dtype: str) -> Local:
        """What this rank adds to the others'. Adding -0 changes no number, not even -0."""
        value = self._emit("cast", masked.value, _native.DType("int32")) if dtype == "bool" else masked.value
        return self._emit("where", masked.mask, value, -0.0 if dtype in _SUMMED_TYPES else 0)

    def _along(self, vector: Local, axis: int, rank: int) -> Local:
        """With `rank` axes, all others of size 1."""
        return self._emit("reshape", vector, [-1 if at == axis else 1 for at in range(rank)])
