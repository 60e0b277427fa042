"""The values of a function that is being traced, as far as all libraries agree."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

from .. import _native
from .._libraries import Library, Shape
from .._native import InvalidArgument, Unsupported
from .subscripts import Subscript, parse_subscript


class ProxyOwner(Protocol):
    """What a proxy asks of the tracer that made it."""

    follows_numpy: bool

    @property
    def library(self) -> Library: ...
    def enter(self, operation: Callable[..., Any], /, *args: object, **kwargs: object) -> Any: ...
    def inward(self, value: Any) -> Any: ...
    def operate(self, name: str, *operands: object) -> Any: ...
    def apply(self, name: str, /, *args: object, **kwargs: object) -> Any: ...
    def pass_as_they_are(self, positions: Iterable[int]) -> None: ...
    def check_overwrite(self, name: str, proxy: Proxy) -> None: ...


View = Callable[[_native.Value], _native.Value]


def view_after(
    first: View, name: str, terms: list[object], keywords: dict[str, object], piece: int | None = None
) -> View:
    def view(whole: _native.Value) -> Any:
        outcome = _native.apply(name, [first(whole), *terms], keywords)
        return outcome if piece is None else outcome[piece]

    return view


class Memory:
    """What a tensor and its views share in eager code."""

    def __init__(self, value: _native.Value) -> None:
        self.value = value
        self.holders: list[weakref.ref[Proxy]] = []
        self.original: _native.Value | None = None  # Of an operand, whose memory is the caller's.
        self.is_snapshot = False  # Of an array that the function goes on using unseen.

    @property
    def is_updated(self) -> bool:
        return self.original is not None and self.value is not self.original

    def others(self, proxy: Proxy) -> list[Proxy]:
        return [other for holder in self.holders if (other := holder()) is not None and other is not proxy]


def _refuse_unknown_sharing(name: str) -> NoReturn:
    raise Unsupported(
        f"in-place {name} would change memory that may or may not be shared, as after "
        "reshape, flatten, contiguous or a cast: use view, or write it out of place"
    )


class Proxy:
    """A tensor or a run-time scalar in a function that is being traced."""

    def __init__(self, tracer: ProxyOwner, value: _native.Value) -> None:
        self._tracer = tracer
        self._held = value
        self._outdated_by: str | None = None  # An in-place operation that may or may not have changed it.
        self._own_memory()
        # The positions of the float arguments that it follows from.
        self._scalars: frozenset[int] = frozenset()
        self._is_operand = self._requires_grad = False

    @property
    def _value(self) -> _native.Value:
        if self._outdated_by is not None:
            _refuse_unknown_sharing(self._outdated_by)
        return self._held

    def _own_memory(self) -> None:
        self._memory = Memory(self._value)
        self._memory.holders.append(weakref.ref(self))
        # From the memory's value to this one. None if only strides or types tell whether it is a view.
        self._view: View | None = lambda whole: whole

    def _become_alias_of(self, source: Proxy) -> None:
        if self._value.dtype == source._value.dtype:
            self._memory, self._view = source._memory, None
            self._memory.holders.append(weakref.ref(self))

    def _settle_memory(self) -> None:
        """A view that nothing else shares, of memory that is not the caller's, may as well own its memory."""
        if self._memory.original is None and not self._memory.others(self):
            self._own_memory()

    def _overwrite(self, name: str, result: Proxy) -> Proxy:
        """An in-place operation gives a new value to the memory, and so to all its views."""
        old, new = self._value, result._value
        if new.shape != old.shape or _kind(new.dtype) > _kind(old.dtype):
            raise InvalidArgument(
                f"in-place {name} cannot put {new!r} into {old!r}: shape and kind must stay"
            )
        self._tracer.check_overwrite(name, self)
        self._settle_memory()
        memory = self._memory
        if memory.is_snapshot:
            raise Unsupported(
                f"in-place {name} cannot write to an array that NumPy has made, or to a view of an "
                "outside one: pass it as an argument, or make it with zeros_like"
            )
        if self._view is None:
            _refuse_unknown_sharing(name)
        # The caller will see it rounded.
        conversion = "cast" if memory.original is not None and new.dtype != old.dtype else "promote"
        memory.value = _native.assign(
            memory.value, self._view, _native.apply(conversion, [new, _native.DType(old.dtype)], {})
        )
        for holder in [self, *memory.others(self)]:
            if holder._view is None:
                holder._outdated_by = name
            else:
                holder._held = holder._view(memory.value)
            holder._requires_grad |= result._requires_grad
        return self

    def _viewed(self, index: object) -> tuple[Proxy, Subscript]:
        tracer = self._tracer
        items = [self._index_term(item) for item in (index if isinstance(index, tuple) else [index])]
        subscript = parse_subscript(
            items, self.ndim, lambda item: isinstance(item, Proxy), tracer.follows_numpy
        )
        part = self
        for name, *terms in subscript.view or ([] if subscript.tensors else [("view", self.shape)]):
            part = tracer.apply(name, part, *terms)
        return part, subscript

    def _index_term(self, item: Any) -> Any:
        apply, int64 = self._tracer.apply, self._tracer.library.dtype("int64")
        if isinstance(item, range):
            return apply("arange", item.start, item.stop, item.step)
        if isinstance(item, slice):
            for bound in self._tracer.inward([item.start, item.stop, item.step]):
                if isinstance(bound, Proxy):
                    bound._needs_data("the bound of a slice, unlike an index,")
        if isinstance(item, list) and all(type(entry) is int for entry in item):
            entries = [apply("full", (1,), entry, int64) for entry in item]
            return apply("cat", entries) if entries else apply("arange", 0)
        is_narrow = isinstance(item, Proxy) and item._value.dtype in ("uint8", "int8", "int16")
        return apply("cast", item, int64) if is_narrow and self._tracer.follows_numpy else item

    def _subscript(self, index: object) -> Any:
        part, (_, tensors, axes, position) = self._viewed(index)
        if not tensors:
            return part
        result = self._tracer.apply("index", part, tensors, axes=axes, position=position)
        if all(tensor._is_integer_index() for tensor in tensors):
            result._become_alias_of(part)
            if part._view is not None:
                terms: list[object] = [[tensor._value for tensor in tensors]]
                result._view = view_after(part._view, "index", terms, {"axes": axes, "position": position})
        return result

    def _is_integer_index(self) -> bool:
        """Whether a subscript takes it for an integer, and so gives a view."""
        return self.ndim == 0

    def _assign(self, index: object, values: object, accumulate: bool = False) -> None:
        self._settle_memory()
        apply = self._tracer.apply
        part, (_, tensors, axes, position) = self._viewed(index)
        if tensors:
            new = apply("index_put", part, tensors, values, accumulate, axes=axes, position=position)
        else:
            new = apply("assign", part, apply("add", part, values) if accumulate else values)
        part._overwrite("assignment", new)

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
        return self._held.shape

    @property
    def ndim(self) -> int:
        return len(self._held.shape)

    @property
    def dtype(self) -> Any:
        return self._tracer.library.dtype(self._held.dtype)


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


def _operators(name: str) -> tuple[Callable[[StandIn, object], Any], ...]:
    return _binary(name), _reflected(name), _augmented(name)


def _unary(name: str) -> Callable[[StandIn], Any]:
    return lambda self: self._operate(name, self)


def _refusing(use: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self._needs_data(use)


class StandIn(Proxy):
    """A proxy that the function itself gets. It has Python's operators, and passes `isinstance`."""

    def _plain_class(self) -> type:
        """The class that this value would have in the plain function."""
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
        return self._tracer.enter(type(self)._subscript, self, index)

    def __setitem__(self, index: object, values: object) -> None:
        self._tracer.enter(Proxy._assign, self, index, values)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() of a value of rank 0")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __neg__, __pos__, __abs__, __invert__ = _unary("neg"), _unary("pos"), _unary("abs"), _unary("invert")


for _name, _use in USES_OF_DATA.items():
    setattr(StandIn, _name, _refusing(_use))


def _kind(dtype: str) -> int:
    """0 for bool, 1 for an integer type and 2 for a floating one."""
    return 0 if dtype == "bool" else 1 if "int" in dtype else 2
