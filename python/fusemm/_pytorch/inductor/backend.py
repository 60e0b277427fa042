"""The back end of `torch.compile(model, backend="fusemm")`: Inductor, with its products taken out."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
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
from . import aten, comparisons, epilogues


@dataclass(frozen=True)
class Decision:
    """What became of one product, or of two that share a kernel."""

    product: str
    program: str | None  # In the text form. None if the product was left to Inductor.
    fused: tuple[str, ...]
    left: tuple[tuple[str, str], ...]  # The operations that come next, each with the reason.

    def __str__(self) -> str:
        head = f"{self.product}: " + (
            "not taken" if self.program is None else " ".join(self.fused) or "no epilogue"
        )
        return "\n".join([head, *(f"    left {name}: {reason}" for name, reason in self.left)])


def backend(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """`options` holds fusemm's, Inductor's, and "report": a function that is given each Decision."""
    given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    report = given.pop("report", None)
    if report is not None and not callable(report):
        raise InvalidArgument(f"report is {report!r}, but it must be a function, such as print")
    known = inductor_config.get_config_copy()
    ours = {key: given.pop(key) for key in list(given) if key not in known}
    _native.ResolvedOptions(ours)
    if ours.get("config") is not None:
        raise InvalidArgument(
            "config pins the choices of one product, so it cannot be given for a whole model"
        )
    patches = (list_mode_options(mode) if mode else {}) | given
    earlier = patches.get("post_grad_custom_pre_pass", inductor_config.post_grad_custom_pre_pass)
    patches["post_grad_custom_pre_pass"] = _Pass(ours, report, earlier)
    earlier = patches.get("joint_custom_post_pass", inductor_config.joint_custom_post_pass)
    patches["joint_custom_post_pass"] = _JointPass(earlier)
    original = copy.deepcopy(module.graph)  # Inductor rewrites the module's.
    return _keeping_tangents(
        compile_fx(module, inputs, config_patches=patches), GraphModule(module, original)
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

    def __init__(
        self, options: dict[str, Any], report: Callable[[Decision], object] | None, earlier: Any
    ) -> None:
        super().__init__(earlier)
        self._options, self._report = options, report
        self._allows_tf32 = _allows_tf32()

    def uuid(self) -> Any:
        """A graph from Inductor's cache never passes through here, so with a report there is no cache."""
        if self._report is not None or (sources := super().uuid()) is None:
            return None
        return sources + repr((sorted(self._options.items()), self._allows_tf32)).encode()

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        _split_into_slices(graph)
        comparisons.drop_widenings(graph)
        taken: set[Node] = set()
        for product in _nodes_of(graph, *aten.PRODUCTS, *aten.OTHER_PRODUCTS):
            if product in taken or not product.users:
                continue
            places = {node: place for place, node in enumerate(graph.nodes)}
            choice = epilogues.choose(product, places, self._options_for(product))
            if self._report is not None:
                self._report(_decision(product, choice))
            if choice.region is not None:
                taken.update(choice.region.products)
                choice.region.replace()
        comparisons.round_operands(graph)
        graph.lint()

    def _options_for(self, product: Node) -> dict[str, Any]:
        value = aten.example(product)
        is_tf32 = self._allows_tf32 and value.is_cuda and value.dtype == torch.float32
        return ({"precision": "tf32"} if is_tf32 else {}) | self._options


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _nodes_of(graph: Graph, *operators: Any) -> list[Node]:
    return [node for node in graph.nodes if aten.operator_of(node) in operators]


def _split_into_slices(graph: Graph) -> None:
    """Leaves one tensor for each node, as the search for epilogues needs."""
    for split in _nodes_of(graph, aten.aten.split, aten.aten.split_with_sizes):
        axis = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
        sizes = [piece.shape[axis] for piece in aten.example(split)]
        if any(isinstance(size, torch.SymInt) for size in sizes) or any(
            user.target is not getitem for user in split.users
        ):
            continue
        for user in list(split.users):
            start = sum(sizes[: user.args[1]])
            user.target = aten.aten.slice.Tensor
            user.args = (split.args[0], axis, start, start + sizes[user.args[1]])
        graph.erase_node(split)


def _decision(product: Node, choice: epilogues.Choice) -> Decision:
    region = choice.region
    if region is None:
        return Decision(_describe(product), None, (), ((aten.name_of(product), choice.reasons[product]),))
    fused = [node for node in region.members if node not in region.products and not aten.is_view(node)]
    following = (user for output in region.outputs for user in epilogues.users_of_value(output))
    left = {
        (aten.name_of(user), choice.reasons[user]): None
        for user in following
        if user not in region.members and user in choice.reasons and user.op != "output"
    }
    products = " and ".join(map(_describe, region.products))
    return Decision(products, region.text, tuple(map(aten.name_of, fused)), tuple(left))


def _describe(product: Node) -> str:
    operands = aten.product_operands(product)
    shapes = " @ ".join(str(list(aten.example(operand).shape)) for operand in operands)
    return f"{aten.name_of(product)} {str(aten.example(operands[0]).dtype).removeprefix('torch.')} {shapes}"
