"""Runs a function on stand-ins, and keeps what later calls need."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import is_, itemgetter
from typing import Any

from . import _native
from ._arguments import Arguments
from ._libraries import Torch, is_array
from ._native import InvalidArgument, Unsupported, Value
from ._nested import Tree, flatten, is_flat, unflatten
from ._outline import Context, Outline, TensorOutline, context_of, is_operand, is_scalar, library_of
from ._program import Options, Program, TensorType, type_of_value
from ._proxy import Proxy
from ._reads import Follower, Guards, Observer, Reads, is_constant
from ._tracer import ACTIVE, Numbers, Restart, Tracer


@dataclass(frozen=True)
class Results:
    """Where the program's outputs stand in what the function returns."""

    tree: Tree
    constants: dict[int, Any]  # The other leaves, by position.
    count: int

    def packer(self) -> Callable[[tuple[Any, ...]], Any]:
        if self.tree is None:
            return itemgetter(0)
        return tuple if self.tree == (tuple, *[None] * self.count) else self._pack

    def is_same_as(self, other: Results) -> bool:
        return self.tree == other.tree and _is_same((*self.constants.items(),), (*other.constants.items(),))

    def _pack(self, outputs: tuple[Any, ...]) -> Any:
        return unflatten(self.tree, with_constants(outputs, self.constants))

    def outputs_in(self, out: object) -> tuple[Any, ...]:
        """`out` has the results' own form, or is a sequence of their tensors."""
        leaves: list[Any] = []
        tree = flatten(out, leaves)
        if tree == self.tree and all(_is_same(leaves[at], leaf) for at, leaf in self.constants.items()):
            return tuple(leaf for at, leaf in enumerate(leaves) if at not in self.constants)
        if tree is not None and not is_flat(tree):
            raise InvalidArgument("out must be a tuple of tensors, or have the very form of the results")
        if len(leaves) != self.count:
            raise InvalidArgument(f"the function has {self.count} results, but out has {len(leaves)} tensors")
        return tuple(leaves)


def with_constants(outputs: tuple[Any, ...], constants: dict[int, Any]) -> Iterator[Any]:
    leaves = list(outputs)
    for position, constant in constants.items():
        leaves.insert(position, constant)
    return iter(leaves)


def _is_same(a: object, b: object) -> bool:
    return _native.are_equal((a,), (b,))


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

    def run(self) -> tuple[Trace, tuple[Any, ...]]:
        """The trace, and the operands that the function has captured."""
        dynamo = sys.modules.get("torch._dynamo")
        return (self._run if dynamo is None else dynamo.disable(self._run))()

    def _run(self) -> tuple[Trace, tuple[Any, ...]]:
        names = self.arguments.names(self.body)
        context = self.outline.context or self._find_context(names)
        scalars = {position for position, leaf in enumerate(self.outline.leaves) if is_scalar(leaf)}
        as_they_are: set[int] = set()
        while True:
            numbers = () if self.earlier is None else self.earlier.numbers
            tracer = _tracer_type(context)(
                context, (self.body, *self.arguments.leaves), self.must_repeat, numbers
            )
            try:
                return self._attempt(tracer, context, names, as_they_are)
            except BaseException as error:
                tracer.reads.places.undo()
                # Whatever could not take a stand-in for a float may take the float.
                wanted = tracer.wanted_as_they_are or (scalars if isinstance(error, Exception) else set())
                if wanted <= as_they_are:
                    raise
                as_they_are |= wanted
            finally:
                tracer.reads.close()

    def _attempt(
        self, tracer: Tracer, context: Context, names: list[str], as_they_are: set[int]
    ) -> tuple[Trace, tuple[Any, ...]]:
        token = ACTIVE.set(tracer)
        try:
            with tracer.interception():
                values, results = self._call(tracer, names, as_they_are)
        finally:
            ACTIVE.reset(token)
        if tracer.surviving_proxy() is not None:
            gc.collect()
            if (proxy := tracer.surviving_proxy()) is not None:
                raise Unsupported(
                    f"the function keeps {proxy._value!r} after it has returned, as in an attribute or "
                    "a list, but only results are ever computed: return it"
                )

        guards, captured = tracer.reads.finish()
        graph = _native.Specialization(tracer.builder, values, self.options.resolved)
        text, types = graph.text, tuple(tracer.operands.values())
        if self.earlier is not None and (self.earlier.text, self.earlier.types) == (text, types):
            program = self.earlier.program
        else:
            program = Program(partial(_replay, graph, types), self.options, list(tracer.operands))
        positions = tuple(at for at, leaf in enumerate(self.outline.leaves) if is_operand(leaf))
        obstacle = tracer.reads.obstacle
        return Trace(
            context, guards, obstacle, program, text, types, positions, tracer.numbers, results
        ), captured

    def _call(self, tracer: Tracer, names: list[str], as_they_are: set[int]) -> tuple[list[Value], Results]:
        """No stand-in outlives this."""
        with tracer.suspended():
            tracer.reads.root(0, "self")
            given = [self._leaf(tracer, at, name, at in as_they_are) for at, name in enumerate(names)]
        args, kwargs = self.arguments.with_leaves(given)
        tracer.copied_containers = set(_ids_of_containers((*args, *kwargs.values()), self.arguments.tree))
        returned = tracer.follower.run(self.body, args, kwargs)
        if tracer.wanted_as_they_are:  # The function has caught it.
            raise Restart
        after = Arguments.of(args, kwargs)
        if after.tree != self.arguments.tree or not all(map(is_, after.leaves, given)):
            raise Unsupported("the function changes a list or a dict among its arguments: return a new one")
        with tracer.suspended():
            return _results(tracer, returned)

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
        reads = Reads(scout, (self.body, *self.arguments.leaves), False)
        problem = None
        try:
            for index, name in enumerate(["self", *names]):
                reads.root(index, name)
            Follower(reads).run(self.body, *self.arguments.with_leaves(self.arguments.leaves))
        except (Restart, Exception) as error:
            problem = error
        finally:
            reads.places.undo()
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
        from ._torch_tracer import TorchTracer

        return TorchTracer
    from ._numpy_tracer import NumpyTracer

    return NumpyTracer


def _ids_of_containers(items: Any, tree: tuple[Any, ...]) -> Iterator[int]:
    parts = [part for pair in items.items() for part in pair] if isinstance(items, dict) else items
    for part, branch in zip(parts, tree[1:], strict=True):
        if branch is not None:
            yield id(part)
            yield from _ids_of_containers(part, branch)


def _results(tracer: Tracer, returned: object) -> tuple[list[Value], Results]:
    leaves: list[Any] = []
    tree = flatten(returned, leaves)
    values, constants = [], {}
    for position, leaf in enumerate(leaves):
        if tracer.is_stand_in(leaf) or is_array(leaf):
            values.append(_stored(tracer, tracer.inward(leaf)))
        elif is_constant(leaf):
            constants[position] = leaf
        else:
            raise InvalidArgument(
                f"the function returned a {type(leaf).__name__}: it may return tensors and constants, "
                "in tuples, lists and dicts"
            )
    if not values:
        raise InvalidArgument(f"the function returned {returned!r}, but it must return at least one tensor")
    return values, Results(tree, constants, len(values))


def _stored(tracer: Tracer, result: Proxy) -> Value:
    value = result._value
    if value.is_weak:  # The plain function returns a float.
        tracer.pass_as_they_are(result._scalars)
    dtype = tracer.library.result_type(value.dtype)
    return value if dtype == value.dtype else _native.apply("cast", [value, _native.DType(dtype)], {})


def _replay(
    graph: _native.Specialization, types: tuple[TensorType | None, ...], values: list[Value]
) -> list[Value]:
    if (given := tuple(map(type_of_value, values))) != types:
        raise Unsupported(f"the function was traced for {types}, but its graph is now given {given}")
    return _native.replay(graph, values)


def fits(trace: Trace, captured: tuple[Any, ...]) -> bool:
    """For a call with no tensor among its arguments, and so with no context in its outline."""
    first = next((operand for operand in captured if library_of(operand)), None)
    return first is not None and context_of(first) == trace.context
