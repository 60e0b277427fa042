"""Some nodes of Inductor's graph as one program, and their replacement by the operator."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from ... import _native
from ..._libraries import Shape
from ..._native import Error
from ..._program import Graph, Options, Program, TensorType, Types
from .. import operator
from ..operands import TORCH, hint_of, type_of
from . import aten


class Region:
    """`members` are in the graph's order. Its views stay in the graph for those outside that use them."""

    def __init__(self, products: list[Node], members: Mapping[Node, None], options: dict[str, Any]) -> None:
        self.products, self.members, self._options = products, members, options
        self.outputs = [node for node in members if not aten.is_view(node) and self._is_used_outside(node)]
        # A partner's left operand is another node for the same view.
        lefts = [aten.product_operands(product)[0] for product in products]
        self._aliases = dict.fromkeys(lefts[1:], lefts[0])
        self._inputs: dict[Node, str] = {}
        self._names = {node: f"t{index}" for index, node in enumerate(members)}
        lines = [f"{self._names[node]} = {self._definition(node)}" for node in members]
        results = ", ".join(map(self._as_stored, self.outputs))
        self.text = "\n".join(["; ".join(self._inputs.values()), *lines, f"return {results}"])

    def _definition(self, node: Node) -> str:
        """A value that is stored is used as it is stored, since a backward pass may compute from it again."""
        spelled, dtype = aten.spell(node, self._name, self._is_member), _stored_type(node).dtype
        is_reused = node in self.outputs and any(map(self._is_member, node.users))
        return f"cast({spelled}, {dtype})" if is_reused and dtype in ("f16", "bf16") else spelled

    def _is_member(self, value: object) -> bool:
        return isinstance(value, Node) and value in self.members

    def _is_used_outside(self, node: Node) -> bool:
        users = node.users
        return any(
            user not in self.members or (aten.is_view(user) and self._is_used_outside(user)) for user in users
        )

    def _name(self, node: Node) -> str:
        if node in self._names:
            return self._names[node]
        if aten.is_constant(node) and not any(node in aten.product_operands(p) for p in self.products):
            return aten.spell(node, self._name, self._is_member)
        return self._inputs.setdefault(self._aliases.get(node, node), f"a{len(self._inputs)}")

    def _as_stored(self, node: Node) -> str:
        """The operator's results are row-major, so they take the order that the node has in memory."""
        order = _memory_order(node)
        return self._names[node] if order == sorted(order) else f"permute({self._names[node]}, {order})"

    def objection(self) -> str | None:
        """Why it should not run as it is."""
        if None in (self._size_source(size) for node in self.outputs for size in aten.example(node).shape):
            return "none of the operands has the symbolic size of its result"
        examples = [aten.example(node) for node in self._inputs]
        types = tuple(type_of(value, hint_of) for value in examples)
        strides = tuple(
            tuple(map(hint_of, value.stride())) for value in examples if isinstance(value, torch.Tensor)
        )
        try:
            if _graph(self.text, types).result_types != [_stored_type(node) for node in self.outputs]:
                return "the language would give its result another type"
            # A bare product has nothing to give up. If the options rule it out, its first run says so.
            if len(self.members) == 1:
                return None
            gpu = TORCH.gpu_of(aten.example(self.products[0]))
            steps = _planned_steps(self.text, types, strides, tuple(self._options.items()), gpu)
        except Error as error:
            return str(error)
        return None if steps <= 1 else "it would take a second kernel"

    def _size_source(self, size: Any) -> int | Node | tuple[Node, int] | None:
        """A number, a node that gives it, or an input and one of its axes."""
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return hint_of(size)
        for node in self._inputs:
            value = aten.example(node)
            for axis, other in enumerate(value.shape if aten.is_tensor(node) else [value]):
                if isinstance(other, torch.SymInt) and other.node.expr == size.node.expr:
                    return (node, axis) if aten.is_tensor(node) else node
        return None

    def replace(self) -> None:
        graph, last = self.products[0].graph, next(reversed(list(self.members)))
        delayed = self._users_before(last)
        with graph.inserting_before(last.next), aten.example(last).fake_mode, torch.no_grad():
            results = self._call()
            for index, node in enumerate(self.outputs):
                order, result = _memory_order(node), _add(graph, getitem, results, index)
                if order != sorted(order):
                    inverse = [order.index(axis) for axis in range(len(order))]
                    result = _add(graph, torch.ops.aten.permute.default, result, inverse)
                node.replace_all_uses_with(result)
        for node in delayed:
            result.append(node)
            result = node
        for node in reversed(list(self.members)):
            if not node.users:
                graph.erase_node(node)

    def _users_before(self, last: Node) -> list[Node]:
        """What stands among the members and needs their values, and so must move behind the operator."""
        found: dict[Node, None] = {}
        node = next(iter(self.members))
        while node is not last:
            is_replaced = node in self.members and not aten.is_view(node)
            if not is_replaced and any(
                source in found or source in self.members for source in node.all_input_nodes
            ):
                found[node] = None
            node = node.next
        return list(found)

    def _call(self) -> Node:
        graph = self.products[0].graph
        sizes: dict[Any, int] = {}

        def number(source: Any) -> Any:
            return source if isinstance(source, int) else [sizes.setdefault(source, len(sizes))]

        arguments = ["tensor" if aten.is_tensor(node) else number(node) for node in self._inputs]
        results = [
            (
                _stored_type(node).dtype,
                [number(self._size_source(aten.example(node).shape[axis])) for axis in _memory_order(node)],
            )
            for node in self.outputs
        ]
        return _add(
            graph,
            operator.RUN,
            operator.describe({"text": self.text, "options": self._options}, arguments, results),
            [node for node in self._inputs if aten.is_tensor(node)],
            [
                size if isinstance(size, Node) else _add(graph, torch.ops.aten.sym_size.int, *size)
                for size in sizes
            ],
        )


def _add(graph: Any, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*torch.fx.map_arg(args, aten.example))
    return node


def _memory_order(node: Node) -> list[int]:
    """The axes from the slowest to the fastest. Those of size 1 stay where they are."""
    shape, strides = aten.shape_of(node), [hint_of(stride) for stride in aten.example(node).stride()]
    moving = iter(
        sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
    )
    return [axis if size == 1 else next(moving) for axis, size in enumerate(shape)]


def _stored_type(node: Node) -> TensorType:
    kind = type_of(aten.example(node), hint_of)
    assert isinstance(kind, TensorType)
    return TensorType(kind.dtype, tuple(kind.shape[axis] for axis in _memory_order(node)))


@lru_cache(maxsize=256)  # The layers of a model are alike.
def _graph(text: str, types: Types) -> Graph:
    return Program.from_text(text, Options({})).graph(types)


@lru_cache(maxsize=256)
def _planned_steps(
    text: str, types: Types, strides: tuple[Shape, ...], options: tuple[tuple[str, Any], ...], gpu: int | None
) -> int:
    traced = _graph(text, types).specialization
    return _native.count_steps(traced, list(strides), Options(dict(options)).resolved, gpu)
