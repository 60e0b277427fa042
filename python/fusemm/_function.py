"""Functions that run as fused kernels."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, overload

from . import _native
from ._arguments import Arguments
from ._kinds import KINDS
from ._native import InvalidArgument, Plan, Unsupported, run_if_warm, shortcut_key
from ._prepared import Prepared
from ._program import Options, Shortcut, remember
from ._pytorch.detection import has_symbols, is_compiling, needs_dispatch, records_gradients
from ._tracing.outline import outline_of
from ._tracing.proxy import Proxy
from ._tracing.trace import Trace, Tracing, fits
from ._tracing.tracer import ACTIVE

_TRACES_FOR_AN_OUTLINE = 128
_CALLS_BEFORE_A_WARNING = 8


class Function:
    """What `jit` and `parse` return. It is safe to share among threads."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(fn):
            raise InvalidArgument(f"jit takes a function, but got {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._body = fn
        self._options = Options(options)
        self._traces: dict[Hashable, tuple[Trace, ...]] = {}  # By outline, the newest first.
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._single_use_traces = 0

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Runs the function. `out` is a tensor for each result, with any strides."""
        if is_compiling():
            from ._pytorch.capture import dynamo

            return dynamo.call(self, self._body, self._options.given, args, kwargs, out)
        if (tracer := ACTIVE.get()) is not None:
            if out is not None:
                raise Unsupported("out cannot be given inside a traced function: return the result")
            return tracer.inline(self._body, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        results = run_if_warm(KINDS, self._shortcuts, tuple(kwargs), self._body, values, out)
        return self._run(Arguments.of(args, kwargs), out) if results is NotImplemented else results

    def _run(self, arguments: Arguments, out: Any) -> Any:
        form, leaves = arguments.form, arguments.leaves
        if form is not arguments.keywords:
            results = run_if_warm(KINDS, self._shortcuts, form, self._body, leaves, out)
            if results is not NotImplemented:
                return results
        if has_symbols(leaves):
            from ._pytorch.capture import symbolic

            return symbolic.call(self._body, self._options, arguments, out)
        trace, operands = self._trace_for(arguments)
        given = () if out is None else trace.outputs_in(out)
        if trace.needs_seed:
            from ._pytorch import seeds

            operands = seeds.drawn(operands, trace.context.gpu)
        if needs_dispatch(operands):
            from ._pytorch import dispatch

            return trace.pack(dispatch.call(trace.program, operands, given, trace.types))
        call, compiled = trace.program.bind(operands)
        can_repeat = trace.obstacle is None and not trace.needs_seed  # A shortcut would not draw.
        if can_repeat and (key := shortcut_key(KINDS, form, leaves)) is not None:
            remember(self._shortcuts, key, Shortcut.to(compiled, trace.guards, trace.outputs_in, trace.pack))
        return trace.pack(compiled.run(call, given))

    def plan(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Plan:
        """What such a call would do, with its `backward` pass if it records gradients. Nothing runs."""
        trace, operands = self._trace_for(Arguments.of(args, kwargs), is_for_a_call=False)
        if trace.needs_seed:
            from ._pytorch import seeds

            operands = seeds.placed(seeds.blank(trace.context.gpu), operands)
        if out is None and records_gradients(operands):
            from ._pytorch.plans import ForwardPlan

            return ForwardPlan(trace.program, operands, trace.types)
        call, compiled = trace.program.bind(operands, runs=False)
        given = () if out is None else call.with_updated(compiled.specialization, trace.outputs_in(out))
        return call.plan(compiled.specialization, compiled.labels, given)

    def prepare(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Prepared:
        """Compiles and binds now. Each call of the result reads the tensors' current contents."""
        arguments = Arguments.of(args, kwargs)
        return Prepared(self._body, arguments, *self._trace_for(arguments, must_repeat=True), out)

    def text(self, /, *args: Any, **kwargs: Any) -> str:
        """The traced program, in the form that `parse` takes."""
        arguments = Arguments.of(args, kwargs)
        outline = outline_of(self._body, arguments)
        trace = Tracing(self._body, self._options, arguments, outline, is_for_a_call=False).run()[0]
        if any(blank._held.is_transposed for blank in trace.results.quantized.values()):
            raise Unsupported("the text form has no transposed Quantized as a result: take mT of it outside")
        return trace.text

    def _trace_for(self, arguments: Arguments, **how: Any) -> tuple[Trace, tuple[Any, ...]]:
        """One that is valid now, and its operands. `how` is for Tracing."""
        body, leaves = self._body, arguments.leaves
        outline = outline_of(body, arguments)
        known = self._traces.get(outline, ())
        for trace in known:
            captured = None if trace.obstacle else trace.guards.run(body, leaves)
            if captured is not None and (outline.context or fits(trace, captured)):
                return trace, trace.operands(leaves, captured)

        trace, captured = Tracing(
            body, self._options, arguments, outline, known[0] if known else None, **how
        ).run()
        lasting = [other for other in known[: _TRACES_FOR_AN_OUTLINE - 1] if other.obstacle is None]
        remember(self._traces, outline, (trace, *lasting))
        self._single_use_traces += trace.obstacle is not None
        if trace.obstacle is not None and self._single_use_traces == _CALLS_BEFORE_A_WARNING:
            message = f"{self!r} is traced at every call, which is slow, since {trace.obstacle}"
            warnings.warn(message, stacklevel=4)
        return trace, trace.operands(leaves, captured)

    def __set_name__(self, owner: type, name: str) -> None:
        """Only a method has a __get__: PyTorch 2.11 cannot compile an instance's attribute that has one."""
        if isinstance(self._body, FunctionType):
            self.__class__ = _Method

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Copies and pickles leave the traces behind."""
        found: object = inspect.getmodule(self._body)
        name: str = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._body, self._options.given))

    def __repr__(self) -> str:
        return f"<fusemm.Function of {self._body!r}>"


class _Method(Function):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return functools.partial(self, instance) if is_compiling() else _Bound(self, instance)


class _Bound(Function):
    """The instance is the method's first argument, so equal instances share its traces."""

    def __init__(self, method: Function, instance: object) -> None:
        self._parts = method, instance  # In a tuple, since the method has a __get__.

    @property
    def _body(self) -> Callable[..., Any]:  # type: ignore[override]
        return MethodType(self._parts[0]._body, self._parts[1])

    def __getattr__(self, name: str) -> Any:
        if name in functools.WRAPPER_ASSIGNMENTS:
            return getattr(self._parts[0], name)
        return self._body if name == "__wrapped__" else object.__getattribute__(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._parts[0](self._parts[1], *args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self._parts[0].plan(self._parts[1], *args, **kwargs)

    def prepare(self, /, *args: Any, **kwargs: Any) -> Prepared:
        return self._parts[0].prepare(self._parts[1], *args, **kwargs)._of_method(self._parts[1])

    def text(self, /, *args: Any, **kwargs: Any) -> str:
        return self._parts[0].text(self._parts[1], *args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, self._parts


class _Text:
    """A program in the text form, as a function of its free names."""

    def __init__(self, source: str) -> None:
        self._body = source
        self._program = _native.ParsedProgram(source)

    def positional_names(self, count: int, keywords: tuple[str, ...]) -> tuple[str, ...]:
        wanted = self._program.argument_names
        if count > len(wanted) or sorted((*wanted[:count], *keywords)) != sorted(wanted):
            raise InvalidArgument(
                f"the program takes ({', '.join(wanted)}), but got {count} positional arguments "
                f"and the keywords ({', '.join(keywords)})"
            )
        return wanted[:count]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        tracer = ACTIVE.get()
        assert tracer is not None

        def evaluate(*arguments: object) -> Any:
            values = self._program.evaluate([tracer.term("the program", argument) for argument in arguments])
            operands = [argument for argument in arguments if isinstance(argument, Proxy)]
            results = tuple(tracer.take_effect("the program", value, operands) for value in values)
            return results[0] if len(results) == 1 else results

        by_position = self.positional_names(len(args), tuple(kwargs))
        rest = self._program.argument_names[len(by_position) :]
        return tracer.enter(evaluate, *args, *(kwargs[name] for name in rest))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Text, (self._body,)

    def __repr__(self) -> str:
        return repr(self._body)


class _Parsed(Function):
    """What `parse` returns. Pickles of it, and of the models that hold it, name this class."""


@overload
def jit(fn: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes array code around a matrix product run as fused kernels. `fn` may be a module.

    It is also a decorator. The options are `precision`, `strategy`, `level`, `config`, `backend`,
    `platform`, `max_sms`, `batch_invariant`, `chunk_rows` and `rounds_intermediates`.
    """
    return functools.partial(Function, options=options) if fn is None else Function(fn, options)


def parse(text: str, /, **options: Any) -> Function:
    """A function from the text form. Its free names are its keyword arguments."""
    if not isinstance(text, str):
        raise InvalidArgument(f"parse takes a str, but got a {type(text).__name__}")
    return _Parsed(_Text(text), options)
