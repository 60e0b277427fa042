"""Under batch_invariant, a row's results have the same bits in any batch."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm import Config
from harness import ERROR, HOST, Target, listed, needs_gpu, widen

ROWS = 150
# Each is a first row and a count. With an odd K, the first row also sets the alignment.
BATCHES = [(0, 1), (149, 1), (1, 2), (5, 3), (3, 7), (77, 16), (20, 33), (13, 130)]
TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """The model does not round as a GPU does."""
    return Target(request.param)


def normal(target, *shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, dtype=torch.float64) * scale).to(target.device, dtype)


def layer(target, k=523, n=301, dtype=torch.float32, rows=(ROWS,)):
    return normal(target, *rows, k, dtype=dtype), normal(target, n, k, dtype=dtype, scale=k**-0.5)


def wide(tensor):
    """A result of 16 bits would hide most differences."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def assert_same_bits(got, want):
    for a, b in zip(listed(got), listed(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert a.flatten().clone().view(torch.uint8).equal(b.flatten().clone().view(torch.uint8))


def check(target, fn, x, *others, batches=BATCHES, **options):
    """Gives the results for all the rows of `x`."""
    op = target.jit(fn, batch_invariant=True, **options)
    whole = listed(op(x, *others))
    for start, count in batches:
        rows = slice(start, start + count)
        assert_same_bits(op(x[rows], *others), [result[rows] for result in whole])
    return whole


def assert_close(results, wanted, dtype):
    for got, want in zip(results, listed(wanted), strict=True):
        want = widen(want)
        assert (widen(got) - want).abs().max() <= 8 * ERROR[dtype] * want.abs().max()


def swiglu(x, w):
    gate, value = (x @ w[:300].mT).chunk(2, dim=-1)
    return wide(F.silu(gate) * value)


def rotated(x, w):
    angle = wide(x @ w.mT)
    return angle.sin(), (angle / 2).cos()


PRODUCTS = {
    "plain": lambda x, w: wide(x @ w.mT),
    "narrow": lambda x, w: wide(x @ w[:3].mT),
    "vector": lambda x, w: wide(x @ w[0]),
    "from the left": lambda x, w: wide(w @ x.mT).mT,
    "gelu": lambda x, w: (F.gelu(x @ w.mT + w[:, 0]), wide(F.gelu(x @ w.mT, approximate="tanh"))),
    "swiglu": swiglu,
    "sine and cosine": rotated,
    "lora": lambda x, w: wide(x @ w.mT + 0.5 * (x @ w[:9].mT @ w[:, :9].mT)),
    "two layers": lambda x, w: wide(x + F.relu(x @ w.mT) @ w),
    "short softmax": lambda x, w: wide(x @ w[:77].mT).softmax(-1),
    "long softmax": lambda x, w: wide(x @ w.mT).softmax(-1),
    "logsumexp": lambda x, w: wide(x @ w.mT).logsumexp(-1),
    "logsumexp from the left": lambda x, w: wide(w @ x.mT).logsumexp(0),
    "sums of heads": lambda x, w: wide(x @ w[:300].mT).unflatten(-1, (3, 100)).square().sum(-1),
    "norm after": lambda x, w: F.layer_norm(wide(x @ w.mT), w.shape[:1]),
    "norm before": lambda x, w: wide(F.rms_norm(x, x.shape[-1:], w[0], eps=1e-5) @ w.mT),
}

ROW_FUNCTIONS = {
    "rms norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(-1),
    "reductions": lambda x: (x.sum(-1), x.logsumexp(-1), x.var(-1), x.amax(-1), x.argmax(-1)),
    "arithmetic": lambda x: x * x[:, :1] + x[:, 1:2] * 0.3,
    "functions": lambda x: (x.sin(), (x / 2).cos(), x.tanh(), x.erf(), x.erfc(), x.expm1(), x.abs().log()),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_epilogues(device, name, dtype):
    x, w = layer(device, dtype=dtype)
    assert_close(check(device, PRODUCTS[name], x, w), PRODUCTS[name](widen(x), widen(w)), dtype)


@pytest.mark.parametrize("dtype, columns", [*zip(TYPES, (4099, 256, 9001, 301), strict=True), (TYPES[2], 5)])
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_steps_without_a_product(device, name, dtype, columns):
    x = normal(device, ROWS, columns, dtype=dtype)
    results = check(device, lambda x: ROW_FUNCTIONS[name](wide(x)), x)
    assert_close(results, ROW_FUNCTIONS[name](widen(x)), dtype)


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
@pytest.mark.parametrize("columns", [40, 4500])
def test_rows_that_lie_side_by_side(device, name, columns):
    """Alone, such a row is reduced along another axis of its step."""
    x = normal(device, columns, ROWS).mT
    assert_close(check(device, ROW_FUNCTIONS[name], x), ROW_FUNCTIONS[name](widen(x)), x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_long_k(device, dtype):
    x, w = layer(device, k=16411, n=19, dtype=dtype)
    assert_close(check(device, PRODUCTS["plain"], x, w), widen(x) @ widen(w).mT, torch.float32)


def test_a_long_row_of_logits(device):
    x, w = layer(device, k=40, n=9001)
    assert_close(check(device, PRODUCTS["logsumexp"], x, w), (x @ w.mT).logsumexp(-1), x.dtype)


def test_every_count_of_rows(device):
    x, w = layer(device, dtype=torch.bfloat16)
    check(device, PRODUCTS["plain"], x, w, batches=[(count % 5, count) for count in range(1, 70)])


@pytest.mark.parametrize("name", ["plain", "narrow", "logsumexp"])
def test_operands_that_are_stored_transposed(device, name):
    x, w = layer(device)
    check(device, PRODUCTS[name], x, w.mT.contiguous().mT)
    check(device, PRODUCTS[name], x.mT.contiguous().mT, w)


@pytest.mark.parametrize("name", ["plain", "swiglu", "lora", "short softmax", "logsumexp", "norm before"])
def test_sequences_and_their_tokens(device, name):
    x, w = layer(device, dtype=torch.bfloat16, rows=(5, 70))
    (whole,) = check(device, PRODUCTS[name], x, w, batches=[(0, 1), (1, 3)])
    op = device.jit(PRODUCTS[name], batch_invariant=True)
    for part in (slice(None), slice(69, 70)), (slice(1, 3), slice(2, 68)), (2, slice(0, 9)), (4, 7):
        assert_same_bits(op(x[part], w), whole[part])


def test_pooling_over_the_tokens_of_a_sequence(device):
    def pooled(x, w):
        return (x @ w.mT).mean(1), x.sum(1), x.square().sum((1, 2))

    x, w = layer(device, k=70, n=45, rows=(9, 600))
    results = check(device, pooled, x, w, batches=[(0, 1), (2, 2), (1, 7)])
    assert_close(results, pooled(widen(x), widen(w)), x.dtype)


@pytest.mark.parametrize("kind, block", [("int4", 128), ("int8", "row"), ("e4m3", 128), ("e2m1", 32)])
def test_quantized_weights(device, kind, block):
    x, w = layer(device, k=640, dtype=torch.bfloat16)
    codes = fusemm.quantize(w, kind, block)
    results = check(device, PRODUCTS["plain"], x, codes)
    assert_close(results, widen(x) @ widen(fusemm.dequantize(codes)).mT, x.dtype)


def test_integer_products(device):
    x, w = (torch.randint(-128, 128, (rows, 1500), dtype=torch.int8) for rows in (ROWS, 70))
    (got,) = check(device, lambda x, w: x @ w.mT, x.to(device.device), w.to(device.device))
    assert got.cpu().equal(x.int() @ w.int().mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_token_is_the_same_in_any_group_of_its_expert(device, dtype):
    def experts(x, w, token, ends):
        h = wide(fusemm.grouped_mm(x[token], w.mT, ends))
        return F.gelu(h), h.sum(-1)

    x, w = normal(device, ROWS, 520, dtype=dtype), normal(device, 4, 296, 520, dtype=dtype)
    expert = torch.randint(4, (ROWS,), device=device.device)
    op = device.jit(experts, batch_invariant=True)

    def routed(rows):
        token, ends = expert[rows].argsort(), expert[rows].bincount(minlength=4).cumsum(0)
        return [result[token.argsort()] for result in op(x[rows], w, token, ends.int())]

    whole = routed(slice(None))
    for start, count in BATCHES:
        rows = slice(start, start + count)
        assert_same_bits(routed(rows), [result[rows] for result in whole])


@pytest.mark.parametrize("name", ["gelu", "swiglu", "lora", "long softmax", "norm before"])
def test_the_gradient_of_a_row(device, name):
    x, w = layer(device)
    op = device.jit(PRODUCTS[name], batch_invariant=True)
    upstream = torch.randn_like(listed(op(x, w))[0])

    def gradient(rows):
        part = x[rows].requires_grad_()
        return torch.autograd.grad(listed(op(part, w))[0], (part, w), upstream[rows])[0]

    w.requires_grad_()
    whole = gradient(slice(None))
    for start, count in BATCHES:
        assert_same_bits(gradient(slice(start, start + count)), whole[start : start + count])


@pytest.mark.parametrize("name", ["plain", "lora", "logsumexp"])
def test_tuning_changes_no_bit(device, name):
    x, w = layer(device, dtype=torch.bfloat16)
    untuned = device.jit(PRODUCTS[name], batch_invariant=True)(x, w)
    assert_same_bits(check(device, PRODUCTS[name], x, w, batches=[(5, 3)], strategy="autotune"), untuned)


def test_tuning_records_are_kept_apart(device):
    x, w = layer(device, k=96, n=40)
    before = fusemm.stats()["tunings"]
    for is_invariant in False, True, False, True:
        device.jit(PRODUCTS["plain"], strategy="autotune", batch_invariant=is_invariant)(x, w)
    assert fusemm.stats()["tunings"] == before + 2


@pytest.mark.parametrize("name", ["plain", "lora", "long softmax", "logsumexp from the left"])
def test_the_naive_strategy(device, name):
    x, w = layer(device, k=300, rows=(20,))
    results = check(device, PRODUCTS[name], x, w, batches=[(0, 1), (3, 7)], strategy="naive")
    assert_close(results, PRODUCTS[name](widen(x), widen(w)), x.dtype)


def test_matmul_and_compiled_graphs_take_the_option():
    x, w = layer(HOST)
    op = fusemm.jit(PRODUCTS["plain"], batch_invariant=True)
    want = op(x, w)[:1]
    assert not fusemm.matmul(x[:1], w.mT).equal(want)
    assert_same_bits(fusemm.matmul(x[:1], w.mT, batch_invariant=True), want)
    assert_same_bits(torch.compile(lambda x: op(x, w), backend="aot_eager", fullgraph=True)(x[:1]), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_packed_weights(dtype):
    x, w = layer(HOST, n=320, dtype=dtype)
    packed = check(HOST, PRODUCTS["plain"], x, fusemm.Packed(w))
    assert_same_bits(packed, fusemm.jit(PRODUCTS["plain"], batch_invariant=True)(x, w))


def test_each_instruction_set(simd_level):
    x, w = layer(HOST)
    for name in "plain", "narrow", "sine and cosine", "logsumexp from the left":
        check(HOST, PRODUCTS[name], x, w)


@pytest.mark.parametrize("name", ["narrow", "logsumexp", "logsumexp from the left", "norm before"])
def test_the_number_of_threads_changes_no_bit(name):
    x, w = layer(HOST, k=2100, n=1100, rows=(9,))
    usual, threads = fusemm.jit(PRODUCTS[name], batch_invariant=True)(x, w), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_same_bits(fusemm.jit(PRODUCTS[name], batch_invariant=True)(x, w), usual)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["plain", "lora", "long softmax"])
@pytest.mark.parametrize(
    "config",
    [Config(swap_operands=True), Config(swap_operands=False, pack_a=True), Config(tile=(7, 256, 512))],
)
def test_other_pinned_choices_change_no_bit(name, config):
    x, w = layer(HOST)
    pinned = fusemm.jit(PRODUCTS[name], batch_invariant=True, config=config)
    assert_same_bits(pinned(x, w), fusemm.jit(PRODUCTS[name], batch_invariant=True)(x, w))


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("plain", {"config": Config(split_k=2)}, "split_k=2 changes the order"),
        ("lora", {"config": Config(tile=(48, 64, 128))}, "tile's k is 128, but batch_invariant"),
        ("logsumexp", {"config": Config(tile=(48, 64, 256))}, "tile's n is 64, but batch_invariant"),
        ("plain", {"config": Config(pack_a=False, pack_b=False)}, "batch_invariant allows no other"),
        ("plain", {"platform": "ascend910b1"}, "cannot be batch_invariant"),
    ],
)
def test_what_would_break_it_is_refused(name, options, reason):
    with pytest.raises(fusemm.Unsupported, match=reason):
        fusemm.jit(PRODUCTS[name], batch_invariant=True, **options).plan(*layer(HOST))


def test_the_option_is_a_bool():
    with pytest.raises(fusemm.InvalidArgument, match="batch_invariant is 1, but it must be True or False"):
        fusemm.jit(torch.matmul, batch_invariant=1)


@pytest.mark.parametrize(
    "fn",
    [lambda x, a, b: torch.einsum("md,dk,kn->mn", x, a, b), lambda x, a, b: torch.cdist(x, b)],
    ids=["einsum", "cdist"],
)
def test_no_formula_is_chosen_by_the_number_of_rows(target, fn):
    x, a, b = (torch.randn(shape, device=target.device) for shape in [(200, 16), (16, 24), (24, 16)])
    fused = target.jit(fn, batch_invariant=True)
    assert torch.equal(fused(x[:2], a, b), fused(x, a, b)[:2])
