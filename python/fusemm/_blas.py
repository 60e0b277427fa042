"""matmul and addmm: ready-made functions, kept for each set of options."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ._function import Function
from ._language import apply, cast
from ._pytorch.detection import is_compiling
from ._tracing.proxy import Proxy


def _matmul(a: Any, b: Any, out_dtype: Any) -> Any:
    return a @ b if out_dtype is None else cast(a @ b, out_dtype)


def _addmm(c: Any, a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    return apply("addmm", c, a, b, alpha=alpha, beta=beta)


@lru_cache(maxsize=64, typed=True)
def _kept(formula: Callable[..., Any], /, **options: Any) -> Function:
    return Function(formula, options)


def run_formula(formula: Callable[..., Any], options: dict[str, Any], out: Any, *args: Any) -> Any:
    """Runs it as a Function that all callers with these options share."""
    if is_compiling():
        from ._pytorch.capture import dynamo

        return dynamo.call(partial(_run_eagerly, formula, options), formula, options, args, {}, out)
    return _run_eagerly(formula, options, *args, out=out)


def _run_eagerly(formula: Callable[..., Any], options: dict[str, Any], *args: Any, out: Any) -> Any:
    try:
        function = _kept(formula, **options)
    except TypeError:  # No valid option lacks a hash, so this will say which one is wrong.
        function = Function(formula, options)
    return function(*args, out=out)


def matmul(a: Any, b: Any, out: Any = None, out_dtype: Any = None, **options: Any) -> Any:
    """a @ b, rounded once, to `out_dtype` if that is given."""
    return run_formula(_matmul, options, out, a, b, out_dtype)


def addmm(
    c: Any, a: Any, b: Any, alpha: float = 1.0, beta: float = 1.0, out: Any = None, **options: Any
) -> Any:
    """beta * c + alpha * (a @ b). With beta == 0, c is not read."""
    unread = not isinstance(beta, Proxy) and beta == 0
    return run_formula(_addmm, options, out, c, a, b, alpha, 0 if unread else beta)
