"""Uses what is known of the indices that `topk` gives, as a router of experts does.

Masks that no such index can set are dropped: transformers guards its experts with some, which would make a
product store its gathered rows first. And the indices are sorted as narrow integers, in fewer passes.
"""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._native import Unsupported
from .calls import plain_name
from .nodes import add_call, example, is_tensor, storages_of


def use_ranges(graph: Graph) -> None:
    # By storage: its type, and a limit on its integers, which are not negative. An idle mask's is 0.
    greatest: dict[int, tuple[Any, int]] = {}

    def limit_of(value: Any) -> int | None:
        dtype, limit = (
            greatest.get(min(storages_of(value), default=0), (None, None))
            if is_tensor(value)
            else (None, None)
        )
        return limit if limit is not None and dtype == example(value).dtype else None

    def note(tensor: Any, limit: int) -> None:
        greatest[tensor.untyped_storage()._cdata] = tensor.dtype, limit

    for node in list(graph.nodes):
        try:
            name, may_write = plain_name(node) if node.op.startswith("call_") else ("", False)
        except Unsupported:
            name, may_write = "", True
        first, second = (*node.args, None, None)[:2]
        limit = limit_of(first)
        if _is_idle_clamp(node, name, limit) or (limit_of(second) == 0 and _is_plain_fill(node, name)):
            _drop(node, may_write)
        elif may_write or name == "setitem" or "out" in node.kwargs:
            for source in node.all_input_nodes[: 1 if name == "setitem" else None]:
                for storage in storages_of(source):
                    greatest.pop(storage, None)
        elif name == "topk" and type(count := _searched_size(node)) is int:
            note(example(node)[1], count - 1)
        elif limit is None:
            continue
        elif name == "ge" and type(second) is int and second > limit:
            note(example(node), 0)
        elif name in ("reshape", "flatten", "contiguous"):
            note(example(node), limit)
        elif name == "sort" and all(user.target is getitem for user in node.users):
            note(example(node)[0], limit)
            _sort_narrowly(node, limit)


def _is_idle_clamp(node: Node, name: str, limit: int | None) -> bool:
    bound = node.kwargs.get("max")
    is_from_above = name == "clamp" and len(node.args) == len(node.kwargs) == 1 and type(bound) is int
    return is_from_above and limit is not None and bound >= limit


def _is_plain_fill(node: Node, name: str) -> bool:
    """A fill may broadcast its tensor or lay it out anew. A tensor to fill with would get a zero gradient."""
    if name != "masked_fill" or len(node.all_input_nodes) != 2:
        return False
    before, after = (str((tensor.shape, tensor.stride())) for tensor in map(example, (node.args[0], node)))
    return before == after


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


def _sort_narrowly(sort: Node, limit: int) -> None:
    graph, keys = sort.graph, sort.args[0]
    dtype = next((dtype for dtype in (torch.uint8, torch.int16) if limit <= torch.iinfo(dtype).max), None)
    if dtype is None or example(keys).dtype != torch.int64:
        return
    with graph.inserting_before(sort):
        narrow = add_call(graph, torch.ops.aten.to.dtype, keys, dtype)
    sort.replace_input_with(keys, narrow)
    for item in [user for user in sort.users if user.args[1] == 0]:
        with graph.inserting_before(item):
            values = graph.call_function(getitem, (sort, 0))
        values.meta["val"] = example(narrow)
        item.op, item.target, item.args = "call_method", "long", (values,)
