"""What the nodes of PyTorch's graphs hold: Dynamo's, and the ATen graphs that Inductor gets."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from ..operands import hint_of

HALVES = (torch.float16, torch.bfloat16)
REALS = (*HALVES, torch.float32, torch.float64)


def operator_of(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    return str(getattr(operator_of(node) or node.target, "__name__", node.target))


def example(node: Node) -> Any:
    """The fake tensors or the number that the node gives."""
    return node.meta.get("val", node.meta.get("example_value"))


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(example(node), torch.Tensor)


def tensors_of(node: Node) -> list[Any]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(example(node)) if isinstance(leaf, torch.Tensor)]


def is_tuple(node: Node) -> bool:
    return not is_tensor(node) and bool(tensors_of(node))


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(map(hint_of, example(node).shape))


def bytes_of(node: Node) -> int:
    return sum(prod(map(hint_of, tensor.shape)) * tensor.element_size() for tensor in tensors_of(node))


def storages_of(node: Node) -> set[int]:
    """The storages that its tensors would have in eager PyTorch, by identity."""

    def inner(tensor: Any) -> Iterator[Any]:
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
        for part in [tensor] if names is None else (getattr(tensor, name) for name in names):
            if part is not tensor and isinstance(part, torch.Tensor):
                yield from inner(part)
            elif part is tensor and torch._C._has_storage(part):
                yield part

    return {part.untyped_storage()._cdata for tensor in tensors_of(node) for part in inner(tensor)}


def memory_order(tensor: Any) -> list[int]:
    """The axes from the slowest to the fastest. Those of size 1 stay where they are."""
    shape, strides = list(map(hint_of, tensor.shape)), list(map(hint_of, tensor.stride()))
    moving = iter(
        sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
    )
    return [axis if size == 1 else next(moving) for axis, size in enumerate(shape)]


def has_gaps(tensor: Any) -> bool:
    """Whether its elements leave gaps in memory, or overlap."""
    step = 1
    for axis in reversed(memory_order(tensor)):
        size = hint_of(tensor.shape[axis])
        if size != 1 and hint_of(tensor.stride(axis)) != step:
            return True
        step *= size
    return False


def add_call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """At the graph's insertion point, with its example."""
    node = graph.call_function(target, args, kwargs)
    with torch.no_grad():
        node.meta["val"] = target(*torch.fx.map_arg(args, example), **kwargs)
    return node
