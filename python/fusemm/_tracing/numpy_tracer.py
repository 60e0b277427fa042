"""Traces NumPy code. It also serves CuPy's and JAX's arrays, whose methods are NumPy's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from .. import _native
from .._kinds import HELD, is_held, name_of_dtype
from .._libraries import Jax
from .._native import InvalidArgument, Unsupported
from .handlers import call_handler, listed
from .numpy_spellings import FUNCTIONS, copy_of
from .proxy import Proxy, StandIn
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

# At rank 0, most functions give an immutable scalar. These give an array,
_GIVE_ARRAYS = {"where", "broadcast_to", "full_like", "zeros_like", "ones_like"}
# and these do if they are given one.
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
            wide = np.int64 if _is_out_of_range(stray[0], np.dtype(np.int32)) else np.int32
            loop = [np.dtype(wide)] * len(loop)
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

    def as_array(self, x: object) -> Any:
        """Makes an array of a Python number, so that its type counts."""
        return self.promote(x, np.dtype(_type_of(x))) if _is_number(x) else x

    def as_arrays(self, name: str, *operands: object) -> list[Any]:
        """`together`, for a function that makes arrays of Python's numbers."""
        return self.together(name, *map(self.as_array, operands))

    def promote(self, x: object, dtype: object) -> Any:
        """In another type, without being rounded to it."""
        dtype = self.library.dtype(name_of_dtype(dtype))
        if not isinstance(x, Proxy):
            return self.apply("full", (), x.item() if isinstance(x, np.generic) else x, dtype=dtype)
        return x if x.dtype == dtype and not x._value.is_weak else self.apply("promote", x, dtype)

    def widened(self, x: Proxy) -> Any:
        """Integers become f64, as in `mean` and the norms."""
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
        if name not in FUNCTIONS:
            raise Unsupported(f"NumPy's {name} is not part of the language")
        if kwargs.get("out") is None:
            kwargs.pop("out", None)
        if kwargs.get("order") == "C":
            del kwargs["order"]
        if name not in _PROMOTING and args and isinstance(args[0], Proxy) and args[0]._value.is_weak:
            args = (self.promote(args[0], args[0].dtype), *args[1:])
        result = call_handler(name, FUNCTIONS[name], self, *args, **kwargs)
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
        return copy_of(self._tracer, part) if self._tracer.library.array_class is np.ndarray else part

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
        if getattr(np.linalg, name, None) is func and f"linalg.{name}" in FUNCTIONS:
            name = f"linalg.{name}"
        elif getattr(np, name, None) is not func:
            raise Unsupported(f"{func.__module__}.{name} is not part of the language")
        return self._call(name, *args, **kwargs)
