"""Gradients at ties, at bounds and under masks are those of the installed PyTorch."""

import itertools

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, listed

EDGES = [-6.0, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 1.0, 2.0, 3.0, 6.0, 6.0, 20.0]


def gradients(fn, *args):
    leaves = [arg.detach().requires_grad_() for arg in args]
    results = [result for result in listed(fn(*leaves)) if result.is_floating_point()]
    weights = [torch.arange(1, result.numel() + 1).view(result.shape).to(result) for result in results]
    return torch.autograd.grad(results, leaves, weights, allow_unused=True)


def assert_eager(target, fn, *args):
    """The printed program must mean the same."""
    args, fused = [arg.to(target.device) for arg in args], target.jit(fn)
    wanted = gradients(fn, *args)
    torch.testing.assert_close(gradients(fused, *args), wanted, equal_nan=True)
    parsed = fusemm.parse(fused.text(*args), **target.options)
    names = fn.__code__.co_varnames[: len(args)]
    by_name = gradients(lambda *leaves: parsed(**dict(zip(names, leaves, strict=True))), *args)
    torch.testing.assert_close(by_name, wanted, equal_nan=True)


OF_ONE = {
    "clamp": lambda h: (h.clamp(0, 6), h.clamp(-1.0, 0.5), h.clip(min=1), torch.clamp(h, max=0)),
    "clamp_min": lambda h: (h.clamp_min(0), h.clamp_max(1), (h * 1.0 + 0).clamp_(0, 1)),
    "crossed_bounds": lambda h: (h.clamp(1, 1), h.clamp(2, -1)),
    "constant_tensor": lambda h: (torch.maximum(h, torch.zeros_like(h)), h.minimum(h.new_ones(()))),
    "itself": lambda h: (torch.maximum(h, h), torch.min(h, h), h.clamp(h, h)),
    "hardtanh": lambda h: (F.hardtanh(h), F.hardtanh(h, 0.5, 2), F.relu6(h), h.relu()),
    "hardswish": lambda h: (F.hardswish(h), F.hardsigmoid(h)),
    "kinks": lambda h: (h.abs(), F.leaky_relu(h, 0.25), F.elu(h, 2.0), F.softplus(h, 1, 2), F.logsigmoid(h)),
    "max_dim": lambda h: (h.view(7, 2).max(-1).values, h.view(2, 7).min(1, keepdim=True).values, *h.max(0)),
    "all_equal": lambda h: ((h * 0).max(0).values, h.abs().view(2, 7).min(dim=1)[0]),
    "shared": lambda h: (h.abs().amin(), h[:-1].amax(0), h[:-1].max(), h.abs().min()),
    "powers": lambda h: (h**0, h**0.0, h**1, h**2, h**3, h**5, torch.pow(1, h), h.exp2()),
    "steps": lambda h: (h.floor(), h.ceil(), h.trunc(), h.round(), h.sign()),
    "masked_logs": lambda h: [torch.where(h > 0.5, log(h + 0.25), h) for log in (torch.log2, torch.log10)],
    "masked_abs": lambda h: torch.where(h > 0, (h + 0.25).log().abs(), h),
    "masked_clamp": lambda h: (h + 0.25).log().clamp(-1, 1).nan_to_num(),
    "nan_to_num": lambda h: (h + 0.25).log().nan_to_num(2.0),
    "empty": lambda h: (h[:0].sum(), h[:0] * 2, h[:0, None].mT @ h[:0, None]),
}


@pytest.mark.parametrize("name", OF_ONE)
def test_functions_of_one_tensor(target, name):
    assert_eager(target, OF_ONE[name], torch.tensor(EDGES))


OF_THREE = {
    "clamp": lambda a, b, c: a.clamp(b, c),
    "broadcast": lambda a, b, c: a[::9, None].clamp(b[:9:3], c[:3]),
    "one_bound": lambda a, b, c: (a.clamp(min=b), a.clamp_max(c)),
    "extremes": lambda a, b, c: torch.minimum(torch.maximum(a, b), c),
    "pow": lambda a, b, c: a**b + c,
}


@pytest.mark.parametrize("name", OF_THREE)
def test_every_order_of_three_tensors(target, name):
    assert_eager(target, OF_THREE[name], *torch.tensor(list(itertools.product([0.0, 1, 2], repeat=3))).T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "tail", [lambda h: h.clamp(0, 4), lambda h: h.max(-1).values, lambda h: h.amax(-1), lambda h: h**0]
)
def test_ties_among_products(target, tail, dtype):
    x, w = target.grid(4, 4, dtype=dtype), target.grid(4, 1, dtype=dtype).repeat(1, 2)
    assert_eager(target, lambda x, w: tail(x @ w), x, w)


def test_a_run_time_bound_is_a_number():
    def bounded(h, low):
        return h.clamp(low, 3.0)

    fused, h = fusemm.jit(bounded), torch.tensor(EDGES)
    torch.testing.assert_close(gradients(lambda h: fused(h, 0.5), h), gradients(lambda h: bounded(h, 0.5), h))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("clamp(x, 0, 1)", [0, 1, 1, 1, 0]),
        ('clamp(x, 0, 1, bounds="open")', [0, 0, 1, 0, 0]),
        ("minimum(maximum(x, 0.0), 1.0)", [0, 0, 1, 0, 0]),
        ("clamp(x, zeros_like(x), ones_like(x))", [0, 1, 1, 1, 0]),
        ('clamp(x, zeros_like(x), ones_like(x), bounds="open")', [0, 0.5, 1, 0.5, 0]),
        ('clamp_min(x, zeros_like(x), bounds="open")', [0, 0.5, 1, 1, 1]),
        ("clamp_max(x, ones_like(x))", [1, 1, 1, 1, 0]),
        ("with_gradient(round(x), x)", [1, 1, 1, 1, 1]),
    ],
)
def test_the_text_form_has_both_rules_for_bounds(text, wanted):
    x = torch.tensor([-1, 0, 0.5, 1, 2], requires_grad=True)
    assert torch.autograd.grad(fusemm.parse(text)(x=x).sum(), x)[0].tolist() == wanted


def test_only_what_was_used_has_a_gradient():
    def flat(a, b, c):
        return torch.addmm(c, a**0, a.detach(), beta=0)

    assert_eager(HOST, flat, torch.ones(2, 2), torch.ones(0), torch.ones(2))
