"""Hugging Face folders, quantized or not."""

from __future__ import annotations

from typing import Any, final

from . import _native
from ._checks import PathName, checked_name, encoded_path, gpu_named, library_named
from ._libraries import Library, Shape
from ._native import Unsupported
from ._quantized import MemorySource


@final
class Checkpoint:
    """An open folder, whose tensors are read one at a time.

    Opening it reads the config and the files' headers, and checks that each weight's parts agree.
    """

    def __init__(self, folder: PathName) -> None:
        self._held = _native.CheckpointData(encoded_path(folder))

    @property
    def names(self) -> list[str]:
        """Of every tensor before quantizing, sorted."""
        return self._held.names

    def is_quantized(self, name: str) -> bool:
        return self._held.is_quantized(checked_name("name", name))

    def shape(self, name: str) -> Shape:
        return self._held.shape(checked_name("name", name))

    def read(self, name: str, device: object = "cpu", library: str = "torch") -> Any:
        """A Quantized as [outputs, inputs], or a plain tensor of "torch", "numpy", "cupy" or "jax"."""
        owner = library_named(library)
        gpu = gpu_named(device, owner)
        if self.is_quantized(name):
            return MemorySource(owner, None).adopt(self._held.read_quantized(name)).to(device)
        return self._read_plain(name, owner, gpu)

    def _read_plain(self, name: str, library: Library, gpu: int | None) -> Any:
        dtype, shape = self._held.dtype(name), self._held.shape(name)
        try:
            if library.result_type(dtype) != dtype:
                raise Unsupported(f"{library.name} would narrow {dtype}, unless jax_enable_x64 is set")
            if library.name == "CuPy" and gpu is None:
                raise Unsupported("CuPy's arrays are all on a GPU, but the device is 'cpu'")
            tensor = library.allocator(dtype, shape, gpu)()
            exported = library.export(tensor, f"{library.name}'s {dtype}", True)
        except Unsupported as error:
            raise Unsupported(f"cannot load {name!r}: {error}") from None
        self._held.read_plain(name, exported, library.stream(gpu))
        return tensor


def load_checkpoint(folder: PathName, device: object = "cpu", library: str = "torch") -> dict[str, Any]:
    """Every tensor of a Hugging Face folder, by its name before quantizing.

    Each is a Quantized as [outputs, inputs], or a plain tensor. One that cannot be read is refused, by name.
    """
    checkpoint = Checkpoint(folder)
    return {name: checkpoint.read(name, device, library) for name in checkpoint.names}
