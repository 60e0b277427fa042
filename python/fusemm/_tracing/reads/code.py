"""Which code is followed, and what is known of the native code that cannot be."""

from __future__ import annotations

import re
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any


class Treatment(Enum):
    FOLLOWED = auto()
    TRUSTED = auto()  # It depends on its arguments alone, but what it calls is followed.
    IGNORED = auto()  # Nor is what it calls: no result depends on it.


class Purity(Enum):
    PURE = auto()  # It depends on its arguments alone, or on what a trace's key holds.
    TORCH = auto()  # One of PyTorch's operations, which only its tracer sees.
    SETTING = auto()  # It reads a setting, and so does a guard that calls it.
    UNCHECKED = auto()  # It may read anything, so the function must run at each call.
    REFUSED = auto()


def _modules(names: str) -> re.Pattern[str]:
    """Matches these modules and all within them."""
    return re.compile(rf"({'|'.join(map(re.escape, names.split()))})(\.|$)")


_IGNORED = _modules(
    """fusemm logging warnings _py_warnings importlib _frozen_importlib _frozen_importlib_external pdb bdb
    traceback torch.profiler torch.autograd.profiler torch.cuda.nvtx"""
)
_LAYERS = "fusemm._modules.layers"  # These are part of the user's model, and read their own weights.
_TRUSTED = _modules(
    """abc enum re typing typing_extensions inspect numbers numpy cupy jax ml_dtypes
    einops.einops einops.packing einops.parsing einops._backends einops._torch_specific
    torch._jit_internal torch._ops torch._tensor torch._VF torch.amp torch.autograd.function
    torch.autograd.grad_mode torch.compiler torch.functional torch.nn.functional torch.nn.parameter
    torch._dynamo torch.overrides torch.utils._device torch.utils._python_dispatch"""
)
_RANDOM_OR_FILES = _modules(
    "numpy.random cupy.random numpy.lib.npyio numpy.lib._npyio_impl numpy._core.memmap"
)

_PURE = _modules(
    """builtins math cmath operator _operator itertools functools _functools collections _collections _abc
    _bisect _heapq _struct _json _sre re _weakref weakref types typing decimal unicodedata numpy ml_dtypes
    cupy fusemm"""
)
_TORCH = _modules(
    "torch._C._nn torch._C._special torch._C._linalg torch._C._fft torch._VariableFunctionsClass"
)
_AS_BUILTINS = {
    "sys.exc_info",
    "sys.exception",
    "sys.intern",
    "sys._getframe",
    "sys._getframemodulename",
    "posix.fspath",
}
_OUTSIDE_WORLD = {"open", "input", "fromfile", "datetime64"}
# These read attributes or variables that no bytecode names.
_REFLECTIVE = {
    *("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "globals", "locals", "eval", "exec"),
    *("_getframe", "attrgetter", "methodcaller", "__import__", "__reduce_ex__", "__getstate__", "__dir__"),
}
_KEYED = re.compile(
    r"is_grad_enabled|is_inference_mode_enabled|get_default_dtype|\w*autocast\w*|_has_torch_function\w*"
    r"|_set_grad_enabled|_log_api_usage_once|_are_functorch_transforms_active"
)
_GETTER = re.compile(r"_?(cuda_)?(is|get|has)[_A-Z]")
# Python functions that are not followed, but whose answers may change.
_ASKING = re.compile(
    r"logging\.(isEnabledFor|getEffectiveLevel)|torch\.cuda\.(is_|get_|device_count|current_device)\w*"
)
_INSPECTING = ("inspect.getattr_static", "inspect.getmembers")


def purity_of_unfollowed(function: FunctionType) -> Purity:
    name = f"{function.__globals__.get('__name__')}.{function.__name__}"
    return (
        Purity.SETTING
        if _ASKING.fullmatch(name)
        else Purity.UNCHECKED
        if name in _INSPECTING
        else Purity.PURE
    )


@lru_cache(maxsize=1024)
def treatment_of(module: object) -> Treatment:
    if not isinstance(module, str) or _RANDOM_OR_FILES.match(module):
        return Treatment.FOLLOWED
    if _IGNORED.match(module) and module != _LAYERS:
        return Treatment.IGNORED
    return Treatment.TRUSTED if _TRUSTED.match(module) else Treatment.FOLLOWED


def origin_of(native: Any) -> tuple[str, str]:
    """The module and the name of a native function or class. Any other object goes by its class."""
    name = getattr(native, "__name__", None)
    name = name if isinstance(name, str) else type(native).__name__
    module = getattr(native, "__module__", None)
    if isinstance(module, str):
        return module, name
    owner = getattr(native, "__objclass__", getattr(native, "__self__", None))
    kind = type(native) if owner is None else owner if isinstance(owner, type) else type(owner)
    return next((base for base in kind.__mro__ if name in vars(base)), kind).__module__, name


def purity_of(module: str, name: str) -> Purity:
    if module == "torch" or module.startswith("torch."):
        if (
            _KEYED.fullmatch(name)
            or module == "torch.return_types"
            or name in ("device", "Size", "finfo", "iinfo", "dtype", "promote_types")
        ):
            return Purity.PURE
        if module in ("torch", "torch._C") and _GETTER.match(name):
            return Purity.SETTING
        is_operation = (
            module == "torch" or _TORCH.match(module) or name in ("TensorBase", "_FunctionBase", "apply")
        )
        return Purity.REFUSED if name == "Generator" else Purity.TORCH if is_operation else Purity.UNCHECKED
    if f"{module}.{name}" in _AS_BUILTINS:
        module = "builtins"
    if not _PURE.match(module) or _RANDOM_OR_FILES.match(module) or name in _OUTSIDE_WORLD:
        return Purity.REFUSED
    return Purity.UNCHECKED if name in _REFLECTIVE else Purity.PURE
