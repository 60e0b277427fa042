"""precision="fp8". A pinned main loop keeps it at sizes where 16 bits would be faster."""

import re

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches

BF16 = torch.bfloat16
FP8 = {"precision": "fp8", "config": fusemm.Config(mainloop="wgmma")}


def linear(x, w):
    return x @ w.mT


def mlp(x, gain, gate, up, down):
    h = F.rms_norm(x, x.shape[-1:], gain)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def sevenths(target, *shape, dtype=BF16):
    """Each long run of these has a 7, which becomes 448. So all have exact codes."""
    return torch.randint(-7, 8, shape).to(target.device, dtype)


def normal(target, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(target.device, BF16)


def operand_types(plan):
    """Of each product's left and right operand."""
    return re.findall(r"step \d+: product .*?: .*?\((\w+).*? times .*?\((\w+)", str(plan))


def assert_near(result, want, error):
    assert (result.double() - want.double()).norm() < error * want.double().norm()


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((132, 256), (136, 256), BF16),
        ((131, 300), (129, 300), torch.float16),
        ((2, 3, 23, 130), (128, 130), BF16),
        ((2, 128, 144), (2, 130, 144), BF16),
    ],
)
def test_values_with_exact_codes_give_exact_products_and_gradients(gpu, left, right, dtype):
    args = [sevenths(gpu, *shape, dtype=dtype).requires_grad_() for shape in (left, right)]
    layer = gpu.jit(linear, **FP8)
    plan = layer.plan(*args)
    assert operand_types(plan) + operand_types(plan.backward) == [("e4m3", "e4m3")] * 3

    wide = [arg.detach().cpu().double().requires_grad_() for arg in args]
    result, want = layer(*args), linear(*wide)
    upstream = sevenths(gpu, *want.shape, dtype=dtype)
    assert_matches(result.detach(), want.detach(), exact=False)
    gradients = torch.autograd.grad(result, args, upstream)
    for got, wanted in zip(gradients, torch.autograd.grad(want, wide, upstream.cpu().double()), strict=True):
        assert_matches(got, wanted, exact=False)


@pytest.mark.parametrize("across", [False, True])
def test_each_run_along_k_has_its_own_scale(gpu, across):
    sizes = torch.tensor([0, 2.0**-120, 2.0**-20, 1, 2.0**60, 2.0**120], device=gpu.device).repeat(22)[
        :, None
    ]
    x, w = sevenths(gpu, 132, 256) * sizes.to(BF16), sevenths(gpu, 128, 256) * 2.0**-12
    x[7, 9], x[8, 200] = torch.nan, torch.inf
    x = x.mT.contiguous().mT if across else x
    result = gpu.jit(lambda x, w: linear(x, w).float(), **FP8)(x, w).cpu().double()
    want = linear(x.cpu().double(), w.cpu().double())
    assert result[7:9].isnan().all()
    result[7:9] = want[7:9] = 0
    assert ((result - want).norm(dim=1) <= 2e-3 * want.norm(dim=1)).all()


@pytest.mark.parametrize("block", ["row", "tensor", 128, (128, 128)])
@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_an_fp8_weight_is_used_as_it_is(gpu, kind, block):
    x, w = sevenths(gpu, 130, 256), fusemm.quantize(normal(gpu, 136, 256), kind, block)
    layer = gpu.jit(linear, **FP8)
    plan = str(layer.plan(x, w))
    assert operand_types(plan) == [("e4m3", kind)]
    assert "times w (" in plan
    assert_near(layer(x, w), linear(x.float(), fusemm.dequantize(w)), 4e-3)


def test_an_epilogue_makes_the_next_operand_in_groups(gpu):
    def layers(x, w, v):
        return linear(linear(x, w).relu(), v)

    args = normal(gpu, 130, 128), normal(gpu, 384, 128), normal(gpu, 128, 384)
    args[1][:128] *= 2.0**-30  # One scale for the row would lose this group, which the next weight lifts.
    args[2][:, 128:] = 0
    fused = gpu.jit(layers, **FP8)
    assert "e4m3 codes in groups of 128" in str(fused.plan(*args))
    assert "pointwise 130 x 384" not in str(fused.plan(*args))
    assert_near(fused(*args), layers(*(arg.float() for arg in args)), 0.07)


def test_a_layer_trains(gpu):
    shapes = [(2, 66, 128), (128,), (272, 128), (272, 128), (128, 272)]
    args = [normal(gpu, *shape, scale=0.1 if len(shape) == 2 else 1).requires_grad_() for shape in shapes]
    upstream = normal(gpu, *shapes[0], scale=1e-7)
    layer = gpu.jit(mlp, **FP8)
    assert set(operand_types(layer.plan(*args).backward)) == {("e4m3", "e4m3")}
    result, want = layer(*args), mlp(*(arg.float() for arg in args))
    assert_near(result, want, 0.08)
    for got, wanted in zip(*(torch.autograd.grad(y, args, upstream) for y in (result, want)), strict=True):
        assert_near(got, wanted, 0.1)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_experts_ignore_rows_past_the_last_group(gpu, is_quantized):
    x, w = sevenths(gpu, 400, 128), sevenths(gpu, 3, 128, 128)
    x[390:] = torch.nan
    ends = torch.tensor([141, 141, 390], dtype=torch.int32, device=gpu.device)
    experts = gpu.jit(lambda x, w, ends: fusemm.grouped_mm(x, w.mT, ends), **FP8)
    args = x, fusemm.quantize(w, "e4m3", "row") if is_quantized else w, ends
    assert operand_types(experts.plan(*args)) == [("e4m3", "e4m3")]
    x, w = x.cpu().double(), w.cpu().double()
    want = torch.cat([linear(x[:141], w[0]), linear(x[141:390], w[2]), torch.zeros(10, 128)])
    assert_matches(experts(*args), want, exact=False)


def test_a_row_has_the_same_bits_in_any_batch(gpu):
    x, *weights = (
        normal(gpu, 140, 128),
        normal(gpu, 128),
        *(normal(gpu, 128, 128, scale=0.1) for _ in range(3)),
    )
    layer = gpu.jit(mlp, precision="fp8", batch_invariant=True)
    assert set(operand_types(layer.plan(x[:1], *weights))) == {("e4m3", "e4m3")}
    assert torch.equal(layer(x[5:6], *weights), layer(x, *weights)[5:6])


def planned(fn, *shapes, platform="h100", dtype=BF16):
    args = [torch.empty(shape, dtype=dtype) for shape in shapes]
    return operand_types(fusemm.jit(fn, precision="fp8", platform=platform).plan(*args))


def test_only_products_that_gain_are_quantized():
    wide, narrow, large = ("bf16", "bf16"), ("e4m3", "e4m3"), (8192, 8192)
    assert planned(linear, large, large) == [narrow]
    assert planned(linear, (16, 8192), large) == planned(linear, (256, 256), (256, 256)) == [wide]
    assert planned(linear, large, large, platform="a100") == [wide]
    assert planned(linear, large, large, dtype=torch.float32) == [("f32", "f32")]
    assert planned(lambda x, w: linear(x, w).float().logsumexp(-1), large, large) == [wide]
    adapted = planned(lambda x, w, a: linear(linear(x, w).relu(), a), large, large, (16, 8192))
    assert adapted == [narrow, wide]


def test_a_gradient_is_quantized_both_ways_in_one_pass():
    args = [torch.empty(8192, 8192, dtype=BF16, requires_grad=True) for _ in range(2)]
    plan = str(fusemm.jit(linear, precision="fp8", platform="h100").plan(*args).backward)
    assert plan.count("arg2 (bf16)") == 2  # For its scales, and for its codes.
    assert not re.search("chosen: .*pack_[ab]=yes", plan)
