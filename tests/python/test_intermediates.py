"""rounds_intermediates: fewer bytes between steps, and no more error than eager code has."""

import fusemm
import pytest
import torch
import torch.nn.functional as F


def layer(x, up, down, gain):
    h = F.layer_norm(x + F.gelu(x @ up) @ down, gain.shape, gain)
    return h + F.silu(h @ up) @ down


def last_token(x, up, down, gain):
    return layer(x, up, down, gain)[:, -1]


def operands(dtype, rows=40, width=320, device="cpu"):
    up, down = torch.randn(2, width, width) * width**-0.5
    tensors = torch.randn(2, rows, width), up, down, 1 + torch.randn(width) / 8
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def with_gradients(fn, args):
    result = fn(*args)
    return result, *torch.autograd.grad(result.float().sin().sum(), args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fn", [layer, last_token])
def test_errors_are_no_larger_than_eager_s(target, fn, dtype):
    args = operands(dtype, device=target.device)
    wanted, eager = with_gradients(fn, [arg.double() for arg in args]), with_gradients(fn, args)
    got = with_gradients(target.jit(fn, rounds_intermediates=True), args)
    for ours, theirs, exact in zip(got, eager, wanted, strict=True):
        assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "softmax", [lambda h: h.softmax(-1), lambda h: h.exp() / h.exp().sum(-1, keepdim=True)]
)
def test_a_softmax_that_is_made_again_meets_its_saved_sums(target, softmax):
    def over_tokens(x, w):
        return softmax((x @ w).mT)

    args = [
        torch.randn(shape).to(target.device, torch.bfloat16).requires_grad_()
        for shape in [(33, 40), (40, 132)]
    ]
    upstream = torch.randn(132, 33).to(target.device, torch.bfloat16)
    wanted = torch.autograd.grad(over_tokens(*(arg.double() for arg in args)), args, upstream.double())
    got = torch.autograd.grad(target.jit(over_tokens, rounds_intermediates=True)(*args), args, upstream)
    for ours, exact in zip(got, wanted, strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


def test_the_workspace_is_smaller():
    args = operands(torch.bfloat16, 1024, 1024)
    with torch.no_grad():
        exact, rounded = (
            fusemm.jit(layer, platform="h100", rounds_intermediates=rounds).plan(*args).workspace_bytes
            for rounds in (False, True)
        )
    assert rounded < 0.8 * exact


def test_both_passes_leave_out_the_rows_that_are_not_used():
    plan = fusemm.jit(last_token, platform="h100", rounds_intermediates=True).plan(*operands(torch.bfloat16))
    assert "product 2 x 320 x 320" in str(plan) and "product 80 " not in f"{plan}{plan.backward}"


@pytest.mark.parametrize("fn", [F.linear, lambda x, w: F.linear(x, w).tanh()], ids=["given", "computed"])
def test_a_gradient_whose_rows_need_padding_is_copied_once(gpu, fn):
    x, w = (gpu.grid(*shape, dtype=torch.bfloat16, step=0.125) for shape in ((2, 256, 128), (1001, 128)))
    args, ours = [x.requires_grad_(), w.requires_grad_()], gpu.jit(fn, rounds_intermediates=True)
    torch.testing.assert_close(with_gradients(ours, args), with_gradients(fn, args), rtol=0.05, atol=0.2)
    backward = str(ours.plan(*args).backward)
    assert backward.count("kernel: pointwise") == 1
