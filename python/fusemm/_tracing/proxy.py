"""The values of a function that is being traced, as far as all libraries agree."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

from .. import _native
from .._kinds import is_array
from .._libraries import Library, Shape
from .._native import InvalidArgument, Unsupported


def call_handler(name: str, handler: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Calls what stands in for a library's function, which may lack some of its parameters."""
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


class ProxyOwner(Protocol):
    """What a proxy asks of the tracer that made it."""

    @property
    def library(self) -> Library: ...
    def enter(self, operation: Callable[..., Any], /, *args: object, **kwargs: object) -> Any: ...
    def operate(self, name: str, *operands: object) -> Any: ...
    def apply(self, name: str, /, *args: object, **kwargs: object) -> Any: ...
    def pass_as_they_are(self, positions: Iterable[int]) -> None: ...


class Proxy:
    """A tensor or a run-time scalar in a function that is being traced."""

    def __init__(self, tracer: ProxyOwner, value: _native.Value) -> None:
        self._tracer = tracer
        self._value = value
        # What would share this one's memory in eager code, itself included. They all share the list.
        self._aliases: list[Callable[[], object]] = [weakref.ref(self)]
        # The positions of the float arguments that it follows from.
        self._scalars: frozenset[int] = frozenset()
        self._is_operand = self._requires_grad = False

    def _become_alias_of(self, source: Proxy) -> None:
        if self._value.dtype == source._value.dtype:
            self._aliases = source._aliases
            self._aliases.append(weakref.ref(self))

    def _overwrite(self, name: str, result: Proxy) -> Proxy:
        """An in-place operation is a new value under the old name, as long as nothing else could see it."""
        if any(alias() is not None and alias() is not self for alias in self._aliases):
            raise Unsupported(
                f"in-place {name} would also change an argument or another view of the same memory: "
                "write it out of place"
            )
        old, new = self._value, result._value
        if new.shape != old.shape or _kind(new.dtype) > _kind(old.dtype):
            raise InvalidArgument(
                f"in-place {name} cannot put {new!r} into {old!r}: shape and kind must stay"
            )
        self._value = _native.apply("promote", [new, _native.DType(old.dtype)], {})
        self._requires_grad = result._requires_grad
        return self

    def _subscript(self, index: object) -> Any:
        apply, result, axis = self._tracer.apply, self, 0
        for item in _spelled_out(index, self.ndim):
            if item is None:
                result = apply("unsqueeze", result, axis)
            elif isinstance(item, slice):
                result = apply(
                    "slice", result, axis, item.start, item.stop, 1 if item.step is None else item.step
                )
            else:
                result = apply("select", result, axis, item)
                continue
            axis += 1
        return result

    def _assign(self, *args: object) -> NoReturn:
        raise Unsupported(
            "assignment to elements (__setitem__) is not part of the language: use where() or cat()"
        )

    def _needs_data(self, use: str) -> NoReturn:
        if self.ndim == 0:
            self._tracer.pass_as_they_are(self._scalars)
        raise Unsupported(
            f"{use} needs the contents of {self._value!r}, which are unknown while tracing: "
            "control flow and plain Python cannot depend on a traced value, so use where()"
        )

    def __repr__(self) -> str:
        if self._value.is_weak:
            self._tracer.pass_as_they_are(self._scalars)
        return repr(self._value)

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def dtype(self) -> Any:
        return self._tracer.library.dtype(self._value.dtype)


# The special methods and methods that ask for a tensor's contents, and what messages call them.
USES_OF_DATA = {
    "__bool__": "if, while, and, or, not or bool()",
    "__float__": "float() or a math function",
    "__int__": "int()",
    "__round__": "round()",
    "__index__": "an index or a size",
    "__hash__": "a set or a dict",
    "__array__": "conversion to an array",
    "item": "item()",
    "tolist": "tolist()",
}


def _binary(name: str) -> Callable[[StandIn, object], Any]:
    return lambda self, other: self._operate(name, self, other)


def _reflected(name: str) -> Callable[[StandIn, object], Any]:
    return lambda self, other: self._operate(name, other, self)


def _augmented(name: str) -> Callable[[StandIn, object], Any]:
    def update(self: StandIn, other: object) -> Any:
        result = self._operate(name, self, other)
        return self._overwrite(name, result) if self._is_mutable() else result

    return update


def _unary(name: str) -> Callable[[StandIn], Any]:
    return lambda self: self._operate(name, self)


def _refusing(use: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self._needs_data(use)


class StandIn(Proxy):
    """A proxy that the function itself gets. It has Python's operators, and passes `isinstance`."""

    def _plain_class(self) -> type:
        """That of what the plain function would have."""
        return (bool, int, float)[_kind(self._value.dtype)]

    __class__ = property(lambda self: self._plain_class())

    def _is_mutable(self) -> bool:
        return False

    def _operate(self, name: str, *operands: object) -> Any:
        proxies = [operand for operand in operands if isinstance(operand, Proxy)]
        is_python = all(isinstance(operand, int | float) for operand in operands)
        if is_python and any(proxy._value.dtype == "bool" for proxy in proxies):  # It is an int to Python.
            self._tracer.pass_as_they_are(frozenset().union(*(proxy._scalars for proxy in proxies)))
        return self._tracer.enter(self._tracer.operate, name, *operands)

    def __getitem__(self, index: object) -> Any:
        return self._subscript(index)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() of a value of rank 0")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    __setitem__ = Proxy._assign
    __add__, __radd__, __iadd__ = _binary("add"), _reflected("add"), _augmented("add")
    __sub__, __rsub__, __isub__ = _binary("sub"), _reflected("sub"), _augmented("sub")
    __mul__, __rmul__, __imul__ = _binary("mul"), _reflected("mul"), _augmented("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("div"), _reflected("div"), _augmented("div")
    __pow__, __rpow__, __ipow__ = _binary("pow"), _reflected("pow"), _augmented("pow")
    __and__, __rand__, __iand__ = _binary("and"), _reflected("and"), _augmented("and")
    __or__, __ror__, __ior__ = _binary("or"), _reflected("or"), _augmented("or")
    __xor__, __rxor__, __ixor__ = _binary("xor"), _reflected("xor"), _augmented("xor")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __lshift__, __rshift__ = _binary("bitwise_left_shift"), _binary("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __neg__, __pos__, __abs__, __invert__ = _unary("neg"), _unary("pos"), _unary("abs"), _unary("invert")


for _name, _use in USES_OF_DATA.items():
    setattr(StandIn, _name, _refusing(_use))


def _kind(dtype: str) -> int:
    return 0 if dtype == "bool" else 1 if "int" in dtype else 2


def _spelled_out(index: object, rank: int) -> list[Any]:
    """The integers, slices and Nones of a subscript, with slices in place of its ellipsis."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        is_integer = hasattr(item, "__index__") and not isinstance(item, bool | Proxy) and not is_array(item)
        if not (is_integer or item is None or item is ... or isinstance(item, slice)):
            raise Unsupported(
                "indexing by a tensor, a list or a mask (a gather) is not part of the language: "
                "use integers, slices, None and an ellipsis"
            )
    spare = rank - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise InvalidArgument(f"the index {index!r} has too many parts for a tensor of rank {rank}")
    return [part for item in items for part in ([slice(None)] * spare if item is ... else [item])]
