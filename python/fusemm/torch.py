"""fusemm's names inside PyTorch. Importing this defines `torch.ops.fusemm.run` for exported graphs."""

from ._pytorch.inductor.backend import Decision, backend

__all__ = ["Decision", "backend"]
