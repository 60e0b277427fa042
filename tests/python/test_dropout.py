"""Dropout: its values and gradients, the statistics of its generator, and each way of making a call."""

import itertools
import math

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusemm import InvalidArgument, Unsupported
from harness import HOST, needs_gpu
from torch import nn
from torch.utils.checkpoint import checkpoint


def halved(x, w):
    return F.dropout(x @ w, 0.5)


def operands(target=HOST, rows=40):
    """Their product is all ones, so that a result of `halved` is twice its mask."""
    return torch.ones(rows, 24, device=target.device), torch.eye(24, device=target.device)


def three_calls(call):
    torch.manual_seed(5)
    return torch.stack([call().detach().clone() for _ in range(3)])


def assert_draws_anew(call):
    results = three_calls(call)
    assert results.unique().tolist() == [0, 2] and len(results.unique(dim=0)) == 3
    assert torch.equal(three_calls(call), results)
    return results


def with_seed(text, seed, shape, target=HOST):
    x = torch.ones(shape, device=target.device)
    return fusemm.parse(text, **target.options)(x=x, s=torch.tensor(seed, device=target.device))


def dropped(seed, shape, p=0.5, target=HOST):
    return with_seed(f"dropout(x, {p}, seed=s) == 0", seed, shape, target).cpu()


def assert_rate(events, p):
    """Within five standard deviations."""
    assert abs(events.double().mean() - p) < 5 * math.sqrt(p * (1 - p) / events.numel())


# Values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_rest_is_scaled_before_any_rounding(target, dtype):
    x, w = target.grid(33, 16, dtype=dtype), target.grid(16, 50, dtype=dtype)
    result = target.jit(lambda x, w: F.dropout(x @ w + 0.5, 0.3))(x, w)
    scaled = (x.double() @ w.double() + 0.5) / 0.7
    assert result.dtype == dtype
    assert_rate(result == 0, 0.3)
    error = 2**-8 if dtype == torch.bfloat16 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(result.double(), scaled * (result != 0), rtol=error, atol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: torch.dropout(x @ w, 0.5, True),
        lambda x, w: torch.dropout(input=x @ w, p=0.5, train=True),
        lambda x, w: (F.dropout(h := x @ w, inplace=True), h)[1],
        lambda x, w: (torch.dropout_(h := x @ w, 0.5, True), h)[1],
        lambda x, w: (d := F.dropout(h := x @ w), h.zero_(), d)[2],
        lambda x, w: fusemm.jit(halved)(x, w),
    ],
)
def test_every_spelling_gives_the_same(fn):
    x, w = operands()
    fused, usual = fusemm.jit(fn), fusemm.jit(halved)
    assert torch.equal(three_calls(lambda: fused(x, w)), three_calls(lambda: usual(x, w)))


def test_in_place_on_an_argument(target):
    x, fused = operands(target)[0], target.jit(lambda x: F.dropout(x, inplace=True))
    assert_draws_anew(lambda: (fused(x.fill_(1)), x)[1])


def test_a_module_drops_only_in_training(target):
    module = nn.Sequential(nn.Linear(24, 24, bias=False), nn.Dropout(0.5), nn.Linear(24, 24, bias=False))
    for weight in module.to(target.device).parameters():
        nn.init.eye_(weight)
    x, fused = operands(target)[0], target.jit(module)
    assert_draws_anew(lambda: fused(x))
    module.eval()
    assert torch.equal(fused(x), x)


def test_rates_at_the_ends_and_beyond():
    fused, x = fusemm.jit(lambda x, p: F.dropout(x, p)), torch.tensor([3.0, -math.inf, math.nan])
    for p in (0.0, 1.0, 0, 1, 1e-30, 1 - 1e-15):
        torch.testing.assert_close(fused(x, p), F.dropout(x, p), equal_nan=True)
    for p, training in itertools.product((-0.1, 1.5, math.nan), (True, False)):
        with pytest.raises(InvalidArgument, match="from 0 to 1"):
            fusemm.jit(lambda x, p=p, training=training: F.dropout(x, p, training))(x)


def test_no_axes_and_no_elements():
    fused = fusemm.jit(F.dropout)
    assert {fused(torch.tensor(1.0)).item() for _ in range(40)} == {0, 2}
    assert fused(torch.ones(0, 3)).shape == (0, 3)


def test_refusals():
    x = torch.ones(3)
    with pytest.raises(InvalidArgument, match="floating type, not int64"):
        fusemm.jit(F.dropout)(x.long())
    with pytest.raises(Unsupported, match="constant p"):
        fusemm.jit(F.dropout)(x, torch.tensor(0.5))
    with pytest.raises(InvalidArgument, match="needs seed="):
        fusemm.parse("dropout(x, 0.5)")(x.numpy())
    with pytest.raises(Unsupported):
        fusemm.jit(lambda x: (torch.manual_seed(0), F.dropout(x))[1])(x)


def test_it_is_part_of_the_epilogue():
    fused = fusemm.jit(lambda x, w, b, residual: F.dropout(x @ w + b, 0.1) + residual, platform="h100")
    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    plan = fused.plan(x, x, x[0], x)
    assert (plan.launches, plan.workspace_bytes) == (1, 0)


# The generator


def reference(seed, positions, p):
    """Which positions the first dropout of a function drops, in Python's integers."""

    def rounds(x, bits, *steps):
        for shift, addend, factor in steps:
            x %= 2**bits
            x = ((x ^ x >> shift) + addend) * factor
        return x % 2**bits

    def word(key):
        steps = (17, 0, 0xED5AD4BB), (11, key >> 32, 0xAC4C1B51), (15, 0, 0x31848BAB)
        return lambda position: rounds(position + key, 32, *steps)

    steps = (30, 0, 0xBF58476D1CE4E5B9), (27, 0, 0x94D049BB133111EB), (31, 0, 1)
    key = rounds(seed + 0xD1342543DE82EF95, 64, *steps)
    return [word(key + (at >> 32) * 0x9E3779B97F4A7C15)(at) ^ 2**31 < p * 2**32 for at in positions]


@pytest.mark.parametrize("seed", [0, -(2**63), 2**40 + 7])
def test_the_mask_follows_from_seed_and_position(target, seed):
    for shape in (1500,), (3, 20, 25):
        assert dropped(seed, shape, 0.25, target).flatten().tolist() == reference(seed, range(1500), 0.25)


def test_positions_past_32_bits(target):
    text = f"dropout(x.expand(5, {2**31}), 0.5, seed=s)[:, :200] == 0"
    masks = with_seed(text, 3, (1, 1), target).tolist()
    assert masks == [reference(3, range(row << 31, (row << 31) + 200), 0.5) for row in range(5)]
    assert masks[0] != masks[2] != masks[4]


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_rates_of_the_whole_and_of_each_line(p):
    mask = dropped(1, (1024, 1024), p)
    assert_rate(mask, p)
    for axis in 0, 1:  # Lines vary as much as chance has them, and neither more nor less.
        assert 0.8 < mask.sum(axis).double().var() / (1024 * p * (1 - p)) < 1.25


@pytest.mark.parametrize("seed", [0, 1, 2**32])
def test_no_element_predicts_another(seed):
    """At every distance, and so between neighbours in the rows and columns of any shape."""
    signs = [dropped(other, (2**20,)).double() * 2 - 1 for other in (seed, seed + 1, seed ^ 2**62)]
    own, *others = map(torch.fft.rfft, signs)
    assert torch.fft.irfft(own * own.conj())[1:].abs().max() < 6.5 * 2**10
    for other in others:
        assert torch.fft.irfft(own * other.conj()).abs().max() < 6.5 * 2**10


def test_squares_of_neighbours_have_no_parity():
    mask = dropped(2, (1024, 1024))
    for step in 1, 2, 8, 64, 512:
        rows = mask[step:] ^ mask[:-step]
        assert_rate(rows[:, step:] ^ rows[:, :-step], 0.5)


def test_sites_and_seeds_are_independent():
    text = "dropout(x, 0.5, seed=s) == 0, dropout(x, 0.5, seed=s) == 0, dropout(x, 0.5, seed=s) == 0"
    masks = [mask for seed in range(4) for mask in with_seed(text, seed, (256, 256))]
    masks += fusemm.jit(lambda x: (F.dropout(x) == 0, F.dropout(x) == 0))(torch.ones(256, 256))
    for a, b in itertools.combinations(masks, 2):
        assert_rate(a & b, 0.25)


# Gradients


def test_nothing_but_the_seed_is_saved(target):
    x, saved = operands(target)[0].requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        result = target.jit(F.dropout)(x)
    assert [(tensor.dtype, tensor.shape) for tensor in saved] == [(torch.int64, ())]
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)


def test_first_and_second_derivatives():
    fused = fusemm.jit(lambda x, w: F.dropout(F.dropout(x, 0.2) @ w, 0.4).tanh().softmax(-1))

    def repeatable(x, w):
        torch.manual_seed(2)
        return fused(x, w)

    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (3, 5))]
    assert torch.autograd.gradcheck(repeatable, args) and torch.autograd.gradgradcheck(repeatable, args)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_finds_the_mask_again(target, is_reentrant):
    x, w = operands(target)
    result = checkpoint(target.jit(halved), x.requires_grad_(), w, use_reentrant=is_reentrant)
    result.sum().backward()
    assert torch.equal(x.grad, result)


# Ways of making a call


def test_cold_warm_and_prepared_calls_draw_alike(target):
    fused, (x, w) = target.jit(halved), operands(target)
    wanted, out = assert_draws_anew(lambda: fused(x, w)), torch.empty_like(x)
    with torch.inference_mode():
        prepared = fused.prepare(x, w)
    for call in lambda: fused(x, w, out=out), fused.prepare(x, w), prepared:
        assert torch.equal(three_calls(call), wanted)


def test_only_a_run_draws():
    fused, state = fusemm.jit(halved), torch.get_rng_state()
    for inspect in fused.plan, fused.text, fused.prepare:
        inspect(*operands())
    assert torch.equal(torch.get_rng_state(), state)


def test_the_text_takes_the_seed_from_any_library():
    x, w = operands()
    parsed = fusemm.parse(fusemm.jit(halved).text(x, w))
    result = parsed(x=x.numpy(), w=w.numpy(), seed=np.array(9))
    assert np.array_equal(result == 0, dropped(9, x.shape))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_calls(target, backend):
    torch.compiler.reset()
    w = operands(target)[1]
    fused = target.jit(lambda x: F.dropout(x) @ w)
    compiled = torch.compile(lambda x: (fused(x), fused(x)), fullgraph=True, backend=backend, dynamic=True)
    for rows in 40, 7:
        x = operands(target, rows)[0].requires_grad_()
        assert_draws_anew(lambda x=x: compiled(x)[0])
        first, second = compiled(x)
        assert not torch.equal(first, second)
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("sizes", [None, ({0: torch.export.Dim.AUTO}, None)])
def test_exported_calls(is_strict, sizes):
    class Layer(nn.Module):
        def forward(self, x, w):
            return fused(x, w)

    fused, args = fusemm.jit(halved), operands()
    with torch.no_grad():
        exported = torch.export.export(Layer(), args, dynamic_shapes=sizes, strict=is_strict).module()
    assert torch.equal(assert_draws_anew(lambda: exported(*args)), three_calls(lambda: fused(*args)))


@pytest.mark.parametrize("is_prepared", [pytest.param(flag, marks=needs_gpu) for flag in (False, True)])
def test_a_cuda_graph_draws_at_each_replay(is_prepared):
    fused, graph, (x, w) = fusemm.jit(halved), torch.cuda.CUDAGraph(), (x.cuda() for x in operands())
    call = fused.prepare(x, w) if is_prepared else lambda: fused(x, w)
    with torch.cuda.graph(graph):
        result = call()
    assert_draws_anew(lambda: (graph.replay(), result)[1])
