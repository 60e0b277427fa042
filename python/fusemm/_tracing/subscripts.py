"""What stands between the brackets of a subscript."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._native import InvalidArgument, Unsupported


class Subscript(NamedTuple):
    """A view, and the tensors that then index it."""

    view: list[tuple[Any, ...]]  # Operations of the language, each with its arguments but the first.
    tensors: list[Any]
    axes: list[int]  # Of the view.
    position: int  # The axis of the result at which the tensors' shape starts.


def parse_subscript(
    items: list[Any], rank: int, is_tensor: Callable[[Any], bool], is_numpy: bool
) -> Subscript:
    """The tensors' shape stays in their place if they are neighbours. To NumPy, integers are among them."""
    for item in items:
        is_integer = hasattr(item, "__index__") and not isinstance(item, bool)
        if not (is_tensor(item) or is_integer or item is None or item is ... or isinstance(item, slice)):
            raise Unsupported(
                f"indexing by {item!r} is not part of the language: use integers, integer tensors, slices, "
                "None and an ellipsis"
            )

    def axes_taken(item: Any) -> int:
        is_mask = is_tensor(item) and item._value.dtype == "bool"
        return item.ndim if is_mask else int(item is not None and item is not ...)

    spare = rank - sum(map(axes_taken, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise InvalidArgument(f"the index {tuple(items)!r} has too many parts for a tensor of rank {rank}")

    view: list[tuple[Any, ...]] = []
    tensors, axes = [], []
    kept = 0  # The result's axes so far, but for the tensors'.
    parted = 0  # How many slices, Nones and ellipses have come.
    places = {}  # For each run of neighbours, the axes before it.
    axis = 0
    for item in items:
        if item is None or item is ... or isinstance(item, slice):
            if item is None:
                view.append(("unsqueeze", axis))
            elif item is not ...:
                view.append(("slice", axis, item.start, item.stop, 1 if item.step is None else item.step))
            count = spare if item is ... else 1
            axis, kept, parted = axis + count, kept + count, parted + (count > 0 or is_numpy)
            continue
        if is_numpy or (is_tensor(item) and item.ndim > 0):
            places[parted] = kept
        if is_tensor(item):
            tensors.append(item)
            axes.append(axis)
            axis += axes_taken(item)
        else:
            view.append(("select", axis, item))
    return Subscript(view, tensors, axes, next(iter(places.values())) if len(places) == 1 else 0)
