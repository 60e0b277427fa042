"""What PyTorch's operations mean for the tracer: their names, types and gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._kinds import is_dtype
from .._libraries import Shape
from .._native import InvalidArgument, Unsupported, Value
from . import torch_autocast, torch_clamps
from .handlers import call_handler
from .proxy import Proxy
from .torch_autocast import is_tensor_proxy
from .torch_spellings import SPELLINGS
from .torch_stand_ins import TorchStandIns
from .tracer import CONVERSIONS, VIEWS, leaves_of

_SYNONYMS = {
    **{f"linalg_{name}": name for name in ("matmul", "vecdot", "vector_norm", "matrix_norm")},
    "_threshold": "threshold",
    "empty": "zeros",
    "empty_like": "zeros_like",
    "new_empty": "new_zeros",
}
# Values of other types are held in a wider one, so a cast to their own type still changes them.
_HELD_EXACTLY = ("bool", "int32", "int64", "f32", "f64")
CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}


def name_in_language(name: str) -> str:
    return _SYNONYMS.get(name, name.removeprefix("special_"))


class TorchTracer(TorchStandIns):
    def result(self, name: str, value: Value, operands: list[Proxy]) -> Proxy:
        """The result requires a gradient if eager PyTorch's would."""
        is_real = self.library.dtype(value.dtype).is_floating_point
        is_flat = name == "detach" or name.endswith("_like") or not is_real
        sources = [] if is_flat else operands[:1] if name.endswith("_as") else operands
        requires_grad = any(source._requires_grad for source in sources)
        is_itself = name in CONVERSIONS and bool(operands) and value.dtype == operands[0]._value.dtype
        if is_itself and name == "contiguous":
            if requires_grad and self.outer.is_grad_enabled and not torch.is_grad_enabled():
                raise Unsupported("contiguous under no_grad stops a gradient only if it copies: detach first")
        elif (
            is_itself
            and not operands[0]._value.is_weak
            and (operands[0]._is_operand or value.dtype in _HELD_EXACTLY)
        ):
            return operands[0]
        if requires_grad and not is_itself:
            requires_grad = torch.is_grad_enabled()
            if requires_grad and not self.outer.is_grad_enabled:
                raise Unsupported(
                    "the function turns gradients on, but is called with them off: enable them outside it"
                )
            if self.outer.is_grad_enabled and not requires_grad:
                value = _native.apply("detach", [value], {})
        proxy = super().result(name, value, operands)
        proxy._requires_grad = requires_grad
        return proxy

    def apply(self, name: str, /, *args: object, **kwargs: object) -> Any:
        if name in CLAMPS and not torch_clamps.is_closed():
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
            if not is_tensor_proxy(operand):
                return apply("full", (), operand, dtype) if isinstance(operand, float | Proxy) else operand
            is_condition = name == "where" and operand.dtype == torch.bool
            return operand if is_condition else apply("promote", operand, dtype)

        keywords = {keyword: converted(arg) for keyword, arg in kwargs.items()}
        return apply("promote", apply(name, *map(converted, args), **keywords), dtype)

    def _autocast_type(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        narrow = self.library.autocast(self.gpu)
        policy = torch_autocast.type_on_cpu if self.gpu is None else torch_autocast.type_on_cuda
        return None if narrow is None else policy(name, args, kwargs, narrow)

    def _autocast(self, operand: Any, dtype: Any) -> Any:
        """Changes an operand's type without rounding it: a product rounds its own operands."""
        if not is_tensor_proxy(operand) or operand.dtype not in torch_autocast.TYPES:
            return operand
        return super().apply("promote", operand, dtype)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        name = name_in_language(name)
        kwargs.pop("_stacklevel", None)
        self._drop_placement(name, kwargs)
        if kwargs.pop("inplace", False) or (name.endswith("_") and not name.startswith("_")):
            return self._in_place(name, args, kwargs)
        if name in _HANDLERS:
            return call_handler(name, _HANDLERS[name], self, *args, **kwargs)
        result = self.apply(name, *args, **kwargs)
        has_fields = name in ("max", "min", "topk", "aminmax") and isinstance(result, tuple)
        return getattr(torch.return_types, name)(result) if has_fields else result

    def _in_place(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        plain = name.removesuffix("_")
        if plain in _ASSIGNMENTS:
            new = call_handler(name, _ASSIGNMENTS[plain], self, *args, **kwargs)
        elif args and isinstance(args[0], Proxy) and _native.is_known(plain) and plain not in VIEWS:
            new = self.call(plain, *args, **kwargs)
        else:
            raise Unsupported(f"the in-place operation {name} is not part of the language")
        return args[0] if new is args[0] else args[0]._overwrite(plain, new)  # type: ignore[no-any-return]

    def check_overwrite(self, name: str, proxy: Proxy) -> None:
        holders = (proxy, *proxy._memory.others(proxy))
        if (
            self.outer.is_grad_enabled
            and not torch.is_grad_enabled()
            and any(holder._requires_grad for holder in holders)
        ):
            raise Unsupported(
                f"in-place {name} under no_grad would change a value but not its gradient: use detach(), "
                "or call the whole function under no_grad"
            )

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


def _has_default_type(name: str, result: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether a result is f32 only because nothing gave it a floating type."""

    def gives_type(operand: Any) -> bool:
        return operand.dtype.is_floating_point if is_tensor_proxy(operand) else is_dtype(operand)

    is_f32 = is_tensor_proxy(result) and result.dtype == torch.float32
    return is_f32 and name != "float" and not any(map(gives_type, leaves_of((*args, *kwargs.values()))))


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
        elif not isinstance(target, bool | torch.memory_format):
            tracer.check_device("to", target)
    result = x if dtype is None else tracer.cast(x, dtype)
    return tracer.apply("clone", result) if copy or any(flags[1:]) else result


def _as_tensor(tracer: TorchTracer, data: Any, dtype: Any = None) -> Any:
    if is_tensor_proxy(data):
        return _to(tracer, data, dtype=dtype)
    if isinstance(data, list | tuple):
        raise InvalidArgument("a tensor made from a list cannot be traced: pass it as an argument")
    return tracer.apply("full", (), data, dtype=dtype)


def _tensor(tracer: TorchTracer, data: Any, dtype: Any = None) -> Any:
    """Unlike as_tensor, it copies, and stops gradients."""
    if is_tensor_proxy(data):
        data = tracer.apply("clone", tracer.apply("detach", data))
    return _as_tensor(tracer, data, dtype)


def _new_full(tracer: TorchTracer, x: Proxy, size: Shape, fill_value: Any, dtype: Any = None) -> Any:
    return tracer.apply("full", size, fill_value, dtype=dtype or x.dtype)


def _new_filled(number: int) -> Callable[..., Any]:
    def make(tracer: TorchTracer, x: Proxy, *size: Any, dtype: Any = None) -> Any:
        return _new_full(tracer, x, size[0] if size and not isinstance(size[0], int) else size, number, dtype)

    return make


def _dropout(
    tracer: TorchTracer, input: Proxy, p: Any = 0.5, train: bool = True, *, training: bool = True
) -> Any:
    """torch.dropout says `train`, and F.dropout `training`."""
    if train and training and (isinstance(p, Proxy) or p != 0):
        return tracer.apply("dropout", input, p, seed=tracer.seed())
    tracer.apply("dropout", input, p, False)  # It checks p.
    return input


def _scaled_product(name: str) -> Callable[..., Any]:
    def product(tracer: TorchTracer, *args: Any, **kwargs: Any) -> Any:
        result = tracer.apply(name, *args, **kwargs)
        tensors: list[Any] = list(filter(is_tensor_proxy, (*args, *kwargs.values())))
        if result.dtype.is_floating_point and not any(x.dtype.is_floating_point for x in tensors):
            raise Unsupported(
                f"{name} of integers truncates a float alpha or beta: give ints, or use @ and *"
            )
        return result

    return product


# In-place operations with no plain form.
_ASSIGNMENTS: dict[str, Callable[..., Any]] = {
    "copy": lambda tracer, x, src, non_blocking=False: tracer.apply("assign", x, src),
    "fill": lambda tracer, x, value: tracer.apply("assign", x, value),
    "zero": lambda tracer, x: tracer.apply("assign", x, 0),
}

# What the language lacks, or means differently.
_HANDLERS: dict[str, Callable[..., Any]] = {
    **SPELLINGS,
    "to": _to,
    "dropout": _dropout,
    "tensor": _tensor,
    "as_tensor": _as_tensor,
    "scalar_tensor": lambda tracer, s, dtype=None: _tensor(tracer, s, dtype or torch.get_default_dtype()),
    "new_full": _new_full,
    "new_zeros": _new_filled(0),
    "new_ones": _new_filled(1),
    **{name: _scaled_product(name) for name in ("addmm", "baddbmm", "addbmm", "addmv")},
}
