"""A graph that takes its operands by position, and reads nothing else. Functions are traced into these."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from . import _native
from ._kinds import KINDS
from ._libraries import Library, Shape
from ._native import Call, Specialization, Value
from ._nvrtc import point_at_nvrtc

T = TypeVar("T")

_NO_GUARDS = _native.DecodedSteps(()), ()


def remember(entries: dict[Hashable, T], key: Hashable, value: T) -> T:
    """Adds to a cache, from which the oldest go when it is full."""
    if len(entries) >= _native.MAX_SPECIALIZATIONS:
        for oldest in list(entries)[: _native.MAX_SPECIALIZATIONS // 8]:
            entries.pop(oldest, None)
    entries[key] = value
    return value


class Options:
    """As the user gave them, and checked. The environment's defaults are read here, once."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.resolved = _native.ResolvedOptions(given)


class TensorType(NamedTuple):
    dtype: str
    shape: Shape


# Operands without their data: a tensor's type, a size, or None for a run-time scalar.
Types = tuple[TensorType | int | None, ...]


def type_of_value(value: Value | int) -> TensorType | int | None:
    if isinstance(value, int):
        return value
    return None if value.is_weak else TensorType(value.dtype, value.shape)


def declare(builder: _native.Builder, name: str, kind: TensorType | None) -> Value:
    if kind is None:
        return builder.scalar(name)
    return builder.tensor(name, _native.DType(kind.dtype), list(kind.shape))


class Graph(NamedTuple):
    """A program, built on types alone. Its arguments are the operands that are not sizes."""

    specialization: Specialization
    arguments: list[Value]
    positions: list[int]  # Of the arguments among the operands.

    @property
    def result_types(self) -> list[TensorType]:
        return [TensorType(*kind) for kind in self.specialization.result_types]


class Compiled:
    """A program, built for one library, device and set of operand types."""

    def __init__(self, specialization: Specialization, call: Call, updated: Sequence[str]) -> None:
        """`updated` are the labels of the operands that the last results overwrite."""
        self.specialization, self.key = specialization, call.key
        self.library: Library = call.library
        self.gpu = call.gpu
        types = specialization.result_types[: -len(updated) or None]
        self.allocators = tuple(self.library.allocator(*kind, self.gpu) for kind in types)
        self.labels = tuple(f"output {index}" for index in range(len(types))) + tuple(updated)
        if self.gpu is not None:
            point_at_nvrtc()

    def allocate(self) -> tuple[Any, ...]:
        return tuple([allocate() for allocate in self.allocators])

    def run(self, call: Call, given: tuple[Any, ...] = ()) -> tuple[Any, ...]:
        """Into the given outputs, or else new ones."""
        outputs = call.with_updated(self.specialization, given or self.allocate())
        call.run(self.specialization, self.labels, outputs)
        self.library.finish(self.gpu, outputs if given else outputs[len(self.allocators) :])
        return outputs


class Shortcut(NamedTuple):
    """All that python/src/calls.cpp needs to repeat a call by itself. It reads the fields by position."""

    steps: _native.DecodedSteps  # This and the next are the guards.
    captured: tuple[int, ...]
    key: bytes
    specialization: Specialization
    allocators: tuple[Callable[[], Any], ...]
    labels: tuple[str, ...]
    unpack: Callable[[Any], tuple[Any, ...]]  # From `out` to the outputs.
    pack: Callable[[tuple[Any, ...]], Any]  # From the outputs to the results.

    @staticmethod
    def to(compiled: Compiled, guards: Any = _NO_GUARDS, unpack: Any = tuple, pack: Any = tuple) -> Shortcut:
        steps, captured = guards
        ready = compiled.key, compiled.specialization, compiled.allocators, compiled.labels
        return Shortcut(steps, captured, *ready, unpack, pack)


Body = Callable[[list[Any]], Sequence[Value]]


class Program:
    """Takes tensors, Quantized, Packed, floats and sizes. Its body gets a Value for all but the sizes."""

    def __init__(
        self,
        body: Body,
        options: Options,
        names: Sequence[str] = (),
        updates: Sequence[int] = (),
        has_new_results: bool = False,
        spent: Sequence[int] = (),
    ) -> None:
        """The body's last results are updates of the operands at the positions `updates`.

        With `has_new_results`, no caller gives it outputs, so it may keep temporaries in its results' memory.
        It may also keep them in the operands at the positions `spent`, which nobody reads afterwards. A
        program with such operands takes no sizes.
        """
        self.updates, self.has_new_results, self._spent = tuple(updates), has_new_results, list(spent)
        self.build, self.options, self._names = body, options, tuple(names)
        self.source: dict[str, Any] | None = None  # JSON from which any process can make it, for any size.
        self._derived: dict[Hashable, Any] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}

    @staticmethod
    def from_text(
        text: str, options: Options, updates: Sequence[int] = (), has_new_results: bool = False
    ) -> Program:
        parsed = _native.ParsedProgram(text)
        program = Program(parsed.evaluate, options, parsed.argument_names, updates, has_new_results)
        program.source = {"text": text}
        return program

    def without_updates(self) -> Program:
        """The same, but the new contents are results like any other."""

        def build(values: list[Any]) -> list[Value]:
            return [(_native.parts_of_update(value) or (None, value))[1] for value in self.build(values)]

        return self.derived("without updates", lambda: Program(build, self.options, self._names))

    def names(self, count: int) -> tuple[str, ...]:
        return self._names or tuple(f"arg{index}" for index in range(count))

    def labels(self, count: int) -> tuple[str, ...]:
        """What messages call the operands."""
        return tuple(f"argument '{name}'" for name in self.names(count))

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """A cache for anything that is computed from the program."""
        found: T | None = self._derived.get(key)
        return remember(self._derived, key, make()) if found is None else found

    def graph(self, types: Types) -> Graph:
        def build() -> Graph:
            builder = _native.Builder(self.options.resolved)
            named = zip(self.names(len(types)), types, strict=True)
            values = [kind if isinstance(kind, int) else declare(builder, name, kind) for name, kind in named]
            arguments = {place: value for place, value in enumerate(values) if not isinstance(value, int)}
            return Graph(self._finish(builder, values), list(arguments.values()), list(arguments))

        return self.derived(("graph", types), build)

    def bind(self, operands: tuple[Any, ...], runs: bool = True) -> tuple[Call, Compiled]:
        call = Call(KINDS, self.labels(len(operands)), operands, runs)
        sizes = {place: operand for place, operand in enumerate(operands) if type(operand) is int}

        def build() -> Compiled:
            builder = _native.Builder(self.options.resolved)
            names = tuple(name for place, name in enumerate(self.names(len(operands))) if place not in sizes)
            declared = iter(call.declare(builder, names))
            values = [sizes[place] if place in sizes else next(declared) for place in range(len(operands))]
            labels = self.labels(len(operands))
            return Compiled(self._finish(builder, values), call, [labels[place] for place in self.updates])

        return call, self.derived((call.key, *sizes.items()), build)

    def _finish(self, builder: _native.Builder, values: list[Any]) -> Specialization:
        return Specialization(
            builder, list(self.build(values)), self.options.resolved, self.has_new_results, self._spent
        )

    def run_if_warm(self, operands: tuple[Any, ...]) -> Any:
        """The results, or NotImplemented."""
        return _native.run_if_warm(KINDS, self._shortcuts, (), None, operands, None)

    def bound(self) -> Callable[[tuple[Any, ...], tuple[Any, ...] | None], tuple[Any, ...] | None]:
        """A native function of the operands and the outputs, if they are given. It repeats what `run` has
        done for such operands, and gives None for others."""
        return partial(_native.run_bound, KINDS, self._shortcuts)

    def run(self, operands: tuple[Any, ...], given: tuple[Any, ...] = ()) -> tuple[Any, ...]:
        """Directly on the operands' memory: autograd and PyTorch's modes do not see it."""
        call, compiled = self.bind(operands)
        if (key := _native.shortcut_key(KINDS, (), operands)) is not None:
            remember(self._shortcuts, key, Shortcut.to(compiled))
        return compiled.run(call, given)
