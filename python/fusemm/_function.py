"""Functions that run as fused kernels."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar, overload

from . import _native
from ._libraries import KINDS, is_dtype, is_subclass, is_tensor
from ._native import Call, InvalidArgument, Plan, Unsupported, run_if_warm
from ._prepared import Prepared
from ._proxy import ACTIVE, Proxy
from ._pytorch import is_compiling, needs_dispatch
from ._trace import Trace

T = TypeVar("T")


@dataclass
class _Convention:
    """One way to call a function: so many positional arguments, and then these keywords."""

    names: tuple[str, ...]  # Of the positional arguments, the keywords and the defaults, in that order.
    positional: int
    defaults: tuple[object, ...] = ()
    traces: dict[Hashable, Trace] = field(default_factory=dict)
    programs: dict[Hashable, Any] = field(default_factory=dict)  # For the calls that go through PyTorch.

    def __post_init__(self) -> None:
        self.labels = tuple(f"argument '{name}'" for name in self.names)

    def apply(self, fn: Callable[..., Any], values: Sequence[object]) -> Any:
        count = self.positional
        return fn(*values[:count], **dict(zip(self.names[count:], values[count:], strict=True)))


def remember(cache: dict[Hashable, T], key: Hashable, value: T) -> T:
    """Adds to a cache, from which the oldest go when it is full."""
    if len(cache) >= _native.MAX_SPECIALIZATIONS:
        for oldest in list(cache)[: _native.MAX_SPECIALIZATIONS // 8]:
            cache.pop(oldest, None)
    cache[key] = value
    return value


def _as_module(owner: object) -> Any:
    """The owner of a function if it has train() and eval(), whose modes must not share traces."""
    return owner if isinstance(getattr(owner, "training", None), bool) else None


class Function:
    """What `jit` and `parse` return. It is safe to share among threads."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(fn):
            raise InvalidArgument(f"jit takes a function, but got {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._module = _as_module(getattr(fn, "__self__", fn))
        self._given_options = options
        self._options = _native.Options(options)
        self._conventions: dict[Hashable, _Convention] = {}
        self._conventions_by_instance: dict[int, dict[Hashable, _Convention]] = {}

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Runs the function. `out` is a tensor for each result, with any strides."""
        if is_compiling():
            from ._pytorch import dynamo

            return dynamo.call(self, *args, out=out, **kwargs)
        if ACTIVE.get() is not None:
            return self._inline(args, kwargs, out)
        convention, values = self._flatten(args, kwargs)
        if (results := run_if_warm(KINDS, convention, values, out, _key_with)) is not None:
            return results
        if needs_dispatch(values):
            from ._pytorch import dispatch

            return dispatch.call(self, convention, values, out)
        call, trace = self._specialize(convention, values, runs=True)
        outputs = trace.outputs(out)
        call.run(trace.program, trace.labels, outputs)
        trace.library.finish(trace.gpu, () if out is None else outputs)
        return trace.pack(outputs)

    def plan(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Plan:
        """What such a call would do. Nothing runs."""
        call, trace = self._specialize(*self._flatten(args, kwargs), runs=False)
        return call.plan(trace.program, trace.labels, () if out is None else trace.outputs(out))

    def prepare(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Callable[[], Any]:
        """Compiles and binds now. Each call of the result reads the tensors' current contents."""
        convention, values = self._flatten(args, kwargs)
        call, trace = self._specialize(convention, values, runs=True)
        if not trace.library.is_mutable:
            raise Unsupported(f"prepare reuses its outputs, but {trace.library.name}'s arrays are immutable")
        return Prepared(call, trace, convention.labels, values, out)

    def text(self, /, *args: Any, **kwargs: Any) -> str:
        """The traced program, in the form that `parse` takes."""
        return self._specialize(*self._flatten(args, kwargs), runs=False)[1].program.text

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Convention, tuple[Any, ...]]:
        form: Hashable = (len(args), *kwargs) if kwargs else len(args)
        if self._module is not None:
            form = (form, self._module.training)
        convention = self._conventions.get(form)
        if convention is None:
            convention = self._conventions[form] = self._convention(len(args), tuple(kwargs))
        given = (*args, *kwargs.values()) if kwargs else args
        return convention, given + convention.defaults

    def _specialize(self, convention: _Convention, values: tuple[Any, ...], runs: bool) -> tuple[Call, Trace]:
        call = Call(KINDS, convention.labels, values, runs)
        constants = call.constants
        key = _key_with(call.key, constants) if constants else call.key
        if settings := call.library.type_settings(call.gpu):
            key = (key, settings)
        trace = convention.traces.get(key)
        if trace is None:
            body = functools.partial(convention.apply, self._fn)
            trace = remember(
                convention.traces, key, Trace(body, convention.names, values, call, self._options)
            )
        return call, trace

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: object) -> Any:
        """Inside another traced function, this one is simply part of it."""
        if out is not None:
            raise Unsupported("out cannot be given inside a traced function: return the result")
        convention, values = self._flatten(args, kwargs)
        return convention.apply(self._fn, values)

    def _convention(self, positional: int, keywords: tuple[str, ...]) -> _Convention:
        try:
            signature = inspect.signature(self._fn)
        except ValueError:  # Many built-in functions do not tell.
            return _Convention((*(f"arg{index}" for index in range(positional)), *keywords), positional)
        try:
            bound = signature.bind(*[None] * positional, **dict.fromkeys(keywords)).arguments
        except TypeError as error:
            raise InvalidArgument(
                f"the function takes ({', '.join(signature.parameters)}): {error}"
            ) from None

        names: list[str] = []
        defaults: dict[str, object] = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{name}[{index}]" for index in range(positional - len(names))]
            elif len(names) < positional:
                names.append(name)
            elif name not in bound and parameter.kind is not parameter.POSITIONAL_ONLY:
                # Any other default can stay with the function, as part of the program.
                defaults |= {name: parameter.default} if is_tensor(parameter.default) else {}
        return _Convention((*names, *keywords, *defaults), positional, tuple(defaults.values()))

    def __set_name__(self, owner: type, name: str) -> None:
        """Only a method has a __get__: PyTorch 2.11 cannot compile an instance's attribute that has one."""
        if isinstance(self._fn, FunctionType):
            self.__class__ = _Method

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Copies and pickles leave the traces behind."""
        found: object = inspect.getmodule(self._fn)
        name: str = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._fn, self._given_options))

    def __repr__(self) -> str:
        return f"<fusemm.Function of {self._fn!r}>"


class _Method(Function):
    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """It keeps separate traces for each instance, for as long as that lives."""
        if instance is None:
            return self
        if is_compiling():
            from ._pytorch import dynamo

            return functools.partial(dynamo.call_method, self, instance)  # type: ignore[return-value]
        known = self._conventions_by_instance
        if id(instance) not in known:
            try:
                weakref.finalize(instance, known.pop, id(instance), None)
            except TypeError:
                raise Unsupported(
                    f"a jit method needs __weakref__ in {type(instance).__name__}'s slots"
                ) from None
        bound = object.__new__(Function)
        bound.__dict__.update(
            self.__dict__,
            _fn=MethodType(self._fn, instance),
            _module=_as_module(instance),
            _conventions=known.setdefault(id(instance), {}),
        )
        return bound


class _Text:
    """A program in the text form, as a function of its free names."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.program = _native.Program(source)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        tracer = ACTIVE.get()
        assert tracer is not None
        names = self.program.argument_names
        arguments = [*args, *(kwargs[name] for name in names[len(args) :])]
        values = self.program.evaluate([tracer.term("the program", argument) for argument in arguments])
        return tracer.proxy(values[0]) if len(values) == 1 else tuple(map(tracer.proxy, values))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Text, (self.source,)

    def __repr__(self) -> str:
        return repr(self.source)


class _Parsed(Function):
    _fn: _Text

    def _convention(self, positional: int, keywords: tuple[str, ...]) -> _Convention:
        wanted = self._fn.program.argument_names
        given = (*wanted[:positional], *keywords)
        if positional > len(wanted) or sorted(given) != sorted(wanted):
            raise InvalidArgument(
                f"the program takes ({', '.join(wanted)}), but got {positional} positional arguments "
                f"and the keywords ({', '.join(keywords)})"
            )
        return _Convention(given, positional)


def _key_with(key: bytes, constants: tuple[tuple[str, object], ...]) -> Hashable:
    return key, *[_constant_key(*constant) for constant in constants]


def _constant_key(label: str, value: Any, nested: bool = False) -> tuple[Any, ...]:
    """Equal for two arguments only if they trace alike, which 1 and True, or 0.0 and -0.0, need not."""
    kind = type(value)
    if value is None or isinstance(value, int | str | enum.Enum | FunctionType | BuiltinFunctionType):
        return kind, value
    if KINDS[kind] is float:  # By itself it is a run-time scalar, and only its type matters.
        return kind, float(value).hex() if nested else None
    if isinstance(value, tuple | list):
        return kind, *(_constant_key(label, item, nested=True) for item in value)
    if is_subclass(kind, "numpy", "ufunc") or is_subclass(kind, "numpy", "bool_"):
        return kind, value
    if is_dtype(value):
        return kind, repr(value)
    if is_tensor(value):
        raise InvalidArgument(f"{label} holds a tensor: pass each tensor as an argument of its own")
    if isinstance(value, Proxy):
        raise InvalidArgument(f"{label} is a traced value outside its trace")
    if hasattr(value, "__index__"):
        return kind, operator.index(value)
    raise InvalidArgument(
        f"{label} is a {kind.__name__}: an argument must be a tensor, a float, or a constant "
        "(an int, bool, str, None, dtype, enum or function, or a tuple of constants)"
    )


@overload
def jit(fn: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes array code around a matrix product run as fused kernels. It is also a decorator.

    The options are `precision`, `strategy`, `level`, `config`, `backend`, `platform` and `max_sms`.
    """
    return functools.partial(Function, options=options) if fn is None else Function(fn, options)


def parse(text: str, /, **options: Any) -> Function:
    """A function from the text form. Its free names are its keyword arguments."""
    if not isinstance(text, str):
        raise InvalidArgument(f"parse takes a str, but got a {type(text).__name__}")
    return _Parsed(_Text(text), options)
