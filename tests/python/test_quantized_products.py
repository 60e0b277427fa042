"""Products with quantized operands."""

import pickle
from math import inf, nan

import fusemm
import pytest
import torch
import torch.nn.functional as F
from codes import BITS, check, known
from harness import HOST

DECODED = "decoded in the main loop"


def linear(x, w):
    return (x @ w.mT).float()


def grid(target, *shape, dtype=torch.float16):
    return target.grid(*shape, dtype=dtype)


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize(
    ("m", "block", "zero_points"),
    [
        (1, 128, False),
        (3, 32, True),
        (7, "row", False),
        (2, "row", True),
        (40, (8, 64), False),
        (19, 50, True),
    ],
)
def test_weights(target, kind, m, block, zero_points):
    check(
        target, linear, grid(target, m, 328), known(target, kind, block, (21, 328), zero_points=zero_points)
    )


NARROW_FORMS = [
    ("e2m1", 16, "ue4m3", False),
    ("e2m1", 32, "ue8m0", False),
    ("int4", 16, "f32", True),
    ("int4", 128, "f16", True),
    ("int8", (4, 64), "bf16", True),
    ("e4m3", 256, "ue8m0", False),
    ("int8", "row", "ue4m3", False),
]


@pytest.mark.parametrize(("kind", "block", "scale_dtype", "zero_points"), NARROW_FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scales_of_any_type_are_decoded_in_the_loop_both_ways(
    target, kind, block, scale_dtype, zero_points, dtype
):
    w = known(target, kind, block, (150, 600), dtype, zero_points, scale_dtype)
    assert torch.equal(fusemm.dequantize(w[0]).cpu().double(), w[1])
    for m in (1, 20):
        assert DECODED in str(check(target, linear, grid(target, m, 600, dtype=dtype), w))
    plan = check(target, lambda g, w: (g @ w).float(), grid(target, 20, 150, dtype=dtype), w)
    assert "transposed, " + DECODED in str(plan)


@pytest.mark.parametrize(("kind", "block", "scale_dtype", "zero_points"), NARROW_FORMS)
@pytest.mark.parametrize(
    ("fn", "k", "pins"),
    [
        (linear, 600, {"mainloop": "mma"}),
        (linear, 600, {"mainloop": "gemv"}),
        (linear, 600, {"tile": (256, 128, 128)}),
        (lambda g, w: (g @ w).float(), 300, {"tile": (128, 256, 128), "split_k": 2}),
        (lambda g, w: (g @ w).float(), 300, {"tile": (16, 128, 128), "cluster": (2, 1)}),
    ],
)
def test_each_loop_finds_a_scale_in_its_word(gpu, kind, block, scale_dtype, zero_points, fn, k, pins):
    w = known(gpu, kind, block, (300, 600), torch.bfloat16, zero_points, scale_dtype)
    x = grid(gpu, 2 if pins == {"mainloop": "gemv"} else 19, k, dtype=torch.bfloat16)
    assert DECODED in str(check(gpu, fn, x, w, config=fusemm.Config(**pins)))


@pytest.mark.parametrize("rows", [slice(None), slice(64, None), slice(3, 300), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("width", [64, 128, 192])
def test_fp8_blocks_may_meet_a_tile_anywhere(gpu, rows, width):
    x, w = known(gpu, "e4m3", 128, (70, 384)), known(gpu, "e4m3", (128, 128), (400, 384), scale_dtype="bf16")
    config = fusemm.Config(tile=(128, width, 128), swap_operands=False)
    assert str(check(gpu, lambda x, w: linear(x, w[rows]), x, w, config=config)).count(DECODED) == 2


@pytest.mark.parametrize("block", [32, "row"])
def test_columns_may_lie_in_another_order(target, block):
    w = known(target, "int4", block, (24, 160), zero_points=block == 32, order=torch.randperm(160))
    assert torch.equal(fusemm.dequantize(w[0]).cpu().double(), w[1])
    assert DECODED in str(check(target, linear, grid(target, 3, 160), w))
    assert DECODED in str(check(target, lambda g, w: (g @ w).float(), grid(target, 3, 24), w))
    check(target, lambda w, x: (linear(w, x), linear(w, w), w.mT @ x[:, :24].mT), w, grid(target, 3, 160))
    check(target, linear, grid(target, 3, 160), (pickle.loads(pickle.dumps(w[0])), w[1]))


@pytest.mark.parametrize("order", [[0, 1, 1, 2], [0, 1, 2, 4], [-1, 0, 1, 2], [0, 1, 2]])
def test_a_column_order_is_a_permutation(order):
    with pytest.raises(fusemm.InvalidArgument, match="column_order"):
        known(HOST, "int8", 2, (3, 4), order=torch.tensor(order))


def test_under_autocast_a_weight_stays_coded(target):
    x, (q, plain) = (
        grid(target, 5, 128, dtype=torch.float32),
        known(target, "int4", 32, (24, 128), torch.float32),
    )
    function = target.jit(F.linear)
    with torch.autocast(target.device, torch.bfloat16):
        assert DECODED in str(function.plan(x, q))
        assert torch.equal(function(x, q).cpu(), (x.cpu().double() @ plain.mT).bfloat16())


@pytest.mark.parametrize("n", [1, 5, 40])
def test_a_quantized_left_operand(target, n):
    check(target, linear, known(target, "int4", 32, (37, 200)), grid(target, n, 200))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (("int8", "row"), ("int8", "tensor")),
        (("e4m3", "row"), ("e5m2", "row")),
        (("e4m3", 128), ("e4m3", (128, 128))),
        (("e4m3", "row"), ("e4m3", 128)),
        (("int8", "row"), ("int4", 64)),
        (("int8", "row"), ("e4m3", "row")),
        (("e2m1", 16), ("int2", 7)),
    ],
)
@pytest.mark.parametrize("m", [2, 35])
def test_both_operands(target, left, right, m):
    check(target, linear, known(target, *left, (m, 272)), known(target, *right, (24, 272)))


@pytest.mark.parametrize("kind", ["int8", "e4m3"])
def test_bytes_with_row_scales_are_a_plain_product(target, kind):
    plan = check(target, linear, *(known(target, kind, "row", (rows, 256)) for rows in (32, 48)))
    assert f"x ({kind}) times w ({kind})" in str(plan) and plan.launches == 1


def test_long_int8_sums_do_not_wrap():
    k = 2**17
    q = fusemm.Quantized(
        torch.full((1, k), -128, dtype=torch.int8), torch.ones(1), "int8", "row", (1, k), torch.float32
    )
    assert fusemm.matmul(q, q.mT).item() == 2**31


LAYOUTS = {
    "batches of rows": lambda x, w: x.view(2, 3, -1) @ w[0].mT,
    "batches of weights": lambda x, w: x.view(2, 3, -1) @ w.mT,
    "all batches as rows": lambda x, w: x @ w.flatten(0, 1).mT,
    "a vector": lambda x, w: w @ x[0],
    "one row": lambda x, w: x @ w[1, 5],
    "every third row": lambda x, w: x @ w[1, 2::3].mT,
    "rows of each batch": lambda x, w: x @ w[:, 3:8].flatten(0, 1).mT,
    "part of K": lambda x, w: x[:, :70] @ w[0, :, 30:100].mT,
    "two rows as one": lambda x, w: torch.cat([x, x], 1) @ w.view(12, -1).mT,
    "along the other axis": lambda x, w: x[:, :12] @ w[1],
    "halves of the other axis": lambda x, w: torch.mul(*(x[:, :12] @ w[1]).chunk(2, -1)),
    "batches along the other axis": lambda x, w: w.mT @ x[:, :12].mT,
    "both ways": lambda x, w: torch.cat([x @ w[0].mT, x[:, :12] @ w[0]], 1),
    "itself": lambda x, w: w @ w.mT,
    "after arithmetic": lambda x, w: x @ (2 * w[0]).mT,
    "a side input": lambda x, w: x @ w[0].mT + w[1, :6, :12],
    "no product": lambda x, w: w.sum(-1) + x[0, 0],
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("kind", "block"), [("int4", 32), ("int8", "row"), ("e2m1", "tensor")])
def test_layouts(target, name, kind, block):
    check(
        target,
        lambda x, w: LAYOUTS[name](x, w).float(),
        grid(target, 6, 160),
        known(target, kind, block, (2, 12, 160)),
    )


def gated(gate, up):
    return (gate.relu() * up).float()


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("block", [64, "row"])
def test_column_pairs_are_one_step(target, m, block):
    x, w, v = grid(target, m, 128), *(known(target, "int4", block, (64, 128)) for _ in range(2))
    for plan in (
        check(target, lambda x, w: gated(*(x @ w.mT).chunk(2, -1)), x, w),
        check(target, lambda x, w: gated((x @ w.mT)[:, ::2], (x @ w.mT)[:, 1::2]), x, w),
        check(target, lambda x, w, v: gated(x @ w.mT, x @ v.mT), x, w, v),
    ):
        assert str(plan).count(DECODED) == 2 and "pointwise" not in str(plan)


def test_weights_of_different_forms_do_not_share_a_loop(target):
    x, w = grid(target, 3, 256), known(target, "int4", 64, (16, 256))
    for v in (
        grid(target, 16, 256),
        known(target, "e2m1", 64, (16, 256)),
        known(target, "int4", 128, (16, 256)),
        known(target, "int4", 64, (16, 256), zero_points=True),
    ):
        check(target, lambda x, w, v: (x @ w.mT + x @ v.mT).float(), x, w, v)


@pytest.mark.parametrize("m", [1, 6, 40])
def test_any_epilogue(target, m):
    def layer(x, w, bias):
        h = (F.linear(x, w, bias) / 64).float()
        return h.softmax(-1), F.gelu(h), h.argmax(-1), h.sum(0)

    check(
        target,
        layer,
        grid(target, m, 256),
        known(target, "int4", 128, (300, 256)),
        grid(target, 300),
        exact=False,
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_a_narrow_output_comes_with_its_largest_magnitude(target, dtype):
    def layer(x, w, scale):
        h = (x @ w.mT).float()
        return (h * scale).round().to(dtype), h.abs().amax()

    x, (w, plain) = grid(target, 20, 128), known(target, "int4", 32, (48, 128))
    narrow, top = target.jit(layer)(x, w, 0.5)
    h = x.cpu().double() @ plain.mT
    assert top.item() == h.abs().max() < 250
    assert torch.equal(narrow.cpu().float(), (h / 2).round().float().to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("strategy", ["auto", "naive"])
def test_it_acts_as_its_dtype(target, dtype, strategy):
    x, w = grid(target, 3, 130, dtype=dtype), known(target, "int4", 32, (9, 130), dtype)
    check(target, lambda x, w: x @ w.mT, x, w, strategy=strategy)
    assert fusemm.matmul(x, w[0].mT, **target.options).dtype == dtype


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 3, 1)])
def test_empty_and_single_extents(target, m, n, k):
    x, w = grid(target, m, k), grid(target, n, k).sign()
    for block in ("tensor", "row", 32):
        q = fusemm.quantize(w, "int2", block)
        check(target, lambda x, w: (x @ w.mT + 1, w), x, (q, w.cpu().double()))


@pytest.mark.parametrize("m", [1, 3, 40])
def test_nan_and_infinity_stay_in_their_rows_and_columns(target, m):
    x, w = torch.ones(m, 200, dtype=torch.float16), torch.ones(5, 200, dtype=torch.float16)
    x[-1, 199], w[2, 199] = inf, nan
    q = fusemm.quantize(w.to(target.device) * 7, "int4", 32)
    result = target.jit(linear)(x.to(target.device), q).cpu()
    torch.testing.assert_close(result, x.float() @ (7 * w.float()).mT, equal_nan=True)


def test_every_way_of_calling(target):
    x, (q, plain) = grid(target, 4, 64), known(target, "int4", 32, (8, 64))
    wanted = (x.cpu().double() @ plain.mT).half()
    function = target.jit(lambda x, w: x @ w.mT)
    parsed = fusemm.parse(function.text(x, q), **target.options)
    assert torch.equal(parsed(x=x, w=q).cpu(), wanted)
    assert torch.equal(fusemm.addmm(grid(target, 8) * 0, x, q.T, **target.options).cpu(), wanted)
    launch = function.prepare(x, q)
    x.neg_()
    assert torch.equal(launch().cpu(), -wanted)
    # One function takes tensors and every form in turn.
    for w in (
        plain.to(target.device).half(),
        fusemm.quantize(plain.to(target.device).half().mT, "e5m2", "row").mT,
    ):
        values = w if isinstance(w, torch.Tensor) else fusemm.dequantize(w)
        torch.testing.assert_close(
            function(x, w).float(), x.float() @ values.float().mT, rtol=2e-3, atol=2e-2
        )


def test_a_function_may_take_many_weights():
    weights = [known(HOST, "e2m1", 32, (2, 40), torch.float32) for _ in range(100)]
    check(HOST, lambda x, *ws: sum(x @ w for w in ws), HOST.grid(3, 2), *weights)


def test_the_cpu_makes_no_dequantized_copy():
    w = known(HOST, "int4", 128, (64, 512))
    one, many = (check(HOST, linear, grid(HOST, m, 512), w) for m in (1, 64))
    assert "codes multiplied as they lie" in str(one) and DECODED in str(many)
    assert (one.launches, one.workspace_bytes, many.launches) == (1, 0, 1)
    assert check(HOST, lambda x, w: x @ w, grid(HOST, 1, 64), w).launches == 1


@pytest.mark.parametrize("m", [1, 6])
@pytest.mark.parametrize(("kind", "block"), [("int4", 96), ("int4", 48), ("int8", 192), ("e2m1", "row")])
def test_the_cpu_takes_a_long_k_in_pieces(m, kind, block):
    check(HOST, linear, grid(HOST, m, 4500), known(HOST, kind, block, (19, 4500)))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("kind", ["int4", "int2", "e4m3"])
def test_cpu_blocks_may_cut_groups_and_runs(swap, kind):
    config = fusemm.Config(tile=(20, 40, 150), split_k=2, swap_operands=swap)
    check(
        HOST, linear, grid(HOST, 33, 700), known(HOST, kind, 48, (50, 700), zero_points=True), config=config
    )


@pytest.mark.parametrize("block", [32, "row"])
def test_gradients_pass_through_frozen_weights(target, block):
    x, (q, plain) = (
        grid(target, 5, 64, dtype=torch.float32),
        known(target, "int4", block, (24, 64), torch.float32),
    )
    target.jit(lambda x, w: (x @ w.mT).relu())(x.requires_grad_(), q).sum().backward()
    assert torch.equal(x.grad.cpu().double(), (x.detach().cpu().double() @ plain.mT > 0).double() @ plain)


@pytest.mark.parametrize(
    "rows",
    [lambda w: w[3:], lambda w: w.flip(0), lambda w: w.view(2, 128, -1).transpose(0, 1).flatten(0, 1)],
    ids=["sliced", "flipped", "interleaved"],
)
def test_packed_fp8_rows_keep_the_scales_of_their_blocks(gpu, rows):
    x, w = known(gpu, "e4m3", 128, (8, 256)), known(gpu, "e4m3", (32, 128), (256, 256), scale_dtype="bf16")
    config = fusemm.Config(pack_a=True, pack_b=True)
    assert str(check(gpu, lambda x, w: linear(x, rows(w)), x, w, config=config)).count(DECODED) == 2
