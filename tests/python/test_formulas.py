"""Functions that are built from primitives hold over their whole range, and so do their gradients."""

from math import inf, nan

import fusemm
import pytest
import torch
import torch.nn.functional as F

SIZES = [
    0,
    1e-30,
    1e-9,
    1e-4,
    0.1,
    0.41,
    0.42,
    0.5,
    0.9999,
    1,
    1.0001,
    2.4,
    2.5,
    9,
    40,
    89,
    710,
    1e5,
    1e12,
    1e30,
]
ULPS = 6


def points(dtype):
    sizes = torch.tensor([*SIZES, torch.finfo(dtype).max, inf], dtype=dtype)
    return torch.cat([sizes, -sizes, torch.tensor([nan], dtype=dtype)])


def assert_within_ulps(got, want, ulps=ULPS):
    """To a relative error, however small the value: a form that cancels fails this in its tail."""
    info = torch.finfo(got.dtype)
    torch.testing.assert_close(got, want.to(got.dtype), rtol=ulps * info.eps, atol=info.tiny, equal_nan=True)


def gradients(fn, *args):
    leaves = [arg.clone().requires_grad_() for arg in args]
    return torch.autograd.grad(fn(*leaves).sum(), leaves)


CURVES = {
    **{name: getattr(torch, name) for name in "tan asin acos atan sinh cosh asinh acosh atanh".split()},  # noqa: SIM905
    **{name: getattr(F, name) for name in ("selu", "celu", "softshrink", "hardshrink")},
    "threshold": lambda x: F.threshold(x, 0.5, -3.0),
    "nan_to_num": lambda x: x.nan_to_num(1.0, 2.0, 3.0),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CURVES)
def test_a_function_holds_over_its_whole_range(name, dtype):
    x = torch.cat([points(dtype), torch.linspace(-3, 3, 1001).to(dtype)])
    got = fusemm.jit(CURVES[name])(x)
    # One at a time, since PyTorch's vector code for sinh and cosh overflows early.
    want = torch.stack([CURVES[name](point) for point in x.double()])
    assert_within_ulps(got, want, ULPS if dtype.itemsize > 2 else 1)
    if name in ("tan", "asin", "atan", "asinh", "sinh", "atanh"):
        assert torch.equal(got[x == 0].signbit(), x[x == 0].signbit())


@pytest.mark.parametrize("name", CURVES)
def test_its_gradient_holds_too(name):
    x = points(torch.float32)
    # Near 1, PyTorch's slopes of the inverse functions cancel. Far out, some have NaN for a limit.
    x = x[(x.abs() < 1e18) & ((x.abs() == 1) | ((x.abs() - 1).abs() > 0.01))]
    x = x[~CURVES[name](x).isnan() & (x.abs() != 89)]  # There exp overflows, and cosh just does not.
    (got,) = gradients(fusemm.jit(CURVES[name]), x)
    assert_within_ulps(got, gradients(CURVES[name], x.double())[0], 4 * ULPS)


PAIRS = {"atan2": torch.atan2, "hypot": torch.hypot, "logaddexp": torch.logaddexp, "xlogy": torch.xlogy}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", [*PAIRS, "fmax"])
def test_a_function_of_two_holds_for_every_pair(name, dtype):
    fn, a, b = getattr(torch, name), points(dtype)[:, None], points(dtype)
    got, want = fusemm.jit(fn)(a, b), fn(a.double(), b.double())
    assert_within_ulps(got, want, 30 if name == "logaddexp" else ULPS)
    assert name != "atan2" or torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


@pytest.mark.parametrize("name", PAIRS)
def test_gradients_of_two_at_zeros_and_ties(name):
    values = torch.tensor([0, 1e-9, -0.5, 0.5, 3, -40, 1e12])
    a, b = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    wanted = gradients(PAIRS[name], a.double(), b.double())
    for got, want in zip(gradients(fusemm.jit(PAIRS[name]), a, b), wanted, strict=True):
        assert_within_ulps(got, want, 4 * ULPS)


@pytest.mark.parametrize("fn", [torch.atan, torch.asinh, torch.sinh, torch.cosh])
def test_gradients_far_out(fn):
    x = torch.tensor([-inf, -1e30, -300, 300, 1e30, inf])
    torch.testing.assert_close(gradients(fusemm.jit(fn), x), gradients(fn, x))


def test_gradients_of_two_far_out():
    near, far = torch.tensor([1.0, -2.0]), torch.tensor([inf, -inf])
    assert not gradients(fusemm.jit(torch.atan2), far, near)[0].any()
    assert not gradients(fusemm.jit(torch.atan2), near, far)[1].any()
    far = torch.tensor([3e38, -3e38])
    found = gradients(fusemm.jit(lambda a, b: 8 * torch.hypot(a, b)), near, far)
    torch.testing.assert_close(found, (8 * near / 3e38, 8 * far.sign()))


ODD_CASES = {
    "a wider target of rank 0": lambda x, s: [
        loss(x.bfloat16(), s) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss)
    ],
    "a wider addend of rank 0": lambda x, s: [torch.addr(s, x[0].bfloat16(), x[1].bfloat16())],
    "no truths": lambda x, s: [x[:, :0].any(1), x[:, :0].all(1), x[:0].all(1), x[:0].any(), x[:0].all()],
    "a count of differences": lambda x, s: [torch.cdist(x.sqrt(), x[1:].abs().sqrt(), p=0)],
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", ODD_CASES)
def test_rank_0_emptiness_and_nan(name):
    args = torch.tensor([[-1, 1, 2], [0.25, 1, 4], [0.25, 3, 0]]), torch.tensor(0.5)
    torch.testing.assert_close(fusemm.jit(ODD_CASES[name])(*args), ODD_CASES[name](*args), equal_nan=True)


@pytest.mark.parametrize("fn", [torch.atan, torch.asin, lambda x: torch.atan2(x, 1 - 3 * x), torch.cosh])
def test_higher_derivatives(fn):
    def derivatives(function):
        x = torch.tensor([-0.9, 0, 0.3, 0.6], dtype=torch.float64, requires_grad=True)
        found = [function(x)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
        return found

    torch.testing.assert_close(derivatives(fusemm.jit(fn)), derivatives(fn))


def test_lerp_reaches_both_ends_exactly():
    start, end = torch.tensor([1e8, 0.1]), torch.tensor([0.1, 1e8])
    lerp = fusemm.jit(torch.lerp)
    assert torch.equal(lerp(start, end, 0.0), start)
    assert torch.equal(lerp(start, end, 1.0), end)


@pytest.mark.parametrize("label", [0, 0.25, 1])
def test_the_sigmoid_loss_keeps_its_tails(label):
    x = torch.tensor([-1e30, -80, -20, -1, 0, 1, 20, 80, 1e30])
    loss = fusemm.jit(lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"))
    wide = x.double()
    assert_within_ulps(
        loss(x, torch.full_like(x, label)), -label * F.logsigmoid(wide) - (1 - label) * F.logsigmoid(-wide)
    )
    (got,) = gradients(lambda x: loss(x, torch.full_like(x, label)), x)
    assert_within_ulps(got, (1 - label) * wide.sigmoid() - label * (-wide).sigmoid())


EDGES = {
    "bce": lambda x, y: F.binary_cross_entropy(x, y.detach(), reduction="none") + 0 * y,
    "kl_div": lambda x, y: F.kl_div(x, y, reduction="none"),
    "l1": lambda x, y: F.l1_loss(x, y),
    "huber": lambda x, y: F.huber_loss(x, y, delta=0.5),
    "endless huber": lambda x, y: F.huber_loss(x, y, delta=inf),
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
    "logit": lambda x, y: torch.logit(x) + torch.logit(y, 0.25),
    "prod": lambda x, y: x.prod(0) + y.prod(0) + x[1:].prod(),
    "aminmax": lambda x, y: sum(x.aminmax(dim=0)) + sum(y.aminmax()),
    "prelu": lambda x, y: F.prelu(x - 0.5, y[0]),
    "cosine": lambda x, y: F.cosine_similarity(x, y, eps=0.1),
    "normalize": lambda x, y: F.normalize(x, eps=0.1) * F.normalize(y, dim=None),
    **{f"norm {p}": lambda x, y, p=p: x.norm(p, 1) + y.norm(p, 1) for p in (0.5, 1, 2, 3, -1, inf, -inf)},
    **{f"cdist {p}": lambda x, y, p=p: torch.cdist(x, y.mT, p) for p in (0.5, 1, 2, 3, inf)},
}


@pytest.mark.parametrize("name", EDGES)
def test_values_and_gradients_at_zeros_ties_and_bounds(name):
    x, y = (grid.contiguous() for grid in torch.meshgrid(*[torch.tensor([0, 0.5, 1])] * 2, indexing="ij"))
    fn, fused = EDGES[name], fusemm.jit(EDGES[name])
    torch.testing.assert_close(fused(x, y), fn(x, y), equal_nan=True)
    if name == "aminmax":  # PyTorch 2.11 has no derivative of it.
        fn = lambda x, y: x.amin(0) + x.amax(0) + y.amin() + y.amax()  # noqa: E731
    torch.testing.assert_close(gradients(fused, x, y), gradients(fn, x, y), equal_nan=True)


def test_a_norm_in_f16_does_not_overflow_on_the_way():
    x = torch.full((2, 64), 3e4, dtype=torch.float16)
    unit, cosine = fusemm.jit(lambda x: (F.normalize(x), F.cosine_similarity(x, -x)))(x)
    assert (unit == 0.125).all()
    assert (cosine == -1).all()


def test_a_long_product_of_elements():
    x = 1 + 1e-3 * torch.randn(3, 50_001, dtype=torch.float64)
    torch.testing.assert_close(fusemm.jit(lambda x: x.prod(1))(x), x.prod(1))


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.float16])
@pytest.mark.parametrize("ends", [(5.0,), (-1, 1, 0.1), (0.0, 64, 2), (3.5, 0, -0.25), (0, 1e9, 1e8)])
def test_arange_of_floats(ends, dtype):
    got = fusemm.jit(lambda anchor, *ends: torch.arange(*ends, dtype=dtype))(torch.ones(()), *ends)
    want = torch.arange(*ends, dtype=torch.float64).to(dtype or torch.float32)
    torch.testing.assert_close(got, want, rtol=torch.finfo(want.dtype).eps, atol=1e-15)
