"""NumPy's contractions, norms and arrangements, in the terms of the language."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_letters
from typing import Any, Protocol

import numpy as np

from .._native import InvalidArgument, Unsupported
from .proxy import Proxy, ProxyOwner, listed, paired_axes

_PADDING_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


class Arrays(ProxyOwner, Protocol):
    """What these functions ask of NumPy's tracer."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def cast(self, x: object, dtype: object) -> Any: ...
    def einsum(self, equation: str, operands: list[Any]) -> Any: ...
    def as_arrays(self, name: str, *operands: object) -> list[Any]: ...
    def widened(self, x: Proxy) -> Any: ...


def _in_type_of(tracer: Arrays, result: Any, operand: Any) -> Any:
    """A contraction sums integers in their own type. But an int8 product is int32 in every library."""
    is_widened = result.dtype == np.int64 and operand.dtype != np.int64
    return tracer.cast(result, operand.dtype) if is_widened else result


def _labels_of(sublist: Any) -> str:
    if not all(label is ... or 0 <= label < len(ascii_letters) for label in sublist):
        raise InvalidArgument(f"einsum got the labels {sublist}: each must be ... or from 0 to 51")
    return "".join("..." if label is ... else ascii_letters[label].swapcase() for label in sublist)


def _einsum(tracer: Arrays, *args: Any, optimize: Any = False) -> Any:
    if isinstance(args[0], str):
        equation, *operands = args
    else:
        equation, operands = ",".join(map(_labels_of, args[1::2])), list(args[:-1:2])
        equation += f"->{_labels_of(args[-1])}" if len(args) % 2 else ""
    arrays = tracer.as_arrays("einsum", *operands)
    return _in_type_of(tracer, tracer.einsum(equation, arrays), arrays[0])


def _tensordot(tracer: Arrays, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = tracer.as_arrays("tensordot", a, b)
    of_a, of_b = paired_axes(axes, a.ndim, b.ndim)
    result = tracer.apply("tensordot", a, b, of_a, of_b)
    if [a.shape[axis] for axis in of_a] != [b.shape[axis] for axis in of_b]:
        raise InvalidArgument(
            f"tensordot: axes {of_a} of shape {list(a.shape)} and {of_b} of {list(b.shape)} "
            "must have equal sizes"
        )
    return result


def _of_two_arrays(name: str) -> Callable[..., Any]:
    return lambda tracer, a, b: tracer.apply(name, *tracer.as_arrays(name, a, b))


def _vector_norm(tracer: Arrays, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return tracer.apply("vector_norm", tracer.widened(x), ord, axis, bool(keepdims))


def _norm(tracer: Arrays, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return tracer.apply("linalg_norm", tracer.widened(x), ord, axis, bool(keepdims))


def _roll(tracer: Arrays, a: Any, shift: Any, axis: Any = None) -> Any:
    shifts = listed(shift)
    if axis is None:
        return tracer.apply("roll", a, sum(shifts))
    axes = listed(axis)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    return tracer.apply("roll", a, shifts, axes * len(shifts) if len(axes) == 1 else axes)


def _pad(
    tracer: Arrays, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None
) -> Any:
    if mode not in _PADDING_MODES:
        raise Unsupported(f"pad takes the modes {', '.join(_PADDING_MODES)}, not {mode!r}")
    if isinstance(constant_values, tuple | list) or getattr(constant_values, "ndim", 0) > 0:
        raise Unsupported("pad takes one number as its constant_values")
    if isinstance(pad_width, Proxy):
        pad_width._needs_data("the width of a padding")
    try:
        widths = np.broadcast_to(pad_width, (array.ndim, 2))
        is_valid = widths.dtype.kind == "i" and not (widths < 0).any()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidArgument(
            f"pad got the widths {pad_width}: they must be integers from 0 on, "
            f"and broadcast to {array.ndim} pairs"
        )
    return tracer.apply("pad", array, widths[::-1].ravel().tolist(), _PADDING_MODES[mode], constant_values)


def _diag(tracer: Arrays, v: Any, k: int = 0) -> Any:
    """That of a matrix is a view."""
    return tracer.apply("diagonal" if v.ndim == 2 else "diag", v, k)


def _trace(tracer: Arrays, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return tracer.call("sum", tracer.apply("diagonal", a, offset, axis1, axis2), -1, dtype)


def _at_least(rank: int) -> Callable[..., Any]:
    def raise_ranks(tracer: Arrays, *arys: Any) -> Any:
        arrays = [tracer.as_arrays(f"atleast_{rank}d", x)[0] for x in arys]
        raised = [x if x.ndim >= rank else tracer.apply(f"atleast_{rank}d", x) for x in arrays]
        return raised[0] if len(raised) == 1 else tuple(raised)

    return raise_ranks


def _stack(name: str) -> Callable[..., Any]:
    return lambda tracer, tup: tracer.apply(name, tracer.as_arrays(name, *tup))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "tensordot": _tensordot,
    **{name: _of_two_arrays(name) for name in ("inner", "outer", "kron")},
    "linalg.norm": _norm,
    "linalg.vector_norm": _vector_norm,
    "repeat": lambda tracer, a, repeats, axis=None: tracer.apply("repeat_interleave", a, repeats, axis),
    "tile": lambda tracer, A, reps: tracer.apply("tile", A, listed(reps)),
    "roll": _roll,
    "pad": _pad,
    "diagonal": lambda tracer, a, offset=0, axis1=0, axis2=1: tracer.apply(
        "diagonal", a, offset, axis1, axis2
    ),
    "diag": _diag,
    "diagflat": lambda tracer, v, k=0: tracer.apply("diagflat", v, k),
    "trace": _trace,
    **{f"atleast_{rank}d": _at_least(rank) for rank in (1, 2, 3)},
    **{name: _stack(name) for name in ("hstack", "vstack", "dstack", "column_stack")},
}
