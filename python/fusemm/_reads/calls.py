"""What a call reads, as far as that shows before it is made."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType
from typing import Any

from .code import Purity, Treatment, origin_of, purity_of, treatment_of
from .guards import MISSING
from .objects import CONTAINERS, NATIVE_CALLABLES, is_class, is_constant, is_native
from .record import UNKNOWN, Reads, Returned, Transposed

SILENT: Any = object()  # The call only reports: nothing in it is followed.
_GENERIC: Any = object()
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def result_of_call(
    reads: Reads, frame: FrameType, callee: Any, args: list[Any], keywords: tuple[str, ...]
) -> Any:
    """The last of `args` go by the keywords. Whatever the callee gets unseen counts as used."""
    if type(callee) is not MethodType and not is_class(callee) and not is_native(type(callee)):
        method = reads.class_attribute(type(callee), "__call__")
        if type(method) is FunctionType and is_followed(method):
            callee = MethodType(method, callee)
    while type(callee) is MethodType:
        callee, args = callee.__func__, [callee.__self__, *args]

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


def _native_call(
    reads: Reads, frame: FrameType, callee: Any, args: list[Any], keywords: tuple[str, ...]
) -> Any:
    kind = type(callee)
    is_function = issubclass(kind, NATIVE_CALLABLES)
    module, name = origin_of(callee) if is_function or is_class(callee) else ("", "")
    if (module, name) in (("builtins", "print"), ("_warnings", "warn"), ("builtins", "breakpoint")):
        return SILENT
    owner = getattr(callee, "__self__", MISSING) if is_function else MISSING

    if all(map(is_constant, args)):
        count = len(args) - len(keywords)
        given = tuple(args[:count]), tuple(zip(keywords, args[count:], strict=True))
        try:
            if callee is str or type(owner) is str:
                return _Getter(callee, *given)()
            if is_function and purity_of(module, name) is Purity.SETTING:
                return reads.answer(_Getter(callee, *given))
            if type(owner) is ContextVar and name == "get" and reads.places.of(owner):
                return reads.answer(_Getter(ContextVar.get, *given), owner, name=owner.name)
            is_cache = kind.__name__ == "_lru_cache_wrapper"
            if (is_cache or issubclass(kind, weakref.ref)) and (place := reads.places.of(callee)):
                with reads.stand_ins.suspended():
                    return reads.answer(_Getter(kind.__call__, *given), callee, name=f"{place.name}()")
        except (LookupError, TypeError, ValueError):  # The call itself will raise it.
            reads.serves_once(f"{name or 'a cached function'} has raised an error")
            return UNKNOWN
    if type(owner) is str and name in ("format", "format_map"):  # Its fields may name attributes.
        reads.use_all(args)
        for attribute in re.findall(r"\.(\w+)", owner):
            reads.attribute_of_any(attribute)
    if keywords:
        return _GENERIC
    if issubclass(type(owner), list | dict) or name in ("__getattribute__", "__setattr__"):
        args = args if owner is MISSING else [owner, *args]
        handler = _METHODS.get(name)
    else:
        handler = _BUILTINS.get(name) if module == "builtins" and owner is not callee else None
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
        reads.attribute_of_any(name, may_be_missing=True)
    found = reads.attribute(owner, name)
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
        reads.use(reads.attribute(owner, name), directly=False)
    return UNKNOWN


def _isinstance(reads: Reads, frame: FrameType, value: Any, classes: Any) -> Any:
    if reads.stand_ins.is_stand_in(value) and classes is not UNKNOWN:
        reads.stand_ins.check_type_test(value, classes)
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
    place = reads.places.of(value)
    return reads.length(place) if place is not None and type(value) in CONTAINERS else _GENERIC


def _id(reads: Reads, frame: FrameType, value: Any) -> Any:
    reads.compare_identities(value, UNKNOWN)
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
    "vars": lambda reads, frame, owner: reads.attribute(owner, "__dict__"),
    "globals": lambda reads, frame: reads.places.shared(frame.f_globals).value,
    "isinstance": _isinstance,
    "issubclass": lambda reads, frame, kind, classes: UNKNOWN,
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
