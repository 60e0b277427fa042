"""Tensors that are held as narrow codes and scales."""

from __future__ import annotations

import numbers
import operator
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, final

from . import _native
from ._checks import PathName, checked_library, checked_name, encoded_path, gpu_named, library_named
from ._kinds import name_of_dtype, register_held
from ._language import apply
from ._libraries import Library, Shape
from ._native import InvalidArgument, Unsupported
from ._nvrtc import point_at_nvrtc
from ._pytorch.detection import is_compiling
from ._tracing.tracer import ACTIVE

Block = str | int | tuple[int, int]

# Types that only say how bits are packed, and ours of the same size.
_BIT_TYPES = {"uint32": "int32", "float8_e8m0fnu": "uint8", "float4_e2m1fn_x2": "uint8"}


class MemorySource:
    """The stream and the GPU memory of one operation, both from the tensors' library, for native code."""

    def __init__(self, library: Library, gpu: int | None) -> None:
        if gpu is not None:
            point_at_nvrtc()
        self.library, self.gpu, self.stream = library, gpu, library.stream(gpu)
        self._kept: list[object] = []  # JAX would reuse a temporary before our kernels have run.

    def allocate(self, size: int) -> object:
        assert self.gpu is not None
        self._kept.append(self.library.export(self.library.workspace(size, self.gpu), "new memory", True))
        return self._kept[-1]

    def adopt(self, held: _native.QuantizedData, into: Quantized | None = None) -> Quantized:
        """Ends the operation, and wraps its result."""
        self.library.finish(self.gpu, ())
        return (into or object.__new__(Quantized))._hold(held, self.library)


@final
class Quantized:
    """An immutable operand whose values are `scale * (code - zero_point)`.

    It acts as a tensor of its `shape` and `dtype`. The constructor copies weights that were quantized
    elsewhere. Codes under 8 bits are packed along the last axis into bytes or 32-bit words, the first in the
    lowest bits, in two's complement. `scales` and `zero_points` have one element for each block. uint8 scales
    are ue8m0; e4m3 scales are ue4m3, and are multiplied by `tensor_scale`. Column `j` of the parts is the
    tensor's column `column_order[j]`.
    """

    _library: Library
    # Dynamo cannot ask _held, and a compiled model may ask these of its weights.
    _dtype: str
    _shape: Shape
    _gpu: int | None
    _form: str | None = None  # Of one that a compiled graph has made, from its _buffer.

    def __init__(
        self,
        data: Any,
        scales: Any,
        type: str,
        block: Block,
        shape: Sequence[int],
        dtype: Any,
        zero_points: Any = None,
        tensor_scale: float | None = None,
        column_order: Any = None,
    ) -> None:
        library = _library_of("data", data)
        optional = {"zero_points": zero_points, "column_order": column_order}
        tensors = {"data": data, "scales": scales} | {n: t for n, t in optional.items() if t is not None}
        for name, tensor in tensors.items():
            if _library_of(name, tensor) is not library:
                raise InvalidArgument(
                    f"{name} is not from {library.name}: all parts must be from one library"
                )
        if not isinstance(tensor_scale, numbers.Real | None):
            raise InvalidArgument(f"tensor_scale is {tensor_scale!r}, but it must be a float")
        codes, grid = (library.export(_as_bits(tensors[n], library), n, True) for n in ("data", "scales"))
        points, order = (() if t is None else (library.export(t, n, True),) for n, t in optional.items())
        memory = MemorySource(library, _native.gpu_of(codes, "data"))
        form = checked_name("type", type), _spell_block(block), _sizes(shape), name_of_dtype(dtype)
        factor = None if tensor_scale is None else float(tensor_scale)
        memory.adopt(_native.wrap_quantized(codes, grid, *form, points, factor, order, memory), self)

    def _hold(self, held: _native.QuantizedData, library: Library) -> Quantized:
        self.__dict__.update(
            _held=held, _library=library, _dtype=held.dtype, _shape=held.shape, _gpu=held.gpu
        )
        return self

    def _like(self, held: _native.QuantizedData) -> Quantized:
        return object.__new__(Quantized)._hold(held, self._library)

    @cached_property
    def _held(self) -> _native.QuantizedData:
        """Runs only for one that a compiled graph has made. `_hold` sets it for all others."""
        from ._pytorch.buffers import quantized_in

        assert self._form is not None
        return quantized_in(self._buffer, self._form)._held  # type: ignore[no-any-return]

    @cached_property
    def _buffer(self) -> Any:
        """Its memory, as the tensor that a compiled graph takes."""
        from ._pytorch.buffers import buffer_of

        return buffer_of(self)

    def _over(self, buffer: Any) -> Quantized:
        """One of the same form, whose memory is that tensor's."""
        memory = MemorySource(self._library, self._library.gpu_of(buffer))
        return memory.adopt(self._held.over(self._library.export(buffer, "a buffer", True), memory))

    def _parts(self) -> dict[str, Any]:
        """What the constructor takes, on the host and by name. A transpose leaves them alone."""
        library, parts = self._library, {}

        def allocate(name: str, dtype: str, shape: Shape) -> object:
            parts[name] = library.allocator(dtype, shape, None)()
            return library.export(parts[name], name, True)

        self._held.write_parts(allocate, MemorySource(library, self._held.gpu))
        return parts

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Quantized is immutable, so {name} cannot be set")

    @property
    def type(self) -> str:
        return self._held.type

    @property
    def block(self) -> Block:
        """As it was quantized: a transpose leaves it alone."""
        spelled = self._held.block
        rows, _, columns = spelled.rpartition("x")
        return spelled if spelled.isalpha() else (int(rows), int(columns)) if rows else int(columns)

    @property
    def scale_dtype(self) -> str:
        return self._held.scale_type

    @property
    def dtype(self) -> Any:
        return self._library.dtype(self._dtype)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> str:
        return "cpu" if self._gpu is None else f"cuda:{self._gpu}"

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        return self._held.bytes

    @property
    def mT(self) -> Quantized:
        """The same memory, with the last two axes swapped."""
        if (tracer := ACTIVE.get()) is not None:
            return tracer.enter(tracer.apply, "mT", self)  # type: ignore[no-any-return]
        return self._like(self._held.transposed())

    @property
    def T(self) -> Quantized:
        if self.ndim != 2:
            raise InvalidArgument(f"T takes a matrix, but the shape is {list(self.shape)}: use mT")
        return self.mT

    def to(self, device: object) -> Quantized:
        """A copy on "cpu" or a GPU such as "cuda:0", unless it is there already."""
        source, target = self._held.gpu, gpu_named(device, self._library)
        if source == target:
            return self
        if source is not None and target is not None:
            return self.to("cpu").to(device)
        memory = MemorySource(self._library, source if target is None else target)
        return memory.adopt(self._held.to(target, memory))

    def __deepcopy__(self, memo: object) -> Quantized:
        return self

    def __copy__(self) -> Quantized:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the saved form, which has a version."""
        with tempfile.TemporaryDirectory() as folder:
            save_quantized(Path(folder, "saved"), {"": self})
            return _unpickle, (Path(folder, "saved").read_bytes(), self.device, self._library.name)

    def __repr__(self) -> str:
        return (
            f"Quantized({self.type}, block={self.block!r}, scale_dtype={self.scale_dtype}, "
            f"shape={list(self.shape)}, dtype={self._held.dtype}, device={self.device})"
        )


register_held(Quantized, _native.QuantizedData)


def quantize(t: Any, type: str, block: Block, scale_dtype: Any = "f32") -> Quantized:
    """Quantizes symmetrically, where the tensor lives. It also works inside a traced function.

    `type` is "int8", "int4", "int2", "e4m3", "e5m2" or "e2m1". `block` is "tensor", "row", a group length
    along the last axis, or (rows, columns). `scale_dtype` is "f32", "f16", "bf16", "ue8m0" or "ue4m3".
    """
    scale_type = scale_dtype if isinstance(scale_dtype, str) else name_of_dtype(scale_dtype)
    if is_compiling():  # As below, no gradient reaches the tensor.
        return apply("quantize", t.detach(), type, block, scale_type)  # type: ignore[no-any-return]
    form = checked_name("type", type), _spell_block(block), scale_type
    if ACTIVE.get() is not None:
        return apply("quantize", t, *form)  # type: ignore[no-any-return]
    library = _library_of("tensor", t)
    exported = library.export(t, "tensor", True)
    memory = MemorySource(library, _native.gpu_of(exported, "tensor"))
    return memory.adopt(_native.quantize(exported, *form, memory))


def dequantize(q: Quantized) -> Any:
    """Its values, as an f32 tensor of the library and device that it came from."""
    if is_compiling() or ACTIVE.get() is not None:
        return apply("dequantize", q)
    held, library = _checked("q", q)._held, q._library
    result = library.allocator("f32", held.shape, held.gpu)()
    held.dequantize(library.export(result, "the result", True), MemorySource(library, held.gpu))
    library.finish(held.gpu, ())
    return result


def save_quantized(path: PathName, tensors: Mapping[str, Quantized], force: bool = False) -> None:
    """Writes named Quantized tensors to a safetensors file, whole or not at all.

    Only with `force` does it replace a file that holds anything else, or is read-only.
    """
    if not isinstance(tensors, Mapping):
        raise InvalidArgument(f"tensors is a {type(tensors).__name__}, but it must map names to Quantized")
    held = {
        checked_name("a name", name): _checked(repr(name), q).to("cpu")._held for name, q in tensors.items()
    }
    _native.save_quantized(encoded_path(path), held, bool(force))


def load_quantized(path: PathName, device: object = "cpu", library: str = "torch") -> dict[str, Quantized]:
    """Reads what `save_quantized` wrote, for use with "torch", "numpy", "cupy" or "jax"."""
    return _load(_native.load_quantized, path, device, library)


def load_compressed_tensors(
    folder: PathName, device: object = "cpu", library: str = "torch"
) -> dict[str, Quantized]:
    """Every quantized weight of a compressed-tensors checkpoint, by its name before compression."""
    return _load(_native.load_compressed_tensors, folder, device, library)


def _load(
    read: Callable[[bytes, int | None, object], dict[str, _native.QuantizedData]],
    path: PathName,
    device: object,
    name: str,
) -> dict[str, Quantized]:
    library = library_named(name)
    memory = MemorySource(library, gpu_named(device, library))
    return {key: memory.adopt(held) for key, held in read(encoded_path(path), memory.gpu, memory).items()}


def _unpickle(saved: bytes, device: str, library: str) -> Quantized:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved").write_bytes(saved)
        return load_quantized(Path(folder, "saved"), device, library.lower().replace("pytorch", "torch"))[""]


def _library_of(name: str, tensor: object) -> Library:
    if ACTIVE.get() is not None:
        raise Unsupported(
            "Quantized is not part of the language: call it outside the function, "
            "and pass the result as an argument"
        )
    return checked_library(name, tensor)


def _checked(name: str, q: object) -> Quantized:
    if not isinstance(q, Quantized):
        raise InvalidArgument(f"{name} is a {type(q).__name__}, but it must be a Quantized")
    return q


def _as_bits(tensor: Any, library: Library) -> Any:
    plain = _BIT_TYPES.get(str(tensor.dtype).removeprefix("torch."))
    return tensor if plain is None else tensor.view(library.dtype(plain))


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and abs(int(size)) < 2**63


def _sizes(shape: Any) -> list[int]:
    if not isinstance(shape, tuple | list) or not all(map(_is_size, shape)):
        raise InvalidArgument(f"shape is {shape!r}, but it must be a tuple of 64-bit ints")
    return [operator.index(size) for size in shape]


def _spell_block(block: Any) -> str:
    sizes: Any = block if isinstance(block, tuple | list) and len(block) == 2 else (block,)
    if isinstance(block, str) or all(_is_size(size) and size > 0 for size in sizes):
        return "x".join(map(str, sizes))
    raise InvalidArgument(
        f"block is {block!r}, but it must be 'tensor', 'row', a length or (rows, columns), each at least 1"
    )
