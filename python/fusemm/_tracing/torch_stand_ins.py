"""What a PyTorch function gets in place of its tensors, and how its calls reach the tracer.

The stand-ins are real tensors on the meta device, since PyTorch's own code takes whatever passes `isinstance`
for one. A TorchFunctionMode sees each operation on them, and on the tensors that the function finds itself.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._kinds import has_own_dispatch
from .._libraries import Shape, Torch, TorchSettings
from .._native import Unsupported, Value
from .outline import TensorOutline
from .proxy import USES_OF_DATA, Proxy, StandIn
from .reads import UNKNOWN, Query, origin_of
from .tracer import Tracer, leaves_of

_MODULES = {
    *("torch", "torch._C", "torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"),
    *("torch._VariableFunctionsClass", "torch._tensor", "torch.functional", "torch.nn.functional"),
    "torch._jit_internal",
}
_FACTORIES = {"arange", "eye", "full", "empty", "zeros", "ones", "tensor", "as_tensor", "scalar_tensor"}
# A stand-in answers these as its tensor would.
_METADATA = frozenset(
    """shape dtype ndim requires_grad size dim numel __len__ is_floating_point is_complex is_signed
    element_size itemsize result_type""".split()  # noqa: SIM905
)
# And these, which never change for a tensor that is an operand.
_PLACEMENT = {"device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested", "is_quantized"}
COMPUTED_ATTRIBUTES = {"T": "T", "mT": "mT", "data": "detach"}
_OPERATORS = {f"__{name}__": name for name in ("and", "or", "xor", "invert", "eq")} | {
    **{f"__i{name}__": f"{name}_" for name in ("and", "or", "xor")},
    "__floordiv__": "floor_divide",
    "__mod__": "remainder",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "__ilshift__": "bitwise_left_shift_",
    "__irshift__": "bitwise_right_shift_",
}
_REFLECTED = {f"__r{name}__": name for name in ("sub", "div", "pow", "matmul")} | {
    "__rtruediv__": "div",
    "__rfloordiv__": "floor_divide",
    "__rmod__": "remainder",
    "__rlshift__": "bitwise_left_shift",
    "__rrshift__": "bitwise_right_shift",
}


class TorchStandIns(Tracer):
    library: Torch
    sees_pytorch = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.outer = TorchSettings._make(self.settings)  # type: ignore[arg-type]
        self._behind: dict[int, Proxy] = {}  # By the id of a stand-in, for as long as that lives.
        self._stand_ins: dict[int, Callable[[], Any]] = {}  # Weak references, by the id of a proxy.
        self._until_the_end = ExitStack()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A function or a method on proxies, under PyTorch's name."""
        raise NotImplementedError

    @contextmanager
    def interception(self) -> Iterator[None]:
        if self.outer.foreign_mode is not None:
            raise Unsupported(
                f"the TorchFunctionMode {self.outer.foreign_mode.__name__} is active, and would not see the "
                "function's operations: call outside it, or enter it inside the function"
            )
        # What the caller records or transforms is the call, and not the making of its program.
        with (
            _disable_current_modes(),
            torch._C._DisableFuncTorch(),
            torch._C._EnableTorchFunction(),
            _Mode(self),
            self._until_the_end,
        ):
            yield

    def suspended(self) -> AbstractContextManager[object]:
        return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]

    def sees_uses_of(self, array: object) -> bool:
        return issubclass(type(array), torch.Tensor)

    def can_capture_argument(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor) or super().can_capture_argument(kind)

    def has_stand_in_for(self, kind: type) -> bool:
        """A user's subclass may have methods of its own, so it is passed as it is."""
        is_usual = kind in (torch.Tensor, torch.nn.Parameter)
        return is_usual or not issubclass(kind, torch.Tensor) or has_own_dispatch(kind)

    def operand(self, name: str, outline: TensorOutline | None) -> Proxy:
        if outline is not None:
            _check_class(name, outline.kind)
        return super().operand(name, outline)

    def _new_proxy(self, value: Value) -> Proxy:
        return (_Scalar if value.is_weak else Proxy)(self, value)

    def is_stand_in(self, value: object) -> bool:
        return id(value) in self._behind or super().is_stand_in(value)

    def proxy_of(self, stand_in: Any) -> Proxy:
        return self._behind[id(stand_in)] if id(stand_in) in self._behind else super().proxy_of(stand_in)

    def stand_in_of(self, proxy: Proxy, kind: type | None = None) -> Any:
        if type(proxy) is _Scalar:
            return proxy
        if (known := self._stand_ins.get(id(proxy))) is not None:  # As after an operation in place.
            return known() if proxy._is_operand else known().requires_grad_(proxy._requires_grad)
        tensor = torch.empty(
            proxy.shape, dtype=proxy.dtype, device="meta", requires_grad=proxy._requires_grad
        )
        if kind is not None and issubclass(kind, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, proxy._requires_grad)
        behind, stand_ins, key = self._behind, self._stand_ins, id(tensor)
        behind[key] = proxy
        stand_ins[id(proxy)] = weakref.ref(tensor, lambda _: stand_ins.pop(id(behind.pop(key))))
        return tensor

    def capture(self, array: Any) -> Proxy:
        proxy = super().capture(array)
        if self.sees_uses_of(array):  # It stands for itself.
            self._stand_ins[id(proxy)] = weakref.ref(array)
        return proxy

    def goes_by_class(self, tested: type) -> bool:
        return tested is torch.nn.Parameter or super().goes_by_class(tested)

    def attribute_of(self, stand_in: Any, name: str) -> Any:
        found = super().attribute_of(stand_in, name)
        if name in ("size", "dim", "numel"):
            return Query(partial(_described, self.proxy_of(stand_in).shape, name))
        return self.library.device(self.gpu) if name == "device" else found

    def entering_library(self, function: str, first_argument: Any) -> None:
        if function.startswith("torch._dynamo.eval_frame."):  # Its own compiling has no place in ours.
            self._until_the_end.enter_context(torch.compiler.set_stance("force_eager"))
        elif function == "torch._tensor.__hash__":
            self.check_identity_test(first_argument, UNKNOWN)
        elif function == "torch.overrides.is_tensor_like" and type(first_argument) is _Scalar:
            self.pass_as_they_are(first_argument._scalars)

    def inward(self, value: Any) -> Any:
        self._check_history(value)
        return super().inward(value)

    def _check_history(self, value: Any) -> None:
        """None of PyTorch's operations really runs, so a grad_fn can only come from an autograd.Function."""
        is_inside = self.sees_uses_of(value) and self.reads.places.of(value) is None
        if is_inside and value.grad_fn is not None:
            name = value.grad_fn.name()
            cause = "a module's backward hook" if "BackwardHook" in name else f"an autograd.Function ({name})"
            raise Unsupported(
                f"the function has {cause}, whose backward pass cannot be traced: apply it outside"
            )

    def intercept(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if str(func).startswith("profiler."):  # As torch.profiler.record_function calls.
            return func(*args, **kwargs)
        name = name_of_function(func)
        operands = [
            leaf for leaf in leaves_of((*args, *kwargs.values())) if hasattr(leaf, "__torch_function__")
        ]
        if not operands and name not in _FACTORIES:
            if isinstance(result := func(*args, **kwargs), torch.Tensor):
                raise Unsupported(f"{name} is not part of the language: pass its result as an argument")
            return result
        if torch._C._len_torch_dispatch_stack() > 0:
            raise Unsupported("a TorchDispatchMode inside the function would see none of its operations")
        for operand in operands:
            place = self.reads.places.of(operand)
            _check_class("" if place is None else place.name, type(operand))
            self._check_history(operand)

        if getattr(torch.Tensor, name, None) is func:  # The user may yet replace the method.
            self.reads.attributes.of_class(torch.Tensor, name)
        if name in _METADATA or name in _PLACEMENT:
            return self._describe(name, func, operands, args, kwargs)
        if name in ("__repr__", "__format__"):
            return repr(self.proxy_of(args[0])) if self.is_stand_in(args[0]) else "<tensor>"
        if func.__name__ in ("__get__", "__set__", "__delete__"):
            if func.__name__ != "__get__" or name not in COMPUTED_ATTRIBUTES:
                raise Unsupported(f"the attribute {name} is not part of fusemm's language")
            return self.enter(self.apply, COMPUTED_ATTRIBUTES[name], *args)
        if name in USES_OF_DATA:
            self.inward(args[0])._needs_data(USES_OF_DATA[name])
        if name == "__getitem__":
            return self.enter(Proxy._subscript, *args)
        if name == "__setitem__":
            return self.enter(Proxy._assign, *args)
        if name in _REFLECTED:
            return self.enter(self.call, _REFLECTED[name], args[1], args[0])
        # The one method whose tensor is not the first operand of its function.
        if func is torch.Tensor.where:
            return self.enter(_where, self, *args, **kwargs)
        return self.enter(self.call, _OPERATORS.get(name, name), *args, **kwargs)

    def _describe(self, name: str, func: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
        for tensor in tensors:
            if self.is_stand_in(tensor):
                continue
            if (place := self.reads.arrays.capture(tensor)) is None:
                self._made_inside(tensor)
            assert place is not None
            if name in _PLACEMENT:
                return self.reads.places.attribute(place, name)
        where = {"device": self.library.device(self.gpu), "is_meta": False}
        where |= {"is_cpu": self.gpu is None, "is_cuda": self.gpu is not None}
        return where[name] if name in where else func(*args, **kwargs)


def _described(shape: Shape, method: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return getattr(torch.empty(shape, device="meta"), method)(*args, **kwargs)


def _where(tracer: TorchStandIns, input: Proxy, condition: Any, other: Any) -> Any:
    return tracer.call("where", condition, input, other)


def name_of_function(func: Any) -> str:
    """Refuses all but PyTorch's own operations. For an attribute's getter, it gives the attribute's name."""
    if func.__name__ in ("__get__", "__set__", "__delete__"):
        return str(getattr(func.__self__, "fget", func.__self__).__name__)
    if type(func) is FunctionType:
        module, name = func.__globals__["__name__"], func.__name__
    else:
        module, name = origin_of(func)
    if isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OperatorBase):
        raise Unsupported(f"torch.ops.{func} is not part of the language")
    if module not in _MODULES:
        raise Unsupported(f"{module}.{name} is not part of the language")
    return name


def _check_class(name: str, kind: Any) -> None:
    if not issubclass(kind, torch.Tensor):
        return
    own = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    if own not in (torch.Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl):
        raise Unsupported(
            f"'{name}' is a {kind.__name__}, whose __torch_function__ would not see the function's "
            "operations: pass its as_subclass(torch.Tensor)"
        )


class _Scalar(StandIn):
    """A float argument, or what follows from such alone."""

    __array_ufunc__ = None  # NumPy's scalars must leave their operators to ours.

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch's functions take it. While a trace lasts, the mode comes first."""
        return NotImplemented


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tracer: TorchStandIns) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with self._tracer.suspended():
            return self._tracer.intercept(func, args, dict(kwargs or {}))
