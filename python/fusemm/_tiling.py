"""Multi-core tiling for Ascend NPUs."""

from typing import Any

from . import _native
from ._kinds import name_of_dtype


def tiling(
    m: int,
    n: int,
    k: int,
    platform: str,
    cores: int | None = None,
    dtype: Any = "f16",
    trans_a: bool = False,
    trans_b: bool = False,
    bias: bool = False,
    *,
    l1_bytes: int | None = None,
    l0a_bytes: int | None = None,
    l0b_bytes: int | None = None,
    l0c_bytes: int | None = None,
    base_shape: tuple[int, int, int] | None = None,
) -> _native.Tiling:
    """How `platform`, "ascend910b1" to "ascend910b4", shares an m x n x k product among its cube cores.

    `cores` and the `*_bytes` budgets limit what it may use, and `base_shape` fixes the base block. An
    impossible request raises InvalidArgument, which names the buffer that overflows.
    """
    return _native.tiling(
        m=m,
        n=n,
        k=k,
        platform=platform,
        cores=cores,
        dtype=name_of_dtype(dtype),
        trans_a=trans_a,
        trans_b=trans_b,
        bias=bias,
        l1_bytes=l1_bytes,
        l0a_bytes=l0a_bytes,
        l0b_bytes=l0b_bytes,
        l0c_bytes=l0c_bytes,
        base_shape=base_shape,
    )
