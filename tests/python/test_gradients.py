"""Autograd and autocast for jit functions."""

import gc
import weakref

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm import Unsupported
from fusemm._pytorch.capture.symbolic import autocast_as
from harness import HOST, listed
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]


def gradients(fn, args):
    results = [result for result in listed(fn(*args)) if result.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randint(-4, 5, result.shape, generator=generator).to(result) for result in results]
    return torch.autograd.grad(results, args, weights, allow_unused=True)


def saved_by(fn, *args):
    """The type and shape of each tensor that is kept and is neither an argument nor a result."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        known = {tensor.data_ptr() for tensor in (*args, *listed(fusemm.jit(fn)(*args)))}
    return sorted((t.element_size(), *t.shape) for t in saved if t.data_ptr() not in known)


SMOOTH = "neg abs exp expm1 tanh sigmoid erf erfc sin cos square floor round sign"
POSITIVE = "sqrt rsqrt log log1p reciprocal"
ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish softplus logsigmoid hardswish hardtanh"

# Each takes a product h of shape [4, 6] and a vector v of 6.
EPILOGUES = {
    **{name: lambda h, v, name=name: getattr(torch, name)(h) * v + h * h for name in SMOOTH.split()},
    **{name: lambda h, v, name=name: getattr(torch, name)(h * h + 1) for name in POSITIVE.split()},
    **{name: lambda h, v, name=name: getattr(F, name)(3 * h + v) for name in ACTIVATIONS.split()},
    **{
        name: lambda h, v, name=name: [getattr(h * v, name)(axes) for axes in (0, 1, (0, 1))]
        for name in ("sum", "mean", "amax", "amin", "logsumexp", "var", "std")
    },
    "arithmetic": lambda h, v: (h - v, v / (h * h + 1), h * h, 2 - h / 3),
    "pow": lambda h, v: ((h * h + 1) ** v, 2.0**h, h**3, (h * h + 1) ** 1.7),
    "extremes": lambda h, v: (torch.maximum(h, v), torch.minimum(h, v), h.clamp(-0.1, 0.3)),
    "where": lambda h, v: (torch.where(h > v, h, v * v), h.tril(), torch.where(h == h.amax(), v, h)),
    "gelu_tanh": lambda h, v: F.gelu(h + v, approximate="tanh"),
    "softmax": lambda h, v: (h.softmax(-1) * v, h.log_softmax(0)),
    "norms": lambda h, v: (F.layer_norm(h, (6,), v, v), F.rms_norm(h, (6,), v, 1e-3)),
    "positions": lambda h, v: (h + v).max(0).values * h.argmax(0) * (h > 0),
    "views": lambda h, v: ((h + v).reshape(2, 2, 3, 2).permute(2, 0, 3, 1), h[:, None].expand(4, 3, 6)),
    "slices": lambda h, v: (h[1:3, 1::2], h[:, 2::3], h[1::2, :5:4], h[2], h.flip(1), v[3:]),
    "gated": lambda h, v: F.silu(h[:, :3] + v[3:]) * h[:, 3:] + h[:, ::2] * h[:, 1::2],
    "pieces": lambda h, v: (*h.split([1, 2, 3], 1), torch.cat((h, v[None], -h)), torch.stack((v, h[0]), 1)),
    "chain": lambda h, v: torch.tanh(h) @ h.mT @ (h * v) @ v,
    "itself": lambda h, v: (h, h, v),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_first_and_second_derivatives_match_finite_differences(name):
    def layer(x, w, v):
        return EPILOGUES[name](x @ w.mT, v)

    args, fused = leaves((4, 3), (6, 3), (6,)), fusemm.jit(layer)
    assert torch.autograd.gradcheck(fused, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *args: tuple(listed(fused(*args))), args, fast_mode=True)
    torch.testing.assert_close(gradients(fused, args), gradients(layer, args))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
        ((4,), (2, 4, 5)),
        ((3, 4), (4,)),
        ((4,), (4,)),
        ((0, 4), (4, 5)),
        ((3, 0), (0, 5)),
    ],
)
def test_products_of_every_form(target, shapes):
    args = [target.grid(*shape).requires_grad_() for shape in shapes]
    torch.testing.assert_close(
        gradients(target.jit(torch.matmul), args), gradients(torch.matmul, args), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["gelu", "relu", "gated", "logsumexp", "amax", "softmax", "norms"])
def test_bf16_gradients_are_as_close_as_eager_ones(target, name):
    def layer(x, w, v):
        return EPILOGUES[name](x @ w.mT, v)

    args = leaves((40, 32), (6, 32), (6,), dtype=torch.bfloat16, device=target.device)
    exact = gradients(layer, [arg.detach().double().requires_grad_() for arg in args])
    for got, eager, want in zip(
        gradients(target.jit(layer), args), gradients(layer, args), exact, strict=True
    ):
        assert got.dtype == torch.bfloat16
        assert (got - want).norm() <= 1.5 * (eager - want).norm() + 2**-8 * want.norm()


@pytest.mark.parametrize("width", [2, 16])
def test_large_logits_meet_their_own_logsumexp(width):
    x, w = (100 * leaf.detach() for leaf in leaves((8, 4), (width, 4), dtype=torch.bfloat16))
    shift = torch.zeros(8, 1, requires_grad=True)
    fusemm.jit(lambda x, w, shift: (x @ w.mT + shift).logsumexp(-1))(x, w, shift).sum().backward()
    torch.testing.assert_close(shift.grad, torch.ones(8, 1), rtol=2e-3, atol=0)


@pytest.mark.parametrize("name", [*ACTIVATIONS.split(), "abs", "sign", "std"])
def test_gradients_at_zero_and_far_from_it_are_eager_ones(name):
    function = getattr(F, name, None) or getattr(torch, name)
    x = torch.tensor([0.0, 0.0] if name == "std" else [0.0, -200.0, 200.0], requires_grad=True)
    torch.testing.assert_close(gradients(fusemm.jit(lambda x: function(x)), [x]), gradients(function, [x]))


def test_ties_share_the_gradient():
    def extremes(a, b):
        return a.amax(), torch.maximum(a, b)

    args = [torch.tensor(values, requires_grad=True) for values in ([1.0, 2.0, 2.0], [1.0, 0.0, 3.0])]
    torch.testing.assert_close(gradients(fusemm.jit(extremes), args), gradients(extremes, args))


def test_what_is_saved():
    x, w, v = leaves((8, 4), (6, 4), (6,), dtype=torch.bfloat16)
    assert saved_by(lambda x, w, v: x @ w.mT + v, x, w, v) == []
    assert saved_by(lambda x, w, v: torch.relu(x @ w.mT + v), x, w, v) == []
    assert saved_by(lambda x, w, v: F.gelu(x @ w.mT + v), x, w, v) == [(2, 8, 6)]
    assert saved_by(lambda x, w: (x @ w.mT).logsumexp(1), x, w) == [(4, 8, 1)]
    assert saved_by(lambda x, w: (x @ w[:2].mT).logsumexp(1), x, w) == [(4, 8, 1), (4, 8, 2)]


def test_the_backward_pass_of_a_dense_layer_is_one_pointwise_step_and_two_products():
    args = leaves((2, 40, 32), (48, 32), (48,))
    result = fusemm.jit(lambda x, w, v: F.gelu(F.linear(x, w, v)))(*args)
    node = result.grad_fn

    def launches(program, *operands):
        call, compiled = program.bind(operands, runs=False)
        return call.plan(compiled.specialization, (), ()).launches

    assert launches(node.passes.forward, *args) == 1
    assert launches(node.passes.backward((True, False)), *node.saved_tensors, result) == 3


def test_only_what_the_backward_pass_reads_must_stay_unchanged():
    x, w, v = leaves((4, 3), (3, 4), (4,))
    residual, weight = v * 1, w * 1
    fused = fusemm.jit(lambda x, w, r: x @ w + r)
    result = fused(x, weight, residual)
    residual += 1
    result += 1
    result.sum().backward(retain_graph=True)
    assert torch.equal(v.grad, torch.full_like(v, 4))
    weight += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_detach_and_unused_values_get_no_gradient():
    def layer(x, w, v, unused, scale, power):
        h = scale * (x @ w.detach().mT)
        return {1: h, 2: h * h}[power] * h.detach().reshape(6, 4).mT + v, h.detach()

    args = leaves((4, 3), (6, 3), (6,), (2,))
    fused = fusemm.jit(layer)
    assert [result.requires_grad for result in fused(*args, scale=0.5, power=1)] == [True, False]
    for scale, power in ((0.5, 1), (2.0, 1), (2.0, 2)):
        got, want = (gradients(lambda *a, f=f, s=scale, p=power: f(*a, s, p), args) for f in (fused, layer))
        torch.testing.assert_close(got, want)
    assert "detach(" in fused.text(*args, 0.5, 1)


def test_a_gradient_has_its_argument_s_type():
    def layer(x, w, v):
        return (x.float() @ w).double() + v

    args = [
        HOST.grid(4, 4, dtype=dtype).requires_grad_() for dtype in (torch.half, torch.float, torch.double)
    ]
    torch.testing.assert_close(gradients(fusemm.jit(layer), args), gradients(layer, args), rtol=0, atol=0)


def test_the_text_form_and_the_ready_made_functions_have_gradients():
    args = leaves((4,), (3, 2), (2, 4))
    assert torch.autograd.gradcheck(fusemm.parse("gelu(c + a @ b)"), args)
    assert torch.autograd.gradcheck(lambda *args: fusemm.tanh(fusemm.addmm(*args, alpha=2.0, beta=3.0)), args)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -gradient)


class StraightThrough(Reversed):
    forward = staticmethod(lambda context, x: x)


def with_backward_hook(register):
    module = torch.nn.ReLU()
    getattr(module, register)(lambda module, gradients, *rest: tuple(-each for each in gradients))
    return module


def changed_under_no_grad(h):
    with torch.no_grad():
        return h.clamp_(max=0.5)


PARAMETER = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (Reversed.apply, "autograd.Function"),
        (StraightThrough.apply, "autograd.Function"),
        (lambda h: h * StraightThrough.apply(PARAMETER) if h.requires_grad else h, "autograd.Function"),
        (with_backward_hook("register_full_backward_hook"), "backward hook"),
        (with_backward_hook("register_full_backward_pre_hook"), "backward hook"),
        (lambda h: (h.register_hook(torch.neg) if h.requires_grad else None, h)[1], "register_hook"),
        (changed_under_no_grad, "under no_grad"),
        (torch.no_grad()(torch.Tensor.contiguous), "under no_grad"),
    ],
)
def test_a_gradient_that_tracing_cannot_see_is_refused(part, cause):
    (x,) = leaves((2, 2))
    fused = fusemm.jit(lambda x: part(x @ x))
    with torch.no_grad():
        torch.testing.assert_close(fused(x), part(x @ x))
    with pytest.raises(Unsupported, match=cause):
        fused(x)


def test_a_part_under_no_grad_is_a_constant():
    def fn(x, w):
        with torch.no_grad():
            top, same = (x @ w).amax(), x.double()
        return same @ w / top + w.data

    args = leaves((2, 2), (2, 2))
    torch.testing.assert_close(gradients(fusemm.jit(fn), args), gradients(fn, args))
    with torch.no_grad(), pytest.raises(Unsupported, match="turns gradients on"):
        fusemm.jit(torch.enable_grad()(fn))(*args)


def test_a_gradient_that_is_not_plain_memory_is_taken():
    args, rows = leaves((2, 2), (2, 2)), torch.tensor([1, 1])
    got = gradients(lambda a, b: F.embedding(rows, fusemm.matmul(a, b), sparse=True), args)
    torch.testing.assert_close(got, gradients(lambda a, b: (a @ b)[rows], args))
    assert not any(each.any() for each in gradients(lambda a, b: fusemm.matmul(a, b).sgn(), args))


def test_other_kinds_of_differentiation_are_refused():
    x, w = leaves((2, 2), (2, 2))
    with pytest.raises(Unsupported, match=r"torch\.func"):
        torch.func.grad(lambda x: fusemm.matmul(x, w).sum())(x)
    with forward_ad.dual_level(), pytest.raises(Unsupported, match="forward-mode"):
        fusemm.matmul(forward_ad.make_dual(x, x), w)


def test_a_method_with_gradients_lets_its_instance_go():
    class Layer(torch.nn.Module):
        @fusemm.jit
        def forward(self, x):
            return x @ x

    layer, (x,) = Layer(), leaves((2, 2))
    result, alive = layer(x), weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), torch.autograd.grad((x @ x).sum(), x))


def test_checkpointing_runs_the_function_again():
    args, fused = leaves((4, 3), (3, 5)), fusemm.jit(lambda x, w: F.gelu(x @ w))
    again = gradients(
        lambda *args: torch.utils.checkpoint.checkpoint(fused, *args, use_reentrant=False), args
    )
    torch.testing.assert_close(again, gradients(fused, args))


def test_autocast_narrows_products_and_leaves_gradients_wide(target):
    def layer(x, w, v):
        return F.linear(x, w, v).relu(), x @ w.mT + v

    args = [target.grid(*shape).requires_grad_() for shape in ((8, 4), (6, 4), (6,))]
    fused = target.jit(layer)
    for dtype in (torch.bfloat16, None, torch.float16):
        with torch.autocast(target.device, dtype, enabled=dtype is not None):
            torch.testing.assert_close(fused(*args), layer(*args), rtol=0, atol=0)
            torch.testing.assert_close(gradients(fused, args), gradients(layer, args), rtol=0, atol=0)
            with torch.no_grad():
                torch.testing.assert_close(fused(*args), layer(*args), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_result_types_under_autocast_are_pytorch_s(device):
    def everything(x, w, v):
        h = x @ w
        names = f"{SMOOTH} {POSITIVE} log2 log10 exp2 sum mean amax".split()
        return [
            *(getattr(torch, name)(h) for name in names),
            *(getattr(F, name)(h) for name in ACTIVATIONS.split()),
            *(getattr(h, name)(1) for name in ("softmax", "log_softmax", "logsumexp", "var", "std")),
            *(F.layer_norm(h, (4,)), F.rms_norm(h, (4,)), h**3, 2**h, 2 / h, h / 2, torch.cat((h, x))),
            *(torch.addmm(v, x, w), x @ v, torch.mv(x, v), torch.addmv(v, x, v), x.double() @ w.double()),
        ]

    # Fake tensors need no GPU, but torch.autocast would ask for one.
    with FakeTensorMode(), autocast_as(device, torch.float16):
        args = [torch.empty(shape, device=device) for shape in ((4, 4), (4, 4), (4,))]
        got, want = ([result.dtype for result in fn(*args)] for fn in (fusemm.jit(everything), everything))
    assert got == want
