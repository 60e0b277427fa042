"""Runs a function on stand-ins, and keeps what later calls need."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

from .. import _native
from .._arguments import Arguments
from .._libraries import Torch
from .._native import InvalidArgument, Unsupported, Value
from .._nested import items_of
from .._program import Options, Program, TensorType, type_of_value
from .outline import Context, Outline, TensorOutline, context_of, is_operand, is_scalar, library_of
from .reads import Follower, Guards, Observer, Reads
from .results import Results, results_of
from .tracer import ACTIVE, Numbers, Restart, Tracer

# Python 3.12 can crash if a thread sets its trace hook while another is inside its own.
_ONE_AT_A_TIME = threading.RLock()
os.register_at_fork(after_in_child=_ONE_AT_A_TIME._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass(eq=False)
class Trace:
    """A function's program, for all calls with one outline that pass the guards."""

    context: Context
    guards: Guards
    obstacle: str | None  # Why it serves only the call that it was made for.
    program: Program
    text: str
    types: tuple[TensorType | None, ...]  # Of the operands.
    positions: tuple[int, ...]  # Of the leaves that are operands. The captured operands follow them.
    numbers: Numbers
    results: Results
    needs_seed: bool  # Whether SEED is among the captured operands.
    pack: Callable[[tuple[Any, ...]], Any] = field(init=False)

    def __post_init__(self) -> None:
        self.pack = self.results.packer()

    @property
    def names(self) -> tuple[str, ...]:
        """Of the operands."""
        return self.program.names(len(self.types))

    def operands(self, leaves: tuple[Any, ...], captured: tuple[Any, ...]) -> tuple[Any, ...]:
        return *[leaves[position] for position in self.positions], *captured

    def outputs_in(self, out: object) -> tuple[Any, ...]:
        if not self.context.library.is_mutable:
            raise InvalidArgument(f"out cannot be given: {self.context.library.name}'s arrays are immutable")
        if self.results.quantized:
            raise InvalidArgument("out cannot be given: a result is a Quantized, which is immutable")
        if min(self.results.order or [0]) < 0 or not self.results.count:
            raise InvalidArgument("out cannot be given: the function's results are arguments that it updates")
        if self.results.tree is None and not isinstance(out, (tuple, list)):
            return (out,)
        is_usual = self.pack is tuple and type(out) is tuple and len(out) == self.results.count
        return out if is_usual else self.results.outputs_in(out)  # type: ignore[return-value]


@dataclass
class Tracing:
    """What to trace. A tensor among the arguments may be None, since its outline is usually enough."""

    body: Callable[..., Any]
    options: Options
    arguments: Arguments
    outline: Outline
    earlier: Trace | None = None  # The last trace for this outline.
    must_repeat: bool = False  # Whether to refuse a function that would have to be traced at every call.
    sizes: Collection[int] = ()  # The positions of integers that no guard need check.
    is_for_a_call: bool = True  # If not, a function that changes what it reads must leave no mark.

    def run(self) -> tuple[Trace, tuple[Any, ...]]:
        """The trace, and the operands that the function has captured."""
        dynamo = sys.modules.get("torch._dynamo")
        with _ONE_AT_A_TIME:
            return (self._run if dynamo is None else dynamo.disable(self._run))()

    def _run(self) -> tuple[Trace, tuple[Any, ...]]:
        names = self.arguments.names(self.body)
        context = self.outline.context or self._find_context(names)
        records: list[Reads] = []
        keeps_changes = False
        try:
            trace, captured = self._trace(context, names, records)
            if trace.obstacle is not None and self.must_repeat:  # It may only have filled a cache.
                first, (trace, captured) = trace, self._trace(context, names, records)
                if trace.obstacle is not None or trace.text != first.text:
                    raise Unsupported(
                        f"the function must run in Python at every call, since {first.obstacle}"
                    )
            keeps_changes = self.is_for_a_call or trace.obstacle is None
            return trace, captured
        finally:
            for reads in reversed(records):
                if not keeps_changes:
                    reads.undo()
                reads.close()

    def _trace(
        self, context: Context, names: list[str], records: list[Reads]
    ) -> tuple[Trace, tuple[Any, ...]]:
        """Tries until the stand-ins suffice. The last attempt's record is added to `records`."""
        scalars = {position for position, leaf in enumerate(self.outline.leaves) if is_scalar(leaf)}
        roots, numbers = (self.body, *self.arguments.leaves), self.earlier.numbers if self.earlier else ()
        as_they_are: set[int] = set()
        while True:
            tracer = _tracer_type(context)(_native.Builder(self.options.resolved), context, roots, numbers)
            records.append(tracer.reads)
            try:
                return self._attempt(tracer, context, names, as_they_are)
            except BaseException as error:
                # Whatever could not take a stand-in for a float may take the float.
                wanted = tracer.wanted_as_they_are or (scalars if isinstance(error, Exception) else set())
                if wanted <= as_they_are:
                    raise
            as_they_are |= wanted
            tracer.reads.undo()
            records.pop().close()

    def _attempt(
        self, tracer: Tracer, context: Context, names: list[str], as_they_are: set[int]
    ) -> tuple[Trace, tuple[Any, ...]]:
        settings, token = context.library.settings(context.gpu), ACTIVE.set(tracer)
        try:
            with tracer.interception():
                values, results, updates = self._call(tracer, names, as_they_are)
        finally:
            ACTIVE.reset(token)
        if tracer.surviving_proxy() is not None:
            gc.collect()
            if (proxy := tracer.surviving_proxy()) is not None:
                raise Unsupported(
                    f"the function keeps {proxy._value!r} after it has returned, as in an attribute or "
                    "a list, but only results are ever computed: return it"
                )

        if context.library.settings(context.gpu) != settings:
            tracer.reads.serves_once(f"it changes a setting of {context.library.name}")
        if self.must_repeat and "is_inference_mode_enabled" in tracer.reads.natives:
            tracer.reads.serves_once("it asks for the inference mode, which a graph does not keep")
        guards, captured = tracer.reads.finish()
        graph = _native.Specialization(tracer.builder, values, self.options.resolved, False, [])
        text, types = graph.text, tuple(tracer.operands.values())
        if self.earlier is not None and (self.earlier.text, self.earlier.types) == (text, types):
            program = self.earlier.program
        else:
            program = Program(partial(_replay, graph, types), self.options, list(tracer.operands), updates)
        positions = tuple(at for at, leaf in enumerate(self.outline.leaves) if is_operand(leaf))
        obstacle, numbers = tracer.reads.obstacle, tracer.numbers
        trace = Trace(
            context, guards, obstacle, program, text, types, positions, numbers, results, tracer.needs_seed
        )
        return trace, captured

    def _call(
        self, tracer: Tracer, names: list[str], as_they_are: set[int]
    ) -> tuple[list[Value], Results, list[int]]:
        """A method of its own, so that no local variable keeps a stand-in alive afterwards."""
        with tracer.suspended():
            tracer.reads.root(0, "self")
            given = [self._leaf(tracer, at, name, at in as_they_are) for at, name in enumerate(names)]
        args, kwargs = self.arguments.with_leaves(given)
        tracer.copied_containers = set(_ids_of_containers((*args, *kwargs.values()), self.arguments.tree))
        returned = tracer.follower.run(self.body, args, kwargs)
        if tracer.wanted_as_they_are:  # The function has caught the Restart.
            raise Restart
        after = Arguments.of(args, kwargs)
        if after.tree != self.arguments.tree or not all(map(is_, after.leaves, given)):
            raise Unsupported("the function changes a list or a dict among its arguments: return a new one")
        with tracer.suspended():
            return results_of(tracer, returned)

    def _leaf(self, tracer: Tracer, position: int, name: str, as_it_is: bool) -> Any:
        leaf, outline = self.arguments.leaves[position], self.outline.leaves[position]
        if is_operand(outline):
            is_tensor = type(outline) is TensorOutline
            kind = outline.kind if is_tensor else outline
            proxy = tracer.operand(name, outline if is_tensor else None)
            if not as_it_is and tracer.has_stand_in_for(kind):
                return tracer.argument(position, proxy, kind)
            if leaf is None:
                raise Unsupported(f"the function asks more of argument '{name}' than its type and shape")
        if position not in self.sizes:
            tracer.reads.root(position + 1, name)
        return leaf

    def _find_context(self, names: list[str]) -> Context:
        """No argument is a tensor, so the function runs until it comes upon one."""
        scout = _Scout()
        reads = Reads(scout, (self.body, *self.arguments.leaves))
        problem = None
        try:
            for index, name in enumerate(["self", *names]):
                reads.root(index, name)
            Follower(reads).run(self.body, *self.arguments.with_leaves(self.arguments.leaves))
        except (Restart, Exception) as error:
            problem = error
        finally:
            reads.undo()
            reads.close()
        if scout.context is None:
            raise InvalidArgument(
                "no argument is a tensor, and the function reads none: a call needs one"
            ) from problem
        return scout.context


class _Scout(Observer):
    context: Context | None = None
    sees_pytorch = True

    def found_array(self, array: object) -> None:
        self.context = self.context or context_of(array)
        raise Restart


def _tracer_type(context: Context) -> type[Tracer]:
    if isinstance(context.library, Torch):
        from .torch_tracer import TorchTracer

        return TorchTracer
    from .numpy_tracer import NumpyTracer

    return NumpyTracer


def _ids_of_containers(container: Any, tree: tuple[Any, ...]) -> Iterator[int]:
    for part, branch in zip(items_of(container), tree[1:], strict=True):
        if branch is not None:
            yield id(part)
            yield from _ids_of_containers(part, branch)


def _replay(
    graph: _native.Specialization, types: tuple[TensorType | None, ...], values: list[Value]
) -> list[Value]:
    if (given := tuple(map(type_of_value, values))) != types:
        raise Unsupported(f"the function was traced for {types}, but its graph is now given {given}")
    return _native.replay(graph, values)


def fits(trace: Trace, captured: tuple[Any, ...]) -> bool:
    """Whether the captured tensors have the trace's context, for a call whose outline has none."""
    first = next((operand for operand in captured if library_of(operand)), None)
    return first is not None and context_of(first) == trace.context
