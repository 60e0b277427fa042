"""What a call reads, as far as that shows before it is made."""

from __future__ import annotations

import inspect
import re
import sys
import weakref
from abc import ABCMeta
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, get_args

from ..._kinds import is_array
from .code import Purity, Treatment, origin_of, purity_of, purity_of_unfollowed, treatment_of
from .guards import MISSING
from .objects import CONTAINERS, NATIVE_CALLABLES, is_cached_function, is_class, is_constant, is_native
from .observer import UNKNOWN, Query, Returned, Transposed
from .record import Reads

_GENERIC: Any = object()
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Silent(NamedTuple):
    """The result of a call in which nothing is followed: it only reports, or a guard repeats it."""

    result: Any


def result_of_call(
    reads: Reads, frame: FrameType, callee: Any, args: list[Any], keywords: tuple[str, ...]
) -> Any:
    """The last of `args` go by the keywords. The arguments of code that is not followed count as used."""
    if type(callee) is not MethodType and not is_class(callee) and not is_native(type(callee)):
        method = reads.attributes.of_class(type(callee), "__call__")
        if type(method) is FunctionType and is_followed(method):
            callee = MethodType(method, callee)
    while type(callee) is MethodType:
        callee, args = callee.__func__, [callee.__self__, *args]

    purity = purity_of_unfollowed(callee) if type(callee) is FunctionType else None
    if purity is Purity.SETTING and (answer := _asked(reads, callee, args, keywords)) is not _GENERIC:
        return Silent(answer)
    if purity is Purity.UNCHECKED:
        reads.serves_once(f"it uses {callee.__name__} in a way that cannot be followed")
    if type(callee) is FunctionType and is_followed(callee):
        reads.use_all(arg for arg in args if type(arg) is Transposed)
        return UNKNOWN if callee.__code__.co_flags & _SUSPENDS else Returned(callee.__code__)
    result = _native_call(reads, frame, callee, args, keywords)
    if result is _GENERIC:
        reads.use_all((callee, *args))
        return UNKNOWN
    return result


def is_followed(function: FunctionType) -> bool:
    return treatment_of(function.__globals__.get("__name__")) is Treatment.FOLLOWED


@dataclass(frozen=True)
class _Getter:
    """A call with constant arguments, whose answer a guard can ask for again."""

    function: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, *subject: Any) -> Any:
        return self.function(*subject, *self.args, **dict(self.keywords))


def _with_arguments(function: Any, args: list[Any], keywords: tuple[str, ...]) -> _Getter:
    count = len(args) - len(keywords)
    return _Getter(function, tuple(args[:count]), tuple(zip(keywords, args[count:], strict=True)))


def _asked(reads: Reads, function: Any, args: list[Any], keywords: tuple[str, ...], name: str = "") -> Any:
    """Makes the call ahead of the function, and guards it. Only its first argument may vary."""
    has_subject = len(args) > len(keywords) and not is_constant(args[0])
    subject, rest = args[:has_subject], args[has_subject:]
    if (
        not all(map(is_constant, rest))
        or not all(map(reads.places.of, subject))
        or any(map(is_array, subject))
    ):
        return _GENERIC
    try:
        with reads.stand_ins.suspended():
            return reads.answer(_with_arguments(function, rest, keywords), *subject, name=name)
    except Exception:  # The call itself will raise it.
        reads.serves_once(f"{function.__name__} has raised an error")
        return UNKNOWN


def _native_call(
    reads: Reads, frame: FrameType, callee: Any, args: list[Any], keywords: tuple[str, ...]
) -> Any:
    kind = type(callee)
    is_function = issubclass(kind, NATIVE_CALLABLES)
    module, name = origin_of(callee) if is_function or is_class(callee) else ("", "")
    owner = getattr(callee, "__self__", MISSING) if is_function else MISSING
    is_output = name in ("write", "flush") and any(owner is stream for stream in (sys.stdout, sys.stderr))
    if is_output or (module, name) in (
        ("builtins", "print"),
        ("_warnings", "warn"),
        ("builtins", "breakpoint"),
    ):
        return Silent(None)
    if (kind is Query or callee is str or type(owner) is str) and all(map(is_constant, args)):
        with suppress(LookupError, TypeError, ValueError):  # The call itself will raise it.
            return _with_arguments(callee.answer if kind is Query else callee, args, keywords)()
    if is_function and purity_of(module, name) is Purity.SETTING:
        return _asked(reads, callee, args, keywords)
    if type(owner) is ContextVar and name == "get":
        return _asked(reads, ContextVar.get, [owner, *args], keywords, owner.name)
    if issubclass(kind, weakref.ref) and (place := reads.places.of(callee)):
        return _asked(reads, kind.__call__, [callee, *args], keywords, f"{place.name}()")
    if is_cached_function(callee) and (place := reads.places.of(callee)):
        return _asked(reads, callee, args, keywords, f"{place.name}()")
    if type(owner) is str and name in ("format", "format_map"):  # Its fields may name attributes.
        reads.use_all(args)
        for attribute in re.findall(r"\.(\w+)", owner):
            reads.attributes.read_of_any(attribute)
    if keywords:
        return _GENERIC
    if issubclass(type(owner), list | dict) or name in ("__getattribute__", "__setattr__"):
        args = args if owner is MISSING else [owner, *args]
        handler = _METHODS.get(name)
    else:
        handler = _BUILTINS.get(name) if module in ("builtins", "_operator") and owner is not callee else None
    if handler is None or not _takes(handler, len(args)):
        return _GENERIC
    return handler(reads, frame, *args)


def _takes(handler: Callable[..., Any], count: int) -> bool:
    most = handler.__code__.co_argcount - 2
    return most - len(handler.__defaults__ or ()) <= count <= most


def _getattr(reads: Reads, frame: FrameType, owner: Any, name: Any, default: Any = MISSING) -> Any:
    if type(name) is not str:
        return _GENERIC
    if owner is UNKNOWN:
        reads.attributes.read_of_any(name, may_be_missing=True)
    found = reads.attributes.read(owner, name)
    if found is MISSING:
        return UNKNOWN if default is MISSING else default
    if found is UNKNOWN or type(found) is Returned:
        reads.use(default)
    return found


def _inspects(reads: Reads, frame: FrameType, owner: Any, name: Any, assigned: Any = None) -> Any:
    """hasattr, and what writes an attribute: the guard must see that it changes."""
    reads.use(assigned, directly=False)
    return _GENERIC if _getattr(reads, frame, owner, name) is _GENERIC else UNKNOWN


def _getattribute(reads: Reads, frame: FrameType, owner: Any, name: Any) -> Any:
    if type(name) is not str:
        reads.serves_once("it reads an attribute whose name cannot be followed")
    else:
        reads.use(reads.attributes.read(owner, name), directly=False)
    return UNKNOWN


def _classes_in(reads: Reads, classes: Any) -> list[Any]:
    if (place := reads.places.of(classes)) is not None and type(classes) is tuple:
        reads.places.contents(place)
    parts = classes if type(classes) is tuple else get_args(classes)
    return [found for part in parts for found in _classes_in(reads, part)] if parts else [classes]


def _isinstance(reads: Reads, frame: FrameType, value: Any, classes: Any) -> Any:
    listed = [kind for kind in _classes_in(reads, classes) if is_class(kind)]
    if reads.stand_ins.is_stand_in(value):
        reads.stand_ins.check_type_test(value, listed)
    elif reads.places.of(value) is not None:
        # An abstract class or a protocol goes by more than the type.
        for kind in (kind for kind in listed if isinstance(kind, ABCMeta)):
            reads.answer(_Getter(isinstance, (kind,), ()), value)
    return UNKNOWN


def _issubclass(reads: Reads, frame: FrameType, kind: Any, classes: Any) -> Any:
    _classes_in(reads, classes)
    return UNKNOWN


def _type(reads: Reads, frame: FrameType, value: Any) -> Any:
    if reads.stand_ins.is_stand_in(value):
        reads.stand_ins.check_type_test(value)
    return UNKNOWN if value is UNKNOWN or type(value) is Transposed else type(value)


def _super(reads: Reads, frame: FrameType, kind: Any = MISSING, instance: Any = MISSING) -> Any:
    if kind is MISSING and frame.f_code.co_argcount:
        kind, instance = (frame.f_locals.get(name) for name in ("__class__", frame.f_code.co_varnames[0]))
    return inherited_by(kind, instance) or _GENERIC


def inherited_by(kind: Any, instance: Any) -> Any:
    """`super(kind, instance)`, or None if those are not known."""
    fits = is_class(kind) and (
        kind in type(instance).__mro__ or (is_class(instance) and kind in instance.__mro__)
    )
    return super(kind, instance) if fits else None


def _len(reads: Reads, frame: FrameType, value: Any) -> Any:
    if is_array(value) or reads.stand_ins.is_stand_in(value):
        shape = reads.attributes.read(value, "shape")
        return shape[0] if isinstance(shape, tuple) and shape else _GENERIC
    place = reads.places.of(value)
    return reads.length(place) if place is not None and type(value) in CONTAINERS else _GENERIC


def _id(reads: Reads, frame: FrameType, value: Any) -> Any:
    reads.compare_identities(value, UNKNOWN)
    return UNKNOWN if reads.places.of(value) is None else reads.answer(id, value)


def _is(reads: Reads, frame: FrameType, a: Any, b: Any) -> Any:
    reads.compare_identities(a, b)
    return UNKNOWN


def _get(reads: Reads, frame: FrameType, table: Any, key: Any, default: Any = None) -> Any:
    found = reads.item(table, key)
    return _GENERIC if found is UNKNOWN else default if found is MISSING else found


def _append(reads: Reads, frame: FrameType, sequence: Any, item: Any) -> Any:
    reads.append(sequence)
    reads.use(item, directly=False)
    return None


_BUILTINS: dict[str, Callable[..., Any]] = {
    "getattr": _getattr,
    **dict.fromkeys(("hasattr", "setattr", "delattr"), _inspects),
    "vars": lambda reads, frame, owner: reads.attributes.read(owner, "__dict__"),
    "globals": lambda reads, frame: reads.places.shared(frame.f_globals).value,
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    **dict.fromkeys(("is_", "is_not"), _is),
    "callable": lambda reads, frame, value: UNKNOWN,
    "type": _type,
    "super": _super,
    "len": _len,
    "id": _id,
}
_METHODS: dict[str, Callable[..., Any]] = {
    "__getattribute__": _getattribute,
    "__setattr__": _inspects,
    "get": _get,
    "append": _append,
}
