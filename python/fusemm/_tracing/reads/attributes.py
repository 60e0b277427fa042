"""Looks an attribute up as Python does, and notes each place that it looks in."""

from __future__ import annotations

import threading
import weakref
from enum import Enum
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from ..._kinds import is_array
from .arrays import Arrays
from .guards import MISSING, Load
from .objects import (
    NATIVE_METHODS,
    class_attribute,
    is_cached_function,
    is_class,
    is_constant,
    is_native_field,
    own_attributes,
    package_of,
)
from .observer import UNKNOWN, Observer, Returned, Transposed
from .places import Places, has_visible_state, joined
from .uses import Uses

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ARRAY_PACKAGES = ("builtins", "fusemm", "torch", "numpy", "cupy", "jax", "jaxlib")


class Attributes:
    def __init__(self, places: Places, arrays: Arrays, stand_ins: Observer, uses: Uses) -> None:
        self.candidates: list[Any] = []  # The objects that an unknown owner may be.
        self._places, self._arrays, self._stand_ins, self._uses = places, arrays, stand_ins, uses
        self._searched: dict[tuple[str, bool], int] = {}

    def of_class(self, kind: type, name: str) -> Any:
        """As it stands in the class or a base."""
        found = class_attribute(kind, name)
        if kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE:
            self._uses.classes[kind] = None
            self._places.read(
                Load.CLASS_ATTRIBUTE, self._places.shared(kind), name, found, f"{kind.__name__}.{name}"
            )
        return found

    def read_of_any(self, name: str, may_be_missing: bool = False) -> None:
        """The owner is unknown, so it may be any that has been used."""
        while (index := self._searched.get((name, may_be_missing), 0)) < len(self.candidates):
            self._searched[name, may_be_missing] = index + 1
            owner = self.candidates[index]
            is_own = name in (own_attributes(owner) or ())
            is_inherited = class_attribute(owner if is_class(owner) else type(owner), name) is not MISSING
            if is_own or ((may_be_missing or is_inherited) and not is_array(owner)):
                self._uses.use(self.read(owner, name), directly=False)

    def read_all(self, owner: object) -> None:
        """For the `self` of a method that is not followed."""
        members = (member for base in type(owner).__mro__ for member in vars(base).values())
        slots = [member.__name__ for member in members if type(member) is MemberDescriptorType]
        # In attributes of this name, PyTorch's context managers keep the state that they will go back to.
        names = [name for name in own_attributes(owner) or () if not name.startswith("prev")]
        found = [self._own_attribute(owner, name) for name in names]
        for value in found + [self._look_up(owner, name) for name in slots]:
            self._uses.use(value, directly=False)

    def read(self, owner: Any, name: str) -> Any:
        """The value, without running any of the user's code. MISSING if there is none."""
        kind = type(owner)
        if owner is UNKNOWN or kind is Transposed:
            self._uses.use(owner)
            self.read_of_any(name)
            return UNKNOWN
        if kind is super:
            return self._inherited(owner, name)
        if issubclass(kind, Enum):  # A member counts as a constant, but may hold what is not.
            self._places.shared(owner)
        elif is_constant(owner):
            return getattr(owner, name, MISSING) if kind is str else UNKNOWN
        if self._stand_ins.is_stand_in(owner):
            return self._stand_ins.attribute_of(owner, name)
        if is_array(owner) and not _is_added_by_subclass(kind, name):
            return self._arrays.attribute(owner, name)
        if issubclass(kind, (threading.local, *weakref.ProxyTypes)):
            return self._places.attribute(place, name) if (place := self._places.of(owner)) else UNKNOWN
        found = self._look_up(owner, name)
        if type(class_attribute(kind, "__getattribute__")) is FunctionType:
            self._uses.use_all((owner, found))
            return UNKNOWN
        if found is MISSING and (fallback := self.of_class(kind, "__getattr__")) is not MISSING:
            return self._result_of(fallback, owner)
        if found is MISSING and not (
            has_visible_state(owner) or issubclass(kind, (type, ModuleType, FunctionType))
        ):
            self._uses.use(owner, directly=False)  # Native code may look further.
        return found

    def _look_up(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        member = self.of_class(kind, name)
        if _takes_precedence(member):
            return self._bound(member, owner, kind, name)
        if is_class(owner):
            found = self.of_class(owner, name)
            found = found if found is MISSING else self._bound(found, MISSING, owner, name)
        else:
            found = self._own_attribute(owner, name)
        return self._bound(member, owner, kind, name) if found is MISSING and member is not MISSING else found

    def _own_attribute(self, owner: object, name: str) -> Any:
        namespace, place = own_attributes(owner), self._places.of(owner)
        if namespace is None:
            return MISSING
        if issubclass(type(owner), ModuleType):
            table = self._places.shared(namespace)
        elif place is not None:
            table = self._places.shared(self._places.attribute(place, "__dict__", joined(place.name, "")))
        else:
            return namespace.get(name, MISSING)
        return self._places.item(table, name)

    def _inherited(self, proxy: Any, name: str) -> Any:
        owner, bases = proxy.__self__, proxy.__self_class__.__mro__
        for base in bases[bases.index(proxy.__thisclass__) + 1 :]:
            self.of_class(base, name)
            if name in vars(base):
                instance = MISSING if owner is proxy.__self_class__ else owner
                return self._bound(vars(base)[name], instance, proxy.__self_class__, name)
        return MISSING

    def _bound(self, member: Any, instance: Any, kind: type, name: str) -> Any:
        """What a member of a class gives for an instance, or for the class if that is MISSING."""
        sort = type(member)
        if class_attribute(sort, "__get__") is MISSING:
            return member
        if sort in (staticmethod, classmethod) and type(member.__func__) is FunctionType:
            return member.__get__(None, kind)
        if sort is FunctionType or sort in NATIVE_METHODS or is_cached_function(member):
            return member.__get__(None if instance is MISSING else instance, kind)
        if instance is not MISSING and sort is property and member.fget is not None:
            return self._result_of(member.fget, instance)
        if instance is not MISSING and is_native_field(sort):
            if (place := self._places.of(instance)) is None:
                return own_attributes(instance) or UNKNOWN if name == "__dict__" else UNKNOWN
            return self._places.attribute(place, name, joined(place.name, "") if name == "__dict__" else None)
        self._uses.use_all((member, instance))
        return UNKNOWN

    def _result_of(self, function: object, instance: object) -> Any:
        if type(function) is FunctionType:
            return Returned(function.__code__)
        self._uses.use_all((function, instance))
        return UNKNOWN


def _is_added_by_subclass(kind: type, name: str) -> bool:
    """Whether an array's attribute is the user's, if it has one at all."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    return owner is None or package_of(owner) not in _ARRAY_PACKAGES


def _takes_precedence(member: object) -> bool:
    """Whether a member of a class hides an instance's attribute of its name."""
    return class_attribute(type(member), "__set__") is not MISSING
