"""The back end of `torch.compile(model, backend="fusemm")`: Inductor, with the regions around products taken out.

Regions are taken from Dynamo's graph, so that fusemm differentiates them and chooses what they save. Products
that only show later, as under a checkpoint or a tensor subclass, are taken from the graphs that Inductor gets.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node

from ... import _native
from ..._native import InvalidArgument
from .. import dispatch  # noqa: F401  (It has the operator's kernel.)
from . import aten, calls, comparisons, counters, cuts, launches, ranges, report, tail  # noqa: F401  (launches registers itself.)
from .nodes import operator_of, tensors_of
from .objections import objection_to
from .regions import Region
from .report import Decision
from .spelling import Speller

Report = Callable[[Decision], object]


def backend(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """`options` holds fusemm's, Inductor's, and "report": a function that is given each Decision."""
    given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    tell = given.pop("report", None)
    if tell is not None and not callable(tell):
        raise InvalidArgument(f"report is {tell!r}, but it must be a function, such as print")
    known = inductor_config.get_config_copy()
    ours = {key: given.pop(key) for key in list(given) if key not in known}
    _native.ResolvedOptions(ours)
    if ours.get("config") is not None:
        raise InvalidArgument(
            "config pins the choices of one product, so it cannot be given for a whole model"
        )
    patches = (list_mode_options(mode) if mode else {}) | given
    earlier = patches.get("post_grad_custom_pre_pass", inductor_config.post_grad_custom_pre_pass)
    taker = _Taker(ours, tell)
    patches["post_grad_custom_pre_pass"] = _Pass(taker, earlier)
    earlier = patches.get("joint_custom_post_pass", inductor_config.joint_custom_post_pass)
    patches["joint_custom_post_pass"] = _JointPass(earlier)
    original = GraphModule(module, copy.deepcopy(module.graph))
    with inductor_config.patch(patches):
        finish = taker.take_calls(module)
    return _keeping_tangents(
        _followed_by(compile_fx(module, inputs, config_patches=patches), finish), original
    )


def _followed_by(compiled: Callable[..., Any], finish: Callable[..., Any] | None) -> Callable[..., Any]:
    return (
        compiled
        if finish is None
        else functools.wraps(compiled)(lambda *args: finish(*args, *compiled(*args)))
    )


def _keeping_tangents(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled kernels would drop a forward-mode gradient, so a call that has one runs uncompiled."""

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        tensors = (
            (arg for arg in args if isinstance(arg, torch.Tensor)) if forward_ad._current_level >= 0 else ()
        )
        has_tangent = any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
        return (plain if has_tangent else compiled)(*args)

    return run


class _ChainedPass(CustomGraphPass):  # type: ignore[misc]
    """Takes the place of the user's own passes, and runs them first."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __deepcopy__(self, memo: object) -> _ChainedPass:
        """Inductor copies its settings, and a copy of the report would tell no one."""
        return self

    def uuid(self) -> Any:
        sources = tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))
        return None if self._earlier else get_hash_for_files(sources, _native.VERSION)

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)


class _JointPass(_ChainedPass):
    """Runs before a graph is cut into its forward and backward passes."""

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        comparisons.save_searched_values(graph)


class _Pass(_ChainedPass):
    """Runs on each forward and backward graph, once it is functional and before products are rewritten."""

    def __init__(self, taker: _Taker, earlier: Any) -> None:
        super().__init__(earlier)
        self._taker = taker

    def uuid(self) -> Any:
        """A graph from Inductor's cache never passes through here, so with a report there is no cache."""
        if self._taker.tell is not None or (sources := super().uuid()) is None:
            return None
        return sources + repr((sorted(self._taker.options.items()), self._taker.allows_tf32)).encode()

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        comparisons.drop_widenings(graph)
        if any(operator_of(node) in aten.PRODUCTS for node in graph.nodes):
            self._taker.take_operators(graph)
        comparisons.round_operands(graph)
        graph.lint()


class _Taker:
    def __init__(self, options: dict[str, Any], tell: Report | None) -> None:
        self.options, self.tell, self.allows_tf32 = options, tell, _allows_tf32()

    def take_calls(self, module: GraphModule) -> Callable[..., Any] | None:
        """From Dynamo's graph. Gives what must run after the graph, as tail.split_off does."""
        if not calls.can_be_read(module.graph):
            return None
        ranges.use_ranges(module.graph)
        speller = calls.CallSpeller(module.graph)
        taken = self._take(speller)
        is_split = taken and tail.has_a_loss_among_results(taken[-1][0])
        finish = tail.split_off(module, taken[-1][1], speller) if is_split else None
        counters.advance_together(module.graph)
        module.graph.lint()
        module.recompile()
        return finish

    def take_operators(self, graph: Graph) -> None:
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
