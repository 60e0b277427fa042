"""What reading and using Python's objects means for the guards.

A value that is only passed around is checked lightly: a constant by value, and anything else by type or
identity. It is *used* when code that is not followed gets it. Then all that it holds counts as read, and it
may be any later value that the follower does not know.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..._kinds import is_array, is_subclass
from ..._native import DecodedSteps, Unsupported
from .arrays import Arrays
from .attributes import Attributes
from .code import Purity, origin_of, purity_of
from .guards import MISSING, Check, Guards, Load
from .objects import (
    CONTAINERS,
    FIELDS,
    NATIVE_CALLABLES,
    class_attribute,
    functions_in,
    is_cached_function,
    is_class,
    is_constant,
    is_native,
    is_native_field,
    native_base,
    own_attributes,
    package_of,
    receiver_of,
)
from .observer import UNKNOWN, Observer, Query, Returned, Transposed
from .places import Place, Places, has_visible_state

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Reads:
    def __init__(self, stand_ins: Observer, roots: tuple[object, ...]) -> None:
        self.stand_ins = stand_ins
        self.places = Places(self._found)
        self.arrays = Arrays(self.places, stand_ins, self)
        self.attributes = Attributes(self.places, self.arrays, stand_ins, self)
        self.classes: dict[type, None] = {}  # Those whose methods may come to run.
        self.natives: set[str] = set()  # The names of the native functions that it has used.
        self.obstacle: str | None = None  # Why the trace serves only one call.
        self.refusal: BaseException | None = None
        self._roots = roots
        self._captured: list[int] = []
        self._functions: dict[CodeType, list[Place]] = defaultdict(list)
        self._compared: dict[Place, None] = {}
        self._appended: set[Place] = set()

    def root(self, index: int, name: str) -> None:
        self.places.read(Load.ROOT, None, index, self._roots[index], name)

    def refuse(self, error: BaseException) -> None:
        """The error is raised once the function is done: in the midst of an `__exit__` it would do harm."""
        self.refusal = self.refusal or error

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal

    def serves_once(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def _found(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        self.classes[value if is_class(value) else kind] = None
        if is_array(value):
            self.stand_ins.found_array(value)
        elif kind is FunctionType:
            self._functions[self.places.attribute(place, "__code__")].append(place)
        elif kind is MethodType:
            self.places.attribute(place, "__func__")
            self.places.attribute(place, "__self__", "self")
        elif issubclass(kind, NATIVE_CALLABLES) and receiver_of(value) is not None:
            self.places.attribute(place, "__self__")
        elif (wrapper := native_base(kind)) in (property, staticmethod, classmethod):
            for field in FIELDS[wrapper]:
                self.places.attribute(place, field)
        elif package_of(kind) == "fusemm" and hasattr(kind, "_body"):
            self.places.attribute(place, "_body", place.name)

    # Functions

    def enter(self, code: CodeType, first_argument: object, is_nested: bool) -> bool:
        """Reads a function's closure and defaults. False if the function is neither known nor newly made."""
        if code not in self._functions and not is_nested:
            self._find_method(code, first_argument)
        places = self._functions.get(code)
        while places:
            self._read_function(places.pop())
        return places is not None or is_nested

    def enter_unfollowed(self, code: CodeType, first_argument: object) -> None:
        """Trusted code may call what its closure holds, and depends on the attributes of its `self`."""
        while self._functions.get(code):
            self._read_function(self._functions[code].pop())
        if (place := self.places.of(first_argument)) is not None and not is_array(first_argument):
            if type(first_argument) is FunctionType:
                self._read_function(place)
            elif code.co_varnames[0] == "self" and not is_class(first_argument):
                self.attributes.read_all(first_argument)

    def _find_method(self, code: CodeType, owner: Any) -> None:
        """Python calls special methods with no bytecode that names them."""
        for kind in (type(owner), *([owner] if is_class(owner) else []), *self.classes):
            for base in kind.__mro__:
                for name, member in vars(base).items():
                    if any(function.__code__ is code for function in functions_in(member)):
                        self.attributes.of_class(kind, name)
                        self.attributes.of_class(base, name)
                        return

    def _read_function(self, place: Place) -> None:
        function, places = place.value, self.places
        code = function.__code__
        if has_visible_state(function):
            places.attribute(place, "__globals__", "")
        if function.__closure__:
            cells = places.shared(places.attribute(place, "__closure__"))
            for index, name in enumerate(code.co_freevars):
                places.attribute(places.shared(places.element(cells, index)), "cell_contents", name)
        if (defaults := places.of(places.attribute(place, "__defaults__"))) is not None:
            names = code.co_varnames[: code.co_argcount][-places.length(defaults) :]
            for index, name in enumerate(names):
                places.element(defaults, index, name)
        if function.__kwdefaults__:
            keywords = places.shared(places.attribute(place, "__kwdefaults__", ""))
            for name in function.__kwdefaults__:
                places.item(keywords, name, name)

    def global_variable(self, namespace: dict[str, Any], builtins: dict[str, Any], name: str) -> Any:
        found = self.places.item(self.places.shared(namespace), name)
        return builtins.get(name, UNKNOWN) if found is MISSING else found

    def answer(self, getter: Callable[..., Any], subject: object = MISSING, *, name: str = "") -> Any:
        """What a getter gives now. The guard calls it too."""
        if subject is MISSING:
            return self.places.read(Load.CALL, None, getter, getter(), name)
        return self.places.read(Load.CALL, self.places.shared(subject), getter, getter(subject), name)

    # Items

    def item(self, container: Any, key: Any) -> Any:
        """`container[key]`, MISSING if a dict has no such key, or UNKNOWN if this cannot tell."""
        method = class_attribute(type(container), "__getitem__")
        place = self.places.of(container)
        if method is dict.__getitem__ and (is_constant(key) or type(key) is type):
            return dict.get(container, key, MISSING) if place is None else self.places.item(place, key)
        is_sequence = method in (list.__getitem__, tuple.__getitem__) or is_subclass(
            type(container), "torch", "Size"
        )
        if is_sequence and type(key) is int:
            size = len(container) if place is None else self.length(place)
            if -size <= key < size:
                return container[key] if place is None else self.places.element(place, key % size)
        return UNKNOWN

    def length(self, container: Place) -> int:
        if container in self._appended:
            self.serves_once(f"it changes {container.name}")
        return self.places.length(container)

    def append(self, sequence: object) -> None:
        """A list that is only appended to is a log, on which no result depends."""
        if (place := self.places.of(sequence)) is not None and place not in self._appended:
            self.places.keep_contents(sequence)
            self._appended.add(place)

    def compare_identities(self, a: object, b: object) -> None:
        if not (is_constant(a) or is_constant(b)):
            self.stand_ins.check_identity_test(a, b)
            self._compared.update((place, None) for place in map(self.places.of, (a, b)) if place)
        elif type(a) in (bool, float) or type(b) in (bool, float):
            self.stand_ins.check_identity_test(a, b)

    # Uses

    def use_all(self, values: Iterable[object]) -> None:
        for value in values:
            self.use(value)

    def use(self, value: Any, directly: bool = True) -> None:
        """Unless it is used `directly`, the code may well ignore the value, so it is no reason to refuse."""
        waiting, seen = [(value, directly)], set()
        while waiting:
            value, directly = waiting.pop()
            if type(value) is Transposed:
                value = value.array
            if (
                value is UNKNOWN
                or type(value) in (Returned, Query)
                or id(value) in seen
                or is_constant(value)
            ):
                continue
            seen.add(id(value))
            if not self.stand_ins.is_stand_in(value):
                is_wrapper = type(value) in (MethodType, partial, *NATIVE_CALLABLES)
                waiting += [(part, directly and is_wrapper) for part in self._parts(value, directly)]

    def _parts(self, value: Any, directly: bool) -> list[Any]:
        """Notes a use, and gives all else that is used with it."""
        kind = type(value)
        if is_class(value) or issubclass(kind, ModuleType):
            self.places.shared(value)
        place = self.places.of(value)
        if is_array(value):
            if place is not None:
                self._use_array(place)
            return []
        if is_class(value):
            self._check_native(native_base(value), directly)
        elif issubclass(kind, NATIVE_CALLABLES):
            self._check_native(value, directly)
            if is_class(owner := receiver_of(value)):
                self.classes[self.places.shared(owner).value] = None
            return [] if is_class(owner) else [owner]
        elif issubclass(kind, weakref.ref) and place is not None:
            return [self.answer(weakref.ref.__call__, value, name=f"{place.name}()")]
        elif not has_visible_state(value) and not issubclass(kind, (FunctionType, ModuleType, *_LOCKS)):
            self._check_opaque(value, place, directly)

        base: Any = native_base(kind)
        if place is None:
            parts = [getattr(value, field) for field in FIELDS.get(base, ())]
            if issubclass(base, CONTAINERS):
                parts += [*base.__iter__(value), *(dict.values(value) if issubclass(base, dict) else ())]
            return parts if is_native(kind) or kind is object else [*parts, kind]
        if place in self._appended:
            self.serves_once(f"it changes {place.name}")
        if place.is_used:
            return []
        place.is_used = True
        if not is_native(kind) or own_attributes(value) is not None or is_class(value):
            self.attributes.candidates.append(value)
        if base in (object, FunctionType):
            self._compared[place] = None
        elif base in (int, float, str):
            self.answer(base.__repr__, value)
        parts = [self.places.attribute(place, field) for field in FIELDS.get(base, ())]
        return parts + self.places.contents(place) if issubclass(base, CONTAINERS) else parts

    def _check_native(self, native: object, directly: bool) -> None:
        module, name = origin_of(native)
        purity = purity_of(module, name)
        self.natives.add(name)
        if purity is Purity.REFUSED or (purity is Purity.TORCH and not self.stand_ins.sees_pytorch):
            self._cannot_follow(f"{module}.{name}", directly)
        elif purity in (Purity.SETTING, Purity.UNCHECKED):
            self.serves_once(f"it uses {module}.{name} in a way that cannot be followed")

    def _check_opaque(self, value: object, place: Place | None, directly: bool) -> None:
        """An object of a native type. Only a function or a descriptor has no state to hide."""
        base = native_base(type(value))
        is_function = is_subclass(base, "numpy", "ufunc") or base.__name__ == "_ArrayFunctionDispatcher"
        if place is None or is_function or package_of(base) in ("operator", "_json"):
            self._check_native(value if hasattr(value, "__name__") else base, directly)
        elif (base.__module__, base.__name__) == (
            "builtins",
            "lazy_import",
        ):  # The next trace finds the object.
            self.serves_once(f"it is the first to use the lazy import {place.name}")
        elif is_cached_function(value):
            self.serves_once(f"it passes more than constants to the cached function {place.name}")
        elif not is_native_field(base) and package_of(base) != "fusemm":
            self._cannot_follow(f"{place.name} (a {type(value).__module__}.{type(value).__name__})", directly)

    def _cannot_follow(self, what: str, directly: bool) -> None:
        if directly:
            message = (
                f"the function uses {what}, which may give something else at each call and cannot be "
                "followed: use it outside the function, and pass the result as an argument"
            )
            self.refuse(Unsupported(message))
        self.serves_once(f"it may use {what}")

    def _use_array(self, place: Place) -> None:
        if not place.is_used:
            place.is_used = True
            self._compared[place] = None
            self.attributes.candidates += [place.value] if own_attributes(place.value) else []
        self.arrays.use(place)

    # Results

    def as_operand(self, place: Place) -> None:
        self._captured.append(place.step)

    def hold_operand(self, value: object) -> None:
        """The guards keep an operand that the function has made, since it would make the same again."""
        self._captured.append(self.places.add(Load.FIXED, None, value, value, Check.ANY, None))

    def undo(self) -> None:
        """Puts back what the function has changed."""
        self.places.undo()
        self.arrays.undo()

    def close(self) -> None:
        """Lets go of the caller's objects now, and not at the next collection of cycles."""
        vars(self).clear()

    def finish(self) -> tuple[Guards, tuple[Any, ...]]:
        """The guards, and the operands that they give."""
        self.arrays.end_instruction()
        self.arrays.undo()
        # An object is known by its type and contents. Two that were told apart must also stay two.
        by_type = defaultdict(list)
        for place in self._compared:
            by_type[type(place.value)].append(place.step)
        for steps in by_type.values():
            if len(steps) > 1:
                self.places.add(Load.DISTINCT, None, tuple(steps), True, Check.EQUAL, True)
        guards = Guards(DecodedSteps(tuple(self.places.steps)), tuple(self._captured))
        now = guards.values(self._roots[0], self._roots[1:])
        if now is None or self.places.have_changed(
            now, ignored=[place.value for place in self._appended if not place.is_used]
        ):
            self.serves_once("it changes something that it reads")
        self.raise_refusal()
        return guards, tuple(self.places.values[step] for step in self._captured)
