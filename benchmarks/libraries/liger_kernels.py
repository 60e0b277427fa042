"""Liger's losses, with chunks as large as fusemm's. Its default ones take less memory and more time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from comparison import step
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from timing import Run

from . import Case

CHUNK_ROWS = 4096


def loss(_: Case, x: Any, head: Any, labels: Any, **options: Any) -> Run:
    # A chunk of logits is this many times as large as x.
    size = max(CHUNK_ROWS * len(head) // x.numel(), 1)
    function = partial(liger_fused_linear_cross_entropy, chunk_mem_const=size, **options)
    return partial(step, function, [x, head, labels])


KERNELS: dict[str, Callable[..., Run]] = {
    "cross_entropy": loss,
    "smoothed": partial(loss, label_smoothing=0.1),
    "capped": partial(loss, softcap=30.0),
}
