"""What passes between the record and a tracer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, NamedTuple

UNKNOWN: Any = type("Unknown", (), {})()  # A value that the follower has not seen.


class Returned(NamedTuple):
    """The value that this code is about to return."""

    code: CodeType


class Transposed(NamedTuple):
    """`T` or `mT` of an array whose library would not show that to the tracer."""

    array: Any
    attribute: str


class Query(NamedTuple):
    """A stand-in's method that only describes it, and so can be asked ahead of the call."""

    answer: Callable[..., Any]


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

    def check_type_test(self, stand_in: Any, classes: list[Any] | None = None) -> None:
        """The function is about to call `isinstance`, or `type` if there are no classes."""

    def check_identity_test(self, a: object, b: object) -> None:
        """The function is about to ask whether `a is b`."""

    def entering_library(self, function: str, first_argument: Any) -> None:
        """A function that is not followed is about to run. It is named with its module."""

    def attribute_of(self, stand_in: Any, name: str) -> Any:
        """The function is about to look for it. The value, if that is plain to see."""
        return UNKNOWN
