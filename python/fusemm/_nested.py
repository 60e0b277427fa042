"""Tuples, lists and dicts, taken apart and put together again. Dynamo can trace all of this."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ._native import InvalidArgument

# None for a leaf. Else a container's type, and a tree for each item. A dict's keys are items too.
Tree = tuple[Any, ...] | None

_MAX_DEPTH = 256


def _is_dict(kind: type) -> bool:
    return kind is dict or kind is OrderedDict


def _is_named(kind: type) -> bool:
    """PyTorch 2.11 cannot trace `hasattr` of such a class."""
    return getattr(kind, "_make", None) is not None


def _is_sequence(kind: type) -> bool:
    """Another subclass may hold more than its items, so it is an object like any other."""
    if kind is tuple or kind is list:
        return True
    return issubclass(kind, tuple) and (_is_named(kind) or kind.__module__.split(".")[0] == "torch")


def items_of(container: Any) -> list[Any]:
    """A dict's are its keys and values in turn."""
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return [*container]


def flatten(value: Any, leaves: list[Any], depth: int = 0) -> Tree:
    """Appends to `leaves`."""
    kind = type(value)
    if not issubclass(kind, (tuple, list, dict)) or not (_is_dict(kind) or _is_sequence(kind)):
        leaves.append(value)
        return None
    if depth > _MAX_DEPTH:
        raise InvalidArgument(
            f"tuples, lists and dicts may be nested {_MAX_DEPTH} deep, and not hold themselves"
        )
    return kind, *[flatten(item, leaves, depth + 1) for item in items_of(value)]


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, items = tree[0], [unflatten(item, leaves) for item in tree[1:]]
    if _is_dict(kind):
        return kind(zip(items[::2], items[1::2], strict=True))
    return kind._make(items) if _is_named(kind) else kind(items)


def is_flat(tree: tuple[Any, ...]) -> bool:
    """Whether it is a sequence of leaves."""
    return not _is_dict(tree[0]) and not any(tree[1:])


def names_of_leaves(tree: Tree, name: str, leaves: Iterator[Any]) -> Iterator[str]:
    """As in `p['weights'][0]`."""
    if tree is None:
        next(leaves)
        yield name
    elif _is_dict(tree[0]):
        for key_tree, value_tree in zip(tree[1::2], tree[2::2], strict=True):
            parts: list[Any] = []
            key = unflatten(key_tree, leaves)
            flatten(key, parts)
            yield from [f"a key of {name}"] * len(parts)
            yield from names_of_leaves(value_tree, f"{name}[{key!r}]", leaves)
    else:
        for index, item in enumerate(tree[1:]):
            yield from names_of_leaves(item, f"{name}[{index}]", leaves)
