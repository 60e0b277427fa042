"""fusemm's names inside PyTorch. Importing this defines `torch.ops.fusemm.run` for exported graphs."""

from ._modules.layers import QuantizedLayer
from ._modules.loading import load_
from ._modules.quantizing import quantize_
from ._pytorch.inductor.backend import Decision, backend

__all__ = ["Decision", "QuantizedLayer", "backend", "load_", "quantize_"]
