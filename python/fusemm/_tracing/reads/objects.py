"""What kind of state an object has. These go by `type()`, since `__class__` can be made to say anything."""

from __future__ import annotations

import enum
import weakref
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from .guards import MISSING

NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
NATIVE_CALLABLES = (BuiltinFunctionType, MethodWrapperType, *NATIVE_METHODS)

_VIEWS = [type(getattr(kind(), of)()) for kind in (dict, OrderedDict) for of in ("keys", "values", "items")]
CONTAINERS: tuple[type, ...] = (
    tuple,
    list,
    dict,
    set,
    frozenset,
    deque,
    bytearray,
    MappingProxyType,
    *_VIEWS,
)

# Native types whose whole state is in these attributes.
FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    SimpleNamespace: ("__dict__",),
    defaultdict: ("default_factory",),
}

# Immutable native types, by name because their modules may not be loaded.
_VALUES = {
    "builtins": "NoneType ellipsis NotImplementedType bool int float complex str bytes range code",
    "types": "GenericAlias UnionType",
    "typing": "TypeVar Union",
    "re": "Pattern",
    "decimal": "Decimal",
    "datetime": "date time timedelta",
    "numpy": "number bool bool_ character datetime64 dtype",
    "torch": "dtype device layout memory_format finfo iinfo",
    "fusemm": "Config",
    "fusemm._native": "Config Tiling",
}


class _ByType(weakref.WeakKeyDictionary[type, Any]):
    """Remembers a fact of each type, and keeps none alive."""

    def __init__(self, find: Any) -> None:
        super().__init__()
        self._find = find

    def __call__(self, kind: type) -> Any:
        found = self.get(kind, MISSING)
        return self.setdefault(kind, self._find(kind)) if found is MISSING else found


def _is_native(kind: type) -> bool:
    """Whether C code gives it behaviour, and so perhaps state that no attribute shows."""
    return any(
        (type(member) in NATIVE_METHODS[:2] and member.__objclass__ is kind)
        or (type(member) is BuiltinFunctionType and member.__self__ is kind)
        for member in vars(kind).values()
    )


def _is_value_type(kind: type) -> bool:
    is_named = (base.__name__ in _VALUES.get(base.__module__, "").split() for base in kind.__mro__)
    # A Python subclass may have attributes too.
    is_scalar = package_of(kind) == "ml_dtypes" and is_native(kind)
    return (
        is_scalar
        or issubclass(kind, enum.Enum)
        or (any(is_named) and (kind.__dictoffset__ == 0 or _is_native(kind)))
    )


is_native = _ByType(_is_native)
is_value_type = _ByType(_is_value_type)


def native_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if base is object or is_native(base))


def is_constant(value: Any) -> bool:
    """Whether it can never change, and holds nothing that can."""
    kind = type(value)
    if kind is frozenset or (issubclass(kind, tuple) and is_native(kind)):
        return all(map(is_constant, value))
    return value is MISSING or bool(is_value_type(kind))


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]  # Some of Cython's classes have a descriptor there.


def is_native_field(kind: type) -> bool:
    """Whether descriptors of this type only read a field of their owner."""
    return kind in (MemberDescriptorType, GetSetDescriptorType) or kind.__name__ == "_tuplegetter"


def is_cached_function(value: object) -> bool:
    return type(value).__name__ == "_lru_cache_wrapper"


def receiver_of(native: object) -> Any:
    """The object that a native method is bound to. None for a function."""
    receiver = None if getattr(native, "__module__", None) else getattr(native, "__self__", None)
    return None if type(receiver) is ModuleType else receiver


def is_class(value: object) -> bool:
    return issubclass(type(value), type)


def class_attribute(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def own_attributes(owner: object) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return found if issubclass(type(found), dict) else None


def functions_in(member: Any) -> list[FunctionType]:
    """Those that run when a member of a class is used."""
    wrapper = next(
        (kind for kind in (property, staticmethod, classmethod) if issubclass(type(member), kind)), None
    )
    parts = [member] if wrapper is None else [getattr(member, field) for field in FIELDS[wrapper]]
    return [part for part in parts if type(part) is FunctionType]
