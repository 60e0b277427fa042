"""The installed PyTorch's gradient of a clamp at its bound, which has changed between releases."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def is_closed() -> bool:
    """Whether the input gets the whole gradient there."""
    # Modes, hooks, fake tensors and transforms belong to the caller's thread, and must not see the trial.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_passes_at_bound).result()


def _passes_at_bound() -> bool:
    zero = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    return bool(zero.clamp_min(0).grad_fn(torch.ones_like(zero)))
