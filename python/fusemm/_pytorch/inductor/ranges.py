"""Drops masks that no index can set, such as those with which transformers guards its experts.

They would make a product store its gathered rows first.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from ..._native import Unsupported
from .calls import plain_name
from .nodes import example, is_tensor, storages_of


def drop_idle_masks(graph: Graph) -> None:
    greatest: dict[
        int, int
    ] = {}  # By storage, a bound on its integers. That of a mask which is never set is 0.

    def bound_of(value: Any) -> int | None:
        return greatest.get(min(storages_of(value), default=0)) if is_tensor(value) else None

    for node in list(graph.nodes):
        try:
            name, is_in_place = plain_name(node) if node.op.startswith("call_") else ("", False)
        except Unsupported:
            name, is_in_place = "", True
        first, second = (*node.args, None, None)[:2]
        limit, mask = bound_of(first), bound_of(second)
        is_idle_clamp = name == "clamp" and len(node.args) == 1 and _is_at_least(node.kwargs, limit)
        if is_idle_clamp or (name == "masked_fill" and mask == 0 and _keeps_its_value(node)):
            _drop(node, is_in_place)
        elif is_in_place or "out" in node.kwargs or name == "setitem":
            for source in node.all_input_nodes[: 1 if name == "setitem" else None]:
                for storage in storages_of(source):
                    greatest.pop(storage, None)
        elif name == "ge" and limit is not None and type(second) is int and second > limit:
            greatest.update(dict.fromkeys(storages_of(node), 0))
        elif name == "topk" and type(count := _searched_size(node)) is int:
            greatest[example(node)[1].untyped_storage()._cdata] = count - 1
        elif name == "sort" and limit is not None:
            greatest[example(node)[0].untyped_storage()._cdata] = limit
        elif name in ("reshape", "flatten", "contiguous") and limit is not None:
            greatest.update(dict.fromkeys(storages_of(node), limit))


def _is_at_least(keywords: dict[str, Any], limit: int | None) -> bool:
    return (
        limit is not None
        and list(keywords) == ["max"]
        and type(keywords["max"]) is int
        and keywords["max"] >= limit
    )


def _keeps_its_value(fill: Node) -> bool:
    """A mask may broadcast its tensor, and a tensor to fill with would get a gradient of zeros."""
    first = example(fill.args[0])
    return len(fill.all_input_nodes) == 2 and str(first.shape) == str(example(fill).shape)


def _searched_size(search: Node) -> Any:
    axis = search.args[2] if len(search.args) > 2 else search.kwargs.get("dim", -1)
    shape = example(search.args[0]).shape if search.args else ()
    return shape[axis] if shape and type(axis) is int else None


def _drop(node: Node, is_in_place: bool) -> None:
    if is_in_place:
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)
    else:
        node.op, node.target, node.args, node.kwargs = "call_function", torch.clone, node.args[:1], {}
