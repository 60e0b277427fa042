"""The language under names that belong to no library. Shapes and result types follow PyTorch's rules.

Outside a traced function each runs by itself, so a function that uses them also works undecorated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ._function import Function
from ._kinds import name_of_dtype
from ._pytorch.detection import is_compiling
from ._tracing.handlers import paired_axes
from ._tracing.tracer import ACTIVE

Axes = int | Sequence[int] | None


def _build(name: str, keywords: tuple[str, ...], *operands: object) -> Any:
    """The last operands go by `keywords`."""
    tracer = ACTIVE.get()
    assert tracer is not None
    if name == "cast":
        return tracer.enter(tracer.cast, *operands)
    count = len(operands) - len(keywords)
    positional = [operands[:count]] if name in ("cat", "stack") else operands[:count]
    return tracer.enter(tracer.apply, name, *positional, **dict(zip(keywords, operands[count:], strict=True)))


_RUN = Function(_build, {"strategy": "auto"})


def apply(name: str, /, *args: object, **kwargs: object) -> Any:
    run = _RUN if is_compiling() or ACTIVE.get() is None else _build
    return run(name, tuple(kwargs), *args, *kwargs.values())


def _named(name: str, function: Any) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As PyTorch's {name}."
    return function


def _unary(name: str) -> Callable[[Any], Any]:
    return _named(name, lambda x: apply(name, x))  # type: ignore[no-any-return]


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return _named(name, lambda a, b: apply(name, a, b))  # type: ignore[no-any-return]


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(
        x: Any, dim: Axes = None, keepdim: bool = False, *, axis: Axes = None, keepdims: bool = False
    ) -> Any:
        return apply(name, x, dim=_either(dim, axis), keepdim=keepdim or keepdims)

    return _named(name, reduce)  # type: ignore[no-any-return]


def _either(dim: Any, axis: Any) -> Any:
    """Axes go by PyTorch's keyword or by NumPy's."""
    return dim if axis is None else axis


abs = _unary("abs")
square = _unary("square")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
reciprocal = _unary("reciprocal")
floor = _unary("floor")
round = _unary("round")
exp = _unary("exp")
log = _unary("log")
tanh = _unary("tanh")
erf = _unary("erf")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
atan = _unary("atan")
sinh = _unary("sinh")
cosh = _unary("cosh")
sigmoid = _unary("sigmoid")
relu = _unary("relu")
silu = _unary("silu")
hardswish = _unary("hardswish")
selu = _unary("selu")
softsign = _unary("softsign")

pow = _binary("pow")
maximum = _binary("maximum")
minimum = _binary("minimum")
atan2 = _binary("atan2")
logaddexp = _binary("logaddexp")
prelu = _binary("prelu")
bmm = _binary("bmm")

sum = _reduction("sum")
prod = _reduction("prod")
mean = _reduction("mean")
amax = _reduction("amax")
amin = _reduction("amin")
argmax = _reduction("argmax")
argmin = _reduction("argmin")
logsumexp = _reduction("logsumexp")


def arange(start: int, stop: int | None = None, step: int = 1) -> Any:
    """Indices, as int64. Outside a traced function there is no library to follow, and they are NumPy's."""
    ends = (0, start, step) if stop is None else (start, stop, step)
    if ACTIVE.get() is not None:
        return apply("arange", *ends)
    import numpy

    return numpy.arange(*ends)


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """x @ weight.mT + bias."""
    return apply("linear", x, weight, bias)


def grouped_mm(a: Any, b: Any, offsets: Any) -> Any:
    """A product in groups that end at `offsets`: of rows or columns beside a 3-D operand, else of K."""
    return apply("grouped_mm", a, b, offsets)


def einsum(equation: str, *operands: Any) -> Any:
    """A sum of products over labelled axes, as in "bsd,hkd->bhsk"."""
    return apply("einsum", equation, *operands)


def tensordot(a: Any, b: Any, dims: int | Sequence[Sequence[int]] = 2) -> Any:
    """Sums over pairs of axes: a list for each operand, or so many last ones of a and first ones of b."""
    return apply("tensordot", a, b, *paired_axes(dims, len(a.shape), len(b.shape)))


def cast(x: Any, dtype: Any) -> Any:
    """Rounds to a type, given as any library's or by name."""
    return apply("cast", x, name_of_dtype(dtype))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Keeps x between the bounds that are given."""
    return apply("clamp", x, min, max)


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """start + weight * (end - start)."""
    return apply("lerp", start, end, weight)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses element by element."""
    return apply("where", condition, if_true, if_false)


def gelu(x: Any, approximate: str = "none") -> Any:
    """With approximate="tanh", the tanh form."""
    return apply("gelu", x, approximate=approximate)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """x where it is positive, else negative_slope * x."""
    return apply("leaky_relu", x, negative_slope)


def elu(x: Any, alpha: Any = 1.0) -> Any:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return apply("elu", x, alpha)


def celu(x: Any, alpha: float = 1.0) -> Any:
    """x where it is positive, else alpha * (exp(x / alpha) - 1)."""
    return apply("celu", x, alpha)


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    """log(1 + exp(beta * x)) / beta, or x where beta * x is past the threshold."""
    return apply("softplus", x, beta, threshold)


def softmax(x: Any, dim: int = -1, *, axis: int | None = None) -> Any:
    """exp(x), scaled to a sum of 1 along an axis."""
    return apply("softmax", x, _either(dim, axis))


def vector_norm(
    x: Any,
    ord: float = 2,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    axis: Axes = None,
    keepdims: bool = False,
) -> Any:
    """The norm of the elements along some axes, or of all."""
    return apply("vector_norm", x, ord, _either(dim, axis), keepdim or keepdims)


def normalize(x: Any, p: float = 2, dim: Axes = 1, eps: float = 1e-12, *, axis: Axes = None) -> Any:
    """x over its norm along an axis, or over eps if that is larger."""
    axes = _either(dim, axis)
    return apply("normalize", x, p, list(range(len(x.shape) or 1)) if axes is None else axes, eps)


def cosine_similarity(a: Any, b: Any, dim: int = 1, eps: float = 1e-8, *, axis: int | None = None) -> Any:
    """The cosine of the angle between vectors along an axis."""
    return apply("cosine_similarity", a, b, _either(dim, axis), eps)


def cdist(a: Any, b: Any, p: float = 2, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Any:
    """The distance from each row of a to each row of b."""
    return apply("cdist", a, b, p, compute_mode)


class TopK(NamedTuple):
    values: Any
    indices: Any


def topk(x: Any, k: int, dim: int = -1, largest: bool = True, *, axis: int | None = None) -> TopK:
    """The k largest or smallest along an axis, best first, and their positions."""
    return TopK(*apply("topk", x, k, _either(dim, axis), largest))


def cross_entropy(
    logits: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """The classes lie along axis 1. `target` holds labels, or probabilities in the shape of the logits."""
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return apply("cross_entropy", logits, target, weight, **options)


def nll_loss(
    log_probabilities: Any,
    labels: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Any:
    """Minus the log-probability of each label. The classes lie along axis 1."""
    return apply(
        "nll_loss", log_probabilities, labels, weight, ignore_index=ignore_index, reduction=reduction
    )


def kl_div(log_probabilities: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """target * (log(target) - log_probabilities). "batchmean" divides the sum by the size of axis 0."""
    return apply("kl_div", log_probabilities, target, reduction=reduction, log_target=log_target)


def mse_loss(x: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The squares of the errors."""
    return apply("mse_loss", x, target, reduction=reduction)


def l1_loss(x: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The sizes of the errors."""
    return apply("l1_loss", x, target, reduction=reduction)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """The cross entropy between sigmoid(logits) and the probabilities in `target`."""
    options = {"reduction": reduction, "pos_weight": pos_weight}
    return apply("binary_cross_entropy_with_logits", logits, target, weight, **options)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """One size may be -1."""
    return apply("reshape", x, shape)


def permute(x: Any, dims: Sequence[int]) -> Any:
    """Axis i of the result is axis dims[i] of x."""
    return apply("permute", x, dims)


def transpose(x: Any, dim0: int = -2, dim1: int = -1) -> Any:
    """Swaps two axes."""
    return apply("transpose", x, dim0, dim1)


def unsqueeze(x: Any, dim: int) -> Any:
    """Adds an axis of size 1."""
    return apply("unsqueeze", x, dim)


def expand(x: Any, shape: Sequence[int]) -> Any:
    """Broadcasts. A size of -1 keeps the axis as it is."""
    return apply("expand", x, shape)


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    """Makes one axis of a run of them."""
    return apply("flatten", x, start_dim, end_dim)


def chunk(x: Any, chunks: int, dim: int = 0, *, axis: int | None = None) -> Any:
    """At most `chunks` pieces of one size, but for a shorter last one."""
    return apply("chunk", x, chunks, _either(dim, axis))


def cat(pieces: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    """Joins along an axis that the pieces have."""
    return apply("cat", *pieces, dim=_either(dim, axis))


def stack(pieces: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    """Joins along a new axis."""
    return apply("stack", *pieces, dim=_either(dim, axis))


def tile(x: Any, counts: Sequence[int]) -> Any:
    """The whole of x so many times along each of its last axes."""
    return apply("tile", x, counts)


def repeat_interleave(x: Any, count: int, dim: int | None = None, *, axis: int | None = None) -> Any:
    """Each element `count` times in a row, along an axis or else flattened."""
    return apply("repeat_interleave", x, count, _either(dim, axis))


def roll(x: Any, shifts: int | Sequence[int], dims: Axes = None, *, axis: Axes = None) -> Any:
    """Moves the elements on. Those that pass the end come in at the start."""
    return apply("roll", x, shifts, _either(dims, axis))


def pad(x: Any, counts: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """`counts` says how many to add before and after the last axis, then the one before it, and so on."""
    return apply("pad", x, counts, mode, value)


def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """A diagonal of two axes, as the last axis."""
    return apply("diagonal", x, offset, dim1, dim2)
