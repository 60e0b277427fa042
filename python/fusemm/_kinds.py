"""What a value is to fusemm: some library's tensor or type, a run-time scalar, or neither."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from ._libraries import LONG_NAMES, CuPy, Jax, Library, NumPy, Torch
from ._native import InvalidArgument, Unsupported


def has_own_dispatch(kind: Any) -> bool:
    """Whether a subclass of torch.Tensor overrides `__torch_dispatch__`."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_subclass(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from `module.name`, without importing the module."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


# What a subclass may define without changing any result. A memmap's subscripts only change the class.
_HARMLESS = re.compile(
    r"__(new|init\w*|doc|module|repr|str|\w*copy|reduce\w*|\wetstate|array_(finalize|wrap|priority)|getitem)__"
)


def _overridden(kind: type, base: type) -> str | None:
    """An operation of `base` to which the subclass gives another meaning."""
    names = (name for parent in kind.__mro__[: kind.__mro__.index(base)] for name in vars(parent))
    return next((name for name in names if name in vars(base) and not _HARMLESS.fullmatch(name)), None)


def _library_type(kind: type) -> Callable[[], Library] | None:
    def refusal(reason: str) -> Unsupported:
        return Unsupported(f"{kind.__module__}.{kind.__qualname__} is not supported: {reason}")

    if is_subclass(kind, "torch", "Tensor"):
        if has_own_dispatch(kind):
            raise refusal("it has a __torch_dispatch__ of its own, so it is not plain memory")
        return Torch
    for module, library in (("numpy", NumPy), ("cupy", CuPy)):
        if is_subclass(kind, module, "ndarray"):
            if name := _overridden(kind, sys.modules[module].ndarray):
                raise refusal(f"it has its own {name}, so its arithmetic is not an ndarray's")
            return library
    if is_subclass(kind, "jax.core", "Tracer"):
        raise refusal("it has no memory, so call fusemm outside JAX's transformations")
    if is_subclass(kind, "jax", "Array"):
        return Jax
    if hasattr(kind, "__dlpack__") and not is_subclass(kind, "numpy", "generic"):
        raise refusal("tensors must come from PyTorch, NumPy, CuPy or JAX, each of which has a from_dlpack")
    return None


class _Kinds(dict[type, object]):
    """For the type of an argument: its Library, `float` if it is a run-time scalar, or else None.

    For Quantized and Packed, it is the native class that they wrap.
    """

    def __init__(self) -> None:
        self._libraries: dict[object, Library] = {}

    def __missing__(self, kind: type) -> object:
        found: object = None
        if issubclass(kind, float) or is_subclass(kind, "numpy", "floating"):
            found = float
        elif make := _library_type(kind):
            # Calls compare libraries by identity, so racing threads must agree on one.
            found = self._libraries.get(make) or self._libraries.setdefault(make, make())
        return self.setdefault(kind, found)


KINDS = _Kinds()
HELD: set[type] = set()  # Quantized and Packed, which act as tensors.
HOLDERS: dict[type, Any] = {}  # The same, by the native class that each wraps.
ARRAY_CLASSES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}  # By module.


def register_held(kind: Any, native: type) -> None:
    # With this, PyTorch's functions take it, and show it to the tracer.
    kind.__torch_function__ = classmethod(lambda *args, **kwargs: NotImplemented)
    KINDS[kind] = native
    HELD.add(kind)
    HOLDERS[native] = kind


def is_held(value: object) -> bool:
    return type(value) in HELD


def is_array(value: object) -> bool:
    """Whether it is a tensor of a known library, even one that cannot be an operand, or acts as one."""
    return is_held(value) or any(is_subclass(type(value), *array) for array in ARRAY_CLASSES.items())


def is_dtype(value: object) -> bool:
    """Whether it is any library's type object, as torch.float16, numpy.float16 and jax.numpy.float16 are."""
    if isinstance(value, type):
        return (
            value in (bool, int, float) or is_subclass(value, "numpy", "generic") or hasattr(value, "dtype")
        )
    return is_subclass(type(value), "torch", "dtype") or is_subclass(type(value), "numpy", "dtype")


def name_of_dtype(dtype: Any) -> str:
    """Our name for any library's type, or for its name."""
    if isinstance(dtype, str) and dtype in LONG_NAMES:
        return dtype
    if not isinstance(dtype, str) and not is_dtype(dtype):
        raise InvalidArgument(f"{dtype!r} is not a type")
    spelled = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    spelled = {"float": "float64", "int": "int64", "bool_": "bool", "longlong": "int64"}.get(spelled, spelled)
    for name, long_name in LONG_NAMES.items():
        if spelled == long_name:
            return name
    raise Unsupported(f"type {spelled} is not supported: the known ones are {', '.join(LONG_NAMES.values())}")
