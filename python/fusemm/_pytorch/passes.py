"""The forward and backward passes of a program, each of which is a program too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from .. import _native
from .._native import Unsupported
from .._program import Body, Program, TensorType, Types, type_of_value
from .operands import hint_of, is_symbolic, type_of

# `wanted` has one for each operand: whether it needs a gradient. `seeded` has one for each output of the
# forward pass: whether it is given a gradient.
Flags = tuple[bool, ...]


def passes_for(program: Program, values: Sequence[Any], wanted: Flags) -> Passes:
    """For these operands. If some sizes are symbolic, the passes serve every value of them."""
    fixed = passes_of(program, tuple([type_of(value, hint_of) for value in values]), wanted)
    if not any(map(is_symbolic, values)):
        return fixed
    return program.derived(("any size", fixed.outline), lambda: _PassesOfAnySize(program, fixed))


def described_pass(program: Program, types: list[Any], wanted: Flags, seeded: Flags | None = None) -> Program:
    """Makes a pass again from the "derivative" field of its source."""
    kinds = tuple(TensorType(kind[0], tuple(kind[1])) if type(kind) is list else kind for kind in types)
    passes = _PassesOfAnySize(program, passes_of(program, kinds, tuple(wanted)))
    return passes.forward if seeded is None else passes.backward(tuple(seeded))


def passes_of(program: Program, types: Types, wanted: Flags) -> Passes:
    return program.derived(("passes", types, wanted), lambda: Passes(program, types, wanted))


class Passes:
    """A derivative for one set of types and shapes. All positions count the program's operands."""

    def __init__(self, program: Program, types: Types, wanted: Flags) -> None:
        graph = program.graph(types)
        self._places = graph.positions
        differentiated = [index for index, position in enumerate(self._places) if wanted[position]]
        self._derivative = _native.Derivative(graph.specialization, graph.arguments, differentiated)
        self._differentiated = [self._places[index] for index in differentiated]

        self.types, self.wanted, self.results = types, wanted, len(graph.result_types)
        self.kept_arguments = tuple(self._places[index] for index in self._derivative.kept_arguments)
        self.kept_outputs = tuple(self._derivative.kept_outputs)
        # The places, among the kept values, of those that only the backward pass reads.
        kept = {output: place for place, output in enumerate(self.kept_outputs, len(self.kept_arguments))}
        self.spendable = [place for output, place in kept.items() if output >= self.results]
        # By position, the place of a gradient that the forward pass has made, and that needs only its scale.
        self._early = {
            self._places[index]: kept[output]
            for index in differentiated
            if (output := self._derivative.early_output(index)) is not None
        }
        self.dependencies = tuple(
            frozenset(self._places[index] for index in found) for found in self._derivative.dependencies
        )
        self.forward = Program(
            self.build_forward, program.options, program.names(len(types)), has_new_results=True
        )

    @property
    def outline(self) -> object:
        """All of it that does not depend on sizes."""
        kinds = [
            (kind.dtype, len(kind.shape)) if isinstance(kind, TensorType) else type(kind)
            for kind in self.types
        ]
        return *kinds, self.wanted, self.kept_arguments, self.kept_outputs, self.dependencies, *self._early

    def reached(self, seeded: Flags) -> list[int]:
        """The arguments to which the gradients of the seeded outputs lead. Updates must come last."""
        positions = set().union(*(found for found, on in zip(self.dependencies, seeded, strict=True) if on))
        return sorted(positions, key=lambda position: (position in self._early, position))

    def sizes(self, values: Sequence[Any]) -> list[Any]:
        """What `backward` takes before the kept values and the gradients."""
        return []

    def backward(self, seeded: Flags, spends: bool = False) -> Program:
        """With `spends`, it may overwrite the values that were saved for it alone."""

        def make() -> Program:
            updates = [self._early[at] for at in self.reached(seeded) if spends and at in self._early]
            spent = [place for place in self.spendable if spends and place not in updates]
            body = partial(_in_place, partial(self.build_backward, seeded), updates)
            return Program(body, self.forward.options, updates=updates, has_new_results=True, spent=spent)

        return self.forward.derived(("backward", seeded, spends), make)

    @property
    def all_seeded(self) -> Flags:
        """A gradient for each result that can have one."""
        return tuple(index < self.results and bool(found) for index, found in enumerate(self.dependencies))

    def whole_backward(self) -> tuple[Program, Types]:
        """The backward pass for `all_seeded`, and the types of its operands."""
        outputs, seeded = self.forward.graph(self.types).result_types, self.all_seeded
        kept = [self.types[place] for place in self.kept_arguments]
        kept += [outputs[index] for index in self.kept_outputs]
        return self.backward(seeded), (*kept, *compress(outputs, seeded))

    def build_forward(self, values: Sequence[Any]) -> Any:
        return self._derivative.forward([values[position] for position in self._places])

    def build_backward(self, seeded: Flags, values: Sequence[Any]) -> Any:
        given = iter(values)
        kept = [next(given) for _ in self.kept_arguments + self.kept_outputs]
        found = self._derivative.backward(kept, [next(given) if on else None for on in seeded])
        return [found[self._differentiated.index(position)] for position in self.reached(seeded)]


def _in_place(body: Body, updates: Sequence[int], values: list[Any]) -> list[Any]:
    """The body's last results overwrite the operands at the positions `updates`."""
    results = list(body(values))
    for index, place in enumerate(updates, -len(updates)):
        results[index] = _native.apply("update", [values[place], results[index]], {})
    return results


class _PassesOfAnySize(Passes):
    """Differentiates again for the sizes that each run of a compiled graph has."""

    def __init__(self, program: Program, example: Passes) -> None:
        super().__init__(program, example.types, example.wanted)
        self._program = program
        self.forward.source = self._source()

    def _source(self, **more: Any) -> dict[str, Any] | None:
        derivative = {"types": self.types, "wanted": self.wanted, **more}
        return self._program.source and {**self._program.source, "derivative": derivative}

    def backward(self, seeded: Flags, spends: bool = False) -> Program:
        program = super().backward(seeded, spends)
        program.source = None if spends else self._source(seeded=seeded)
        return program

    def _for(self, types: Types) -> Passes:
        passes = passes_of(self._program, types, self.wanted)
        if passes.outline != self.outline:
            raise Unsupported("the function saves other values at these sizes: compile it with dynamic=False")
        return passes

    def sizes(self, values: Sequence[Any]) -> list[Any]:
        shapes = [getattr(value, "shape", (value,)) for value in values if not isinstance(value, float)]
        return [size for shape in shapes for size in shape]

    def build_forward(self, values: Sequence[Any]) -> Any:
        return self._for(tuple(map(type_of_value, values))).build_forward(values)

    def build_backward(self, seeded: Flags, values: Sequence[Any]) -> Any:
        given = iter(values)
        types = tuple(_resized(kind, given.__next__) for kind in self.types)
        return self._for(types).build_backward(seeded, list(given))


def _resized(kind: TensorType | int | None, take: Callable[[], int]) -> TensorType | int | None:
    if isinstance(kind, TensorType):
        return TensorType(kind.dtype, tuple(take() for _ in kind.shape))
    return None if kind is None else take()
