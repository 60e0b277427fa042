"""Sums of products share one accumulator, and lowerings are ranked by their cost."""

import json
import os
import re

import fusemm
import pytest
import torch
import torch.nn.functional as F
from command import Command
from harness import HOST, assert_matches, widen

UNSPLIT = {"split_k": 1, "stream_k": False}


def both(g, w, h, v):
    return g @ w + h @ v


def one_scaled(g, w, h, v, scale):
    return g @ w + scale * (h @ v)


def halved(g, w, h, v):
    return one_scaled(g, w, h, v, -0.5)


def added(*operands):
    return sum(a @ b for a, b in zip(operands[::2], operands[1::2], strict=True))


def operands(on, m, n, ks, dtype=torch.bfloat16, layouts=None):
    """A pair for each K. In `layouts`, a "k" is an operand that runs along K. Lines are aligned."""

    def operand(rows, k, layout):
        lines, length = (rows, k) if layout == "k" else (k, rows)
        stored = on.grid(lines, -(-length // 16) * 16, dtype=dtype)[:, :length]
        return stored if layout == "k" else stored.mT

    pairs = zip(ks, layouts or ["kk"] * len(ks), strict=True)
    return [x for k, (left, right) in pairs for x in (operand(m, k, left), operand(n, k, right).mT)]


def products_in(plan):
    return len(re.findall(r"step \d+: product", str(plan)))


def check_joined(on, fn, *args, products=1, exact=True, **options):
    on.check(fn, *args, exact=exact, **options)
    plan = on.jit(fn, **options).plan(*args)
    assert products_in(plan) == products, plan
    return plan


# Main loops and schedules

PAIRS_OF_K = [(1, 1), (1, 200), (77, 3), (64, 128), (520, 24)]


@pytest.mark.parametrize("mainloop", ["wgmma", "mma", "simt", "gemv"])
def test_any_two_k_are_one_launch_on_every_main_loop(gpu, mainloop):
    config = fusemm.Config(mainloop=mainloop, pack_a=False, pack_b=False, **UNSPLIT)
    for ks in PAIRS_OF_K:
        assert check_joined(gpu, both, *operands(gpu, 70, 40, ks), config=config).launches == 1


@pytest.mark.parametrize("strategy", ["auto", "naive"])
def test_any_two_k_are_one_launch_under_a_strategy(target, strategy):
    for ks in PAIRS_OF_K:
        assert check_joined(target, both, *operands(target, 70, 40, ks), strategy=strategy).launches == 1


def test_a_k_of_zero_adds_nothing(target):
    for ks in (0, 24), (24, 0, 8), (0, 0):
        target.check(added, *operands(target, 8, 16, ks), exact=True)


SCHEDULES = {
    "wgmma_cluster": {"mainloop": "wgmma", "tile": (128, 128, 64), "cluster": (2, 2)},
    "wgmma_pingpong": {"mainloop": "wgmma", "tile": (128, 128, 64), "pingpong": True, "cluster": (1, 2)},
    "wgmma_swapped_split": {"mainloop": "wgmma", "tile": (64, 128, 64), "swap_operands": True, "split_k": 3},
    "wgmma_separate_split": {"mainloop": "wgmma", "tile": (128, 256, 64), "split_k": 5},
    "wgmma_stream_k": {"mainloop": "wgmma", "tile": (128, 128, 64), "pingpong": True, "stream_k": True},
    "wgmma_packed": {"mainloop": "wgmma", "pack_a": True, "pack_b": True},
    "mma_split": {"mainloop": "mma", "tile": (64, 64, 64), "warps": (2, 1, 2), "split_k": 3},
    "mma_swapped_stream_k": {"mainloop": "mma", "swap_operands": True, "stream_k": True},
    "simt_split": {"mainloop": "simt", "tile": (64, 64, 16), "split_k": 3},
    "gemv_split": {"mainloop": "gemv", "swap_operands": True, "split_k": 2},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_scales_its_share_of_a_segment(gpu, name):
    """Some parts of K end before the scale, some start after it, and some take it in their midst."""
    config = fusemm.Config(**(UNSPLIT | SCHEDULES[name]))
    for ks in (456, 200), (648, 8):
        args = operands(gpu, 136, 200, ks)
        chosen = check_joined(gpu, halved, *args, config=config, max_sms=8).config
        assert {field: getattr(chosen, field) for field in SCHEDULES[name]} == SCHEDULES[name]


@pytest.mark.parametrize("swap_operands", [False, True])
@pytest.mark.parametrize("split_k", [1, 5])
@pytest.mark.parametrize("tile", [None, (12, 32, 50)])
def test_every_schedule_of_the_cpu(swap_operands, split_k, tile):
    config = fusemm.Config(swap_operands=swap_operands, split_k=split_k, tile=tile)
    for ks in (456, 200), (648, 3), (2, 301):
        args = operands(HOST, 37, 75, ks, torch.float32, ["kn", "mk"])
        check_joined(HOST, one_scaled, *args, -0.5, config=config)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma", "simt"])
@pytest.mark.parametrize("layouts", [("kk", "mn"), ("mk", "kn")])
def test_each_segment_has_its_own_layout(gpu, mainloop, layouts):
    config = fusemm.Config(mainloop=mainloop, pack_a=False, pack_b=False, **UNSPLIT)
    args = operands(gpu, 136, 72, (136, 72), layouts=layouts)
    assert check_joined(gpu, both, *args, config=config).launches == 1


def test_only_the_misaligned_segment_is_packed(gpu):
    args = *operands(gpu, 72, 72, [64]), gpu.grid(72, 33).bfloat16(), gpu.grid(33, 72).bfloat16()
    assert check_joined(gpu, both, *args, config=fusemm.Config(mainloop="wgmma", **UNSPLIT)).launches == 2


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 40, 24), (3, 24, 16), (3, 40, 8), (3, 8, 16)],
        [(3, 40, 24), (24, 16), (3, 40, 8), (8, 16)],
        [(2, 1, 40, 24), (3, 24, 16), (40, 8), (2, 3, 8, 16)],
        [(24,), (24, 16), (8,), (8, 16)],
    ],
)
def test_batches_and_vectors(target, shapes):
    check_joined(target, both, *(target.grid(*shape, dtype=torch.float16) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_floating_types(target, dtype):
    check_joined(target, one_scaled, *operands(target, 70, 40, (136, 24), dtype), 0.5)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_tf32(gpu, mainloop):
    args = operands(gpu, 70, 40, (136, 24), torch.float32)
    check_joined(gpu, one_scaled, *args, 0.5, precision="tf32", config=fusemm.Config(mainloop=mainloop))


@pytest.mark.parametrize(("dtype", "wide"), [(torch.int8, torch.int32), (torch.float8_e4m3fn, torch.float32)])
def test_types_of_eight_bits(target, dtype, wide):
    args, fused = operands(target, 70, 40, (272, 48), dtype), target.jit(both)
    result = fused(*args)
    assert result.dtype == wide and products_in(fused.plan(*args)) == 1
    assert torch.equal(result.double(), both(*(arg.double() for arg in args)))


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_segments_that_are_long_only_together_do_not_drift(gpu, mainloop):
    def total(*args):
        return added(*args).float()

    args = [x for _ in range(6) for x in (torch.rand(8, 16000), torch.rand(8, 16000).mT)]
    args = [arg.to(gpu.device, torch.float16) for arg in args]
    fused = gpu.jit(total, config=fusemm.Config(mainloop=mainloop, **UNSPLIT))
    assert fused.plan(*args).launches == 1
    torch.testing.assert_close(fused(*args).double(), added(*(x.double() for x in args)), rtol=2e-5, atol=0)


# What is joined


@pytest.mark.parametrize(("count", "products"), [(3, 1), (8, 1), (10, 2)])
def test_up_to_eight_products_share_an_accumulator(target, count, products):
    args = operands(target, 24, 40, range(8, 8 * count + 1, 8))
    check_joined(target, added, *args, products=products)


def test_hundreds_of_products_that_cannot_join_are_not_all_read_by_one_step():
    def scaled_apart(*args):
        return sum(
            (a @ b) * (2 + index) for index, (a, b) in enumerate(zip(args[::2], args[1::2], strict=True))
        )

    args = [torch.empty(64, 64) for _ in range(1200)]
    plan = fusemm.jit(scaled_apart, platform="a100").plan(*args)
    assert plan.launches == 600 and plan.workspace_bytes < 100 * args[0].nbytes


def with_biases(g, w, h, v, bias):
    return F.linear(g, w.mT, bias) + 1 + torch.addmm(bias * 2, h, v)


def gated(g, w, h, v, bias):
    gate, up = (both(g, w, h, v) + bias).chunk(2, dim=-1)
    return gate.relu() * up


def rotated(g, w, h, v, bias):
    low, high = both(g, w, h, v).reshape(-1, 2, 32).chunk(2, dim=-1)
    cos, sin = bias[:16], bias[16:32]
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


def reduced(g, w, h, v, bias):
    total = (both(g, w, h, v) + bias).float()
    return total - total.amax(-1, keepdim=True), total.sum(0), total.argmax(1)


def one_transposed(g, w, h, v, bias):
    return g @ w + (v.mT @ h.mT).mT + bias


@pytest.mark.parametrize("fn", [with_biases, gated, rotated, reduced, one_transposed])
def test_epilogues(target, fn):
    check_joined(target, fn, *operands(target, 72, 64, (72, 24)), target.grid(64, dtype=torch.bfloat16))


def test_the_text_form(target):
    fused = fusemm.parse("D = G @ W + s * (H @ V)", **target.options)
    args = dict(zip("GWHVs", [*operands(target, 70, 40, (136, 24), torch.float16), 0.5], strict=True))
    assert products_in(fused.plan(**args)) == 1
    assert torch.equal(fused(**args), one_scaled(*args.values()))


def test_a_sum_may_be_added_in_place(target):
    args, total = operands(target, 70, 40, (136, 24)), target.grid(70, 40, dtype=torch.bfloat16)
    wanted = widen(total) + both(*map(widen, args))
    target.jit(lambda total, *args: total + both(*args))(total, *args, out=total)
    assert_matches(total, wanted, exact=True)


@pytest.mark.parametrize("position", range(4))
def test_no_segments_operand_may_be_the_output(target, position):
    args = operands(target, 32, 32, (32, 32))
    with pytest.raises(fusemm.InvalidArgument, match="gwhv"[position] + "'"):
        target.jit(both)(*args, out=args[position])


def test_a_quantized_product_does_not_keep_plain_ones_apart(target):
    def layer(x, q, *args):
        return (x @ q.mT + both(*args)).float()

    x, q = (
        target.grid(8, 128).bfloat16(),
        fusemm.quantize(target.grid(40, 128).bfloat16().sign(), "e2m1", 32, "ue8m0"),
    )
    args, fused = operands(target, 8, 40, (136, 24)), target.jit(layer)
    assert products_in(fused.plan(x, q, *args)) <= 2
    assert_matches(fused(x, q, *args), layer(*map(widen, (x, fusemm.dequantize(q), *args))), exact=True)


def gradients(fn, args):
    leaves = [arg.detach().requires_grad_() for arg in args]
    result = fn(*leaves)
    return torch.autograd.grad(result, leaves, torch.ones_like(result).triu())


def test_a_gated_layers_input_gradients_share_an_accumulator(tmp_path):
    """A backward pass has no plan to ask, but its tuning record names its steps."""

    def layer(x, gate, up):
        return (x @ gate).relu() * (x @ up)

    x, gate, up = HOST.grid(24, 40), HOST.grid(40, 300), HOST.grid(40, 300)
    wanted = gradients(layer, map(widen, (x, gate, up)))
    fused = fusemm.jit(layer, strategy="autotune")
    for got, want in zip(gradients(fused, (x, gate, up)), wanted, strict=True):
        assert_matches(got, want, exact=True)
    records = Command(tmp_path, os.environ["FUSEMM_CACHE_DIR"])("cache", "export")
    assert re.search(r"32x64x320 \S+ @ \S+ \+ x320 ", records)


def test_gradients_of_a_sum(target):
    def layer(*args):
        return one_scaled(*args, 2)

    args = operands(target, 24, 40, (72, 8), torch.float32)
    for got, want in zip(gradients(target.jit(layer), args), gradients(layer, map(widen, args)), strict=True):
        assert_matches(got, want, exact=True)


# LoRA


def lora(x, w, a, b, scale):
    return x @ w.mT + scale * ((x @ a.mT) @ b.mT)


def lora_with_a_constant(x, w, a, b, scale):
    return lora(x, w, a, b, 2.0)


def lora_of_peft(x, w, a, b, scale):
    result = F.linear(x, w)
    return (result + F.linear(F.linear(x.to(a.dtype), a), b) * scale).to(result.dtype)


def lora_by_rank(x, w, a, b, scale):
    return x @ w.mT + x @ a.mT @ b.mT * 32 / a.shape[0]


LORAS = [lora, lora_with_a_constant, lora_of_peft, lora_by_rank]


@pytest.mark.parametrize("fn", LORAS)
def test_lora_is_two_products(target, fn):
    args = [target.grid(*shape, dtype=torch.float16) for shape in ((72, 64), (40, 64), (16, 64), (40, 16))]
    assert check_joined(target, fn, *args, 2.0, products=2).launches == 2


@pytest.mark.parametrize("fn", LORAS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("platform", ["h100", "a100"])
def test_lora_stores_nothing_of_its_results_size(fn, dtype, platform):
    args = [torch.empty(shape, dtype=dtype) for shape in ((4096, 4096), (4096, 4096), (16, 4096), (4096, 16))]
    plan = fusemm.jit(fn, platform=platform).plan(*args, 2.0)
    assert plan.launches == 2 and plan.workspace_bytes < args[0].nbytes / 4


# Numbers


@pytest.mark.parametrize("fn", [lora, lora_with_a_constant])
def test_a_scale_costs_no_range(target, fn):
    """x @ a.mT is 60,000, and f16 cannot hold twice that."""
    filled = ((72, 64), 1), ((40, 64), 1), ((16, 64), 937.5), ((40, 16), 2**-10)
    args = [torch.full(shape, value, dtype=torch.float16, device=target.device) for shape, value in filled]
    check_joined(target, fn, *args, 2.0, products=2)


@pytest.mark.parametrize("scale", [0.0, -2.0, 1e-30, 1e30, torch.inf, torch.nan])
def test_infinities_and_nan_pass_as_in_eager(target, scale):
    g, w, h, v = operands(target, 70, 40, (136, 24), torch.float32)
    g[1, 135], h[1, 0], h[2, 23], h[3, 5], w[0, 7] = torch.inf, -torch.inf, torch.inf, torch.nan, torch.nan
    check_joined(target, one_scaled, g, w, h, v, scale, exact=False)


@pytest.mark.parametrize("scaled_k", [8, 1000])
def test_an_infinite_scale_stays_infinite_when_k_is_split(target, scaled_k):
    args = list(operands(target, 24, 40, (1000, scaled_k), torch.float32))
    args[2:] = torch.randn_like(args[2]), torch.randn_like(args[3])
    result = target.jit(one_scaled, config=fusemm.Config(split_k=2 if scaled_k == 8 else 4))(*args, torch.inf)
    torch.testing.assert_close(result, one_scaled(*args, torch.inf))


@pytest.mark.parametrize(
    "fn",
    [
        lambda g, w, h, v: g @ w - h @ v,
        lambda g, w, h, v: g @ w + -(h @ v),
        lambda g, w, h, v: g @ w + -1.0 * (h @ v),
        lambda g, w, h, v: (g @ w + g[:, :8] @ w[:8]) - (h @ v + h[:, :8] @ v[:8]),
        lambda g, w, h, v: (g @ w - h @ v + 1e-9 * (g[:, :8] @ w[:8])).abs() > 1e-7,
    ],
)
def test_equal_products_cancel_exactly(target, fn):
    g, w = torch.randn(24, 200, device=target.device), torch.randn(200, 40, device=target.device)
    assert not target.jit(fn)(g, w, g.clone(), w.clone()).any()


# What `g @ w` and `h @ v` are, and a function of those and of a `float` argument with that value.
AS_WRITTEN = {
    "scaled_cancellation": (1e4, 1, lambda a, b, s: 1e4 * (a + -1e4) + b, 0),
    "scaled_cancellation_in_range": (1e10, 1, lambda a, b, s: s * (a + -1e10) + b, 1e30),
    "infinite_scale_of_a_sum": (2, 1, lambda a, b, s: s * (a + -1) + b, torch.inf),
    "quotient": (0, 41, lambda a, b, s: (a + b / 41).floor(), 0),
    "large_factors": (1, 1e-30, lambda a, b, s: a + b * s * 1e20, 1e20),
    "small_factors": (0, 1e30, lambda a, b, s: a + b * 2**-80 * s, 1e-25),
    "halves": (3e38, 3e38, lambda a, b, s: a / 2 + b / 2, 0),
    "two_infinite_scales": (2, -1, lambda a, b, s: s * a + s * b, torch.inf),
    "sign_of_zero": (1, -1, lambda a, b, s: 1 / (a * -2 + b * -2), 0),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_scale_moves_only_where_nothing_is_lost(target, name):
    first, second, combine, scale = AS_WRITTEN[name]
    args = [torch.full((1, 1), float(value), device=target.device) for value in (first, 1, second, 1)]

    def fn(g, w, h, v, s):
        return combine(g @ w, h @ v, s)

    got = target.jit(fn)(*args, float(scale))
    want = fn(*(arg.cpu() for arg in args), scale)  # On a GPU, PyTorch itself multiplies by 1 / 41.
    torch.testing.assert_close(got.cpu(), want, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("split_k", [None, 2])
@pytest.mark.parametrize("fn", [one_scaled, lambda g, w, h, v, scale: g @ w + 1e36 * (h @ v)])
def test_a_large_scale_overflows_no_part_of_k(target, fn, split_k):
    g, w, h, v = (torch.ones(shape, device=target.device) for shape in [(8, 2048), (2048, 16)] * 2)
    h[:, 1024:], h[:, 0] = -1, 2
    got = target.jit(fn, config=fusemm.Config(split_k=split_k))(g, w, h, v, 1e36)
    torch.testing.assert_close(got, torch.full_like(got, 1e36))


@pytest.mark.parametrize(
    "difference",
    [
        lambda g, w, h, v: g @ w + -(h @ v),
        lambda g, w, h, v: torch.addmm(g @ w, h, v, alpha=-1),
        lambda g, w, h, v: 2 * (g @ w) + -2 * (h @ v),
        lambda g, w, h, v: g @ w + (h @ v) / -1,
    ],
)
def test_a_difference_cancels_before_a_third_product_is_added(target, difference):
    large, *ones = (torch.full((1, 1), value, device=target.device) for value in (1e8, 1.0, 1.0, 1.0))
    fn = target.jit(lambda g, w, h, v, a, b: difference(g, w, h, v) + a @ b)
    assert fn(large, ones[0], large.clone(), ones[0], *ones[1:]).item() == 1


def test_a_config_that_suits_each_product_and_not_their_sum_still_runs():
    def fn(g, w, h, v):
        return (g @ w).mT + (h @ v).mT

    args = [torch.randint(-3, 4, shape).bfloat16() for shape in ((32, 16), (16, 32), (32, 8), (8, 32))]
    assert torch.equal(fusemm.jit(fn, config=fusemm.Config(pack_a=False))(*args), fn(*args))


def test_a_narrowing_cast_before_the_sum_still_rounds(target):
    def rounded(g, w, h, v):
        return (g @ w).bfloat16().float() + h @ v

    g, w, h, v = operands(target, 24, 40, (200, 8), torch.float32)
    args = g + 8, w + 8, h, v
    assert not torch.equal(rounded(*args), both(*args))
    target.check(rounded, *args, exact=True)


def test_an_addend_that_is_also_a_result_keeps_its_value(target):
    def with_first(g, w, h, v):
        first = g @ w
        return first, first + h @ v

    check_joined(target, with_first, *operands(target, 24, 40, (72, 8)), products=2)


# Ranking and tuning


def test_the_report_names_the_lowering_that_was_passed_over():
    args = [torch.empty(2048, 2048, dtype=torch.bfloat16) for _ in range(4)]
    assert re.search(r"passed over: 2 steps, about \d+", str(fusemm.jit(both, platform="h100").plan(*args)))


def test_a_fusion_that_is_slower_than_two_steps_is_passed_over():
    def to_fp8(x, w):
        h = (x @ w.mT).float().reshape(x.shape[0], -1, 32)
        scales = h.abs().amax(-1, keepdim=True) / 448
        return (h / scales).to(torch.float8_e4m3fn), scales

    args = [torch.empty(4096, 4096, dtype=torch.bfloat16) for _ in range(2)]
    plan = fusemm.jit(to_fp8, platform="h100").plan(*args)
    assert "step 1: product 4096 x 4096 x 4096:" in str(plan)
    assert re.search(r"passed over: 2 steps, about \d+", str(plan))


@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 64), (512, 128, 2048), (1024, 192, 512)])
def test_a_short_kernel_is_not_traded_for_more_launches(m, n, k):
    x, w = (torch.empty(rows, k, dtype=torch.bfloat16) for rows in (m, n))
    assert fusemm.jit(lambda x, w: (x @ w.mT).softmax(-1), platform="h100").plan(x, w).launches == 1


# As the first release wrote them, when each product was a step of its own.
OLD_RECORDS = {
    "sum": (
        "G @ W + H @ V",
        ["G=24x88:f32", "W=88x56:f32", "H=24x40:f32", "V=40x56:f32"],
        "32x64x128 f32/k/16 @ f32/n/16, stores f32/n/16; "
        "32x64x64 f32/k/16 @ f32/n/16, loads f32/n/16, does add, stores f32/n/16",
    ),
    "lora": (
        "X @ W.mT + (X @ A.mT) @ B.mT * 2",
        ["X=24x88:f32", "W=56x88:f32", "A=8x88:f32", "B=56x8:f32"],
        "32x8x128 f32/k/16 @ f32/k/16, stores f32/n/16; 32x64x128 f32/k/16 @ f32/k/16, stores f32/n/16; "
        "32x64x8 f32/k/16 @ f32/k/16, loads f32/n/16, does add mul, stores f32/n/16",
    ),
}


@pytest.mark.parametrize("name", OLD_RECORDS)
def test_a_record_of_separate_products_still_matches_its_program(tmp_path, name):
    program, tensors, problem = OLD_RECORDS[name]
    probe, server = Command(tmp_path, "probe"), Command(tmp_path, "server")
    probe("tune", "A @ A", "A=4x4:f32", "--seconds", "0", "--device", "cpu")
    record = {
        "machine": json.loads(probe("cache", "export"))["records"][0]["machine"],
        "problem": problem,
        "options": "precision=strict",
        "level": 1,
        "configs": [""],
        "microseconds": 14.93,
        "untuned_microseconds": 14.93,
        "timed": 5,
        "skipped": [],
    }
    document = {"format": "fusemm tuning", "version": 1, "records": [record]}
    (tmp_path / "old.json").write_text(json.dumps(document))
    server("cache", "import", "old.json")
    assert "tuned at level 1: 14.93 us" in server("explain", program, *tensors, "--device", "cpu")
    server("bench", program, *tensors, "--seconds", "0", "--device", "cpu", "--strategy", "autotune")
    assert json.loads(server("cache", "export")) == document


def test_a_sum_is_tuned_as_one_product():
    args, before = operands(HOST, 48, 40, (104, 24), torch.float32, ["kn", "mk"]), fusemm.stats()["tunings"]
    report = str(check_joined(HOST, one_scaled, *args, 0.5, strategy="autotune"))
    assert fusemm.stats()["tunings"] == before + 1
    assert "tuned at level 1" in report and "skipped" not in report
