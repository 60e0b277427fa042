"""Humming, with the tiles that its own rules choose."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from humming.forward import may_quant_input
from humming.layer import HummingLayer
from timing import Run

from . import Case, starts_and_end, weighted_sum

INT4 = {"dtype": "int4", "group_size": 128}


def layer_of(w: Any, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> Any:
    experts = len(w) if w.ndim == 3 else None
    layer = HummingLayer(*w.shape[-2:], dict(weights), dict(inputs or {}), num_experts=experts).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return layer


def coded_weights(weights: dict[str, Any], _: Case, x: Any, w: Any) -> Run:
    return partial(layer_of(w, weights), x)


def both_coded(weights: dict[str, Any], inputs: dict[str, Any], _: Case, x: Any, w: Any) -> Run:
    layer = layer_of(w, weights, inputs)
    codes, scales = may_quant_input(layer.humming_config, x)
    return partial(layer, codes, input_scale=scales)


def _gated(both: Any) -> Any:
    gate, value = both.chunk(2, dim=-1)
    return F.silu(gate) * value


def experts(_: Case, x: Any, up: Any, down: Any, share: Any, token: Any, ends: Any, slots: Any) -> Run:
    grouped = {"expert_layout": starts_and_end(ends), "compute_config": {"gemm_type": "grouped_contiguous"}}
    rise, fall = (partial(layer_of(w, INT4), **grouped) for w in (up, down))
    gated = torch.compile(_gated, dynamic=False)
    return lambda: weighted_sum(fall(gated(rise(x[token]))), share, slots)


FP8 = {"dtype": "float8e4m3"}
KERNELS: dict[str, Callable[..., Run]] = {
    "int4 weights": partial(coded_weights, INT4),
    "int8 weights": partial(coded_weights, {"dtype": "int8"}),
    "MXFP4 weights": partial(
        coded_weights, {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    ),
    "int8 x int8": partial(both_coded, {"dtype": "int8"}, {"dtype": "int8"}),
    "fp8 x fp8": partial(both_coded, FP8, FP8),
    "fp8 in blocks": partial(
        both_coded, FP8 | {"group_size": 128, "group_size_n": 128}, FP8 | {"group_size": 128}
    ),
    "int4 experts": experts,
}
