"""NumPy's functions, in the terms of the language."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from string import ascii_letters
from typing import Any, Protocol

import numpy as np

from .._native import InvalidArgument, Unsupported, Value
from .handlers import axes_of, listed, paired_axes
from .proxy import Proxy, ProxyOwner

_PADDING_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}


class NumpyRules(ProxyOwner, Protocol):
    """What these functions ask of NumPy's tracer."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def cast(self, x: object, dtype: object) -> Any: ...
    def einsum(self, equation: str, operands: list[Any]) -> Any: ...
    def result(self, name: str, value: Value, operands: list[Proxy]) -> Proxy: ...
    def need_constants(self, operands: Iterable[object]) -> None: ...
    def ufunc(self, ufunc: np.ufunc, *operands: object) -> Any: ...
    def together(self, name: str, *operands: object) -> list[Any]: ...
    def as_array(self, x: object) -> Any: ...
    def as_arrays(self, name: str, *operands: object) -> list[Any]: ...
    def widened(self, x: Proxy) -> Any: ...


def _in_type_of(tracer: NumpyRules, result: Any, operand: Any) -> Any:
    """A contraction sums integers in their own type. But an int8 product is int32 in every library."""
    is_widened = result.dtype == np.int64 and operand.dtype != np.int64
    return tracer.cast(result, operand.dtype) if is_widened else result


def _labels_of(sublist: Any) -> str:
    if not all(label is ... or 0 <= label < len(ascii_letters) for label in sublist):
        raise InvalidArgument(f"einsum got the labels {sublist}: each must be ... or from 0 to 51")
    return "".join("..." if label is ... else ascii_letters[label].swapcase() for label in sublist)


def _einsum(tracer: NumpyRules, *args: Any, optimize: Any = False) -> Any:
    if isinstance(args[0], str):
        equation, *operands = args
    else:
        equation, operands = ",".join(map(_labels_of, args[1::2])), list(args[:-1:2])
        equation += f"->{_labels_of(args[-1])}" if len(args) % 2 else ""
    arrays = tracer.as_arrays("einsum", *operands)
    return _in_type_of(tracer, tracer.einsum(equation, arrays), arrays[0])


def _tensordot(tracer: NumpyRules, a: Any, b: Any, axes: Any = 2) -> Any:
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


def _vector_norm(
    tracer: NumpyRules, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    return tracer.apply("vector_norm", tracer.widened(x), ord, axis, bool(keepdims))


def _norm(tracer: NumpyRules, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return tracer.apply("linalg_norm", tracer.widened(x), ord, axis, bool(keepdims))


def _roll(tracer: NumpyRules, a: Any, shift: Any, axis: Any = None) -> Any:
    shifts = listed(shift)
    if axis is None:
        return tracer.apply("roll", a, sum(shifts))
    axes = listed(axis)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    return tracer.apply("roll", a, shifts, axes * len(shifts) if len(axes) == 1 else axes)


def _pad(
    tracer: NumpyRules, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None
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


def _diag(tracer: NumpyRules, v: Any, k: int = 0) -> Any:
    """The diagonal of a matrix is a view."""
    return tracer.apply("diagonal" if v.ndim == 2 else "diag", v, k)


def _trace(
    tracer: NumpyRules, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    return tracer.call("sum", tracer.apply("diagonal", a, offset, axis1, axis2), -1, dtype)


def _at_least(rank: int) -> Callable[..., Any]:
    def raise_ranks(tracer: NumpyRules, *arys: Any) -> Any:
        arrays = [tracer.as_arrays(f"atleast_{rank}d", x)[0] for x in arys]
        raised = [x if x.ndim >= rank else tracer.apply(f"atleast_{rank}d", x) for x in arrays]
        return raised[0] if len(raised) == 1 else tuple(raised)

    return raise_ranks


def _stack(name: str) -> Callable[..., Any]:
    return lambda tracer, tup: tracer.apply(name, tracer.as_arrays(name, *tup))


def _reduce(tracer: NumpyRules, name: str, a: Any, axis: Any, keepdims: bool, **more: object) -> Any:
    if isinstance(axis, tuple | list) and not axis:  # For NumPy that is no axis, and for the language all.
        a, axis, keepdims = a[None], 0, False
    return tracer.apply(name, a, axis=axis, keepdims=bool(keepdims), **more)


def _accumulator(name: str) -> Callable[..., Any]:
    def accumulate(
        tracer: NumpyRules, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> Any:
        if dtype is None and a.dtype == np.uint8:
            raise Unsupported(f"the {name} of uint8 is uint64, which is not supported: give {name} a dtype")
        total = _reduce(tracer, name, a if dtype is None else _astype(tracer, a, dtype), axis, keepdims)
        return total if dtype is None or total.dtype == dtype else _astype(tracer, total, dtype)

    return accumulate


_sum = _accumulator("sum")


def _mean(tracer: NumpyRules, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    if dtype is not None and np.dtype(dtype).kind in "iu":  # The sum wraps before it is divided.
        total = _sum(tracer, a, axis, dtype, keepdims=keepdims)
        return _astype(tracer, total / (a.size // max(total.size, 1)), dtype)
    terms = a if dtype is None else _astype(tracer, a, dtype)
    mean = _reduce(tracer, "mean", tracer.widened(terms), axis, keepdims)
    return mean if dtype is None or mean.dtype == dtype else _astype(tracer, mean, dtype)


def _spread(name: str) -> Callable[..., Any]:
    def reduce(tracer: NumpyRules, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
        return _reduce(tracer, name, tracer.widened(a), axis, keepdims, correction=ddof)

    return reduce


def _reducer(name: str) -> Callable[..., Any]:
    return lambda tracer, a, axis=None, *, keepdims=False: _reduce(tracer, name, a, axis, keepdims)


def _truth(name: str) -> Callable[..., Any]:
    return lambda tracer, a, axis=None, *, keepdims=False: _reduce(
        tracer, name, tracer.cast(a, np.dtype(bool)), axis, keepdims
    )


def _astype(tracer: NumpyRules, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    result = tracer.cast(x, np.dtype(dtype))
    return copy_of(tracer, result) if copy else result


def copy_of(tracer: NumpyRules, a: Any) -> Any:
    return tracer.result("copy", a._value, [a])


def _where(tracer: NumpyRules, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, Proxy) and condition.dtype != np.bool_:
        condition = tracer.operate("ne", condition, 0)
    return tracer.apply("where", condition, *tracer.together("where", x, y))


def _clip(
    tracer: NumpyRules, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return copy_of(tracer, a)
    return tracer.apply("clamp", *tracer.together("clip", a, low, high))


def _nan_to_num(tracer: NumpyRules, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return tracer.apply("nan_to_num", x, nan, posinf, neginf)


def _round(tracer: NumpyRules, a: Any, decimals: int = 0) -> Any:
    if decimals != 0:
        raise Unsupported(f"round to decimals={decimals} is not part of the language")
    return tracer.ufunc(np.rint, a) if a.dtype == np.bool_ else tracer.apply("round", a)


def _dot(tracer: NumpyRules, a: Any, b: Any) -> Any:
    ranks = [getattr(operand, "ndim", 0) for operand in (a, b)]
    if 0 not in ranks and ranks[1] > 2 and ranks[0] > 1:
        raise Unsupported(
            "dot with a right operand of rank 3 or more is not part of the language: use matmul"
        )
    # Unlike a ufunc, dot makes arrays of Python's numbers.
    a, b = tracer.as_array(a), tracer.as_array(b)
    return tracer.ufunc(np.multiply if 0 in ranks else np.matmul, a, b)


def _expand_dims(tracer: NumpyRules, a: Any, axis: Any) -> Any:
    axes = axes_of("expand_dims", axis, a.ndim + len(listed(axis)))
    return a[tuple(None if place in axes else slice(None) for place in range(a.ndim + len(axes)))]


def _squeeze(tracer: NumpyRules, a: Any, axis: Any = None) -> Any:
    ones = [place for place, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else axes_of("squeeze", axis, a.ndim)
    if not set(axes) <= set(ones):
        raise InvalidArgument(f"squeeze cannot drop axis {axis} of shape {list(a.shape)}: its size must be 1")
    return tracer.apply("reshape", a, [size for place, size in enumerate(a.shape) if place not in axes])


def _flip(tracer: NumpyRules, m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else axes_of("flip", axis, m.ndim)
    return m[tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))]


def _array_split(tracer: NumpyRules, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not isinstance(indices_or_sections, tuple | list):
        return list(tracer.apply("tensor_split", ary, indices_or_sections, axis))
    return [
        tracer.apply("slice", ary, axis, *ends, 1) for ends in pairwise([None, *indices_or_sections, None])
    ]


def _split(tracer: NumpyRules, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = _array_split(tracer, ary, indices_or_sections, axis)
    if not isinstance(indices_or_sections, tuple | list) and pieces[0].shape != pieces[-1].shape:
        raise InvalidArgument(
            f"split cannot make {indices_or_sections} equal pieces of axis {axis} of shape {list(ary.shape)}"
        )
    return pieces


def _joiner(name: str) -> Callable[..., Any]:
    def join(tracer: NumpyRules, arrays: Any, axis: int | None = 0) -> Any:
        pieces = tracer.together(name, *arrays)
        if axis is None and name == "cat":
            pieces, axis = [piece.ravel() for piece in pieces], 0
        return tracer.apply(name, pieces, axis)

    return join


def _full_like(tracer: NumpyRules, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    return tracer.apply("full", a.shape, fill_value, dtype=dtype)


def _arange(tracer: NumpyRules, *ends: Any, dtype: Any = None) -> Any:
    tracer.need_constants(ends)
    if any(isinstance(end, float | np.floating) for end in ends):
        return tracer.apply("arange", *ends, dtype=np.dtype(dtype))
    indices = tracer.apply("arange", *ends)
    return indices if dtype is None else _astype(tracer, indices, dtype)


def _take(tracer: NumpyRules, a: Any, indices: Any, axis: int | None = None) -> Any:
    whole = a.ravel() if axis is None else a
    return copy_of(
        tracer, whole._subscript((*[slice(None)] * axes_of("take", axis or 0, whole.ndim)[0], indices))
    )


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "take": _take,
    "take_along_axis": lambda tracer, arr, indices, axis=-1: tracer.apply(
        "take_along_axis", arr, indices, axis
    ),
    "copyto": lambda tracer, dst, src: dst._assign(..., src),
    "sum": _sum,
    "nansum": _accumulator("nansum"),
    "prod": _accumulator("prod"),
    "mean": _mean,
    "nanmean": lambda tracer, a, axis=None, *, keepdims=False: _reduce(
        tracer, "nanmean", tracer.widened(a), axis, keepdims
    ),
    "var": _spread("var"),
    "std": _spread("std"),
    "max": _reducer("amax"),
    "min": _reducer("amin"),
    **{name: _reducer(name) for name in ("amax", "amin", "argmax", "argmin", "count_nonzero")},
    "any": _truth("any"),
    "all": _truth("all"),
    "astype": _astype,
    "copy": copy_of,
    "where": _where,
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "isposinf": lambda tracer, x: tracer.apply("isposinf", x),
    "isneginf": lambda tracer, x: tracer.apply("isneginf", x),
    "round": _round,
    "around": _round,
    "dot": _dot,
    "tril": lambda tracer, m, k=0: tracer.apply("tril", m, k),
    "triu": lambda tracer, m, k=0: tracer.apply("triu", m, k),
    "reshape": lambda tracer, a, shape: tracer.apply("reshape", a, listed(shape)),
    "ravel": lambda tracer, a: tracer.apply("reshape", a, [a.size]),
    "flatten": lambda tracer, a: copy_of(tracer, a.ravel()),
    "transpose": lambda tracer, a, axes=None: a.T if axes is None else tracer.apply("permute", a, axes),
    "matrix_transpose": lambda tracer, x: x.mT,
    "swapaxes": lambda tracer, a, axis1, axis2: tracer.apply("transpose", a, axis1, axis2),
    "moveaxis": lambda tracer, a, source, destination: tracer.apply("movedim", a, source, destination),
    "broadcast_to": lambda tracer, array, shape: tracer.apply("expand", array, listed(shape)),
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "flip": _flip,
    "fliplr": lambda tracer, m: _flip(tracer, m, 1),
    "flipud": lambda tracer, m: _flip(tracer, m, 0),
    "split": _split,
    "array_split": _array_split,
    "concatenate": _joiner("cat"),
    "stack": _joiner("stack"),
    "full_like": _full_like,
    "zeros_like": lambda tracer, a, dtype=None: _full_like(tracer, a, 0, dtype),
    "ones_like": lambda tracer, a, dtype=None: _full_like(tracer, a, 1, dtype),
    "arange": _arange,
    "shape": lambda tracer, a: a.shape,
    "ndim": lambda tracer, a: a.ndim,
    "size": lambda tracer, a, axis=None: a.size if axis is None else a.shape[axis],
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
