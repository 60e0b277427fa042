"""Advances the token counters of all layers' caches in one kernel, and not in one for each."""

from __future__ import annotations

from itertools import groupby

import torch
from torch.fx import Graph, Node

from .nodes import example, is_input, is_tensor, storages_of


def advance_together(graph: Graph) -> None:
    for step, run in groupby(list(graph.nodes), _step_of):
        nodes = list(run)
        counters = [node.args[0] for node in nodes] if step is not None else []
        if len(counters) > 1 and len(set().union(*map(storages_of, counters))) == len(counters):
            with graph.inserting_before(nodes[0]):
                graph.call_function(torch._foreach_add_, (counters, step))
            for node in nodes:
                graph.erase_node(node)


def _step_of(node: Node) -> int | None:
    if (node.op, node.target, len(node.args)) != ("call_method", "add_", 2) or node.users or node.kwargs:
        return None
    counter, step = node.args
    is_counter = is_tensor(counter) and is_input(counter) and example(counter).dtype == torch.int64
    return step if is_counter and type(step) is int else None
