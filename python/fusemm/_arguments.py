"""A call's arguments, as the leaves of their tuples, lists and dicts."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ._kinds import is_subclass
from ._native import InvalidArgument
from ._nested import flatten, is_flat, names_of_leaves, unflatten


class Arguments(NamedTuple):
    keywords: tuple[str, ...]  # The last arguments go by these.
    tree: tuple[Any, ...]
    leaves: tuple[Any, ...]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        leaves: list[Any] = []
        tree = flatten((*args, *kwargs.values()), leaves)
        assert tree is not None
        return Arguments(tuple(kwargs), tree, tuple(leaves))

    @property
    def form(self) -> Hashable:
        """All but the leaves."""
        return self.keywords if is_flat(self.tree) else (self.keywords, self.tree)

    def with_leaves(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional arguments and the keywords, in new containers."""
        values = unflatten(self.tree, iter(leaves))
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))

    def names(self, function: Any) -> list[str]:
        """Of the leaves. It raises if the function does not take these arguments."""
        positional = _positional_names(function, len(self.tree) - 1 - len(self.keywords), self.keywords)
        leaves, named = iter(self.leaves), zip(self.tree[1:], (*positional, *self.keywords), strict=True)
        return [found for tree, name in named for found in names_of_leaves(tree, name, leaves)]


def _positional_names(function: Any, count: int, keywords: tuple[str, ...]) -> list[str]:
    if hasattr(type(function), "positional_names"):
        return list(function.positional_names(count, keywords))
    try:
        is_module = is_subclass(type(function), "torch.nn", "Module")
        signature = inspect.signature(function.forward if is_module else function)
    except ValueError:  # Many built-in functions do not tell.
        return [f"arg{index}" for index in range(count)]
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as error:
        raise InvalidArgument(f"the function takes ({', '.join(signature.parameters)}): {error}") from None

    names: list[str] = []
    for name, parameter in signature.parameters.items():
        is_many = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}[{index}]" for index in range(count)] if is_many else [name]
    return names[:count]
