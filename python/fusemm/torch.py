"""fusemm's names inside PyTorch. Importing this defines `torch.ops.fusemm.run` for exported graphs."""

from ._modules.experts import register_experts
from ._modules.layers import QuantizedLayer
from ._modules.loading import load_
from ._modules.quantizing import quantize_
from ._pytorch.inductor.backend import backend
from ._pytorch.inductor.report import Decision

__all__ = ["Decision", "QuantizedLayer", "backend", "load_", "quantize_", "register_experts"]
