"""Nodes for symbolic sizes, made from the graph's inputs alone, so that no size waits for a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import example, is_input, is_tensor


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[Any, tuple[Node, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            sizes = enumerate(example(node).shape) if is_tensor(node) else [(None, example(node))]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt) and size.node.hint is not None:
                    self._sources.setdefault(size.node.expr, (node, axis))

    def can_make(self, size: Any) -> bool:
        return not isinstance(size, torch.SymInt) or size.node.expr.free_symbols <= self._sources.keys()

    def replace_queries(self) -> None:
        """Replaces each node that asks a computed tensor for a size."""
        for node in list(self._graph.nodes):
            size = example(node)
            asks = any(is_tensor(source) and not is_input(source) for source in node.all_input_nodes)
            if (
                asks
                and isinstance(size, torch.SymInt)
                and size.node.expr.free_symbols
                and self.can_make(size)
            ):
                with self._graph.inserting_before(node):
                    node.replace_all_uses_with(self.make(size))
                self._graph.erase_node(node)

    def make(self, size: Any) -> Node:
        """At the graph's insertion point."""
        tracer, start = GraphAppendingTracer(self._graph), set(self._graph.nodes)

        def source(node: Node, axis: int | None) -> Proxy:
            found = (
                node if axis is None else self._graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
            )
            return Proxy(found, tracer)

        symbols = {symbol: source(*self._sources[symbol]) for symbol in size.node.expr.free_symbols}
        made: Node = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
        for node in self._graph.nodes:
            if node not in start:
                node.meta["val"] = node.target(*torch.fx.map_arg(node.args, example))
        return made
