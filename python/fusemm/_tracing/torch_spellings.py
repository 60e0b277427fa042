"""PyTorch's functions whose parameters, or whose views, differ from those of the language."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._native import InvalidArgument, Unsupported
from .handlers import paired_axes
from .proxy import Proxy
from .torch_stand_ins import TorchStandIns
from .tracer import leaves_of


def _arange(tracer: TorchStandIns, *ends: Any, dtype: Any = None, **named: Any) -> Any:
    tracer.need_constants((*ends, *named.values()))
    if dtype is None and any(isinstance(end, float) for end in (*ends, *named.values())):
        dtype = torch.get_default_dtype()
    return tracer.apply("arange", *ends, dtype=dtype, **named)


def _einsum(tracer: TorchStandIns, equation: str, *operands: Any) -> Any:
    return tracer.einsum(equation, list(leaves_of(operands)))


def _tensordot(tracer: TorchStandIns, a: Proxy, b: Proxy, dims: Any = 2) -> Any:
    if isinstance(dims, Proxy):
        dims._needs_data("the axes of tensordot")
    return tracer.apply("tensordot", a, b, *paired_axes(dims, a.ndim, b.ndim))


def _normalize(tracer: TorchStandIns, input: Proxy, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return tracer.apply("normalize", input, p, list(range(max(input.ndim, 1))) if dim is None else dim, eps)


def _pad(tracer: TorchStandIns, input: Proxy, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    axes = len(pad) // 2
    if mode != "constant" and not (1 <= axes <= 3 and input.ndim - axes in (1, 2)):
        raise Unsupported(
            f"PyTorch pads in the mode '{mode}' all axes but the first one or two, and at most three: "
            f"not {axes} of shape {list(input.shape)}"
        )
    return tracer.apply("pad", input, pad, mode, value)


def _at_least(rank: int) -> Callable[..., Any]:
    def raise_ranks(tracer: TorchStandIns, *tensors: Any) -> Any:
        raised = [x if x.ndim >= rank else tracer.apply(f"atleast_{rank}d", x) for x in _tensors_in(tensors)]
        return raised[0] if len(tensors) == 1 and isinstance(tensors[0], Proxy) else tuple(raised)

    return raise_ranks


def _broadcast_tensors(tracer: TorchStandIns, *tensors: Any) -> Any:
    try:
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in _tensors_in(tensors))))
    except RuntimeError:
        shapes = [list(x.shape) for x in tensors]
        raise InvalidArgument(f"broadcast_tensors: shapes {shapes} do not broadcast") from None
    return tuple(x if x.shape == shape else tracer.apply("expand", x, shape) for x in tensors)


def _tensors_in(operands: tuple[Any, ...]) -> list[Any]:
    tensors = list(leaves_of(operands))
    for tensor in tensors:
        if not isinstance(tensor, Proxy):
            raise InvalidArgument(f"{tensor!r} stands where a tensor is needed")
    return tensors


def _weighted_loss(name: str, error: Callable[..., Any]) -> Callable[..., Any]:
    """With a weight, PyTorch itself writes these out, and so autocast sees their parts."""

    def loss(tracer: TorchStandIns, input: Any, target: Any, weight: Any = None, **options: Any) -> Any:
        if weight is None:
            return tracer.apply(name, input, target, **options)
        if weight.shape != input.shape:
            raise InvalidArgument(
                f"{name}: the weight has shape {list(weight.shape)}, and must have the input's, "
                f"{list(input.shape)}"
            )
        reduction = _reduction_in(options)
        losses = tracer.apply("mul", error(tracer, input, target, **options), weight)
        if reduction == "mean" and name != "huber_loss":
            return tracer.apply("div", tracer.apply("sum", losses), tracer.apply("sum", weight))
        return losses if reduction == "none" else tracer.apply(reduction, losses)

    return loss


def _reduction_in(options: dict[str, Any]) -> str:
    """Takes out `reduction`, and the two older keywords that overrule it."""
    reduction = options.pop("reduction", "mean")
    size_average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgument(f"unknown reduction '{reduction}': it must be mean, sum or none")
    return str(reduction)


def _of_difference(name: str) -> Callable[..., Any]:
    return lambda tracer, input, target: tracer.apply(name, tracer.apply("sub", input, target))


def _l1_loss(tracer: TorchStandIns, input: Any, target: Any, weight: Any = None, **options: Any) -> Any:
    """F.l1_loss does not pass its weight on to a mode, so that is read from its frame."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.nn.functional.l1_loss.__code__:
        frame = frame.f_back
    if weight is None and frame is not None:
        weight = tracer.inward(frame.f_locals.get("weight"))
    return _weighted_loss("l1_loss", _of_difference("abs"))(tracer, input, target, weight, **options)


SPELLINGS: dict[str, Callable[..., Any]] = {
    "arange": _arange,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "normalize": _normalize,
    "pad": _pad,
    "linalg_diagonal": lambda tracer, A, *, offset=0, dim1=-2, dim2=-1: tracer.apply(
        "diagonal", A, offset, dim1, dim2
    ),
    **{f"atleast_{rank}d": _at_least(rank) for rank in (1, 2, 3)},
    "broadcast_tensors": _broadcast_tensors,
    "l1_loss": _l1_loss,
    "mse_loss": _weighted_loss("mse_loss", _of_difference("square")),
    "huber_loss": _weighted_loss(
        "huber_loss", lambda tracer, x, y, delta=1.0: tracer.apply("huber_loss", x, y, "none", delta)
    ),
}
