"""Runs a graph's last region after the compiled code, if it gives a loss and other results beside it.

A compiled backward pass gets a gradient for every result, and that of unused logits is zeros of their size.
Our own node of autograd's graph is told that there is none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .nodes import example, name_of
from .regions import Region
from .spelling import Expression, Speller, Spelling

_VIEW = Spelling(Expression(), is_view=True)


def has_a_loss_among_results(region: Region) -> bool:
    ranks = [example(output).dim() for output in region.outputs if example(output).requires_grad]
    return region.has_gradient and 0 in ranks and max(ranks) > 0


def split_off(module: GraphModule, start: Node, speller: Speller) -> Callable[..., Any] | None:
    """Takes `start` and what follows from it out of the graph, if all that follows are views.

    The result is a function of the graph's arguments and then of its new results, and gives the old ones.
    """
    graph, output = module.graph, module.graph.output_node()
    tail = {start: None}
    node = start.next
    while node is not output:
        if name_of(node) == "_set_grad_enabled":
            return None
        if not tail.keys().isdisjoint(node.all_input_nodes):
            tail[node] = None
        node = node.next
    # A node that the speller has not seen was added by the region, and may move.
    if any(node in speller.obstacles or not speller.spellings.get(node, _VIEW).is_view for node in tail):
        return None

    arguments = graph.find_nodes(op="placeholder")
    needed = {
        source: None for node in (*tail, output) for source in node.all_input_nodes if source not in tail
    }
    passed = [node for node in needed if node.op != "placeholder"]
    rest = Graph()
    copies = {node: rest.placeholder(f"input{index}") for index, node in enumerate((*arguments, *passed))}
    for node in (*tail, output):
        copies[node] = rest.node_copy(node, copies.__getitem__)
    output.args = (tuple(passed),)
    for node in reversed(tail):
        graph.erase_node(node)
    return GraphModule(torch.nn.Module(), rest).forward  # type: ignore[no-any-return]
