"""What `prepare` returns."""

from __future__ import annotations

import functools
from typing import Any

from ._libraries import KINDS
from ._native import Call, InvalidArgument
from ._trace import Trace


class Prepared:
    """A call that is compiled and bound. A tensor can change its memory, so each run looks again."""

    def __init__(
        self, call: Call, trace: Trace, labels: tuple[str, ...], values: tuple[object, ...], out: object
    ) -> None:
        self._trace, self._outputs = trace, trace.outputs(out)
        self._launch = call.prepare(trace.program, trace.labels, self._outputs)
        self._read = functools.partial(Call, KINDS, labels + trace.labels, values + self._outputs, True)
        self._placement = self._read().placement
        self._new_outputs = self._outputs if out is None else ()
        self._streams = {trace.library.stream(trace.gpu)}

    def __call__(self) -> Any:
        trace = self._trace
        if self._read().placement != self._placement:
            raise InvalidArgument(
                "a tensor has changed its memory, type or shape since prepare: prepare again"
            )
        if trace.gpu is None:
            self._launch.run_on_host()
        else:
            stream = trace.library.stream(trace.gpu)
            if stream not in self._streams:
                trace.library.lend_to_stream(self._new_outputs, trace.gpu)
                self._streams.add(stream)
            self._launch.run_on_stream(stream)
        trace.library.finish(trace.gpu, self._outputs)
        return trace.pack(self._outputs)
