"""The back end of `torch.compile(model, backend="fusemm")`: Inductor, with whole layers taken out."""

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
from torch.fx import Graph, GraphModule

from ... import _native
from ..._native import InvalidArgument
from .. import dispatch  # noqa: F401  (It has the operator's kernel.)
from . import comparisons, launches  # noqa: F401  (launches registers itself.)
from .taker import Taker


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
    taker = Taker(ours, tell)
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
    if finish is None:
        return compiled
    return functools.wraps(compiled)(lambda *args: finish(*args, *compiled(*args)))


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
    """Inductor has one slot for each kind of pass. This takes it, and first runs what the user put there."""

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

    def __init__(self, taker: Taker, earlier: Any) -> None:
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
        self._taker.take_operators(graph)
        comparisons.round_operands(graph)
        graph.lint()
