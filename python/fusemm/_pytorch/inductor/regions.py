"""Neighbouring nodes of a graph as one program, and their replacement by its operator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from ..._kinds import name_of_dtype
from ..._program import Options, Program
from .. import operator, seeds
from .nodes import HALVES, add_call, example, memory_order, tensors_of
from .spelling import SEED, Expression, QuantizedOperand, Speller, call, example_of


class Region:
    """Its views stay in the graph for the nodes outside that use them, so that all aliases are as before.

    Results are row-major, so they cross the border with their axes in the order of their memory. So do the
    inputs that get a gradient.
    """

    def __init__(self, members: Sequence[Node], speller: Speller, options: dict[str, Any]) -> None:
        self.members, self.speller, self.options = dict.fromkeys(members), speller, options
        spellings = speller.spellings
        self.products = [node for node in members if spellings[node].is_product]
        self.updates = {node: target for node in members if (target := spellings[node].updated) is not None}
        self.outputs = [
            node
            for node in members
            if not spellings[node].is_view
            and node not in self.updates
            and speller.is_used_outside(node, self.members)
        ]
        self.has_gradient = speller.is_before_autograd and any(example(x).requires_grad for x in self.outputs)
        self._some_tensor = tensors_of(members[0])[0]
        self.device = self._some_tensor.device

        self._inputs: dict[Any, Any] = {}  # By what tells them apart: nodes, sizes and SEED.
        self._names: dict[Any, str] = {node: f"t{index}" for index, node in enumerate(members)}
        lines = [f"{self._names[node]} = {self._definition(node).text(self._name)}" for node in members]
        results = [_permuted(node, memory_order(example(node))) for node in self.outputs]
        results += [call("update", target, node) for node, target in self.updates.items()]
        lines.append("return " + ", ".join(result.text(self._name) for result in results))
        self.inputs = list(self._inputs.values())
        self.text = "\n".join(["; ".join(f"a{index}" for index in range(len(self.inputs))), *lines])

    def _definition(self, node: Node) -> Expression:
        """A value that is stored is used as it is stored, since a backward pass may start from that."""
        expression = self.speller.spellings[node].expression
        is_reused = node in self.outputs and any(user in self.members for user in node.users)
        is_rounded = is_reused and example(node).dtype in HALVES
        return call("cast", expression, example(node).dtype) if is_rounded else expression

    def _name(self, operand: Any) -> str:
        key = operand.node.expr if isinstance(operand, torch.SymInt) else operand
        if key not in self._names:
            name = Expression([f"a{len(self._inputs)}"])
            self._names[key] = _permuted(name, _inverse(self._order_of(operand))).text(self._name)
            self._inputs[key] = operand
        return self._names[key]

    def _order_of(self, operand: Any) -> list[int]:
        return memory_order(example(operand)) if self._gets_gradient(operand) else []

    def _gets_gradient(self, operand: Any) -> bool:
        return self.has_gradient and isinstance(operand, Node) and example(operand).requires_grad

    @property
    def program(self) -> Program:
        updated = tuple(self.inputs.index(target) for target in self.updates.values())
        return _program(self.text, tuple(self.options.items()), updated)

    @property
    def wanted(self) -> tuple[bool, ...]:
        return tuple(map(self._gets_gradient, self.inputs))

    def examples(self) -> list[Any]:
        """Of the operands, as they cross the border."""

        def crossing(operand: Any) -> Any:
            if operand is SEED:
                return self._some_tensor.new_empty((), dtype=torch.int64)
            value = example_of(operand)
            return value.permute(order) if (order := self._order_of(operand)) != sorted(order) else value

        with self._some_tensor.fake_mode, torch.no_grad():
            return list(map(crossing, self.inputs))

    def replace(self) -> Node:
        """Gives the operator's node."""
        graph = self.speller.graph
        with graph.inserting_before(next(iter(self.members))), self._some_tensor.fake_mode:
            results = self._call()
            for index, node in enumerate(self.outputs):
                result = add_call(graph, getitem, results, index)
                result = self._across(result, _inverse(memory_order(example(node))), node)
                node.replace_all_uses_with(result)
        for node, target in self.updates.items():
            node.replace_all_uses_with(target)
        for node in reversed(self.members):
            if not node.users:
                graph.erase_node(node)
        return results

    def _across(self, tensor: Node, order: list[int], original: Node) -> Node:
        """A tensor as it enters or leaves: a copy if it is overwritten, as the backward pass may keep it."""
        graph = self.speller.graph
        if order != sorted(order):
            tensor = add_call(graph, torch.ops.aten.permute.default, tensor, order)
        if self.updates and example(original).requires_grad and original not in self.members:
            return add_call(graph, torch.ops.aten.detach.default, tensor)  # Such a region has no gradient.
        is_overwritten = self.has_gradient and self.speller.is_overwritten(original)
        return add_call(graph, torch.ops.aten.clone.default, tensor) if is_overwritten else tensor

    def _call(self) -> Node:
        graph, updated = self.speller.graph, list(self.updates.values())
        tensors: list[Node] = []
        sizes: dict[Any, Node] = {}

        def number(size: Any) -> Any:
            if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
                return int(size)
            if size.node.expr not in sizes:
                sizes[size.node.expr] = self.speller.sizes.make(size)
            return [list(sizes).index(size.node.expr)]

        def argument(operand: Any) -> Any:
            if isinstance(operand, torch.SymInt):
                return number(operand)
            if isinstance(operand, QuantizedOperand):
                tensors.append(operand.buffer)
                return {operator.QUANTIZED: operand.form}
            if operand is SEED:
                tensors.append(add_call(graph, torch.randint, seeds.COUNT, (), device=self.device))
            elif operand not in updated:
                tensors.append(self._across(operand, self._order_of(operand), operand))
            return operator.UPDATED if operand in updated else operator.TENSOR

        arguments = list(map(argument, self.inputs))
        results = [
            (name_of_dtype(result.dtype), [number(result.shape[axis]) for axis in memory_order(result)])
            for result in map(example, self.outputs)
        ]
        description = operator.describe(
            {"text": self.text, "options": self.options, "new": True}, arguments, results
        )
        if not self.speller.is_before_autograd:
            return add_call(graph, operator.RUN, description, tensors, list(sizes.values()))
        in_order = [operand for operand in self.inputs if isinstance(operand, Node) and operand in updated]
        node = graph.call_function(operator.REGION, (description, tensors, in_order, list(sizes.values())))
        node.meta["val"] = [example(output).permute(memory_order(example(output))) for output in self.outputs]
        return node


def _permuted(value: Any, order: list[int]) -> Expression:
    if order == sorted(order):
        return value if isinstance(value, Expression) else Expression([value])
    return call("permute", value, order)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@lru_cache(maxsize=256)  # The layers of a model are alike.
def _program(text: str, options: tuple[tuple[str, Any], ...], updated: tuple[int, ...]) -> Program:
    return Program.from_text(text, Options(dict(options)), updated, has_new_results=True)
