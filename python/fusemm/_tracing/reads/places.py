"""The places outside a function that it has read, each with the guard that reads it again."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from ..._kinds import is_array
from ..._nested import items_of
from .guards import MISSING, Check, Load, Step
from .objects import CONTAINERS, FIELDS, is_class, is_constant, native_base

_NAMESPACES = ("_parameters", "_buffers", "_modules")  # nn.Module shows their members as its own attributes.


@dataclass(eq=False)
class Place:
    step: int
    value: Any
    name: str  # As the user would write it. That of a namespace is the prefix of its members'.
    is_used: bool = False  # Whether code that is not followed may have seen into the value.


def has_visible_state(value: object) -> bool:
    """Whether reading its attributes and items tells all about it, so that an equal object would do."""
    kind = type(value)
    if kind is FunctionType:
        return "<" in value.__qualname__  # type: ignore[attr-defined]  # A lambda or a nested one.
    base = native_base(kind)
    is_plain = base in (object, CellType, int, float, str) or base in FIELDS or issubclass(base, CONTAINERS)
    return is_plain or is_array(value)


class Places:
    """An object is outside the function if it has a place. All others were made while the function ran."""

    def __init__(self, found: Callable[[Place], None]) -> None:
        self.steps: list[Step] = []
        self.values: list[Any] = []
        self._by_id: dict[int, Place] = {}
        self._loads: set[Hashable] = set()
        self._contents: list[tuple[Any, list[Any]]] = []
        self._found = found

    def of(self, value: object) -> Place | None:
        return self._by_id.get(id(value))

    def add(
        self, load: Load, source: Place | None, argument: Any, value: Any, check: Check, expected: Any
    ) -> int:
        self.steps.append(Step(load, -1 if source is None else source.step, argument, check, expected))
        self.values.append(value)
        return len(self.steps) - 1

    def assume(self, load: Load, argument: Any, value: Any, name: str) -> Place:
        """A place that needs no check."""
        place = Place(self.add(load, None, argument, value, Check.ANY, None), value, name)
        return self._by_id.setdefault(id(value), place)

    def shared(self, value: Any) -> Place:
        """The place of a class, a module or a namespace. These always count as outside the function."""
        if (place := self.of(value)) is not None:
            return place
        if is_class(value):
            return self.assume(Load.CALL, weakref.ref(value), value, value.__name__)
        return self.assume(Load.FIXED, value, value, value.__name__ if type(value) is ModuleType else "")

    def read(self, load: Load, source: Place | None, argument: Any, value: Any, name: str = "") -> Any:
        """Notes that a load gave `value`, and returns it. Only the first counts: the function may write."""
        key = (load, source, argument)
        if key in self._loads:
            return value
        self._loads.add(key)
        if is_constant(value):
            self.add(load, source, argument, value, Check.EQUAL, value)
        elif (known := self.of(value)) is not None:
            self.add(load, source, argument, value, Check.IS_STEP, known.step)
        else:
            place = Place(self.add(load, source, argument, value, *_check_for(value)), value, name)
            self._by_id[id(value)] = place
            self._found(place)
        return value

    def attribute(self, owner: Place, name: str, label: str | None = None) -> Any:
        """Reads an attribute that native code provides, so that no code of the user's runs."""
        try:
            value = getattr(owner.value, name)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            value = MISSING
        return self.read(
            Load.ATTRIBUTE, owner, name, value, joined(owner.name, name) if label is None else label
        )

    def item(self, table: Place, key: Any, label: str | None = None) -> Any:
        if label is None:
            is_namespace = type(key) is str and table.name[-1:] in ("", ".")
            member = "" if key in _NAMESPACES else key
            label = table.name + member if is_namespace else f"{table.name}[{key!r}]"
        return self.read(Load.ITEM, table, key, dict.get(table.value, key, MISSING), label)

    def length(self, container: Place) -> int:
        return int(self.read(Load.LENGTH, container, None, len(container.value)))

    def element(self, sequence: Place, index: int, label: str | None = None) -> Any:
        base: Any = list if issubclass(type(sequence.value), list) else tuple
        value = base.__getitem__(sequence.value, index)
        return self.read(Load.INDEX, sequence, index, value, label or f"{sequence.name}[{index}]")

    def contents(self, container: Place) -> list[Any]:
        """Reads the whole container. Gives its items, or tuples of them."""
        value, kind = container.value, type(container.value)
        self.keep_contents(value)
        if self.length(container) == 0:
            return []
        if issubclass(kind, list | tuple) and not all(map(is_constant, value)):
            return [self.element(container, index) for index in range(len(value))]
        keys = self.read(Load.CALL, container, tuple, tuple(value), container.name)
        if issubclass(kind, dict) and is_constant(keys):
            return [self.item(container, key) for key in keys]
        if issubclass(kind, dict | MappingProxyType):
            return [keys, self.read(Load.CALL, container, _values_of, _values_of(value), container.name)]
        return [keys]

    def keep_contents(self, container: Any) -> None:
        if issubclass(type(container), list | dict | set | deque | bytearray):
            self._contents.append((container, items_of(container)))

    def have_changed(self, now: tuple[Any, ...], ignored: list[Any]) -> bool:
        """`now` are the steps' values. The guards alone would pass an object like the one it replaced."""
        pairs = zip(self.steps, self.values, now, strict=True)
        stored = ((old, new) for step, old, new in pairs if _is_stored(step, self.values[step.source]))
        containers = (pair for pair in self._contents if not any(pair[0] is log for log in ignored))
        return any(old is not new and not is_constant(old) for old, new in stored) or not all(
            _has_items(*pair) for pair in containers
        )

    def undo(self) -> None:
        """Puts back what the function has changed."""
        for container, old in reversed(self._contents):
            if not _has_items(container, old):
                container.clear()
                if isinstance(container, dict):
                    for key, value in zip(old[::2], old[1::2], strict=True):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(old)
        for step, old in zip(self.steps, self.values, strict=True):
            if _is_stored(step, owner := self.values[step.source]):
                _restore(step, owner, old)


def joined(prefix: str, name: str) -> str:
    return f"{prefix.removesuffix('.')}.{name}" if prefix else name


def _check_for(value: object) -> tuple[Check, Any]:
    if has_visible_state(value):
        return Check.TYPE_IS_REFERENT, weakref.ref(type(value))
    if type(value).__weakrefoffset__:
        return Check.IS_REFERENT, weakref.ref(value)
    return Check.IS, value


def _values_of(mapping: Any) -> tuple[Any, ...]:
    return tuple(mapping.values())


def _has_items(container: Any, items: list[Any]) -> bool:
    now = items_of(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _is_stored(step: Step, owner: object) -> bool:
    """Whether it loads an object that is kept there, and not one that is made for each load."""
    if step.load is not Load.ATTRIBUTE:
        return step.load in (Load.ITEM, Load.CLASS_ATTRIBUTE)
    slots = (name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ()))
    return type(owner) is CellType or step.argument in slots


def _restore(step: Step, owner: Any, old: Any) -> None:
    key = step.argument
    if step.load is Load.ATTRIBUTE:
        if old is not MISSING:
            object.__setattr__(owner, key, old)
    elif step.load is Load.CLASS_ATTRIBUTE:
        if vars(owner).get(key, old) is not old:
            delattr(owner, key) if old is MISSING else setattr(owner, key, old)
    elif dict.get(owner, key, MISSING) is not old:
        operator.delitem(owner, key) if old is MISSING else operator.setitem(owner, key, old)
