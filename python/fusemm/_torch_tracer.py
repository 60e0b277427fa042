"""Traces PyTorch code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import _native
from ._libraries import Shape, Torch, is_dtype
from ._native import InvalidArgument, Unsupported
from ._proxy import VIEWS, Proxy, Tracer, axes_of, call_handler, captured
from ._pytorch import clamps

_FACTORIES = {"arange", "full", "zeros", "ones", "tensor", "as_tensor", "scalar_tensor"}
_METADATA = {"__get__", "size", "dim", "numel", "stride", "__len__", "is_floating_point", "element_size"}
_SYNONYMS = {"linalg_matmul": "matmul"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}

# The types that autocast converts, and the operations of the language for which it does.
_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_NARROWED = {"matmul", "mm", "bmm", "linear", "addmm", "baddbmm"}
_NARROWED_ON_CUDA = {"mv", "addmv"}
_WIDENED_ON_CUDA = {
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "square", "reciprocal", "rsqrt", "softplus"),
    *("sum", "logsumexp", "softmax", "log_softmax", "layer_norm"),
}
if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):  # Only newer releases.
    _WIDENED_ON_CUDA.add("rms_norm")


class Extreme(NamedTuple):
    values: Any
    indices: Any


class TorchTracer(Tracer):
    library: Torch

    def proxy(self, value: _native.Value) -> Proxy:
        return TorchProxy(self, value)

    @contextmanager
    def interception(self) -> Iterator[None]:
        # A trace serves calls with and without gradients alike.
        with _Interception(self), torch.enable_grad():
            yield

    def apply(self, name: str, /, *args: object, **kwargs: object) -> Any:
        self.ran_without_gradients |= not torch.is_grad_enabled()
        if name in _CLAMPS and not clamps.is_closed():
            kwargs["bounds"] = "open"
        if (dtype := self._autocast_type(name, args, kwargs)) is not None:
            args = tuple(self._autocast(arg, dtype) for arg in args)
            kwargs = {keyword: self._autocast(arg, dtype) for keyword, arg in kwargs.items()}
        result = super().apply(name, *args, **kwargs)
        if torch.get_default_dtype() != torch.float32 and _has_default_type(name, result, args, kwargs):
            return self._in_default_type(name, args, kwargs)
        return result

    def _in_default_type(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """The operands are converted first, so that an f64 result has all its digits."""
        apply, dtype = super().apply, torch.get_default_dtype()

        def converted(operand: Any) -> Any:
            if not _is_tensor_proxy(operand):
                return apply("full", (), operand, dtype) if isinstance(operand, float | Proxy) else operand
            is_condition = name == "where" and operand.dtype == torch.bool
            return operand if is_condition else apply("promote", operand, dtype)

        keywords = {keyword: converted(arg) for keyword, arg in kwargs.items()}
        return apply("promote", apply(name, *map(converted, args), **keywords), dtype)

    def _autocast_type(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        narrow = self.library.autocast(self.gpu)
        if narrow is None or name in _NARROWED:
            return narrow
        if self.gpu is None:
            return None
        # PyTorch divides a number by multiplying it with the reciprocal.
        is_reciprocal = name == "div" and bool(args) and not _is_tensor_proxy(args[0])
        if is_reciprocal or (name in _WIDENED_ON_CUDA and kwargs.get("dtype") is None):
            return torch.float32
        return narrow if name in _NARROWED_ON_CUDA else None

    def _autocast(self, operand: Any, dtype: Any) -> Any:
        """It does not round: a product rounds its own operands."""
        if not _is_tensor_proxy(operand) or operand.dtype not in _AUTOCAST_TYPES:
            return operand
        return super().apply("promote", operand, dtype)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A function or a method, under PyTorch's name."""
        name = _SYNONYMS.get(name, name.removeprefix("special_"))
        kwargs.pop("_stacklevel", None)
        self._drop_placement(name, kwargs)
        if kwargs.pop("inplace", False) or (name.endswith("_") and not name.startswith("_")):
            return self._in_place(name, args, kwargs)
        if name in _HANDLERS:
            return call_handler(name, _HANDLERS[name], self, *args, **kwargs)
        result = self.apply(name, *args, **kwargs)
        return Extreme(*result) if name in ("max", "min") and isinstance(result, tuple) else result

    def _in_place(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        plain = name.removesuffix("_")
        if not (args and isinstance(args[0], Proxy) and _native.is_known(plain)) or plain in VIEWS:
            raise Unsupported(f"the in-place operation {name} is not part of the language")
        return args[0]._overwrite(plain, self.call(plain, *args, **kwargs))

    def _drop_placement(self, name: str, kwargs: dict[str, Any]) -> None:
        """Takes out the keywords that say where and how a result is held, as long as they change nothing."""
        if (device := kwargs.pop("device", None)) is not None:
            self.check_device(name, device)
        harmless = {
            "out": (None,),
            "layout": (None, torch.strided),
            "memory_format": (None, torch.contiguous_format, torch.preserve_format),
            "requires_grad": (False,),
            "pin_memory": (False,),
        }
        for keyword, values in harmless.items():
            if keyword in kwargs and not any(kwargs[keyword] is value for value in values):
                raise Unsupported(f"{name} cannot be traced with {keyword}={kwargs[keyword]!r}")
            kwargs.pop(keyword, None)

    def check_device(self, name: str, device: object) -> None:
        asked, actual = torch.device(device), self.library.device(self.gpu)
        if asked.type != actual.type or (self.gpu is not None and asked.index not in (None, self.gpu)):
            raise Unsupported(f"{name} asks for device {asked}, but the function runs on {actual}")


def _is_tensor_proxy(operand: object) -> bool:
    return isinstance(operand, Proxy) and not operand._value.is_weak


def _has_default_type(name: str, result: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether a result is f32 only because nothing gave it a floating type."""

    def gives_type(operand: Any) -> bool:
        return operand.dtype.is_floating_point if _is_tensor_proxy(operand) else is_dtype(operand)

    is_f32 = _is_tensor_proxy(result) and result.dtype == torch.float32
    return is_f32 and name != "float" and not any(map(gives_type, _leaves((*args, *kwargs.values()))))


def _to(
    tracer: TorchTracer,
    x: Proxy,
    *targets: Any,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Any:
    flags = [target for target in targets if isinstance(target, bool)]  # non_blocking, and then copy.
    for target in targets:
        if isinstance(target, Proxy) or is_dtype(target):
            dtype = target.dtype if isinstance(target, Proxy) else target
        elif isinstance(target, torch.Tensor):
            raise captured("to", target)
        elif not isinstance(target, bool | torch.memory_format):
            tracer.check_device("to", target)
    result = x if dtype is None else tracer.cast(x, dtype)
    return tracer.proxy(result._value) if copy or any(flags[1:]) else result


def _as_tensor(tracer: TorchTracer, data: Any, dtype: Any = None) -> Any:
    if _is_tensor_proxy(data):
        return _to(tracer, data, dtype=dtype)
    if isinstance(data, list | tuple):
        raise InvalidArgument("a tensor made from a list cannot be traced: pass it as an argument")
    return tracer.apply("full", (), data, dtype=dtype)


def _tensor(tracer: TorchTracer, data: Any, dtype: Any = None) -> Any:
    """Unlike as_tensor, it copies, and stops gradients."""
    return _as_tensor(tracer, data.detach().clone() if _is_tensor_proxy(data) else data, dtype)


def _new_full(tracer: TorchTracer, x: Proxy, size: Shape, fill_value: Any, dtype: Any = None) -> Any:
    return tracer.apply("full", size, fill_value, dtype=dtype or x.dtype)


def _new_filled(number: int) -> Callable[..., Any]:
    def make(tracer: TorchTracer, x: Proxy, *size: Any, dtype: Any = None) -> Any:
        return _new_full(tracer, x, size[0] if size and not isinstance(size[0], int) else size, number, dtype)

    return make


def _scaled_product(name: str) -> Callable[..., Any]:
    def product(tracer: TorchTracer, *args: Any, **kwargs: Any) -> Any:
        result = tracer.apply(name, *args, **kwargs)
        tensors: list[Any] = list(filter(_is_tensor_proxy, (*args, *kwargs.values())))
        if result.dtype.is_floating_point and not any(x.dtype.is_floating_point for x in tensors):
            raise Unsupported(
                f"{name} of integers truncates a float alpha or beta: give ints, or use @ and *"
            )
        return result

    return product


def _size(tracer: TorchTracer, input: Proxy, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[axes_of("size", dim, input.ndim)[0]]


# What the language lacks, or means differently.
_HANDLERS: dict[str, Callable[..., Any]] = {
    "to": _to,
    "tensor": _tensor,
    "as_tensor": _as_tensor,
    "scalar_tensor": lambda tracer, s, dtype=None: _tensor(tracer, s, dtype or torch.get_default_dtype()),
    "new_full": _new_full,
    "new_zeros": _new_filled(0),
    "new_ones": _new_filled(1),
    **{name: _scaled_product(name) for name in ("addmm", "baddbmm", "addmv")},
    "dim": lambda tracer, input: input.ndim,
    "numel": lambda tracer, input: input._count(),
    "size": _size,
    "is_floating_point": lambda tracer, input: input.dtype.is_floating_point,
}


class TorchProxy(Proxy):
    _tracer: TorchTracer

    @property
    def shape(self) -> Any:
        return torch.Size(self._value.shape)

    @property
    def device(self) -> Any:
        return self._tracer.library.device(self._tracer.gpu)

    @property
    def is_cuda(self) -> bool:
        return self._tracer.gpu is not None

    @property
    def requires_grad(self) -> bool:
        """A trace serves calls with and without gradients alike."""
        return False

    def where(self, condition: object, other: object) -> Any:
        """The one method whose tensor is not the first operand of its function."""
        return self._tracer.call("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._method(name, torch.Tensor, lambda *args, **kwargs: self._tracer.call(*args, **kwargs))

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch's functions take proxies. While a trace lasts, its interception comes first."""
        raise InvalidArgument(f"{func.__name__} got a traced value outside its trace")

    # NumPy's scalars must leave their operators to ours.
    __array_ufunc__ = None


def _leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from _leaves(value) if isinstance(value, list | tuple) else (value,)


class _Interception(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tracer: TorchTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        operands = list(_leaves((*args, *kwargs.values())))
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if tensors and name not in _METADATA:
            raise captured(name, tensors[0])
        if name in _FACTORIES or any(isinstance(operand, Proxy) for operand in operands):
            return self._tracer.call(name, *args, **kwargs)
        with torch._C.DisableTorchFunction():  # It is no part of a graph that the caller is exporting.
            result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not tensors:
            raise Unsupported(f"{name} is not part of the language: pass its result as an argument")
        return result
