"""Products in groups, whose ends only the device knows."""

from itertools import pairwise
from math import nan

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, Target, assert_matches, listed, needs_gpu, on_tensors, widen

SIZES = [3, 0, 140, 64, 0, 0, 1, 71]
PAST = 9  # Of the axis, after the last group.
EXTENT = sum(SIZES) + PAST


def by_masks(a, b, ends):
    spans = list(pairwise([0, *ends.tolist()]))
    if a.ndim == 3:
        return by_masks(b.mT, a.mT, ends).mT
    if b.ndim == 2:
        return torch.stack([a[:, start:end] @ b[start:end] for start, end in spans])
    rows = torch.cat([a[start:end] @ b[group] for group, (start, end) in enumerate(spans)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def ends_of(target, sizes=SIZES, dtype=torch.int32):
    return torch.tensor(sizes).cumsum(0).to(target.device, dtype)


def check(target, fn, *args, **options):
    """`fn` takes the grouped product first."""
    results = listed(target.jit(lambda *args: fn(fusemm.grouped_mm, *args), **options)(*args))
    for got, want in zip(results, listed(fn(by_masks, *on_tensors(widen, args))), strict=True):
        assert_matches(got, want, exact=True)


def of_rows(product, x, w, residual, token, ends):
    gate, value = product(x[token], w.mT, ends).chunk(2, dim=-1)
    h = F.relu(gate) * value + residual
    return h, h.float().amax(1)


def of_plain_rows(product, x, w, residual, token, ends):
    h = product(residual, w[:, :72], ends)
    return h, h.float().mT.contiguous()


def of_k(product, x, w, residual, token, ends):
    return product(residual.mT, x[token], ends) + w[:, :72]


def of_plain_k(product, x, w, residual, token, ends):
    h = product(residual.mT, residual, ends)
    return h, h.float().amax(0)


def operands(target, dtype=torch.bfloat16):
    x, w, residual = (
        target.grid(*shape, dtype=dtype) for shape in ((40, 136), (len(SIZES), 144, 136), (EXTENT, 72))
    )
    return x, w, residual, torch.randint(40, (EXTENT,), device=target.device), ends_of(target)


FORMS = [of_rows, of_plain_rows, of_k, of_plain_k]
LOOPS = {
    "cooperative": {"mainloop": "wgmma", "tile": (128, 256, 64), "swap_operands": False},
    "pingpong": {"mainloop": "wgmma", "tile": (64, 128, 64), "pingpong": True, "swap_operands": False},
    "cluster": {"mainloop": "wgmma", "tile": (192, 128, 64), "cluster": (2, 1), "pack_b": True},
    "swapped": {"mainloop": "wgmma", "tile": (64, 128, 64), "swap_operands": True},
    "mma": {"mainloop": "mma", "tile": (64, 64, 64)},
    "mma_swapped": {"mainloop": "mma", "tile": (16, 128, 32), "swap_operands": True},
    "simt": {"mainloop": "simt", "tile": (64, 64, 16)},
    "gemv": {"mainloop": "gemv", "swap_operands": True},
}


@pytest.mark.parametrize("fn", FORMS)
@pytest.mark.parametrize("loop", [*LOOPS, "naive"])
def test_every_main_loop(gpu, fn, loop):
    options = {"strategy": "naive"} if loop == "naive" else {"config": fusemm.Config(**LOOPS[loop])}
    check(gpu, fn, *operands(gpu), max_sms=6, **options)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("count", "dtype"), [(64, torch.int32), (203, torch.int64)])
def test_a_block_passes_more_groups_than_a_warp_has_lanes(gpu, loop, count, dtype):
    sizes = [0 if 70 < group < 150 else (0, 1, 5, 0, 2, 70, 1)[group % 7] for group in range(count)]
    x, w = (
        gpu.grid(sum(sizes) + PAST, 72, dtype=torch.bfloat16),
        gpu.grid(count, 72, 64, dtype=torch.bfloat16),
    )
    config = fusemm.Config(**LOOPS[loop])
    check(gpu, lambda product, *args: product(*args), x, w, ends_of(gpu, sizes, dtype), config=config)


@pytest.mark.parametrize("fn", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "naive"},
        {"config": fusemm.Config(split_k=3)},
        {"config": fusemm.Config(tile=(48, 48, 40), swap_operands=True)},
        {"backend": "model", "platform": "ascend910b2"},
        {"backend": "model", "platform": "a100"},
    ],
    ids=["cpu", "naive", "split", "swapped", "npu", "a100"],
)
def test_the_other_targets(fn, options):
    check(HOST, fn, *operands(HOST, torch.float16), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize("transposed", [False, True])
def test_any_type_and_layout(target, dtype, transposed):
    def three_forms(product, a, b, w, ends):
        return product(a, w, ends), product(w.mT, a.mT, ends), product(a.mT, b, ends)

    a, b, w = (target.grid(*shape, dtype=dtype) for shape in ((EXTENT, 19), (EXTENT, 5), (len(SIZES), 19, 7)))
    args = [x.mT.contiguous().mT if transposed else x for x in (a, b, w)]
    if dtype.is_floating_point:
        args[0][-PAST:] = args[1][-PAST:] = nan
    ends = ends_of(target, dtype=torch.int64).repeat_interleave(2)[::2]
    results = target.jit(lambda *args: three_forms(fusemm.grouped_mm, *args))(*args, ends)
    for got, want in zip(
        results, three_forms(by_masks, *(x.cpu().double() for x in args), ends), strict=True
    ):
        assert_matches(got, want, exact=True)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda h: h.sum(0),
        lambda h: h[5:100] * 2,
        lambda h: torch.cat([h[:144].relu(), h[144:]]),
        lambda h: h - h.amax(-1, keepdim=True),
        lambda h: h.view(-1, 2, 36).amax(-1),
        lambda h: h.view(4, -1, 72).amax(1),
        lambda h: h[:144] * h[144:],
        lambda h: (h, h.sum(0), h.flip(0)),
    ],
)
def test_any_epilogue(target, epilogue):
    _, w, a, _, ends = operands(target, torch.float32)
    check(target, lambda product, a, w, ends: epilogue(product(a, w, ends)), a, w[:, :72, :72], ends)


def test_ends_may_be_computed(target):
    def routed(product, a, w, expert):
        ends = (expert[:, None] <= torch.arange(len(w), device=expert.device)).sum(0)
        return product(a, w, ends)

    _, w, a, _, _ = operands(target)
    check(target, routed, a, w[:, :72], torch.randint(len(w), (EXTENT,), device=target.device).sort().values)


def test_the_weights_of_an_empty_group_are_never_read(target):
    x, w, residual, token, ends = operands(target)
    w[[size == 0 for size in SIZES]] = nan
    check(target, of_rows, x, w, residual, token, ends)


@pytest.mark.parametrize(
    ("kind", "block"), [("int4", 64), ("int8", "row"), ("e4m3", "tensor"), ("int2", 128)]
)
@pytest.mark.parametrize("sizes", [[2, 0, 1], [70, 150, 0]])
def test_quantized_experts_behind_a_gather(target, kind, block, sizes):
    def layer(product, x, w, token, ends):
        gate, value = product(x[token], w.mT, ends).chunk(2, dim=-1)
        return F.silu(gate) * value

    x, w = (
        torch.randn(shape, device=target.device, dtype=torch.bfloat16) / 4
        for shape in ((9, 256), (3, 144, 256))
    )
    q, token = fusemm.quantize(w, kind, block), torch.randint(9, (sum(sizes) + 2,), device=target.device)
    op, ends = target.jit(lambda *args: layer(fusemm.grouped_mm, *args)), ends_of(target, sizes)
    want = layer(by_masks, x.float(), fusemm.dequantize(q), token, ends)
    assert (op(x, q, token, ends) - want).norm() < 0.01 * want.norm()
    assert kind == "int2" or op.plan(x, q, token, ends).launches == 1


def gathered_experts(x, token, w, ends):
    return fusemm.grouped_mm(x[token], w.mT, ends).float()


@pytest.mark.parametrize(
    ("rows", "waits", "paces"), [(16, False, False), (2048, True, False), (16_384, True, True)]
)
def test_long_kernels_of_experts_wait_for_an_idle_gpu_and_keep_in_step(rows, waits, paces):
    x, w = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((1024, 4096), (8, 12_288, 4096)))
    token, ends = torch.zeros(rows, dtype=torch.int64), torch.zeros(8, dtype=torch.int32)
    function = fusemm.jit(gathered_experts, platform="h100", config=fusemm.Config(cluster=(1, 1)))
    plan = str(function.plan(x, token, w, ends))
    assert ("starts once the kernel before" in plan, "keep in step" in plan) == (waits, paces)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("ends", [(700, 1300, 2048), (1, 130, 2047), (0, 0, 5)], ids=str)
def test_experts_keep_in_step_whatever_the_sizes_of_their_groups(device, ends):
    x, w = (Target(device).grid(*shape, dtype=torch.bfloat16) for shape in ((500, 4096), (3, 4096, 4096)))
    token = torch.randint(len(x), (2048,), device=device)
    ends = torch.tensor(ends, dtype=torch.int32, device=device)
    args, wanted = (x, token, w, ends), by_masks(x[token].double(), w.double().mT, ends).float()
    config = fusemm.Config(tile=(128, 256, 64), cluster=(1, 1))
    function = fusemm.jit(gathered_experts, config=config, max_sms=6)
    assert "keep in step" in str(function.plan(*args))
    for _ in range(2):
        assert torch.equal(function(*args), wanted)


def experts(product, x, up, down, share, token, ends, inverse):
    gate, value = product(x[token], up.mT, ends).chunk(2, dim=-1)
    y = product(F.silu(gate) * value, down.mT, ends) * share[:, None]
    return y[inverse].view(len(x), -1, x.shape[1]).sum(dim=1)


def routed_layer(target, dtype, tokens=70, count=12):
    expert, order = torch.rand(tokens, count).topk(3).indices.flatten().sort(stable=True)
    shapes = (tokens, 64), (count, 96, 64), (count, 64, 48), (3 * tokens,)
    values = [(torch.randn(shape) / 4).to(target.device, dtype).requires_grad_() for shape in shapes]
    indices = order // 3, torch.bincount(expert, minlength=count).cumsum(0).int(), order.argsort()
    return values, [index.to(target.device) for index in indices]


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.012), (torch.float64, 1e-12)])
def test_a_layer_of_experts_and_its_gradients(target, dtype, error):
    values, indices = routed_layer(target, dtype)
    op, upstream = target.jit(lambda *args: experts(fusemm.grouped_mm, *args)), torch.randn_like(values[0])
    wide = [value.detach().double().requires_grad_() for value in values]
    got, want = op(*values, *indices), experts(by_masks, *wide, *indices)
    gradients = torch.autograd.grad(got, values, upstream), torch.autograd.grad(want, wide, upstream.double())
    for found, wanted in zip((got, *gradients[0]), (want, *gradients[1]), strict=True):
        assert (found - wanted).norm() < error * wanted.norm()
    assert op.plan(*values, *indices).launches == 3


def scaled(product, a, w, share, ends):
    return product(a.sin(), w, ends) * share[:, None]


@pytest.mark.parametrize("width", [8, 40], ids=["narrow", "wide"])
def test_rows_past_the_last_group_give_scales_no_gradient(target, width):
    values = [torch.randn(shape, device=target.device) for shape in ((EXTENT, 24), (8, 24, width), (EXTENT,))]
    values[0][-PAST:] = nan
    values, ends = [value.requires_grad_() for value in values], ends_of(target)
    upstream = torch.randn(EXTENT, width, device=target.device)
    got = target.jit(lambda *args: scaled(fusemm.grouped_mm, *args))(*values, ends)
    want = scaled(by_masks, *values, ends)
    for found, wanted in zip(*(torch.autograd.grad(y, values, upstream) for y in (got, want)), strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3, equal_nan=True)


def test_a_layer_saves_only_its_first_product():
    values, indices = routed_layer(HOST, torch.bfloat16)
    result = fusemm.jit(lambda *args: experts(fusemm.grouped_mm, *args))(*values, *indices)
    saved = result.grad_fn.saved_tensors  # PyTorch 2.11 frees them with the result.
    given = {tensor.data_ptr() for tensor in values + indices}
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == [(210, 96)]


def test_second_derivatives_of_scaled_rows():
    values = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 2), (3, 2, 3), (7,))
    ]
    op = fusemm.jit(lambda *args: scaled(fusemm.grouped_mm, *args))
    assert torch.autograd.gradgradcheck(op, (*values, ends_of(HOST, [2, 0, 4])))


@pytest.mark.parametrize("shapes", [((7, 3), (3, 3, 2)), ((3, 2, 3), (3, 7)), ((2, 7), (7, 3))])
def test_second_derivatives(shapes):
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    op = fusemm.jit(lambda a, b, ends: fusemm.grouped_mm(a, b, ends).sin())
    args = a, b, ends_of(HOST, [2, 0, 4])
    assert torch.autograd.gradcheck(op, args) and torch.autograd.gradgradcheck(op, args)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tuning(device):
    check(Target(device), of_rows, *operands(Target(device)), strategy="autotune", level=1)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_groups_of_k_at_the_very_start_of_mapped_memory(device):
    """The allocator gives each of these its own mapping, and the neighbours' go back to the driver."""
    tensors = [torch.ones(8192, 2048, dtype=torch.bfloat16, device=device) for _ in range(7)][1::2]
    torch.cuda.empty_cache()
    for x in tensors:
        product = fusemm.grouped_mm(x.mT, x, ends_of(Target(device), [3, 70, 128]))
        assert product.amin((1, 2)).tolist() == product.amax((1, 2)).tolist() == [3, 70, 128]


def test_few_rows_swap_the_operands():
    x, w = (
        torch.empty(64, 2048, dtype=torch.bfloat16),
        torch.empty(1, 1536, 2048, dtype=torch.bfloat16).repeat(16, 1, 1),
    )
    op = fusemm.jit(lambda x, w, ends: fusemm.grouped_mm(x, w.mT, ends), platform="h100")
    assert op.plan(x, w, torch.empty(16, dtype=torch.int32)).config.swap_operands


@pytest.mark.parametrize("options", [{}, {"backend": "model"}], ids=str)
@pytest.mark.parametrize(
    ("ends", "bad"), [([4, 2], 2), ([2, 7], 7), ([-1, 3], -1), ([1, 2**32 + 2], 2**32 + 2)]
)
@pytest.mark.parametrize("shapes", [((6, 8), (2, 8, 8)), ((8, 6), (6, 8))])
def test_bad_ends_are_named(options, ends, bad, shapes):
    op = fusemm.jit(lambda a, b, ends: fusemm.grouped_mm(a, b, ends), **options)
    with pytest.raises(fusemm.InvalidArgument, match=f"'ends' ends a group at {bad},.* to 6"):
        op(*map(torch.ones, shapes), torch.tensor(ends))


def test_shapes_that_do_not_fit():
    with pytest.raises(fusemm.InvalidArgument, match="one end for each group"):
        fusemm.grouped_mm(torch.ones(6, 8), torch.ones(2, 8, 8), torch.tensor([1, 2, 3]))
    with pytest.raises(fusemm.Unsupported, match="keep their K whole"):
        check(Target("model"), of_rows, *operands(HOST), config=fusemm.Config(split_k=2))
