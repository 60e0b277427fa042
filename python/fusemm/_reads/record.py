"""What reading and using Python's objects means for the guards.

A value that is only passed around is checked lightly: a constant by value, and anything else by type or
identity. It is *used* when code that is not followed gets it. Then all that it holds counts as read, and it
may be any later value that the follower does not know.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import methodcaller
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from .._libraries import is_array, is_held, is_subclass
from .._native import Unsupported
from .code import Purity, origin_of, purity_of
from .guards import MISSING, Check, Guards, Load
from .objects import (
    CONTAINERS,
    FIELDS,
    NATIVE_CALLABLES,
    NATIVE_METHODS,
    class_attribute,
    functions_in,
    is_class,
    is_constant,
    is_native,
    native_base,
    own_attributes,
    package_of,
)
from .places import Place, Places, has_visible_state, joined

UNKNOWN: Any = type("Unknown", (), {})()  # A value that the follower has not seen.

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_METADATA = ("dtype", "shape", "ndim", "size")
_ARRAY_PACKAGES = ("builtins", "fusemm", "torch", "numpy", "cupy", "jax", "jaxlib")


class Returned(NamedTuple):
    """The value that this code is about to return."""

    code: CodeType


class Transposed(NamedTuple):
    """`T` or `mT` of an array whose library would not show that to the tracer."""

    array: Any
    attribute: str


class Observer:
    """What the record asks a tracer, and tells it. These are the answers where there are no stand-ins."""

    sees_pytorch = False

    def is_stand_in(self, value: object) -> bool:
        return False

    def sees_uses_of(self, array: object) -> bool:
        return False

    def suspended(self) -> AbstractContextManager[object]:
        """In it, the library's operations run as they do outside a trace."""
        return nullcontext()

    def found_array(self, array: object) -> None:
        """The function has come upon one outside."""

    def check_type_test(self, stand_in: Any, classes: Any = None) -> None:
        """The function is about to call `isinstance`, or `type` if there are no classes."""

    def check_identity_test(self, a: object, b: object) -> None:
        """The function is about to ask whether `a is b`."""

    def check_attribute(self, stand_in: Any, name: str) -> None:
        """The function is about to look for the attribute."""


class Reads:
    """With `must_repeat`, whatever would make the function run at every call is refused."""

    def __init__(self, stand_ins: Observer, roots: tuple[object, ...], must_repeat: bool) -> None:
        self.stand_ins = stand_ins
        self.places = Places(self._found)
        self.obstacle: str | None = None  # Why the trace serves only one call.
        self.refusal: BaseException | None = None
        self.transposed: list[Transposed] = []
        self._roots, self._must_repeat = roots, must_repeat
        self._captured: list[int] = []
        self._functions: dict[CodeType, list[Place]] = defaultdict(list)
        self._classes: dict[type, None] = {}
        self._used: list[Any] = []  # Those with attributes.
        self._searched: dict[tuple[str, bool], int] = {}
        self._compared: dict[Place, None] = {}
        self._appended: set[Place] = set()
        self._arrays_in_use: dict[Place, bytes | None] = {}
        self._array_contents: list[tuple[Place, bytes]] = []

    def root(self, index: int, name: str) -> None:
        self.places.read(Load.ROOT, None, index, self._roots[index], name)

    def refuse(self, error: BaseException) -> None:
        """It is raised once the function is done: in the midst of an `__exit__` it would do harm."""
        self.refusal = self.refusal or error

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal

    def serves_once(self, reason: str) -> None:
        if self._must_repeat:
            self.refuse(Unsupported(f"the function must run in Python at every call, since {reason}"))
        self.obstacle = self.obstacle or reason

    def _found(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        self._classes[value if is_class(value) else kind] = None
        if is_array(value):
            self.stand_ins.found_array(value)
        elif kind is FunctionType:
            self._functions[self.places.attribute(place, "__code__")].append(place)
        elif kind is MethodType:
            self.places.attribute(place, "__func__")
            self.places.attribute(place, "__self__", "self")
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

    def _find_method(self, code: CodeType, owner: Any) -> None:
        """Python calls special methods with no bytecode that names them."""
        for kind in (type(owner), *([owner] if is_class(owner) else []), *self._classes):
            for base in kind.__mro__:
                for name, member in vars(base).items():
                    if any(function.__code__ is code for function in functions_in(member)):
                        self.class_attribute(kind, name)
                        self.class_attribute(base, name)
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

    # Attributes

    def class_attribute(self, kind: type, name: str) -> Any:
        found = class_attribute(kind, name)
        if kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE:
            self._classes[kind] = None
            self.places.read(
                Load.CLASS_ATTRIBUTE, self.places.shared(kind), name, found, f"{kind.__name__}.{name}"
            )
        return found

    def attribute(self, owner: Any, name: str) -> Any:
        """The value, without running any of the user's code. MISSING if there is none."""
        kind = type(owner)
        if owner is UNKNOWN or kind is Transposed:
            self.use(owner)
            self.attribute_of_any(name)
            return UNKNOWN
        if kind is super:
            return self._inherited(owner, name)
        if is_constant(owner):
            return getattr(owner, name, MISSING) if kind is str else UNKNOWN
        if self.stand_ins.is_stand_in(owner):
            self.stand_ins.check_attribute(owner, name)
            return UNKNOWN
        if is_array(owner) and not _is_added_by_subclass(kind, name):
            return self._array_attribute(owner, name)
        if issubclass(kind, threading.local):
            return self.places.attribute(place, name) if (place := self.places.of(owner)) else UNKNOWN
        found = self._look_up(owner, name)
        if type(class_attribute(kind, "__getattribute__")) is FunctionType:
            self.use_all((owner, found))
            return UNKNOWN
        if found is MISSING and (fallback := self.class_attribute(kind, "__getattr__")) is not MISSING:
            return self._result_of(fallback, owner)
        return found

    def _look_up(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        member = self.class_attribute(kind, name)
        if _takes_precedence(member):
            return self._bound(member, owner, kind, name)
        if is_class(owner):
            found = self.class_attribute(owner, name)
            found = found if found is MISSING else self._bound(found, MISSING, owner, name)
        else:
            found = self._own_attribute(owner, name)
        return self._bound(member, owner, kind, name) if found is MISSING and member is not MISSING else found

    def _own_attribute(self, owner: object, name: str) -> Any:
        namespace, place = own_attributes(owner), self.places.of(owner)
        if namespace is None:
            return MISSING
        if issubclass(type(owner), ModuleType):
            table = self.places.shared(namespace)
        elif place is not None:
            table = self.places.shared(self.places.attribute(place, "__dict__", joined(place.name, "")))
        else:
            return namespace.get(name, MISSING)
        return self.places.item(table, name)

    def _inherited(self, proxy: Any, name: str) -> Any:
        owner, bases = proxy.__self__, proxy.__self_class__.__mro__
        for base in bases[bases.index(proxy.__thisclass__) + 1 :]:
            self.class_attribute(base, name)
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
        if sort is FunctionType or sort in NATIVE_METHODS:
            return member.__get__(None if instance is MISSING else instance, kind)
        if instance is not MISSING and sort is property and member.fget is not None:
            return self._result_of(member.fget, instance)
        if instance is not MISSING and _is_native_field(sort):
            if (place := self.places.of(instance)) is None:
                return own_attributes(instance) or UNKNOWN if name == "__dict__" else UNKNOWN
            return self.places.attribute(place, name, joined(place.name, "") if name == "__dict__" else None)
        self.use_all((member, instance))
        return UNKNOWN

    def _result_of(self, function: object, instance: object) -> Any:
        if type(function) is FunctionType:
            return Returned(function.__code__)
        self.use_all((function, instance))
        return UNKNOWN

    def _array_attribute(self, array: Any, name: str) -> Any:
        place = self.places.of(array)
        if place is not None and not self.stand_ins.sees_uses_of(array):
            is_transpose = name in ("T", "mT")
            if name in _METADATA or (is_held(array) and not is_transpose):
                return self.places.attribute(place, name)
            if is_transpose and not is_held(array):
                self.transposed.append(Transposed(array, name))
                return self.transposed[-1]
        self.use(array)
        return UNKNOWN

    def attribute_of_any(self, name: str, may_be_missing: bool = False) -> None:
        """The owner is unknown, so it may be any that has been used."""
        while (index := self._searched.get((name, may_be_missing), 0)) < len(self._used):
            self._searched[name, may_be_missing] = index + 1
            owner = self._used[index]
            is_own = name in (own_attributes(owner) or ())
            is_inherited = class_attribute(owner if is_class(owner) else type(owner), name) is not MISSING
            if is_own or ((may_be_missing or is_inherited) and not is_array(owner)):
                self.use(self.attribute(owner, name), directly=False)

    # Items

    def item(self, container: Any, key: Any) -> Any:
        """`container[key]`, MISSING if a dict has no such key, or UNKNOWN if this cannot tell."""
        method = class_attribute(type(container), "__getitem__")
        place = self.places.of(container)
        if method is dict.__getitem__ and (is_constant(key) or type(key) is type):
            return dict.get(container, key, MISSING) if place is None else self.places.item(place, key)
        if method in (list.__getitem__, tuple.__getitem__) and type(key) is int:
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
        """Not `directly`: the code may well ignore the value, so it is no reason to refuse."""
        waiting, seen = [(value, directly)], set()
        while waiting:
            value, directly = waiting.pop()
            if type(value) is Transposed:
                value = value.array
            if value is UNKNOWN or type(value) is Returned or id(value) in seen or is_constant(value):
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
            return [] if place is None else self._use_array(place)
        if is_class(value):
            self._check_native(native_base(value), directly)
        elif issubclass(kind, NATIVE_CALLABLES):
            self._check_native(value, directly)
            owner: Any = None if getattr(value, "__module__", None) else getattr(value, "__self__", None)
            if is_class(owner):
                self.places.shared(owner)
                self._classes[owner] = None
            return [] if type(owner) is ModuleType or is_class(owner) else [owner]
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
            self._used.append(value)
        if base in (object, FunctionType):
            self._compared[place] = None
        elif base in (int, float, str):
            self.answer(base.__repr__, value)
        parts = [self.places.attribute(place, field) for field in FIELDS.get(base, ())]
        return parts + self.places.contents(place) if issubclass(base, CONTAINERS) else parts

    def _check_native(self, native: object, directly: bool) -> None:
        module, name = origin_of(native)
        purity = purity_of(module, name)
        if purity is Purity.REFUSED or (purity is Purity.TORCH and not self.stand_ins.sees_pytorch):
            self._cannot_follow(f"{module}.{name}", directly)
        elif purity in (Purity.SETTING, Purity.UNCHECKED):
            self.serves_once(f"it uses {module}.{name} in a way that cannot be followed")

    def _check_opaque(self, value: object, place: Place | None, directly: bool) -> None:
        """An object of a native type. Only a function or a descriptor has no state to hide."""
        base = native_base(type(value))
        if (
            place is None
            or is_subclass(base, "numpy", "ufunc")
            or base.__name__ == "_ArrayFunctionDispatcher"
        ):
            self._check_native(value if hasattr(value, "__name__") else base, directly)
        elif base.__name__ == "_lru_cache_wrapper":
            self.serves_once(f"it passes more than constants to the cached function {place.name}")
        elif not _is_native_field(base) and package_of(base) != "fusemm":
            self._cannot_follow(f"{place.name} (a {type(value).__module__}.{type(value).__name__})", directly)

    def _cannot_follow(self, what: str, directly: bool) -> None:
        if directly:
            message = (
                f"the function uses {what}, which may give something else at each call and cannot be "
                "followed: use it outside the function, and pass the result as an argument"
            )
            self.refuse(Unsupported(message))
        self.serves_once(f"it may use {what}")

    # Arrays

    def _use_array(self, place: Place) -> list[Any]:
        """Unless the tracer captures it first, the instruction that is about to run may read its elements."""
        array = place.value
        if not place.is_used:
            place.is_used = True
            self._compared[place] = None
            self._used += [array] if own_attributes(array) else []
        if not (self.stand_ins.sees_uses_of(array) or is_held(array) or place in self._arrays_in_use):
            self._arrays_in_use[place] = (
                array.tobytes() if is_subclass(type(array), "numpy", "ndarray") else None
            )
        return []

    def end_instruction(self) -> None:
        while self._arrays_in_use:
            place, contents = self._arrays_in_use.popitem()
            if contents is not None:
                self._read_metadata(place)
                self.places.read(Load.CALL, place, _BYTES_OF, contents)
                self._array_contents.append((place, contents))
            elif is_subclass(type(place.value), "jax", "Array"):
                self.places.add(Load.CALL, place, _itself, place.value, Check.IS, place.value)
            else:
                message = (
                    f"the function computes with {place.name} unseen by the trace: pass it as an argument"
                )
                self.refuse(Unsupported(message))

    def _read_metadata(self, array: Place) -> None:
        self.places.attribute(array, "dtype")
        self.places.attribute(array, "shape")
        if self.stand_ins.sees_uses_of(array.value):
            self.places.attribute(array, "requires_grad")

    def capture(self, array: object) -> Place | None:
        """Where an outside array is, which the instruction at hand gives to the tracer."""
        if (place := self.places.of(array)) is not None:
            self._arrays_in_use.pop(place, None)
            self._read_metadata(place)
        return place

    def as_operand(self, place: Place) -> None:
        self._captured.append(place.step)

    def hold_operand(self, value: object) -> None:
        """One that the function has made, and would make again."""
        self._captured.append(self.places.add(Load.FIXED, None, value, value, Check.ANY, None))

    def close(self) -> None:
        """Lets go of the caller's objects now, and not at the next collection of cycles."""
        vars(self).clear()

    def finish(self) -> tuple[Guards, tuple[Any, ...]]:
        """The guards, and the operands that they give."""
        self.end_instruction()
        for place, contents in self._array_contents:
            if place.value.tobytes() != contents:
                place.value.flat[:] = type(place.value)(place.value.shape, place.value.dtype, contents).flat
                raise Unsupported(f"the function changes {place.name} in place: write it out of place")
        # An object is known by its type and contents. Two that were told apart must also stay two.
        by_type = defaultdict(list)
        for place in self._compared:
            by_type[type(place.value)].append(place.step)
        for steps in by_type.values():
            if len(steps) > 1:
                self.places.add(Load.DISTINCT, None, tuple(steps), True, Check.EQUAL, True)
        guards = Guards(tuple(self.places.steps), tuple(self._captured))
        if guards.run(self._roots[0], self._roots[1:]) is None:
            self.serves_once("it changes something that it reads")
        self.raise_refusal()
        return guards, tuple(self.places.values[step] for step in self._captured)


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_BYTES_OF = methodcaller("tobytes")


def _itself(value: object) -> object:
    return value


def _is_added_by_subclass(kind: type, name: str) -> bool:
    """Whether an array's attribute is the user's, if it has one at all."""
    owner = next((base for base in kind.__mro__ if name in vars(base)), None)
    return owner is None or package_of(owner) not in _ARRAY_PACKAGES


def _takes_precedence(member: object) -> bool:
    """Whether a member of a class hides an instance's attribute of its name."""
    return class_attribute(type(member), "__set__") is not MISSING


def _is_native_field(kind: type) -> bool:
    return kind in (MemberDescriptorType, GetSetDescriptorType) or kind.__name__ == "_tuplegetter"
