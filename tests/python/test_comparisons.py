"""A function does not contradict its own results, although it holds 16-bit values unrounded."""

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, Target, needs_gpu
from rewriting import rewritten
from torch.utils.checkpoint import checkpoint

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["jit", "back end"])
def wrap(request, target):
    torch.compiler.reset()
    return target.jit if request.param == "jit" else lambda fn: rewritten(fn, [], target.options)


def normal(target, dtype, *shapes):
    return [torch.randn(shape).to(target.device, dtype) for shape in shapes]


NORMS = {
    "normalize": F.normalize,
    "layer_norm": lambda h: F.layer_norm(h, h.shape[-1:]),
    "softmax": lambda h: (h / 4).softmax(-1),
    "log_softmax": lambda h: h.log_softmax(-1),
}
BEST = {
    "topk": lambda h: h.topk(2)[0][:, :1],
    "gather": lambda h: h.gather(1, h.argmax(1, True)),
    "amax": lambda h: h.amax(1, True),
    "amax through a product": lambda h: h.amax(1, True).double() @ h.new_ones(1, 1).double(),
}


@pytest.mark.parametrize("columns", [40, 300])
@pytest.mark.parametrize("best", BEST)
@pytest.mark.parametrize("norm", NORMS)
def test_the_best_of_a_normalised_row_is_in_that_row(target, norm, best, columns):
    def count(x, w):
        h = NORMS[norm](x @ w)
        return (h == BEST[best](h)).sum(1)

    assert target.jit(count)(*normal(target, torch.float32, (40, 8), (8, columns))).tolist() == [1] * 40


def near_overflow(target):
    """Operands whose products lie on both sides of 65,520, from which f16 rounds to infinity."""
    x = torch.tensor([[65504, 0], [65504, 15], [65504, 16], [65504, 60000], [1, 2], [torch.nan, 0]])
    return [t.to(target.device, torch.float16) for t in (x, torch.tensor([[1, -1], [1, -1]]))]


GUARDS = {
    "nan_to_num": lambda h: (h.nan_to_num(), torch.nan_to_num(h, 1.0, 2.0, -3.0)),
    "where": lambda h: torch.where(h.isfinite(), h, 0),
    "any": lambda h: (h, h.isinf().any(-1), h.isfinite().all(-1)),
    "signs": lambda h: (h.isposinf(), h.isneginf(), h == torch.inf, h > -torch.inf, h.abs() < float("inf")),
    "of_a_maximum": lambda h: h.abs().amax(-1).isinf(),
    "of_a_piece": lambda h: h.mT[0].isinf(),
    "widened_result": lambda h: (h, h.float().isinf()),
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_test_for_infinity_sees_the_range_of_the_type(target, wrap, name):
    def guarded(x, w):
        return GUARDS[name](x @ w)

    args = near_overflow(target)
    product = (args[0].float() @ args[1].float()).half()
    torch.testing.assert_close(wrap(guarded)(*args), GUARDS[name](product), rtol=0, atol=0, equal_nan=True)


def test_numpy_s_guards_see_the_range_too():
    def guarded(x):
        h = x * 2
        return np.nan_to_num(h), np.isinf(h), np.isneginf(h), np.where(np.isfinite(h), h, 0)

    x = np.array([1, 40000, -40000, np.nan], np.float16)
    with np.errstate(over="ignore"):
        np.testing.assert_equal(fusemm.jit(guarded)(x), guarded(x))


def test_a_guard_against_zero_sees_an_underflow(target):
    def guarded(x):
        h = x * x
        return h, torch.where(h == 0, 1, h), h.trunc(), (-h).trunc(), x.var(), x.std()

    x = torch.tensor([1e-4, 1.5e-4], dtype=torch.float16, device=target.device)
    torch.testing.assert_close(target.jit(guarded)(x), guarded(x), rtol=0, atol=1e-7)


def test_a_widened_sum_is_not_rounded(target):
    found = target.jit(lambda x, w: (x @ w).float().isinf())(*near_overflow(target))
    assert not found.any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", [24, 700])
def test_a_maximum_finds_its_element(target, wrap, dtype, width):
    def marked(x, w):
        h = x @ w
        return h == h.amax(-1, keepdim=True)

    def returned(x, w):
        h = x @ w
        return h, h == h.amax(-1, keepdim=True), h <= h.amin(0)

    args = normal(target, dtype, (9, 16), (16, width))
    assert wrap(marked)(*args).any(-1).all()
    h, is_top, is_bottom = wrap(returned)(*args)
    assert torch.equal(is_top, h == h.amax(-1, keepdim=True))
    assert torch.equal(is_bottom, h <= h.amin(0))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_product_equals_its_stored_self(target, wrap, dtype):
    x, w = (target.grid(*shape, dtype=dtype, step=1) for shape in ((9, 16), (16, 24)))
    stored = ((x.float() @ w.float()) * 0.3).to(dtype)
    assert wrap(lambda x, w, stored: (x @ w) * 0.3 == stored)(x, w, stored).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bound", [1.0, -1.0, 1.001, 0.0])
def test_a_mask_agrees_with_the_value_beside_it(target, dtype, bound):
    def masks(h):
        return h < bound, h <= bound, h > bound, h >= bound, h == bound, h != bound

    def beside(x, nudge):
        h = x + nudge * 2**-13
        return h, *masks(h)

    nudge = torch.arange(-80, 81).to(target.device, dtype)
    h, *found = target.jit(beside)(torch.full_like(nudge, bound), nudge)
    torch.testing.assert_close(found, list(masks(h)))


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 11), (torch.float64, 23)])
def test_a_power_of_ten_has_a_whole_logarithm(target, dtype, count):
    powers = torch.tensor([float(10**n) for n in range(count)], dtype=dtype, device=target.device)
    assert target.jit(torch.log10)(powers).tolist() == list(range(count))


SEARCHES = {
    "amax": lambda h: h.amax(-1),
    "amin_of_gelu": lambda h: F.gelu(h).amin(-1),
    "whole": lambda h: (h * 0.3).tanh().max(),
    "widened": lambda h: F.silu(h).float().amax(0),
    "norm": lambda h: torch.linalg.vector_norm(F.gelu(h), torch.inf, -1),
    "by_hand": lambda h: torch.where((y := F.gelu(h)) == y.amax(-1, keepdim=True), h, 0),
    "checkpoint": lambda h: checkpoint(lambda h: F.gelu(h).amax(-1), h, use_reentrant=False),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", SEARCHES)
def test_the_back_end_s_gradient_finds_the_maximum(target, name, dtype):
    def searched(x, w):
        return SEARCHES[name](x @ w)

    # Each product is exact, and no two of a row or a column are near each other.
    values = (torch.arange(9)[:, None] * 2 + torch.arange(16) * 5) % 17 / 4 + 0.25
    values[0, 0] = 4.5
    x = values.to(target.device, dtype).requires_grad_()
    w = torch.eye(16, dtype=dtype, device=target.device)
    torch.compiler.reset()
    compiled = rewritten(searched, [], target.options)
    got, want = (torch.autograd.grad(fn(x, w).sum(), x)[0] for fn in (compiled, searched))
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.01)


@pytest.mark.parametrize("target", [HOST, pytest.param(Target("cuda"), marks=needs_gpu)], ids=["cpu", "cuda"])
def test_inductor_s_kernels_compare_as_ours_do(target):
    def searched(x, w):
        h = x @ w
        return F.gelu(h).amax(-1) + (h.cumsum(-1) * 3).amin(-1), (h.cumsum(-1) * 60000).isinf().any()

    x, w = normal(target, torch.float16, (9, 16), (16, 24))
    torch.compiler.reset()
    found, overflows = torch.compile(searched, backend="fusemm", options=target.options)(
        x.requires_grad_(), w
    )
    assert overflows
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()
