"""What `prepare` returns."""

from __future__ import annotations

from functools import partial
from typing import Any

from ._kinds import KINDS
from ._native import Call, InvalidArgument, Unsupported, run_guards
from ._tracing.trace import Trace


class Prepared:
    """A call that is compiled and bound. What it was bound to can change, so each run looks again."""

    def __init__(
        self, body: object, leaves: tuple[Any, ...], trace: Trace, operands: tuple[Any, ...], out: object
    ) -> None:
        self._library, self._gpu, _ = trace.context
        if not self._library.is_mutable:
            raise Unsupported(f"prepare reuses its outputs, but {self._library.name}'s arrays are immutable")
        if trace.results.quantized:
            raise Unsupported("prepare reuses its outputs, but a result is a Quantized, which is immutable")
        self._seed = None
        if trace.needs_seed:
            from ._pytorch import seeds

            self._seed = seeds.blank(self._gpu)
            self._draw, operands = seeds.draw_into, seeds.placed(self._seed, operands)
        call, compiled = trace.program.bind(operands)
        given = compiled.allocate() if out is None else trace.outputs_in(out)
        self._outputs = call.with_updated(compiled.specialization, given)
        self._launch = call.prepare(compiled.specialization, compiled.labels, self._outputs)
        self._run_guards, self._pack = partial(run_guards, *trace.guards, body, leaves), trace.pack
        self._arguments = trace.operands(leaves, ())
        self._labels = trace.program.labels(len(operands)) + compiled.labels
        self._placement = self._current_placement()
        self._allocated = (given if out is None else ()) + (() if self._seed is None else (self._seed,))
        self._streams = {self._library.stream(self._gpu)}

    def _current_placement(self) -> bytes:
        captured = self._run_guards()
        if captured is None:
            raise InvalidArgument(
                "something that the function reads has changed since prepare: prepare again"
            )
        return Call(KINDS, self._labels, self._arguments + captured + self._outputs, True).placement

    def __call__(self) -> Any:
        library, gpu = self._library, self._gpu
        if self._current_placement() != self._placement:
            raise InvalidArgument(
                "a tensor has changed its memory, type or shape since prepare: prepare again"
            )
        if self._seed is not None:
            self._draw(self._seed)
        if gpu is None:
            self._launch.run_on_host()
        else:
            stream = library.stream(gpu)
            if stream not in self._streams:
                library.lend_to_stream(self._allocated, gpu)
                self._streams.add(stream)
            self._launch.run_on_stream(stream)
        library.finish(gpu, self._outputs)
        return self._pack(self._outputs)
