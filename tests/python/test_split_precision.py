"""precision="split". Products this small are split only if a main loop on tensor cores is pinned."""

from math import inf, nan

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, assert_matches, listed

M, N, K = 40, 72, 136
SPLIT = {"precision": "split", "config": fusemm.Config(mainloop="wgmma")}


def product(x, w):
    return x @ w.mT


def normal(gpu, *shape):
    return torch.randn(shape).to(gpu.device)


def split_products(plan):
    return str(plan).count("a split product")


def same_bits(a, b):
    return torch.equal(a.nan_to_num(1.5, inf, -inf), b.nan_to_num(1.5, inf, -inf))


def error_in_roundings(result, x, w):
    x, w = x.double(), w.double()
    return ((result - product(x, w)).abs() / product(x.abs(), w.abs())).nan_to_num(0, inf).max() * 2**24


def check_split(gpu, fn, *args, products=1, **options):
    """The parts' product must have run, which shows in the last bits."""
    results = gpu.check(fn, *args, **SPLIT, **options)
    assert split_products(gpu.jit(fn, **SPLIT, **options).plan(*args)) == products
    assert not all(map(same_bits, results, listed(gpu.jit(fn, **options)(*args))))
    return results


def with_first(x, *values):
    x = x.clone()
    x[3, : len(values)] = torch.tensor(values)
    return x


def worst_parts(x):
    """The low part is as large as can be, and loses its last bit."""
    return (1 + 2**-11 - 3 * 2**-23) * 2 ** x.round()


SUITED = {
    "normal": lambda x, w: (x, w),
    "positive": lambda x, w: (x.abs(), w.abs()),
    "worst parts": lambda x, w: (worst_parts(x), worst_parts(w)),
    "rows of any scale": lambda x, w: (x * torch.logspace(-28, 16, M, device=x.device)[:, None], w * 1e12),
    "just under a power of two": lambda x, w: (with_first(x, 8 - 2**-21), with_first(w, -8.0)),
    "outliers": lambda x, w: (with_first(x, 1000), with_first(w, 0, 100)),
    "faint elements": lambda x, w: (with_first(x, 1e-45, 1e-30, 1e-9), with_first(w, 1e-12)),
    "zeros": lambda x, w: (with_first(x.relu(), *[0] * K), w),
}


@pytest.mark.parametrize("name", SUITED)
def test_parts_are_as_exact_as_f32(gpu, name):
    x, w = SUITED[name](normal(gpu, M, K), normal(gpu, N, K))
    result = gpu.jit(product, **SPLIT)(x, w)
    assert not same_bits(result, gpu.jit(product)(x, w))
    assert error_in_roundings(result, x, w) < 24


@pytest.mark.parametrize(("mainloop", "scale"), [("wgmma", 1e15), ("mma", 1e-15)])
def test_long_sums_do_not_drift(gpu, mainloop, scale):
    """Tensor cores truncate, which positive terms show."""
    x, w = normal(gpu, 8, 8200).abs() * scale, normal(gpu, 16, 8200).abs() * scale
    config = fusemm.Config(mainloop=mainloop, split_k=1, stream_k=False)
    result = gpu.jit(product, precision="split", config=config)(x, w)
    assert not same_bits(result, gpu.jit(product)(x, w))
    assert error_in_roundings(result, x, w) < 32


UNSUITED = {
    "infinities": lambda x, w: (with_first(x, inf), with_first(w, 0)),
    "nan": lambda x, w: (with_first(x, nan), w),
    "infinity times zeros": lambda x, w: (with_first(x, -inf), w * 0),
    "the largest numbers": lambda x, w: (with_first(x, *[3.4e38] * K), w * 1e-3),
    "terms that overflow": lambda x, w: (x * 1e19, w * 1e19),
    "subnormals": lambda x, w: (x * 1e-42, w * 1e15),
    "a row of all magnitudes": lambda x, w: (with_first(x * 1e-20, 1e10), with_first(w, 0)),
    "faint terms alone": lambda x, w: (
        with_first(x, *[1.1e-12] * (K // 2)),
        with_first(w * 0, *[1] * (K // 2)),
    ),
    "identity": lambda x, w: (x, torch.eye(N, K, device=x.device)),
}


@pytest.mark.parametrize("name", UNSUITED)
def test_other_operands_get_the_strict_product(gpu, name):
    x, w = UNSUITED[name](normal(gpu, M, K), normal(gpu, N, K))
    for operands in (x, w), (w, x), (x.T.contiguous().T, w.T.contiguous().T):
        assert same_bits(gpu.jit(product, **SPLIT)(*operands), gpu.jit(product)(*operands))


def test_each_call_checks_its_operands(gpu):
    x, w, out = normal(gpu, M, K), normal(gpu, N, K), normal(gpu, M, N)
    launch = gpu.jit(product, **SPLIT).prepare(x, w, out=out)
    for first in 1, inf, 2:
        x[0, 0] = first
        launch()
        assert_matches(out, product(x.double(), w.double()).cpu(), exact=False)


FUNCTIONS = {
    "transposes": (lambda x, w: (x.mT @ w).mT, [(K, M), (K, N)]),
    "slices": (lambda x, w: x[1:, 3::2] @ w[:, 5 : 5 + K].flip(0).mT, [(M, 2 * K + 3), (N, K + 9)]),
    "broadcast batches": (torch.matmul, [(2, 1, M, K), (3, K, N)]),
    "two axes of K": (lambda x, w: torch.einsum("amb,nba->mn", x, w), [(8, M, 17), (N, 17, 8)]),
    "a vector": (torch.matmul, [(K,), (K, N)]),
    "panels": (lambda x, w, v: F.silu(x @ w) * (x @ v * 1e-9), [(M, K), (K, N), (K, N)]),
    "reductions": (lambda x, w: ((h := x @ w).amax(0), h.argmax(1), h.topk(3).values), [(M, K), (K, N)]),
    "a short row": (lambda x, w, b: F.layer_norm(x @ w + b, (N,)), [(M, K), (K, N), (N,)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_layouts_and_epilogues(gpu, name):
    fn, shapes = FUNCTIONS[name]
    check_split(gpu, fn, *(normal(gpu, *shape) for shape in shapes))


def test_one_bad_panel_is_enough(gpu):
    fn = FUNCTIONS["panels"][0]
    x, w, v = normal(gpu, M, K), normal(gpu, K, N), with_first(normal(gpu, K, N), inf)
    assert same_bits(gpu.jit(fn, **SPLIT)(x, w, v), gpu.jit(fn)(x, w, v))


SEVERAL = {
    "a sum": lambda x, w, v: x @ w + 2 * (x.sin() @ v),
    "siblings": lambda x, w, v: (x @ w, x @ v[:, :24]),
    "a moved norm": lambda x, w, v: F.rms_norm(x @ w, (N,)) @ v.mT,
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_products(gpu, name):
    check_split(gpu, SEVERAL[name], normal(gpu, M, K), normal(gpu, K, N), normal(gpu, K, N), products=2)


@pytest.mark.parametrize("first", [1, inf])
def test_an_update_is_made_once(gpu, first):
    c, x, w = normal(gpu, M, N), with_first(normal(gpu, M, K), first), normal(gpu, K, N)
    want = c.double() + x.double() @ w.double()
    gpu.jit(lambda c, x, w: c.add_(x @ w), **SPLIT)(c, x, w)
    assert_matches(c, want.cpu(), exact=False)


@pytest.mark.parametrize("rows", [64, 192])
def test_gradients(gpu, rows):
    """With more rows than a chunk has, too."""

    def loss(x, w):
        return product(x, w).logsumexp(-1).sum()

    args = [(normal(gpu, *shape) / 4).requires_grad_() for shape in ((rows, 64), (328, 64))]
    wide = [arg.detach().cpu().double().requires_grad_() for arg in args]
    split, strict = (
        torch.autograd.grad(gpu.jit(loss, chunk_rows=64, **options)(*args), args) for options in (SPLIT, {})
    )
    for got, other, want in zip(split, strict, torch.autograd.grad(loss(*wide), wide), strict=True):
        assert_matches(got, want, exact=False)
        assert not same_bits(got, other)


@pytest.mark.parametrize(
    ("rows", "options", "count"),
    [
        (4096, {}, 1),
        (4096, {"platform": "a100"}, 1),
        (16, {}, 0),
        (4096, {"batch_invariant": True}, 0),
        (4096, {"strategy": "naive"}, 0),
        (4096, {"config": fusemm.Config(mainloop="simt")}, 0),
        (4096, {"precision": "strict"}, 0),
    ],
)
def test_the_planner_splits_what_gains(rows, options, count):
    def adapted(x, w, a, b):
        return product(x, w) + x @ a @ b

    args = [np.empty(shape, np.float32) for shape in ((rows, 4096), (4096, 4096), (4096, 16), (16, 4096))]
    op = fusemm.jit(adapted, **{"platform": "h100", "precision": "split"} | options)
    assert split_products(op.plan(*args)) == count


def test_the_cpu_stays_strict():
    x, w = torch.randn(M, K), torch.randn(N, K)
    assert same_bits(HOST.jit(product, precision="split")(x, w), HOST.jit(product)(x, w))
