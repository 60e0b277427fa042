"""The arrays outside a function. A tracer makes operands of those that it sees, and this guards the rest."""

from __future__ import annotations

from operator import methodcaller
from typing import Any

from ..._kinds import is_held, is_subclass
from ..._native import Unsupported
from .guards import Check, Load
from .observer import UNKNOWN, Observer, Transposed
from .places import Place, Places
from .uses import Uses

_BYTES_OF = methodcaller("tobytes")


def _itself(value: object) -> object:
    return value


class Arrays:
    def __init__(self, places: Places, stand_ins: Observer, uses: Uses) -> None:
        self.transposed: list[Transposed] = []
        self._places, self._stand_ins, self._uses = places, stand_ins, uses
        self._in_use: dict[Place, bytes | None] = {}  # By the instruction at hand.
        self._contents: list[tuple[Place, bytes]] = []

    def attribute(self, array: Any, name: str) -> Any:
        """Reads an attribute that the array's library defines."""
        place, stand_ins = self._places.of(array), self._stand_ins
        is_transpose, is_seen = name in ("T", "mT"), stand_ins.sees_uses_of(array)
        is_metadata = name in ("dtype", "shape", "ndim", "device" if is_seen else "size")
        if place is not None and (is_metadata or (is_held(array) and not is_transpose)):
            with stand_ins.suspended():
                return self._places.attribute(place, name)
        if place is not None and is_transpose and not is_seen and not is_held(array):
            self.transposed.append(Transposed(array, name))
            return self.transposed[-1]
        self._uses.use(array)
        return UNKNOWN

    def use(self, place: Place) -> None:
        """Unless the tracer captures it first, the instruction that is about to run may read its elements."""
        array = place.value
        if not (self._stand_ins.sees_uses_of(array) or is_held(array) or place in self._in_use):
            self._in_use[place] = array.tobytes() if is_subclass(type(array), "numpy", "ndarray") else None

    def capture(self, array: object) -> Place | None:
        """Where an outside array is, which the instruction at hand gives to the tracer."""
        if (place := self._places.of(array)) is not None:
            self._in_use.pop(place, None)
            self._read_metadata(place)
        return place

    def end_instruction(self) -> None:
        while self._in_use:
            place, contents = self._in_use.popitem()
            if contents is not None:
                self._read_metadata(place)
                self._places.read(Load.CALL, place, _BYTES_OF, contents)
                self._contents.append((place, contents))
            elif is_subclass(type(place.value), "jax", "Array"):
                self._places.add(Load.CALL, place, _itself, place.value, Check.IS, place.value)
            else:
                message = f"the function computes with {place.name} unseen: pass it as an argument"
                self._uses.refuse(Unsupported(message))

    def read_unseen(self) -> list[Place]:
        """The arrays whose contents are guarded."""
        self.end_instruction()
        return [place for place, _ in self._contents]

    def _read_metadata(self, array: Place) -> None:
        self._places.attribute(array, "dtype")
        self._places.attribute(array, "shape")
        if self._stand_ins.sees_uses_of(array.value):
            self._places.attribute(array, "requires_grad")

    def undo(self) -> None:
        """Puts back what the function has written to them, which is a reason to refuse it."""
        for place, contents in reversed(self._contents):
            if (array := place.value).tobytes() != contents:
                array.flat[:] = type(array)(array.shape, array.dtype, contents).flat
                self._uses.refuse(
                    Unsupported(f"the function changes {place.name} in place: write it out of place")
                )
