"""A call in a graph that serves many sizes. A function sees plain integers, so it is traced for each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch

from ..._arguments import Arguments
from ..._libraries import TorchSettings
from ..._native import Unsupported, Value
from ..._program import Options, Program, remember
from ..._tracing.outline import Outline, TensorOutline, is_operand, outline_of
from ..._tracing.trace import Trace, Tracing
from .. import dispatch, seeds
from ..operands import hint_of

_EXPORTED: dict[Any, AnySize] = {}  # Graphs hold them only by name.


def call(body: Callable[..., Any], options: Options, arguments: Arguments, out: Any) -> Any:
    """Outside Dynamo, as in torch.export and make_fx."""
    leaves = tuple(map(_fixed_unless_a_size, arguments.leaves))
    example, outline, sizes = split_symbols(body, arguments._replace(leaves=leaves))
    trace, captured = Tracing(body, options, example, outline, sizes=sizes).run()
    if trace.results.quantized:
        raise Unsupported("a Quantized cannot be the result of an exported call: use it inside the function")
    any_size = AnySize(trace, outline, sizes, is_guarded=False)
    any_size.witness = partial(tuple, (body, *example.leaves))
    remember(_EXPORTED, any_size, any_size)
    operands = any_size.seeded((*(leaves[position] for position in any_size.positions), *captured))
    return trace.pack(dispatch.call(any_size.program, operands, () if out is None else trace.outputs_in(out)))


def _fixed_unless_a_size(leaf: Any) -> Any:
    return (
        bool(leaf) if type(leaf) is torch.SymBool else float(leaf) if type(leaf) is torch.SymFloat else leaf
    )


def split_symbols(body: Any, arguments: Arguments) -> tuple[Arguments, Outline, list[int]]:
    """The arguments without their tensors, the example's outline, and the positions of symbolic integers."""
    sizes = [position for position, leaf in enumerate(arguments.leaves) if type(leaf) is torch.SymInt]
    leaves = tuple(hint_of(leaf) if type(leaf) is torch.SymInt else leaf for leaf in arguments.leaves)
    outline = outline_of(body, arguments._replace(leaves=leaves), hint_of)
    leaves = tuple(None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
    return arguments._replace(leaves=leaves), outline, sizes


def weakly(roots: Sequence[Any]) -> Callable[[], tuple[Any, ...]]:
    """Gives the roots back, with None for any that has died."""

    def reference(root: Any) -> Callable[[], Any]:
        try:
            return weakref.WeakMethod(root) if type(root) is MethodType else weakref.ref(root)
        except TypeError:
            return lambda: root

    references = [reference(root) for root in roots]
    return lambda: tuple(find() for find in references)


class AnySize:
    """`witness` gives the function and the leaves of its arguments.

    If the graph `is_guarded`, it runs only where the example's guards pass, so no size may need others.
    """

    witness: Callable[[], tuple[Any, ...]]

    def __init__(self, example: Trace, outline: Outline, sizes: Collection[int], is_guarded: bool) -> None:
        self._example, self._outline, self._sizes, self._is_guarded = example, outline, sizes, is_guarded
        self.results = example.results
        # Of the leaves that are the program's operands. The captured ones follow.
        self.positions = [at for at, leaf in enumerate(outline.leaves) if is_operand(leaf) or at in sizes]
        names = list(example.names)
        for index, position in enumerate(self.positions):
            if position in sizes:
                names.insert(index, f"size{position}")
        updates = [names.index(example.names[place]) for place in example.program.updates]
        self.program = Program(self._build, example.program.options, names, updates)
        self._traces: dict[Any, Trace] = {outline: example}

    def seeded(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """The draw is a node of the graph, before the call's own."""
        return seeds.drawn(operands, self._example.context.gpu) if self._example.needs_seed else operands

    def _build(self, values: list[Any]) -> Sequence[Value]:
        leaves = list(self._outline.leaves)
        for position, value in zip(self.positions, values, strict=False):
            if type(leaves[position]) is TensorOutline:
                leaves[position] = leaves[position]._replace(shape=value.shape)
            elif position in self._sizes:
                leaves[position] = value
        outline = self._outline._replace(leaves=tuple(leaves))
        trace = self._traces.get(outline) or remember(self._traces, outline, self._trace(outline))
        return trace.program.build([value for value in values if not isinstance(value, int)])

    def _trace(self, outline: Outline) -> Trace:
        example, trace = self._example, self._traced(outline)
        if self._is_guarded:
            reads_the_same = trace.guards.read_the_same_as(example.guards)
        else:  # An exporter puts code of its own in the function's way, so only the program can tell.
            reads_the_same = self._traced(self._outline).text == example.text
        if not (
            reads_the_same
            and (trace.names, trace.program.updates) == (example.names, example.program.updates)
            and trace.results.is_same_as(example.results)
        ):
            raise Unsupported(
                "the function now reads or returns other Python values than when the graph was made: if they "
                "depend on sizes, compile with dynamic=False, and else export again"
            )
        return trace

    def _traced(self, outline: Outline) -> Trace:
        body, *leaves = self.witness()
        for position in self._sizes:
            leaves[position] = outline.leaves[position]
        arguments, (_, gpu, settings) = (
            Arguments(outline.keywords, outline.tree, tuple(leaves)),
            self._example.context,
        )
        tracing = Tracing(body, self.program.options, arguments, outline, None, self._is_guarded, self._sizes)
        with _as_set(TorchSettings._make(settings), gpu):  # type: ignore[arg-type]
            return tracing.run()[0]


@contextmanager
def autocast_as(device: str, dtype: Any) -> Iterator[None]:
    """Unlike torch.autocast, it leaves no mark in a graph that is being exported."""
    was_enabled, old_dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype or old_dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_enabled)
        torch.set_autocast_dtype(device, old_dtype)


@contextmanager
def _as_set(settings: TorchSettings, gpu: int | None) -> Iterator[None]:
    """Restores the settings of the original call, which are long gone when a graph meets a new size."""
    if torch.get_default_dtype() is not settings.default_dtype:
        raise Unsupported("the default dtype has changed since the graph was made")
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(settings.is_inference),
        torch.set_grad_enabled(settings.is_grad_enabled),
        autocast_as("cpu" if gpu is None else "cuda", settings.autocast),
    ):
        yield
