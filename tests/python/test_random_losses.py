"""Random losses and searches over wide products, in chunks, against eager PyTorch in f64."""

import random

import pytest
import torch
import torch.nn.functional as F

ROWS, WIDTH, WORDS = 50, 8, 77


def count(end, like):
    return torch.arange(end, device=like.device)


BEFORE = [
    lambda x, mix: x,
    lambda x, mix: F.rms_norm(x, (WIDTH,)),
    lambda x, mix: x + (x @ mix).tanh(),
    lambda x, mix: x - x.mean(0),
    lambda x, mix: x.roll(1, 0),
    lambda x, mix: x.softmax(0) * ROWS,
]
SCORES = [
    lambda z, other, bias: z,
    lambda z, other, bias: z + bias,
    lambda z, other, bias: 3 * torch.tanh(z / 3),
    lambda z, other, bias: z / (1 + bias[0].abs()),
    lambda z, other, bias: z * 30,
    lambda z, other, bias: z - z.mean(-1, keepdim=True),
    lambda z, other, bias: z - z.logsumexp(0),
    lambda z, other, bias: z + other / 2,
    lambda z, other, bias: z + count(ROWS, z)[:, None] * bias / ROWS,
    lambda z, other, bias: z.masked_fill(count(WORDS, z) > count(ROWS, z)[:, None] + 40, -20),
]
PER_ROW = [
    lambda z, other, labels: F.cross_entropy(z, labels, reduction="none", ignore_index=3),
    lambda z, other, labels: F.cross_entropy(z, labels, reduction="none", label_smoothing=0.1),
    lambda z, other, labels: F.cross_entropy(z, labels).expand(ROWS),
    lambda z, other, labels: z.logsumexp(-1) ** 2,
    lambda z, other, labels: z.log_softmax(-1).gather(-1, labels[:, None])[:, 0].exp(),
    lambda z, other, labels: z.gather(-1, labels[:, None])[:, 0] - z.amax(-1),
    lambda z, other, labels: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    lambda z, other, labels: (other.softmax(-1) * (other.log_softmax(-1) - z.log_softmax(-1))).sum(-1),
    lambda z, other, labels: z.topk(3).values.softmax(-1)[:, 0],
    lambda z, other, labels: other.gather(-1, z.topk(2).indices).sum(-1),
    lambda z, other, labels: z.softmax(-1).mean(0).square().sum().expand(ROWS),
    lambda z, other, labels: z.var(-1),
]
RESULTS = [
    lambda rows, z: rows.mean(),
    lambda rows, z: rows.sum(),
    lambda rows, z: rows,
    lambda rows, z: (rows * count(ROWS, z)).mean().sin(),
    lambda rows, z: rows[1:].amax(),
    lambda rows, z: rows.view(2, -1).sum(-1).logsumexp(0),
    lambda rows, z: z.detach().argmax(-1),
    lambda rows, z: z.detach().amax(0),
    lambda rows, z: rows.detach(),
]


def random_loss(chance):
    before, scores = chance.choice(BEFORE), chance.choices(SCORES, k=chance.randrange(3))
    terms = chance.choices(PER_ROW[: chance.choice([5, len(PER_ROW)])], k=chance.randrange(1, 3))
    results = [chance.choice(RESULTS[:6]), *chance.choices(RESULTS, k=chance.randrange(2))]

    def loss(x, mix, head, other_head, bias, labels):
        hidden = before(x, mix)
        z, other = F.linear(hidden, head), F.linear(hidden, other_head)
        for score in scores:
            z = score(z, other, bias)
        rows = sum(term(z, other, labels) for term in terms)
        return [result(rows, z) for result in results]

    return loss


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients(target, seed):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    shapes = [(ROWS, WIDTH), (WIDTH, WIDTH), (WORDS, WIDTH), (WORDS, WIDTH), (WORDS,)]
    floats = [
        torch.randn(shape).to(target.device, torch.float64).requires_grad_(chance.random() < 0.8)
        for shape in shapes
    ]
    trained = [floats[0].requires_grad_(), *(value for value in floats[1:] if value.requires_grad)]
    labels, loss = torch.randint(40, (ROWS,)).to(target.device), random_loss(chance)

    def outcome(fn):
        results = fn(*floats, labels)
        total = sum((result / result.detach().abs().max().clamp(min=1)).sin().sum() for result in results)
        return results, torch.autograd.grad(total, trained, materialize_grads=True)

    torch.testing.assert_close(outcome(target.jit(loss, chunk_rows=16)), outcome(loss))
