"""What a call needs from each array library: memory, streams and checks. None is imported before its use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from . import _native
from ._native import InvalidArgument, Unsupported

Shape = tuple[int, ...]

# Every library spells these types the same way.
LONG_NAMES = {
    "bool": "bool",
    "uint8": "uint8",
    "int8": "int8",
    "int16": "int16",
    "int32": "int32",
    "int64": "int64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}


def row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Library(ABC):
    """`gpu` is always a CUDA device's index, or None for the host."""

    name: str
    array_class: type
    is_mutable = True
    plain: _native.PlainTensors | None = None  # Reads the usual tensors, in place of `export`.

    def export(self, tensor: Any, label: str, runs: bool) -> object:
        """A DLPack capsule, or else a tensor that the C exchange API can read."""
        try:
            return self._capsule(tensor)
        except (BufferError, RuntimeError) as error:
            raise Unsupported(f"{label} cannot be passed through DLPack: {error}") from error

    def _capsule(self, tensor: Any, **keywords: object) -> object:
        try:
            return tensor.__dlpack__(max_version=(1, 0), **keywords)
        except TypeError:  # A library from before DLPack 1.0.
            return tensor.__dlpack__(**keywords)

    @abstractmethod
    def dtype(self, name: str) -> Any:
        """The library's own form of one of our types."""

    @abstractmethod
    def allocator(self, dtype: str, shape: Shape, gpu: int | None) -> Callable[[], Any]:
        """Makes row-major tensors, for use on the current stream."""

    def workspace(self, size: int, gpu: int) -> Any:
        return self.allocator("uint8", (size,), gpu)()

    def stream(self, gpu: int | None) -> int:
        return 0

    def lend_to_stream(self, tensors: tuple[Any, ...], gpu: int) -> None:  # noqa: B027
        """Tells the allocator, if it can be told, that the user will read these on the current stream."""

    def current_gpu(self) -> int:
        return 0

    def device(self, gpu: int | None) -> Any:
        """The library's own form of it, if tracing needs one."""
        return None

    def gpu_of(self, tensor: Any) -> int | None:
        """The caller puts the tensor's name in front of an error's message."""
        return None

    def settings(self, gpu: int | None) -> Hashable:
        """All of the library's own state on which a call depends."""
        return None

    def result_type(self, dtype: str) -> str:
        """The type in which the library takes a result."""
        return dtype

    def finish(self, gpu: int | None, overwritten: tuple[Any, ...]) -> None:  # noqa: B027
        """Follows every run. `overwritten` are the outputs that existed before it."""


class TorchSettings(NamedTuple):
    """Names for what `Torch.settings` gives."""

    is_grad_enabled: bool
    is_inference: bool
    default_dtype: Any
    dispatch_modes: int  # These and torch.jit's tracer must see each call, so it may take no shortcut.
    is_jit_tracing: bool
    autocast: Any  # The type in which products run, or None.
    foreign_mode: type | None  # A TorchFunctionMode that may change what operations mean.


def first_foreign(modes: Iterable[type]) -> type | None:
    """The first mode that is not PyTorch's. Its own only record operations, or choose a device."""
    return next((mode for mode in modes if not mode.__module__.startswith("torch.")), None)


class Torch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        import torch

        self._torch, self.array_class = torch, torch.Tensor
        self._forward_ad = torch.autograd.forward_ad
        self._exchanges = _native.can_exchange(torch.Tensor)
        core = torch._C
        # In the order of TorchSettings.
        settings = (
            core.is_grad_enabled,
            core.is_inference_mode_enabled,
            core.get_default_dtype,
            core._len_torch_dispatch_stack,
            core._is_tracing,
        )
        modes = (
            (core._is_any_autocast_enabled, self.autocast),
            (core._is_torch_function_mode_enabled, self._foreign_mode),
        )
        self.plain = _native.PlainTensors(torch, settings, modes)
        self._read_settings = self.plain.settings
        # The public way makes a Stream object, which takes longer than the rest of a call.
        self._raw_stream: Callable[[int], int] = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
        )

    def export(self, tensor: Any, label: str, runs: bool) -> object:
        # The exchange API would let all of these through.
        if tensor.requires_grad and runs and self._torch.is_grad_enabled():
            raise Unsupported(
                f"{label} requires a gradient, which `out` and `prepare` cannot give: "
                "call under torch.no_grad(), or pass a detached tensor"
            )
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(tensor).tangent is not None:
            raise Unsupported(f"{label} carries a forward-mode gradient, which fusemm does not compute")
        if tensor.is_neg():
            raise Unsupported(f"{label} is a lazily negated view: pass its resolve_neg()")
        # A view of freed storage would be exported as an address a little past null.
        if runs and tensor.layout is self._torch.strided and _is_view_of_null(tensor):
            raise InvalidArgument(f"{label} has a null address: its storage has been freed")
        return tensor if self._exchanges else super().export(tensor.detach(), label, runs)

    def _capsule(self, tensor: Any, **keywords: object) -> object:
        # Tensor.__dlpack__ makes the same capsule, but refuses a tensor that is not on the current device.
        return self._torch.to_dlpack(tensor)

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, LONG_NAMES[name])

    def allocator(self, dtype: str, shape: Shape, gpu: int | None) -> Callable[[], Any]:
        torch, element = self._torch, self.dtype(dtype)
        anywhere = partial(torch.empty, shape, dtype=element, device=self.device(gpu))
        if not self._exchanges:  # A release before 2.11 may lack Inductor's allocators.
            return anywhere
        # Inductor's way takes half the time, but knows only the current device.
        inductor = torch._C._dynamo.guards
        strides = row_major_strides(shape)
        if gpu is None:
            return partial(inductor._empty_strided_cpu, shape, strides, element)
        here, current = inductor._empty_strided_cuda, torch._C._cuda_getDevice
        return lambda: here(shape, strides, element) if current() == gpu else anywhere()

    def workspace(self, size: int, gpu: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=gpu)

    def device(self, gpu: int | None) -> Any:
        return self._torch.device("cpu") if gpu is None else self._torch.device("cuda", gpu)

    def gpu_of(self, tensor: Any) -> int | None:
        if tensor.is_cpu:
            return None
        if not tensor.is_cuda:
            raise Unsupported(f"is on {tensor.device}, but the known devices are cpu and cuda")
        return int(tensor.device.index)

    def settings(self, gpu: int | None) -> Hashable:
        return self._read_settings(gpu)

    def _foreign_mode(self, gpu: int | None) -> type | None:
        return first_foreign(map(type, self._torch.overrides._get_current_function_mode_stack()))

    def autocast(self, gpu: int | None) -> Any:
        """The type in which products run just now, whatever that of their operands."""
        device = "cpu" if gpu is None else "cuda"
        return self._torch.get_autocast_dtype(device) if self._torch.is_autocast_enabled(device) else None

    def stream(self, gpu: int | None) -> int:
        return 0 if gpu is None else self._raw_stream(gpu)

    def lend_to_stream(self, tensors: tuple[Any, ...], gpu: int) -> None:
        stream = self._torch.cuda.current_stream(gpu)
        # PyTorch uses the stream again when it frees a tensor, and only its own streams are never destroyed.
        is_external = stream.cuda_stream != 0 and stream.stream_id == stream.cuda_stream
        for tensor in () if is_external else tensors:
            tensor.record_stream(stream)

    def current_gpu(self) -> int:
        return int(self._torch.cuda.current_device())

    def finish(self, gpu: int | None, overwritten: tuple[Any, ...]) -> None:
        if overwritten:
            self._torch.autograd.graph.increment_version(overwritten)


def _is_view_of_null(tensor: Any) -> bool:
    offset = tensor.storage_offset()
    try:
        return bool(
            offset and tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().data_ptr()
        )
    except RuntimeError:  # It has no storage at all, and exporting it will say so.
        return False


class NumPy(Library):
    name = "NumPy"

    def __init__(self) -> None:
        import numpy

        self._numpy, self.array_class = numpy, numpy.ndarray

    def dtype(self, name: str) -> Any:
        try:
            return self._numpy.dtype(LONG_NAMES[name])
        except TypeError:
            raise Unsupported(f"{self.name} has no type {name}") from None

    def allocator(self, dtype: str, shape: Shape, gpu: int | None) -> Callable[[], Any]:
        return partial(self._numpy.empty, shape, self.dtype(dtype))


class CuPy(NumPy):
    name = "CuPy"

    def __init__(self) -> None:
        import cupy

        super().__init__()
        self._cupy, self.array_class = cupy, cupy.ndarray

    def _capsule(self, tensor: Any, **keywords: object) -> object:
        # We run on CuPy's stream, so there is nothing to wait for.
        return super()._capsule(tensor, stream=-1)

    def allocator(self, dtype: str, shape: Shape, gpu: int | None) -> Callable[[], Any]:
        element = self.dtype(dtype)

        def allocate() -> Any:
            with self._cupy.cuda.Device(gpu):
                return self._cupy.empty(shape, element)

        return allocate

    def workspace(self, size: int, gpu: int) -> Any:
        memory = super().workspace(size, gpu)
        # CuPy's pool knows nothing of graphs, and would hand out what one still uses.
        _native.keep_if_captured(memory, gpu, self.stream(gpu))
        return memory

    def gpu_of(self, tensor: Any) -> int | None:
        return int(tensor.device.id)

    def stream(self, gpu: int | None) -> int:
        with self._cupy.cuda.Device(gpu):
            return int(self._cupy.cuda.get_current_stream().ptr)

    def current_gpu(self) -> int:
        return int(self._cupy.cuda.Device().id)


class Jax(NumPy):
    """JAX shows none of its streams, so a call waits for its inputs before it, and for its kernels after."""

    name = "JAX"
    is_mutable = False

    def __init__(self) -> None:
        import jax.numpy

        super().__init__()
        self._jax, self.array_class = jax, jax.Array

    def _capsule(self, tensor: Any, **keywords: object) -> object:
        return super()._capsule(tensor.block_until_ready())

    def gpu_of(self, tensor: Any) -> int | None:
        device = next(iter(tensor.devices()))
        return None if device.platform == "cpu" else int(device.local_hardware_id)

    def settings(self, gpu: int | None) -> Hashable:
        return bool(self._jax.config.jax_enable_x64)

    def result_type(self, dtype: str) -> str:
        narrow = {"int64": "int32", "f64": "f32"}
        return dtype if self._jax.config.jax_enable_x64 else narrow.get(dtype, dtype)

    def allocator(self, dtype: str, shape: Shape, gpu: int | None) -> Callable[[], Any]:
        devices = self._jax.local_devices(backend="cpu" if gpu is None else "gpu")
        device = next(device for device in devices if gpu in (None, device.local_hardware_id))
        zeros = partial(self._jax.numpy.zeros, shape, self.dtype(dtype), device=device)
        # JAX may share one constant among callers, and we are about to write.
        return zeros if shape else lambda: zeros().copy()

    def finish(self, gpu: int | None, overwritten: tuple[Any, ...]) -> None:
        if gpu is not None:
            _native.wait_for_default_stream(gpu)
