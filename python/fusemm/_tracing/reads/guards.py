"""What a trace has read, as steps that read it again. python/src/guards.cpp runs them."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from ... import _native

MISSING = _native.MISSING  # What a load gives if there is no such item or attribute.


class Load(IntEnum):
    """How a step gets its value. `source` is the value of an earlier step."""

    ROOT = 0  # (function, *arguments)[argument]
    FIXED = 1  # argument
    ITEM = 2  # source[argument], of a dict
    INDEX = 3  # source[argument], of a list or tuple
    ATTRIBUTE = 4  # getattr(source, argument)
    CLASS_ATTRIBUTE = 5  # As it stands in the class or a base, unbound.
    LENGTH = 6  # len(source)
    CALL = 7  # argument(source), or argument() if there is no source
    DISTINCT = 8  # Whether the steps in `argument` all have different objects.


class Check(IntEnum):
    """What the value must be."""

    ANY = 0
    EQUAL = 1  # To `expected`, in type and bits.
    IS = 2  # `expected`
    IS_REFERENT = 3  # expected(), where that is a weak reference
    TYPE_IS_REFERENT = 4
    IS_STEP = 5  # The value of step number `expected`.


class Step(NamedTuple):
    load: Load
    source: int
    argument: Any
    check: Check
    expected: Any


class Guards(NamedTuple):
    """They hold no object of the caller's but constants, so they keep no tensor alive."""

    decoded: _native.DecodedSteps
    captured: tuple[int, ...]  # The steps whose values are operands of the program.

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.decoded.steps

    def run(self, function: object, arguments: tuple[object, ...]) -> tuple[Any, ...] | None:
        """The captured values, or None if anything has changed."""
        return _native.run_guards(self.decoded, self.captured, function, arguments)

    def values(self, function: object, arguments: tuple[object, ...]) -> tuple[Any, ...] | None:
        """The same for all the steps."""
        return _native.run_guards(self.decoded, tuple(range(len(self.steps))), function, arguments)

    def read_the_same_as(self, other: Guards) -> bool:
        return self.captured == other.captured and _native.are_equal(self.steps, other.steps)
