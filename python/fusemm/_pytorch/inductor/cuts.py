"""Cuts a graph into regions: all that the language can do between the nodes that it cannot.

A node that has a spelling waits until one that has none needs it. If a product is among those that are
needed, all the waiting products become one region, with what leads to them and what follows from them. How
that is cut into kernels is for the planner.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from .nodes import bytes_of, is_tuple, name_of, tensors_of
from .spelling import Speller

# In one region. Each makes planning take longer, and a fusion spans only a few.
_MOST_PRODUCTS = 32


def cut(speller: Speller, takes_shared: bool) -> list[list[Node]]:
    """Reorders the graph so that each region's nodes are neighbours, and gives those.

    Unless it `takes_shared`, Inductor makes what leads to the products if anything else needs it too.
    """
    cutter = _Cutter(speller, takes_shared)
    for node in speller.graph.nodes:
        cutter.visit(node)
    if cutter.regions:
        for earlier, later in zip(cutter.order, cutter.order[1:], strict=False):
            earlier.append(later)
    return cutter.regions


class _Cutter:
    def __init__(self, speller: Speller, takes_shared: bool) -> None:
        self._speller, self._spellings, self._takes_shared = speller, speller.spellings, takes_shared
        self.order: list[Node] = []
        self.regions: list[list[Node]] = []
        self._waiting: dict[Node, set[Node]] = {}  # In order, each with the nodes that must come before it.
        # By storage: the last node that may have written it, and those that have read it since.
        self._writers: dict[int, Node] = {}
        self._readers: dict[int, list[Node]] = defaultdict(list)

    def visit(self, node: Node) -> None:
        before, spelling = self._predecessors(node), self._spellings.get(node)
        if spelling is None:
            is_fence = node.op == "output" or self._speller.is_fence(node)
            self._release(self._waiting if is_fence else before)
            self.order.append(node)
            return
        # What is updated is read from its memory. RoPE's tables are stored, since many products read them.
        self._release(x for x in before if x in self._waiting and self._spellings[x].updated is not None)
        if spelling.is_product and not spelling.is_outer:
            products = self._products(self._waiting)
            if len(products) == _MOST_PRODUCTS or all(self._spellings[x].is_outer for x in products):
                self._release(products)
        self._waiting[node] = before

    def _predecessors(self, node: Node) -> set[Node]:
        """A node without a spelling may write to any of its operands."""
        before, spelling = set(node.all_input_nodes), self._spellings.get(node)
        for storage in self._speller.memory_of(node):
            before.update([self._writers[storage]] if storage in self._writers else [])
            if spelling is None or storage in spelling.overwritten:
                before.update(self._readers.pop(storage, ()))
                self._writers[storage] = node
            else:
                self._readers[storage].append(node)
        return before

    def _products(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if self._spellings[node].is_product]

    def _with_ancestors(self, nodes: Iterable[Node]) -> list[Node]:
        """The waiting nodes among these and their ancestors, in order."""
        found = set(nodes)
        for node in reversed(self._waiting):
            if node in found:
                found |= self._waiting[node]
        return [node for node in self._waiting if node in found]

    def _release(self, needed: Iterable[Node]) -> None:
        needed = list(needed)
        while products := self._products(self._with_ancestors(needed)):
            self._release_region(tensors_of(products[0])[0].device)
        self._place(self._with_ancestors(needed))

    def _place(self, nodes: list[Node]) -> None:
        for node in nodes:
            del self._waiting[node]
        self.order += nodes
        # No region could take a tuple as an operand.
        items = [user for node in nodes if is_tuple(node) for user in node.users if user in self._waiting]
        if items:
            self._place(items)

    def _release_region(self, device: object) -> None:
        late: set[Node] = set()  # The products, and what follows from them.
        for node, before in self._waiting.items():
            if (self._spellings[node].is_product and tensors_of(node)[0].device == device) or before & late:
                late.add(node)
        wanted: set[Node] = set()
        for node in reversed(self._waiting):
            if node in wanted or (node in late and not self._is_better_later(node)):
                wanted |= {node, *self._waiting[node]}
        early = [node for node in self._waiting if node in wanted and node not in late]
        self._place(self._with_ancestors(node for node in early if self._is_for_inductor(node, wanted)))
        members = [node for node in self._waiting if node in wanted]
        self.regions.append(members)
        self._place(members)

    def _is_better_later(self, node: Node) -> bool:
        """Whether to leave it out unless the region needs it: a view, or a widening, broadcast or gather."""
        spelling = self._spellings[node]
        if spelling.is_product or spelling.updated is not None:
            return False
        if spelling.is_view:
            return True
        is_result = any(user.op == "output" for user in node.users)
        return not is_result and bytes_of(node) > sum(map(bytes_of, node.all_input_nodes))

    def _is_for_inductor(self, node: Node, members: set[Node]) -> bool:
        """Whether a node that leads to the products is left out of their region."""
        spelling = self._spellings[node]
        if spelling.is_view or name_of(node) == "embedding":  # The norm after it reads its rows anyway.
            return False
        is_shared = self._speller.is_used_outside(node, members)
        return spelling.updated is not None or (is_shared and (is_tuple(node) or not self._takes_shared))
