"""Traces NumPy code. It also serves CuPy's and JAX's arrays, whose methods are NumPy's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from .. import _native
from .._kinds import HELD, is_held, name_of_dtype
from .._libraries import Jax
from .._native import InvalidArgument, Unsupported
from . import numpy_spellings
from .proxy import Proxy, StandIn, axes_of, call_handler, listed
from .tracer import Tracer

# The language's name for each of Python's operators, and its ufunc.
_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "matmul": np.matmul, "neg": np.negative, "pos": np.positive, "abs": np.absolute,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "invert": np.invert,
    "floor_divide": np.floor_divide, "remainder": np.remainder,
    "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift,
}  # fmt: skip

# The other ufuncs have the same name in the language, if it has them.
_UFUNC_NAMES = {ufunc.__name__: name for name, ufunc in _OPERATORS.items()} | {"fabs": "abs"}

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}

# These find their operands' types themselves. The other functions make an array of a Python number.
_PROMOTING = {"where", "dot"}

# At rank 0 these give an array, where the others give an immutable scalar. The second kind needs an array.
_GIVE_ARRAYS = {"where", "broadcast_to", "full_like", "zeros_like", "ones_like"}
_KEEP_ARRAYS = {"reshape", "squeeze", "transpose", "moveaxis", "astype", "copy"}


class NumpyTracer(Tracer):
    follows_numpy = True

    def _new_proxy(self, value: _native.Value) -> Proxy:
        return NumpyProxy(self, value)

    def stand_in_of(self, proxy: Proxy, kind: type | None = None) -> Any:
        if kind is not None and issubclass(kind, np.floating):
            proxy = self.promote(proxy, np.dtype(kind))
        if kind is not None and kind not in HELD:
            vars(proxy)["_given_class"] = kind
        return proxy

    def _made_inside(self, array: Any) -> Proxy:
        """NumPy runs as usual on arrays that are no stand-ins, and the guards watch those that it reads."""
        if is_held(array):
            return super()._made_inside(array)
        for source, attribute in self.reads.arrays.transposed:
            if _placement(getattr(source, attribute)) == _placement(array):
                return self.apply(attribute, self.capture(source))  # type: ignore[no-any-return]
        proxy = self.operand("constant", self.outline_of("an array that the function has made", array))
        self.reads.hold_operand(array.copy())
        proxy._memory.is_snapshot = True
        return proxy

    def entering_library(self, function: str, first_argument: Any) -> None:
        # einops goes by the exact class, which is the same for the stand-ins of every library here.
        if function == "einops._backends.get_backend":
            backends = sys.modules["einops._backends"]
            backends._type2backend.setdefault(NumpyProxy, backends.NumpyBackend())

    def operate(self, name: str, *operands: object) -> Any:
        if name not in _OPERATORS or all(map(_is_weak, operands)):
            return self.apply(name, *operands)
        # NumPy's ** squares by another ufunc, which gives bools another type.
        if name == "pow" and type(operands[1]) is int and operands[1] == 2:
            return self.ufunc(np.square, operands[0])
        return self.ufunc(_OPERATORS[name], *operands)

    def ufunc(self, ufunc: np.ufunc, *operands: object) -> Any:
        name = _UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__)
        if not _native.is_known(name) or not self._promotes(name, operands):
            return self.apply(name, *operands)
        try:
            *loop, gives = ufunc.resolve_dtypes((*map(_type_of, operands), None))
        except TypeError as error:
            raise InvalidArgument(f"{ufunc.__name__} cannot take {operands}: {error}") from None
        if stray := [x for x, dtype in zip(operands, loop, strict=True) if _is_out_of_range(x, dtype)]:
            # NumPy compares such a number as it is, where PyTorch wraps it.
            if name not in _COMPARISONS:
                raise InvalidArgument(f"{ufunc.__name__} cannot take {stray[0]}: it does not fit {loop[0]}")
            loop = [np.dtype(np.int64 if _is_out_of_range(stray[0], np.dtype(np.int32)) else np.int32)] * len(
                loop
            )
        result = self.apply(name, *self._in_types(operands, loop))
        # An int8 product is int32 in every library.
        if name != "matmul" and result.dtype != gives:
            raise Unsupported(f"{ufunc.__name__} with a result of type {gives} is not part of the language")
        return result

    def together(self, name: str, *operands: object) -> list[Any]:
        """The operands, in the type that NumPy gives to their mix. Nones stay."""
        given = [operand for operand in operands if operand is not None]
        if not self._promotes(name, given):
            return list(operands)
        types = [kind() if isinstance(kind, type) else kind for kind in map(_type_of, given)]
        promoted = iter(self._in_types(given, [np.result_type(*types)] * len(given)))
        return [None if operand is None else next(promoted) for operand in operands]

    def as_arrays(self, name: str, *operands: object) -> list[Any]:
        """The same, for a function that makes arrays of Python's numbers, so that their types count."""
        arrays = [self.promote(x, np.dtype(_type_of(x))) if _is_number(x) else x for x in operands]
        return self.together(name, *arrays)

    def promote(self, x: object, dtype: object) -> Any:
        """In another type, without being rounded to it."""
        dtype = self.library.dtype(name_of_dtype(dtype))
        if not isinstance(x, Proxy):
            return self.apply("full", (), x.item() if isinstance(x, np.generic) else x, dtype=dtype)
        return x if x.dtype == dtype and not x._value.is_weak else self.apply("promote", x, dtype)

    def widened(self, x: Proxy) -> Any:
        """As the averages take it."""
        return self.promote(x, np.float64) if x.dtype.kind in "biu" and self._promotes("mean", [x]) else x

    def _promotes(self, name: str, operands: Any) -> bool:
        """Whether NumPy's rules for types apply. For JAX, bf16 and fp8, PyTorch's are nearer."""
        for operand in operands:
            if not isinstance(operand, Proxy | np.generic | int | float):
                raise InvalidArgument(f"{name} cannot take {operand!r}: pass an array as an argument")
        proxies = [operand for operand in operands if isinstance(operand, Proxy)]
        return not isinstance(self.library, Jax) and all(proxy.dtype.isbuiltin == 1 for proxy in proxies)

    def _in_types(self, operands: Any, dtypes: Any) -> list[Any]:
        """Python's numbers stay as they are, to be used unrounded, unless nothing else gives them a type."""
        keeps_weak = not all(map(_is_weak, operands))
        return [
            operand if keeps_weak and _is_weak(operand) else self.promote(operand, dtype)
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A function, under NumPy's name."""
        if name not in _FUNCTIONS:
            raise Unsupported(f"NumPy's {name} is not part of the language")
        if kwargs.get("out") is None:
            kwargs.pop("out", None)
        if kwargs.get("order") == "C":
            del kwargs["order"]
        if name not in _PROMOTING and args and isinstance(args[0], Proxy) and args[0]._value.is_weak:
            args = (self.promote(args[0], args[0].dtype), *args[1:])
        result = call_handler(name, _FUNCTIONS[name], self, *args, **kwargs)
        if name in _GIVE_ARRAYS or (name in _KEEP_ARRAYS and isinstance(args[0], self.library.array_class)):
            return self.stand_in_of(result, self.library.array_class)
        return result


def _placement(array: Any) -> object:
    """Equal for two arrays if they are one view of one memory."""
    interface = getattr(array, "__array_interface__", None) or getattr(
        array, "__cuda_array_interface__", None
    )
    return (
        object()
        if interface is None
        else (interface["data"], interface["shape"], interface["strides"], array.dtype)
    )


def _is_weak(operand: object) -> bool:
    return operand._value.is_weak if isinstance(operand, Proxy) else not isinstance(operand, np.generic)


def _is_number(operand: object) -> bool:
    return operand._value.is_weak if isinstance(operand, Proxy) else type(operand) in (bool, int, float)


def _is_out_of_range(operand: object, dtype: Any) -> bool:
    if not isinstance(operand, int) or dtype.kind not in "iu":
        return False
    return not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


def _type_of(operand: Any) -> Any:
    """A dtype or, for a number that gives way to any array's type, `int` or `float`."""
    if not _is_weak(operand):
        return operand.dtype
    dtype = operand.dtype if isinstance(operand, Proxy) else np.dtype(type(operand))
    return {"i": int, "f": float}.get(dtype.kind, dtype)


def _reduce(tracer: Tracer, name: str, a: Any, axis: Any, keepdims: bool, **more: object) -> Any:
    if isinstance(axis, tuple | list) and not axis:  # For NumPy that is no axis, and for the language all.
        a, axis, keepdims = a[None], 0, False
    return tracer.apply(name, a, axis=axis, keepdims=bool(keepdims), **more)


def _accumulator(name: str) -> Callable[..., Any]:
    def accumulate(
        tracer: NumpyTracer, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
    ) -> Any:
        if dtype is None and a.dtype == np.uint8:
            raise Unsupported(f"the {name} of uint8 is uint64, which is not supported: give {name} a dtype")
        total = _reduce(tracer, name, a if dtype is None else _astype(tracer, a, dtype), axis, keepdims)
        return total if dtype is None or total.dtype == dtype else _astype(tracer, total, dtype)

    return accumulate


_sum = _accumulator("sum")


def _mean(tracer: NumpyTracer, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    if dtype is not None and np.dtype(dtype).kind in "iu":  # The sum wraps before it is divided.
        total = _sum(tracer, a, axis, dtype, keepdims=keepdims)
        return _astype(tracer, total / (a.size // max(total.size, 1)), dtype)
    terms = a if dtype is None else _astype(tracer, a, dtype)
    mean = _reduce(tracer, "mean", tracer.widened(terms), axis, keepdims)
    return mean if dtype is None or mean.dtype == dtype else _astype(tracer, mean, dtype)


def _spread(name: str) -> Callable[..., Any]:
    def reduce(
        tracer: NumpyTracer, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
    ) -> Any:
        return _reduce(tracer, name, tracer.widened(a), axis, keepdims, correction=ddof)

    return reduce


def _reducer(name: str) -> Callable[..., Any]:
    return lambda tracer, a, axis=None, *, keepdims=False: _reduce(tracer, name, a, axis, keepdims)


def _truth(name: str) -> Callable[..., Any]:
    return lambda tracer, a, axis=None, *, keepdims=False: _reduce(
        tracer, name, tracer.cast(a, np.dtype(bool)), axis, keepdims
    )


def _astype(tracer: NumpyTracer, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    result = tracer.cast(x, np.dtype(dtype))
    return _copy(tracer, result) if copy else result


def _copy(tracer: NumpyTracer, a: Any) -> Any:
    return tracer.result("copy", a._value, [a])


def _where(tracer: NumpyTracer, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, Proxy) and condition.dtype != np.bool_:
        condition = tracer.operate("ne", condition, 0)
    return tracer.apply("where", condition, *tracer.together("where", x, y))


def _clip(
    tracer: NumpyTracer, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return _copy(tracer, a)
    return tracer.apply("clamp", *tracer.together("clip", a, low, high))


def _nan_to_num(
    tracer: NumpyTracer, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    return tracer.apply("nan_to_num", x, nan, posinf, neginf)


def _round(tracer: NumpyTracer, a: Any, decimals: int = 0) -> Any:
    if decimals != 0:
        raise Unsupported(f"round to decimals={decimals} is not part of the language")
    return tracer.ufunc(np.rint, a) if a.dtype == np.bool_ else tracer.apply("round", a)


def _dot(tracer: NumpyTracer, a: Any, b: Any) -> Any:
    ranks = [getattr(operand, "ndim", 0) for operand in (a, b)]
    if 0 not in ranks and ranks[1] > 2 and ranks[0] > 1:
        raise Unsupported(
            "dot with a right operand of rank 3 or more is not part of the language: use matmul"
        )
    # Unlike a ufunc, dot makes arrays of Python's numbers, so their types count.
    a, b = (tracer.promote(x, np.dtype(_type_of(x))) if _is_weak(x) else x for x in (a, b))
    return tracer.ufunc(np.multiply if 0 in ranks else np.matmul, a, b)


def _expand_dims(tracer: NumpyTracer, a: Any, axis: Any) -> Any:
    axes = axes_of("expand_dims", axis, a.ndim + len(listed(axis)))
    return a[tuple(None if place in axes else slice(None) for place in range(a.ndim + len(axes)))]


def _squeeze(tracer: NumpyTracer, a: Any, axis: Any = None) -> Any:
    ones = [place for place, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else axes_of("squeeze", axis, a.ndim)
    if not set(axes) <= set(ones):
        raise InvalidArgument(f"squeeze cannot drop axis {axis} of shape {list(a.shape)}: its size must be 1")
    return tracer.apply("reshape", a, [size for place, size in enumerate(a.shape) if place not in axes])


def _flip(tracer: NumpyTracer, m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else axes_of("flip", axis, m.ndim)
    return m[tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))]


def _array_split(tracer: NumpyTracer, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not isinstance(indices_or_sections, tuple | list):
        return list(tracer.apply("tensor_split", ary, indices_or_sections, axis))
    return [
        tracer.apply("slice", ary, axis, *ends, 1) for ends in pairwise([None, *indices_or_sections, None])
    ]


def _split(tracer: NumpyTracer, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = _array_split(tracer, ary, indices_or_sections, axis)
    if not isinstance(indices_or_sections, tuple | list) and pieces[0].shape != pieces[-1].shape:
        raise InvalidArgument(
            f"split cannot make {indices_or_sections} equal pieces of axis {axis} of shape {list(ary.shape)}"
        )
    return pieces


def _joiner(name: str) -> Callable[..., Any]:
    def join(tracer: NumpyTracer, arrays: Any, axis: int | None = 0) -> Any:
        pieces = tracer.together(name, *arrays)
        if axis is None and name == "cat":
            pieces, axis = [piece.ravel() for piece in pieces], 0
        return tracer.apply(name, pieces, axis)

    return join


def _full_like(tracer: NumpyTracer, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    return tracer.apply("full", a.shape, fill_value, dtype=dtype)


def _arange(tracer: NumpyTracer, *ends: Any, dtype: Any = None) -> Any:
    tracer.need_constants(ends)
    if any(isinstance(end, float | np.floating) for end in ends):
        return tracer.apply("arange", *ends, dtype=np.dtype(dtype))
    indices = tracer.apply("arange", *ends)
    return indices if dtype is None else _astype(tracer, indices, dtype)


def _take(tracer: NumpyTracer, a: Any, indices: Any, axis: int | None = None) -> Any:
    whole = a.ravel() if axis is None else a
    return _copy(
        tracer, whole._subscript((*[slice(None)] * axes_of("take", axis or 0, whole.ndim)[0], indices))
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **numpy_spellings.FUNCTIONS,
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
    "copy": _copy,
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
    "flatten": lambda tracer, a: _copy(tracer, a.ravel()),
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
}


class NumpyProxy(StandIn):
    _tracer: NumpyTracer

    def _plain_class(self) -> type:
        if (given := vars(self).get("_given_class")) is not None:
            return given  # type: ignore[no-any-return]
        if self._value.is_weak:
            return super()._plain_class()
        library = self._tracer.library
        is_scalar = self.ndim == 0 and library.array_class is np.ndarray  # As NumPy's reductions give.
        return self.dtype.type if is_scalar else library.array_class

    def _is_mutable(self) -> bool:
        return self._tracer.library.is_mutable and issubclass(
            self._plain_class(), self._tracer.library.array_class
        )

    def _is_integer_index(self) -> bool:
        return self.ndim == 0 and not isinstance(self, np.ndarray)

    def _subscript(self, index: object) -> Any:
        part = super()._subscript(index)
        if part.ndim > 0:
            return part
        if any(item is ... for item in listed(index)):
            return self._tracer.stand_in_of(part, self._tracer.library.array_class)
        return _copy(self._tracer, part) if self._tracer.library.array_class is np.ndarray else part

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.enter(self._tracer.call, name, *args, **kwargs)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Any:
        return self._tracer.stand_in_of(self._tracer.apply("T", self), self._plain_class())

    @property
    def mT(self) -> Any:
        return self._tracer.apply("mT", self)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return self._call("reshape", self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return self._call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def __imatmul__(self, other: object) -> Any:
        return self._overwrite("matmul", self @ other) if self._is_mutable() else self @ other

    def __getattr__(self, name: str) -> Callable[..., Any]:
        kind = self._plain_class()
        if name.startswith("_") or not hasattr(kind, name):
            raise AttributeError(f"a traced {kind.__name__} has no attribute {name!r}")
        if not callable(getattr(kind, name)):
            raise Unsupported(f"the attribute {name} is not part of fusemm's language")
        return lambda *args, **kwargs: self._call(name, self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **kwargs: object) -> Any:
        if ufunc is np.add and method == "at" and isinstance(operands[0], Proxy):
            return self._tracer.enter(Proxy._assign, *operands, accumulate=True)
        if method != "__call__":
            raise Unsupported(f"{ufunc.__name__}.{method} is not part of the language")
        if kwargs:
            raise Unsupported(f"{ufunc.__name__} cannot be traced with the keyword {next(iter(kwargs))}")
        return self._tracer.enter(self._tracer.ufunc, ufunc, *operands)

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Any:
        if func is np.linalg.matmul:
            return self._tracer.enter(self._tracer.ufunc, np.matmul, *args, **kwargs)
        name = func.__name__
        if getattr(np.linalg, name, None) is func and f"linalg.{name}" in _FUNCTIONS:
            name = f"linalg.{name}"
        elif getattr(np, name, None) is not func:
            raise Unsupported(f"{func.__module__}.{name} is not part of the language")
        return self._call(name, *args, **kwargs)
