"""Random programs against eager PyTorch in f64: through the back end, and as jit functions."""

import math
import random

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm._pytorch.inductor import objections
from rewriting import rewritten

SIDE = 32
# Each keeps the shape [2, SIDE, SIDE], so any may follow any other.
OPERATIONS = [
    lambda a, b: a @ b / 8,
    lambda a, b: F.linear(a, b[0], b[1, 0]) / 8,
    lambda a, b: F.silu(a @ b[0] / 8) * (a @ b[1] / 8),
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: F.gelu(a) - b[0, 0],
    lambda a, b: a.tanh(),
    lambda a, b: a.mT,
    lambda a, b: a.mT.contiguous(),
    lambda a, b: a.unflatten(-1, (2, -1)).transpose(1, 2).reshape(a.shape),
    lambda a, b: torch.cat((-a[..., SIDE // 2 :], a[..., : SIDE // 2]), -1),
    lambda a, b: torch.stack((a[..., ::2], b[..., 1::2]), -1).flatten(-2),
    lambda a, b: torch.cat(a.split([5, 7, SIDE - 12], 1)[::-1], 1),
    lambda a, b: a.softmax(-1),
    lambda a, b: F.layer_norm(a, (SIDE,)),
    lambda a, b: a.mean(1, keepdim=True) * b,
    lambda a, b: a.logsumexp(-1)[:, None] / 4 + b,
    lambda a, b: a.sum(0).expand_as(b),
    lambda a, b: a[:, torch.arange(SIDE) * 6 % SIDE] @ b / 8,
    lambda a, b: a.gather(-1, b.argmax(-1, keepdim=True)).tanh() * b,
    lambda a, b: a.index_add(1, torch.arange(SIDE) // 3, b),
    lambda a, b: a.index_copy(2, torch.arange(4) << 2, b[..., :4]),
]


def random_function(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(OPERATIONS[:3]), 0, 1)]
    for count in range(4, 4 + chance.randrange(2, 12)):
        steps.append((chance.choice(OPERATIONS), chance.randrange(count - 2, count), chance.randrange(count)))
    kept = {len(steps) + 2, *chance.sample(range(3, len(steps) + 3), 2)}

    def function(*inputs):
        values = list(inputs)
        for operation, a, b in steps:
            values.append(operation(values[a], values[b]))
        return [values[index] for index in sorted(kept)]

    return function


def through_backend(function, is_early=True):
    torch.compiler.reset()
    return rewritten(function, [], is_early=is_early)


def through_inductor_s_graphs(function):
    return through_backend(function, is_early=False)


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("wrap", [fusemm.jit, through_backend, through_inductor_s_graphs])
def test_values_and_gradients(wrap, seed, monkeypatch):
    monkeypatch.setattr(objections, "_MARGIN", math.inf)  # Every region is taken.
    torch.manual_seed(seed)
    inputs = [torch.randn(2, SIDE, SIDE, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    function = random_function(seed)

    def outcome(fn):
        results = fn(*inputs)
        loss = sum((result / result.detach().abs().max().clamp(min=1)).sin().sum() for result in results)
        return results, torch.autograd.grad(loss, inputs, materialize_grads=True)

    torch.testing.assert_close(outcome(wrap(function)), outcome(function))
