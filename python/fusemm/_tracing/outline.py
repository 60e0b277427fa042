"""What a trace knows of a call before the function runs: all but the contents of its tensors and objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from .._arguments import Arguments
from .._kinds import KINDS, is_held, is_subclass, name_of_dtype
from .._libraries import Library, Shape
from .._native import Error, InvalidArgument, Unsupported
from .._program import TensorType

Number = Callable[[Any], int]  # Gives a value to a size, which may be symbolic.


class Context(NamedTuple):
    library: Library
    gpu: int | None
    settings: Hashable


class TensorOutline(NamedTuple):
    kind: type
    dtype: str
    shape: Shape
    requires_grad: bool

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)


class Outline(NamedTuple):
    context: Context | None  # None if no argument is a tensor.
    keywords: tuple[str, ...]
    tree: tuple[Any, ...]
    leaves: tuple[Any, ...]  # A TensorOutline, an int or a str, or else only a type.


def library_of(value: Any) -> Library | None:
    """None if it is no tensor, and does not act as one."""
    kind = type(value)
    if kind not in KINDS and is_subclass(kind, "torch", "Tensor"):  # KINDS would refuse a DTensor or a fake.
        kind = next(base for base in kind.__mro__ if (base.__module__, base.__name__) == ("torch", "Tensor"))
    found: Any = value._library if is_held(value) else KINDS[kind]
    return None if found is float else found


def context_of(tensor: Any) -> Context:
    library = library_of(tensor)
    assert library is not None
    gpu = getattr(tensor._held, "gpu", None) if is_held(tensor) else library.gpu_of(tensor)
    return Context(library, gpu, library.settings(gpu))


cached_name_of_dtype = cache(name_of_dtype)


def outline_of_tensor(tensor: Any, library: Library, number: Number = int) -> TensorOutline:
    """The caller puts the tensor's name in front of an error's message."""
    if library_of(tensor) is not library:
        origin = (
            f"was made for {tensor._library.name}"
            if is_held(tensor)
            else f"is of type {type(tensor).__name__}"
        )
        raise InvalidArgument(
            f"{origin}, but the call's first tensor is from {library.name}: "
            "all must be tensors of one library"
        )
    if getattr(tensor, "is_nested", False):
        raise Unsupported("is a nested tensor, which has no one shape")
    if not getattr(tensor.dtype, "isnative", True):
        raise Unsupported(f"has {tensor.dtype}, which is not in this machine's byte order")
    try:
        dtype = cached_name_of_dtype(tensor.dtype)
    except Unsupported as error:
        raise Unsupported(f"has {str(tensor.dtype).removeprefix('torch.')}: {error}") from None
    shape = tuple(map(number, tensor.shape))
    return TensorOutline(type(tensor), dtype, shape, getattr(tensor, "requires_grad", False))


def outline_of(body: Any, arguments: Arguments, number: Number = int) -> Outline:
    context: Context | None = None
    leaves: list[Any] = []
    for leaf in arguments.leaves:
        if library_of(leaf) is None:
            leaves.append(leaf if type(leaf) in (int, str) else type(leaf))
            continue
        try:
            context = context or context_of(leaf)
            leaves.append(outline_of_tensor(leaf, context.library, number))
        except Error as error:
            raise type(error)(f"argument '{arguments.names(body)[len(leaves)]}' {error}") from None
    return Outline(context, arguments.keywords, arguments.tree, tuple(leaves))


def is_scalar(leaf: object) -> bool:
    """Of an outline's leaf: whether it is a run-time scalar."""
    return isinstance(leaf, type) and KINDS[leaf] is float


def is_operand(leaf: object) -> bool:
    return type(leaf) is TensorOutline or is_scalar(leaf)
