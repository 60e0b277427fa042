"""What the back end tells of each product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any

from torch.fx import Node

from ..._libraries import LONG_NAMES
from .nodes import is_tensor, is_tuple, name_of
from .objections import programs_of
from .regions import Region
from .spelling import QuantizedOperand, example_of, products_in


@dataclass(frozen=True)
class Decision:
    """What became of one product."""

    product: str
    program: str | None  # Its region, in the text form. None if the product was left to Inductor.
    fused: tuple[str, ...]  # The region's operations that follow from it with no other product between.
    left: tuple[tuple[str, str], ...]  # The operations that come next, each with the reason.

    def __str__(self) -> str:
        head = f"{self.product}: " + (
            "not taken" if self.program is None else " ".join(self.fused) or "taken"
        )
        return "\n".join([head, *(f"    left {name}: {reason}" for name, reason in self.left)])


def not_taken(product: Node, reason: str) -> Decision:
    return Decision(_describe(product, list(product.args)), None, (), ((name_of(product), reason),))


def taken(region: Region) -> Iterator[Decision]:
    """Before the region is replaced."""
    spellings, obstacles = region.speller.spellings, region.speller.obstacles
    for product in region.products:
        reached = {product: None}
        for node in region.members:
            if node not in region.products and not reached.keys().isdisjoint(node.all_input_nodes):
                reached[node] = None
        fused = [node for node in reached if node is not product and _computes(node, region)]
        following = (user for node in reached for user in _users_of_value(node, region))
        left = {(name_of(user), obstacles[user]): None for user in following if user in obstacles}
        yield Decision(
            _describe(product, spellings[product].expression.operands),
            region.text,
            tuple(map(name_of, fused)),
            tuple(left),
        )
    for program, types in programs_of(region)[1:]:
        graph = program.graph(types)
        text = graph.specialization.text
        for name, left_type, right_type in products_in(graph):
            shapes = f"{list(left_type.shape)} @ {list(right_type.shape)}"
            described = f"backward {name} {LONG_NAMES[left_type.dtype]} {shapes}"
            yield Decision(described, text, (), ())


def _computes(node: Node, region: Region) -> bool:
    return not region.speller.spellings[node].is_view and node.target is not getitem


def _users_of_value(node: Node, region: Region) -> Iterator[Node]:
    for user in node.users:
        spelling = region.speller.spellings.get(user)
        if user not in region.members:
            yield from _users_of_value(user, region) if spelling and spelling.is_view else (user,)


def _describe(product: Node, operands: list[Any]) -> str:
    name = "linear" if is_tuple(product) else name_of(product)  # A quantized layer's call gives a tuple.
    tensors = [example_of(x) for x in operands if is_tensor(x) or isinstance(x, QuantizedOperand)]
    tensors = tensors[1:3] if name.startswith(("add", "badd")) else tensors[:2]
    shapes = [list(tensor.shape) for tensor in tensors]
    if name == "linear" and str(shapes[1][-1]) == str(shapes[0][-1]):
        shapes[1].reverse()
    return f"{name} {str(tensors[0].dtype).removeprefix('torch.')} {' @ '.join(map(str, shapes))}"
