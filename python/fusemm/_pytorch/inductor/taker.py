"""Takes regions out of graphs.

They are taken from Dynamo's graph, so that fusemm differentiates them and chooses what they save. Products
that show only later, as under a checkpoint or a tensor subclass, are taken from the graphs of Inductor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import aten, calls, counters, cuts, ranges, report, tail
from .nodes import operator_of, tensors_of
from .objections import objection_to
from .regions import Region
from .spelling import Speller


class Taker:
    def __init__(self, options: dict[str, Any], tell: Callable[[report.Decision], object] | None) -> None:
        self.options, self.tell, self.allows_tf32 = options, tell, _allows_tf32()

    def take_calls(self, module: GraphModule) -> Callable[..., Any] | None:
        """From Dynamo's graph. Gives what must run after the graph, as tail.split_off does."""
        if not calls.can_be_read(module.graph):
            return None
        ranges.use_ranges(module.graph)
        speller = calls.CallSpeller(module.graph, self.options)
        taken = self._take(speller)
        is_split = taken and tail.has_a_loss_among_results(taken[-1][0])
        finish = tail.split_off(module, taken[-1][1], speller) if is_split else None
        counters.advance_together(module.graph)
        module.graph.lint()
        module.recompile()
        return finish

    def take_operators(self, graph: Graph) -> None:
        """From one of Inductor's graphs. No later pass takes products, so those left are reported."""
        if not any(operator_of(node) in aten.PRODUCTS for node in graph.nodes):
            return
        speller = aten.AtenSpeller(graph)
        self._take(speller)
        for node in graph.nodes:
            if self.tell is not None and operator_of(node) in aten.PRODUCTS and node.users:
                self.tell(report.not_taken(node, speller.obstacles[node]))

    def _take(self, speller: Speller) -> list[tuple[Region, Node]]:
        """Replaces the regions that are worth it. The others' products get an obstacle."""
        speller.run()
        regions = []
        for members in cuts.cut(speller, takes_shared=bool(self.options.get("batch_invariant"))):
            region = Region(members, speller, self._options_for(members[0]))
            if (objection := objection_to(region)) is None:
                regions.append(region)
            else:
                speller.obstacles |= dict.fromkeys(region.products, objection)
        if self.tell is not None:
            for decision in (decision for region in regions for decision in report.taken(region)):
                self.tell(decision)
        # From the last, since a region names the nodes that earlier ones replace.
        return [(region, region.replace()) for region in reversed(regions)][::-1]

    def _options_for(self, node: Node) -> dict[str, Any]:
        precision = {"precision": "tf32"} if self.allows_tf32 and tensors_of(node)[0].is_cuda else {}
        return {"rounds_intermediates": True} | precision | self.options


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
