"""DeepGEMM, with its scales laid out beforehand as it loads them."""

from collections.abc import Callable
from typing import Any

import deep_gemm
from timing import Run

from . import Case


def into_new(x: Any, w: Any, product: Callable[[Any], None]) -> Run:
    def run() -> Any:
        result = x.new_empty(len(x), len(w))
        product(result)
        return result

    return run


def plain(_: Case, x: Any, w: Any) -> Run:
    return into_new(x, w, lambda result: deep_gemm.bf16_gemm_nt(x, w, result))


def in_blocks(_: Case, x: Any, w: Any) -> Run:
    codes, scales = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
    left = codes, deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    right = deep_gemm.per_block_cast_to_fp8(w, use_ue8m0=False)
    return into_new(x, w, lambda result: deep_gemm.fp8_gemm_nt(left, right, result))


KERNELS: dict[str, Callable[..., Run]] = {"x @ w.mT": plain, "fp8 in blocks": in_blocks}
