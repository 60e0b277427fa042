"""Chooses which nodes of Inductor's graph run with a product.

All that the language can do with the product is a candidate. Of the candidates it takes the set that moves
the fewest bytes, Inductor's kernels included, and then gives up parts until the device's planner makes one
step of the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import networkx
from torch.fx import Node

from . import aten
from .regions import Region


@dataclass
class Choice:
    region: Region | None
    reasons: dict[Node, str]  # Why each of these nodes was left.


def choose(product: Node, places: Mapping[Node, int], options: dict[str, Any]) -> Choice:
    """`places` numbers the graph's nodes in order."""
    banned: dict[Node, str] = {}
    if reason := aten.obstacle(product):
        return Choice(None, {product: reason})
    products = _with_partner(product)
    while True:
        candidates, reasons = _grow(products, banned)
        members = _cheapest(products, candidates)
        if len(products) > 1 and not _meet(products, members):
            products = [product]
            continue
        region = Region(products, _with_side_arithmetic(members, places), options)
        if region.objection() is not None:
            region = Region(products, members, options)
        if (objection := region.objection()) is None:
            cheaper = "Inductor's next kernel does it with less memory traffic"
            return Choice(region, dict.fromkeys(candidates, cheaper) | reasons)
        epilogue = [node for node in members if node not in products and not aten.is_view(node)]
        if not epilogue:
            return Choice(None, {product: objection})
        suspects = [node for node in epilogue if not _is_plain(node, members)] or epilogue
        banned[suspects[-1]] = objection


def _grow(products: list[Node], banned: Mapping[Node, str]) -> tuple[dict[Node, None], dict[Node, str]]:
    """The candidates in order, and why the nodes around them are none."""
    members: dict[Node, None] = {}
    reasons: dict[Node, str] = {}
    later: set[Node] = set()  # They need a candidate's value, so they run after the kernel.
    reduced: set[Node] = set()
    unvisited = set(products)
    node = products[0]
    # No node may move past one that writes to a tensor.
    while unvisited and not _mutates(node):
        unvisited.discard(node)
        inside = [source for source in node.all_input_nodes if source in members]
        waits = not later.isdisjoint(node.all_input_nodes)
        if node in products and not (inside or waits):
            members[node] = None
        elif inside:
            reason = banned.get(node) or _objection(node, inside, reduced)
            if reason is None and waits:
                reason = "another of its operands comes from a later kernel"
            if reason is None:
                members[node] = None
            else:
                reasons[node] = reason
        if node in members:
            unvisited.update(user for user in node.users if user.op != "output")
            reduced.update([node] if aten.is_reduction(node) or reduced.issuperset(inside or [node]) else [])
        elif inside or waits:
            later.add(node)
        node = node.next
    return members, reasons


def _mutates(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _objection(node: Node, inside: list[Node], reduced: set[Node]) -> str | None:
    if aten.operator_of(node) in aten.PRODUCTS:
        return "it is another product"
    if reason := aten.obstacle(node):
        return reason
    unreduced = (source for source in inside if source not in reduced)
    if aten.is_pointwise(node) and any(_broadcasts(node, source) for source in unreduced):
        return "it broadcasts the product"
    return None


def _with_partner(product: Node) -> list[Node]:
    """With another product that shares its left operand and its epilogue, as in a gated layer."""
    left, right = aten.product_operands(product)
    for user in users_of_value(aten.base_of(left)):
        if user is product or user.target is not product.target or aten.obstacle(user):
            continue
        its_left, its_right = aten.product_operands(user)
        if _same_view(left, its_left) and aten.shape_of(right) == aten.shape_of(its_right):
            pair = sorted([product, user])
            if _meet(pair, _grow(pair, {})[0]):
                return pair
    return [product]


def _same_view(a: Node, b: Node) -> bool:
    if a is b:
        return True
    return (
        aten.is_view(a)
        and (a.target, a.args[1:]) == (b.target, b.args[1:])
        and _same_view(a.args[0], b.args[0])
    )


def _meet(products: list[Node], members: Mapping[Node, None]) -> bool:
    origins: dict[Node, set[Node]] = {}
    for node in members:
        inherited = (origins.get(source, ()) for source in node.all_input_nodes)
        origins[node] = {node} if node in products else set().union(*inherited)
    return any(len(found) > 1 for found in origins.values())


def users_of_value(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from users_of_value(user) if aten.is_view(user) else (user,)


def _cheapest(products: list[Node], candidates: Mapping[Node, None]) -> dict[Node, None]:
    """A minimum cut, and among equal ones that with the largest epilogue.

    A value that a kernel of Inductor's goes on with is written and read. One that must be in memory anyway
    costs only the reading. So f32 intermediates stay in registers, and a norm starts from the narrow tensor.
    """
    flow = networkx.DiGraph()
    flow.add_edges_from(("product", (product, "made")) for product in products)
    flow.add_node("inductor")
    for node in candidates:
        if aten.is_view(node):
            continue
        users = [user for user in users_of_value(node) if not _is_size(user)]
        passes = 1 if any(user not in candidates and aten.needs_memory(user) for user in users) else 2
        size = aten.elements(node) * aten.example(node).element_size()
        flow.add_edge((node, "made"), (node, "used"), capacity=passes * size)
        for user in users:
            if user in candidates:
                flow.add_edges_from([((node, "used"), (user, "made")), ((user, "made"), (node, "made"))])
            elif not aten.needs_memory(user):
                flow.add_edge((node, "used"), "inductor")
    ours = networkx.minimum_cut(flow, "product", "inductor")[1][0]

    members: dict[Node, None] = {}
    for node in reversed(list(candidates)):
        if not members.keys().isdisjoint(node.users) if aten.is_view(node) else (node, "made") in ours:
            members[node] = None
    return dict.fromkeys(reversed(members))


def _is_size(node: Node) -> bool:
    return aten.operator_of(node) in (aten.aten.sym_size, aten.aten.sym_numel, aten.aten.sym_stride)


def _with_side_arithmetic(members: Mapping[Node, None], places: Mapping[Node, int]) -> dict[Node, None]:
    """Adds what Inductor would compute and store for this epilogue alone, such as an activation's slope."""
    taken = dict(members)
    pending = [node for node in members if aten.is_pointwise(node)]
    while pending:
        user = pending.pop()
        for source in user.all_input_nodes:
            if source in taken or not aten.is_pointwise(source) or aten.obstacle(source):
                continue
            is_private = all(other in taken and aten.is_pointwise(other) for other in source.users)
            is_conversion = aten.operator_of(source) is aten.prims.convert_element_type
            if is_private and (is_conversion or aten.elements(source) == aten.elements(user)):
                taken[source] = None
                pending.append(source)
    return dict.fromkeys(sorted(taken, key=places.__getitem__))


def _is_plain(node: Node, members: Mapping[Node, None]) -> bool:
    """Arithmetic on elements where they are, which never costs a step."""
    inside = [source for source in node.all_input_nodes if source in members]
    return aten.is_pointwise(node) and all(
        aten.is_pointwise(source) and not _broadcasts(node, source) for source in inside
    )


def _broadcasts(node: Node, source: Node) -> bool:
    return aten.elements(node) > max(aten.stored_elements(source), 1)
