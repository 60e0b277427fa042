"""What `prepare` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

from ._arguments import Arguments
from ._kinds import KINDS
from ._native import Call, InvalidArgument, Launch, Unsupported, keep_if_captured, run_guards
from ._tracing.outline import TensorOutline, outline_of
from ._tracing.trace import Trace


class _Binding(NamedTuple):
    """All that `rebind` replaces. It does so in one step, since another thread may be running the call."""

    launch: Launch
    leaves: tuple[Any, ...]  # Of the arguments.
    arguments: tuple[Any, ...]  # The leaves that are operands.
    given: tuple[Any, ...]  # The outputs that are new results.
    outputs: tuple[Any, ...]  # Those, and the operands that are updated.
    placement: bytes


class Prepared:
    """A call that is compiled and bound. What it was bound to can change, so each run looks again."""

    def __init__(
        self, body: object, arguments: Arguments, trace: Trace, operands: tuple[Any, ...], out: object
    ) -> None:
        self._library, self._gpu, _ = trace.context
        if not self._library.is_mutable:
            raise Unsupported(f"prepare reuses its outputs, but {self._library.name}'s arrays are immutable")
        if trace.results.quantized:
            raise Unsupported("prepare reuses its outputs, but a result is a Quantized, which is immutable")
        self._body, self._trace, self._outline = body, trace, outline_of(body, arguments)
        self._instance: tuple[object, ...] = ()
        self._seed = None
        if trace.needs_seed:
            from ._pytorch import seeds

            self._seed, self._seeds = seeds.blank(self._gpu), seeds
        call, self._compiled = trace.program.bind(self._with_seed(operands))
        self._labels = trace.program.labels(len(operands)) + self._compiled.labels
        given = self._compiled.allocate() if out is None else trace.outputs_in(out)
        outputs = call.with_updated(self._compiled.specialization, given)
        launch = call.prepare(self._compiled.specialization, self._compiled.labels, outputs)
        self._binding = self._bind(launch, arguments.leaves, operands, given, outputs)
        self._allocated = (given if out is None else ()) + (() if self._seed is None else (self._seed,))
        self._streams = {self._library.stream(self._gpu)}

    def __call__(self) -> Any:
        library, gpu, binding = self._library, self._gpu, self._binding
        captured = run_guards(*self._trace.guards, self._body, binding.leaves)
        if captured is None:
            raise InvalidArgument(
                "something that the function reads has changed since prepare: prepare again"
            )
        if self._placement(binding.arguments + captured + binding.outputs) != binding.placement:
            raise InvalidArgument(
                "a tensor has changed its memory, type or shape since prepare: prepare again"
            )
        if self._seed is not None:
            self._seeds.draw_into(self._seed)
        if gpu is None:
            binding.launch.run_on_host()
        else:
            stream = library.stream(gpu)
            if stream not in self._streams:
                library.lend_to_stream(self._allocated, gpu)
                self._streams.add(stream)
            binding.launch.run_on_stream(stream)
        library.finish(gpu, binding.outputs)
        return self._trace.pack(binding.outputs)

    def rebind(self, /, *args: Any, out: Any = None, **kwargs: Any) -> None:
        """Gives later calls other tensors and floats, and with `out` other outputs.

        Nothing is traced, planned or compiled, so all else must be as it was prepared, with no worse
        alignment. If it raises, the call is as it was.
        """
        trace, compiled, old = self._trace, self._compiled, self._binding
        arguments = Arguments.of((*self._instance, *args), kwargs)
        self._check_outline(arguments)
        captured = run_guards(*trace.guards, self._body, arguments.leaves)
        if captured is None:
            raise InvalidArgument(
                "something that the function reads is not as the launch was prepared for: prepare another"
            )
        operands = trace.operands(arguments.leaves, captured)
        call = Call(KINDS, self._labels, self._with_seed(operands), True)
        given = old.given if out is None else trace.outputs_in(out)
        outputs = call.with_updated(compiled.specialization, given)
        launch = call.rebind(old.launch, compiled.specialization, compiled.labels, outputs)
        if self._gpu is not None and self._allocated:
            # A launch that is bound during a capture leaves it to the user to keep its tensors alive.
            keep_if_captured(self._allocated, self._gpu, self._library.stream(self._gpu))
        self._binding = self._bind(launch, arguments.leaves, operands, given, outputs)

    def _of_method(self, instance: object) -> Prepared:
        """`rebind` then passes the instance first, as a call of the method does."""
        self._instance = (instance,)
        return self

    def _bind(
        self,
        launch: Launch,
        leaves: tuple[Any, ...],
        operands: tuple[Any, ...],
        given: tuple[Any, ...],
        outputs: tuple[Any, ...],
    ) -> _Binding:
        arguments = self._trace.operands(leaves, ())
        return _Binding(launch, leaves, arguments, given, outputs, self._placement(operands + outputs))

    def _with_seed(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return operands if self._seed is None else self._seeds.placed(self._seed, operands)

    def _placement(self, tensors: tuple[Any, ...]) -> bytes:
        return Call(KINDS, self._labels, tensors, True).placement

    def _check_outline(self, arguments: Arguments) -> None:
        """The trace holds for calls with its outline that pass its guards."""
        given, wanted = outline_of(self._body, arguments), self._outline
        if (given.keywords, given.tree) != (wanted.keywords, wanted.tree):
            raise InvalidArgument(
                "rebind takes the arguments as prepare did: as many, nested alike, and by the same keywords"
            )
        for position, (leaf, prepared) in enumerate(zip(given.leaves, wanted.leaves, strict=True)):
            if leaf != prepared:
                raise InvalidArgument(
                    f"argument '{arguments.names(self._body)[position]}' is {_describe(leaf)}, "
                    f"but the launch was prepared for {_describe(prepared)}: prepare another"
                )


def _describe(leaf: object) -> str:
    """A leaf of an outline."""
    if not isinstance(leaf, TensorOutline):
        return f"a {leaf.__name__}" if isinstance(leaf, type) else repr(leaf)
    gradient = ", requires_grad" if leaf.requires_grad else ""
    return f"{leaf.dtype} {list(leaf.shape)} ({leaf.kind.__name__}{gradient})"
