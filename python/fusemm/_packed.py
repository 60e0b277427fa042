"""Weights that are packed once, for many calls on the CPU."""

from __future__ import annotations

from typing import Any, NoReturn, final

from . import _native
from ._checks import checked_library
from ._kinds import register_held
from ._libraries import Library, Shape
from ._native import InvalidArgument, Unsupported
from ._tracing.tracer import ACTIVE


@final
class Packed:
    """An immutable copy of a matrix, in the order in which this processor's kernels read.

    It acts as the matrix wherever that is an argument. `axis` is the one that products sum over: the last in
    `x @ w.mT`, and the first in `x @ w`. The other axis gives the same results, more slowly.
    """

    _held: _native.PackedData
    _library: Library

    def __init__(self, matrix: Any, axis: int = -1) -> None:
        if ACTIVE.get() is not None:
            raise Unsupported("a matrix cannot be packed inside a traced function: pack it once, and pass it")
        library = checked_library("matrix", matrix)
        if type(axis) is not int or abs(axis) >= 2**31:
            raise InvalidArgument(f"axis is {axis!r}, but a matrix has only the axes -2 to 1")
        held = _native.PackedData(library.export(matrix, "matrix", True), axis)
        self.__dict__.update(_held=held, _library=library)

    @property
    def dtype(self) -> Any:
        return self._library.dtype(self._held.dtype)

    @property
    def shape(self) -> Shape:
        return self._held.shape

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Packed is immutable, so {name} cannot be set")

    def __copy__(self) -> Packed:
        return self

    def __deepcopy__(self, memo: object) -> Packed:
        return self

    def __reduce__(self) -> NoReturn:
        raise Unsupported(
            "a Packed suits one processor, so it is not pickled: keep the matrix, and pack it again"
        )

    def __repr__(self) -> str:
        return f"Packed(shape={list(self.shape)}, dtype={self._held.dtype})"


register_held(Packed, _native.PackedData)
