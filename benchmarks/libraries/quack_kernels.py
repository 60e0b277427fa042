"""quack. Its own tuner takes minutes for a large case, so each product gets the best of a shorter list."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comparison import step
from quack import gemm_interface as gemms
from quack.cache import CompilePending, pool_scope
from quack.epilogue import library as epilogues
from quack.epilogue import rotary
from quack.gemm_config import GemmConfig
from quack.gemm_w4 import gemm_w4a16
from quack.linear_cross_entropy import chunked_linear_cross_entropy
from quack.operand_transform.formats import decode_format
from timing import Captured, Run, race

from . import Case, starts_and_end, weighted_sum

CONFIGS = [
    GemmConfig(m, n, pingpong=pingpong, is_dynamic_persistent=False, cluster_m=down, cluster_n=2 // down)
    for m, n, pingpong, down in [
        (128, 256, False, 2),
        (128, 256, False, 1),
        (256, 128, False, 1),
        (256, 192, False, 2),
        (128, 224, False, 2),
        (128, 128, True, 2),
        (128, 192, True, 2),
        (128, 192, True, 1),
        (192, 128, True, 2),
        (192, 128, True, 1),
    ]
]
FOR_FEW_TILES = [
    replace(CONFIGS[5], swap_ab=swaps, split_k=parts) for swaps in (False, True) for parts in (1, 2, 4, 16)
]

chosen: dict[tuple[str, Any], Any] = {}


def compile_side_by_side(runs: list[Run]) -> None:
    with pool_scope() as pool:
        pending = []
        for run in runs:
            with suppress(Exception):
                try:
                    run()
                except CompilePending as kernel:
                    pending.append(kernel.sha)
        while any(pool.poll(sha)[0] == "pending" for sha in pending):
            time.sleep(0.05)


def repeat(run: Run) -> list[Any]:
    """Often enough to hide the launch of a graph."""
    for _ in range(4):
        run()
    return []


def fastest(case: Case, product: Callable[[Any], Any], configs: list[Any] = CONFIGS) -> Run:
    """`product` with the best of the configs that it accepts."""
    key = case.name, product.__code__
    if key not in chosen:
        compile_side_by_side([partial(product, config) for config in configs])
        runs, refusal = {}, None
        for config in configs:
            try:
                product(config)
            except Exception as error:
                refusal = error
            else:
                runs[config] = Captured(partial(repeat, partial(product, config)))
        if refusal and not runs:
            raise refusal
        times = race(runs, rounds=3, turn_seconds=0.015)
        chosen[key] = min(times, key=times.__getitem__)
    return partial(product, chosen[key])


def multiply(config: Any, a: Any, b: Any, shape: Any, dtype: Any = None, **options: Any) -> Any:
    result = a.new_empty(shape, dtype=dtype)
    gemms.gemm_tuned.fn(a, b, result, config=config, split_k=None, **options)
    return result


def plain(case: Case, a: Any, b: Any, **options: Any) -> Run:
    shape = (*a.shape[:-1], b.shape[-1])
    has_few_tiles = a.ndim == 2 and shape[0] * shape[1] <= 132 * 128 * 128
    configs = CONFIGS + FOR_FEW_TILES if has_few_tiles else CONFIGS
    return fastest(case, lambda config: multiply(config, a, b, shape, **options), configs)


def gelu(case: Case, x: Any, w: Any, bias: Any) -> Run:
    options = {"bias": bias, "activation": "gelu_tanh_approx", "store_preact": False}
    return fastest(case, lambda config: gemms.gemm_act(x, w.mT, config=config, **options)[1])


def paired(w: Any) -> Any:
    """quack pairs neighbouring columns, where the models pair halves."""
    return w.unflatten(-2, (2, -1)).transpose(-2, -3).flatten(-3, -2)


def swiglu(case: Case, x: Any, w: Any) -> Run:
    w, options = paired(w), {"activation": "swiglu", "store_preact": False}
    return fastest(case, lambda config: gemms.gemm_gated(x, w.mT, config=config, **options)[1])


def rope(case: Case, x: Any, w: Any, cosines: Any, sines: Any) -> Run:
    head = 2 * cosines.shape[-1]
    w = paired(w.unflatten(0, (-1, head))).flatten(0, 1)
    table, bias = rotary.make_interleaved_cos_sin(cosines[:, 0], sines[:, 0]), w.new_zeros(1, len(w))
    run = fastest(case, lambda config: rotary.rope_table_epi(x, w.mT, cs=table, bias=bias, config=config))
    return lambda: run()["D"].view(len(x), -1, head // 2, 2).mT


def residual(case: Case, x: Any, w: Any, skipped: Any, gamma: Any) -> Run:
    run = fastest(
        case, lambda config: epilogues.rms_partial_epi(x, w.mT, skipped, weight=gamma[None], config=config)
    )
    return lambda: tuple(map(run().get, ("resid_out", "D", "sqsum")))


def squared_relu_backward(case: Case, upstream: Any, w: Any, saved: Any) -> Run:
    epilogue = epilogues.dact_dbias_mod("relu_sq")
    run = fastest(case, lambda config: epilogue(upstream, w, saved, config=config))
    return lambda: tuple(map(run().get, ("D", "dwb")))


def logsumexp(case: Case, x: Any, w: Any) -> Run:
    return fastest(case, lambda config: epilogues.lse_epi(x, w.mT, store_d=False, config=config)["lse"])


def four_bits(name: str, _: Case, x: Any, w: Any) -> Run:
    form = decode_format(name)
    codes, scales = form.prepare(*form.quantize_reference(w))
    return partial(gemm_w4a16, x, codes, scales, wformat=name)


def experts(case: Case, x: Any, up: Any, down: Any, share: Any, token: Any, ends: Any, slots: Any) -> Run:
    """The backward pass is put together as SonicMoE does it."""
    trains = x.requires_grad
    x, up, down, share = x.detach(), paired(up.detach()), down.detach(), share.detach()
    token, bounds, rows = token.int(), starts_and_end(ends), (len(token), x.shape[1])
    by_token, by_row = {"cu_seqlens_m": bounds, "A_idx": token}, {"cu_seqlens_m": bounds}
    gated = {"activation": "swiglu", "store_preact": trains, **by_token}
    rise = fastest(case, lambda config: gemms.gemm_gated(x, up.mT, config=config, **gated))
    before, hidden = rise()
    fall = fastest(case, lambda config: multiply(config, hidden, down.mT, rows, **by_row))

    def forward() -> Any:
        nonlocal before, hidden
        before, hidden = rise()
        return weighted_sum(fall(), share, slots)

    if not trains:
        return forward
    y, ones = forward(), torch.ones_like(share)
    scaled = {"activation": "swiglu", "colvec_scale": share.float(), "colvec_reduce": True, **by_token}
    activation = fastest(case, lambda config: gemms.gemm_dgated(y, down, before, config=config, **scaled))
    d_before, weighted, _ = activation()
    over_tokens = {"cu_seqlens_k": bounds, "A_idx": token}
    d_rows = fastest(case, lambda config: multiply(config, d_before, up, rows, **by_row))
    d_up = fastest(case, lambda config: multiply(config, x.mT, d_before, up.mT.shape, **over_tokens))
    d_down = fastest(case, lambda config: multiply(config, y.mT, weighted, down.shape, **over_tokens))

    def train() -> Any:
        nonlocal y, d_before, weighted
        y = forward()
        d_before, weighted, d_share = activation()
        in_halves = d_up().unflatten(-1, (-1, 2)).permute(0, 3, 2, 1)
        return y, weighted_sum(d_rows(), ones, slots), in_halves, d_down(), d_share

    return train


def log_probabilities(case: Case, x: Any, head: Any, labels: Any) -> Run:
    options = {"store_d": False, "target": labels}
    run = fastest(case, lambda config: epilogues.lse_target_epi(x, head.mT, config=config, **options))
    return lambda: torch.sub(*map(run().get, ("target_logit", "lse")))


KERNELS: dict[str, Callable[..., Run]] = {
    "x @ w.mT": lambda case, x, w: plain(case, x, w.mT),
    "Batched": lambda case, x, w: plain(case, x, w.mT),
    "x @ w": plain,
    "x.mT @ w": lambda case, x, w: plain(case, x.mT, w),
    "f32 result": partial(plain, dtype=torch.float32),
    "addmm": lambda case, x, w, addend: plain(case, x, w.mT, C=addend, alpha=0.5, beta=2.0),
    "Bias and GELU": gelu,
    "SwiGLU": swiglu,
    "RoPE": rope,
    "Residual and RMS sum": residual,
    "Squared ReLU backward": squared_relu_backward,
    "logsumexp": logsumexp,
    "int4 weights": partial(four_bits, "int4"),
    "MXFP4 weights": partial(four_bits, "mxfp4"),
    "experts": experts,
    "cross_entropy": lambda _, *arguments: partial(step, chunked_linear_cross_entropy, list(arguments)),
    "log_probabilities": log_probabilities,
}
