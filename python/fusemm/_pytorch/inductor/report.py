"""What the back end tells of each product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from ..._libraries import LONG_NAMES
from .nodes import example, is_tensor, name_of
from .objections import passes_of
from .regions import Region
from .spelling import products_in


@dataclass(frozen=True)
class Decision:
    """What became of one product."""

    product: str
    program: str | None  # Its region, in the text form. None if the product was left to Inductor.
    fused: tuple[str, ...]  # The operations of that region from it to the next product.
    left: tuple[tuple[str, str], ...]  # The operations that come next, each with the reason.

    def __str__(self) -> str:
        head = f"{self.product}: " + (
            "not taken" if self.program is None else " ".join(self.fused) or "taken"
        )
        return "\n".join([head, *(f"    left {name}: {reason}" for name, reason in self.left)])


def not_taken(product: Node, reason: str) -> Decision:
    return Decision(_describe(product), None, (), ((name_of(product), reason),))


def taken(region: Region) -> Iterator[Decision]:
    """Before the region is replaced."""
    spellings, obstacles = region.speller.spellings, region.speller.obstacles
    for product in region.products:
        reached = {product: None}
        for node in region.members:
            if node not in region.products and not reached.keys().isdisjoint(node.all_input_nodes):
                reached[node] = None
        fused = [node for node in reached if node is not product and not spellings[node].is_view]
        following = (user for node in reached for user in _users_of_value(node, region))
        left = {(name_of(user), obstacles[user]): None for user in following if user in obstacles}
        yield Decision(_describe(product), region.text, tuple(map(name_of, fused)), tuple(left))
    for program, types in passes_of(region)[1:]:
        graph = program.graph(types)
        for name, left_type, right_type in products_in(graph):
            shapes = f"{list(left_type.shape)} @ {list(right_type.shape)}"
            described = f"backward {name} {LONG_NAMES[left_type.dtype]} {shapes}"
            yield Decision(described, graph.specialization.text, (), ())


def _users_of_value(node: Node, region: Region) -> Iterator[Node]:
    for user in node.users:
        spelling = region.speller.spellings.get(user)
        if user not in region.members:
            yield from _users_of_value(user, region) if spelling and spelling.is_view else (user,)


def _describe(product: Node) -> str:
    name, tensors = name_of(product), [example(arg) for arg in product.args if is_tensor(arg)]
    tensors = tensors or [example(source) for source in product.all_input_nodes if is_tensor(source)]
    operands = tensors[1:3] if name.startswith(("add", "badd")) else tensors[:2]
    shapes = [list(operand.shape) for operand in operands]
    if name == "linear":
        shapes[1].reverse()
    return f"{name} {str(operands[0].dtype).removeprefix('torch.')} {' @ '.join(map(str, shapes))}"
