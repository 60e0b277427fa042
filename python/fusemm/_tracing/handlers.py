"""What the handlers of all libraries share. A handler stands in for one of a library's functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._native import InvalidArgument, Unsupported


def call_handler(name: str, handler: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """A handler may lack some of the function's parameters, and a call that uses one is refused."""
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"{name} cannot be traced with these arguments: {error}") from None
    return handler(*args, **kwargs)


def listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, tuple | list) else [items]


def axes_of(name: str, axis: Any, rank: int) -> list[int]:
    """An axis or several, counted from the front."""
    axes = [place % rank for place in listed(axis) if -rank <= place < rank]
    if len(set(axes)) != len(listed(axis)):
        raise InvalidArgument(f"{name} got axis {axis}: axes must differ, and lie from {-rank} to {rank - 1}")
    return axes


def paired_axes(axes: Any, rank_of_a: int, rank_of_b: int) -> tuple[list[int], list[int]]:
    """Those of tensordot's two operands. A count pairs the last of one with the first of the other."""
    if isinstance(axes, tuple | list):
        if len(axes) != 2:
            raise InvalidArgument(
                f"tensordot got axes {axes}: they must be a count, or a list for each operand"
            )
        return listed(axes[0]), listed(axes[1])
    if not 0 <= axes <= (most := min(rank_of_a, rank_of_b)):
        raise InvalidArgument(f"tensordot: the count of axes is {axes}, and must be from 0 to {most}")
    return list(range(-axes, 0)), list(range(axes))
