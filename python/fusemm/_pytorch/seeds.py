"""The seed of a function's dropouts: a hidden operand, which each call draws from PyTorch's generator.

It is drawn on the device and never read by the host, so a CUDA graph draws anew at each replay.
"""

from __future__ import annotations

from typing import Any

import torch

from .._tracing.tracer import SEED
from .detection import is_distributed
from .operands import TORCH

COUNT = 2**62  # Of the seeds. Inductor's generator needs a range that fits in an int64.


def drawn(operands: tuple[Any, ...], gpu: int | None) -> tuple[Any, ...]:
    """The operands of one call. Nothing else may draw, or recomputation would find another mask."""
    seed = torch.randint(COUNT, (), device=TORCH.device(gpu))
    if (distributed := next(filter(is_distributed, operands), None)) is not None:
        from . import parallel

        seed = parallel.sum_over_ranks(seed, distributed.device_mesh)  # Their generators may differ.
    return placed(seed, operands)


def blank(gpu: int | None) -> Any:
    """Memory for a seed. It leaves the generator alone."""
    with torch.inference_mode(False):  # Else it could be drawn into only in that mode.
        return torch.empty((), dtype=torch.int64, device=TORCH.device(gpu))


def draw_into(seed: Any) -> None:
    seed.random_(COUNT)


def placed(seed: Any, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([seed if operand is SEED else operand for operand in operands])
