"""A small transformer learns to continue this project's documentation, with and without fusemm."""

import copy
from pathlib import Path

import fusemm
import pytest
import torch
import torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, BATCH, CONTEXT, WIDTH = 200, 16, 32, 64
TEXT = torch.tensor(list((Path(__file__).parents[2] / "docs/language.md").read_bytes()), device=DEVICE)


def project(x, weight, bias):
    return F.linear(x, weight, bias).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)


def feed_forward(x, mixed, out, up, down):
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
    gate, value = F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-5), up).chunk(2, -1)
    return x + F.linear(F.gelu(gate) * value, down)


def cross_entropy(x, weight, targets):
    logits = F.linear(x, weight).float()
    is_target = torch.arange(256, device=x.device) == targets[..., None]
    return (logits.logsumexp(-1) - torch.where(is_target, logits, 0).sum(-1)).mean()


class Transformer(nn.Module):
    def __init__(self, width=WIDTH, depth=2):
        super().__init__()
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (2 * width, width)]
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(*size, bias=size == sizes[0]) for size in sizes) for _ in range(depth)
        )
        self.bytes, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        self.parts = (project, feed_forward, cross_entropy)

    def forward(self, tokens):
        project, feed_forward, cross_entropy = self.parts
        x = self.bytes(tokens[:, :-1]) + self.positions.weight
        for qkv, *others in self.blocks:
            mixed = F.scaled_dot_product_attention(
                *project(self.norm(x), qkv.weight, qkv.bias), is_causal=True
            )
            x = feed_forward(x, mixed, *(layer.weight for layer in others))
        return cross_entropy(self.norm(x), self.head.weight, tokens[:, 1:])


def losses(model, autocast, batch=BATCH):
    optimizer, generator = torch.optim.AdamW(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    curve = []
    for _ in range(STEPS):
        starts = torch.randint(len(TEXT) - CONTEXT, (batch, 1), generator=generator)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(TEXT[starts + torch.arange(CONTEXT + 1)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("way", ["jit", "jit_under_inductor", "backend"])
def test_the_loss_follows_eager_s(way, autocast):
    torch.compiler.reset()
    torch.manual_seed(0)
    eager, decisions = Transformer().to(DEVICE), []
    ours = copy.deepcopy(eager)
    if way == "backend":
        ours = torch.compile(ours, fullgraph=True, backend="fusemm", options={"report": decisions.append})
    else:
        ours.parts = tuple(map(fusemm.jit, ours.parts))
        ours = ours if way == "jit" else torch.compile(ours, fullgraph=True)

    got, wanted = losses(ours, autocast), losses(eager, autocast)
    gap = float((got - wanted).abs().max())
    print(f"{way}, autocast {autocast}: loss {wanted[0]:.3f} to {wanted[-1]:.3f}, largest gap {gap:.1e}")
    assert wanted[-1] < wanted[0] / 2
    assert gap < (5e-2 if autocast else 1e-3)
    # Nine layers, each with one product forward and at least two backward.
    assert way != "backend" or (len(decisions) >= 27 and all(decision.program for decision in decisions))


def test_fp8_learns_as_bf16_does():
    """Without a GPU, the model of one does its arithmetic. The pin keeps fp8 at so small a size."""
    torch.manual_seed(0)
    plain = Transformer(width=128, depth=1).to(DEVICE)
    narrow = copy.deepcopy(plain)
    backend, config = "model" if DEVICE == "cpu" else "auto", fusemm.Config(mainloop="wgmma")
    layers = [fusemm.jit(part, precision="fp8", backend=backend, config=config) for part in plain.parts[:2]]
    narrow.parts = (*layers, cross_entropy)

    got, wanted = losses(narrow, True, batch=4), losses(plain, True, batch=4)
    final, wanted_final = got[-50:].mean(), wanted[-50:].mean()
    print(f"from {wanted[0]:.3f} to {wanted_final:.4f} in bf16, and to {final:.4f} in fp8")
    qkv = narrow.blocks[0][0]
    with torch.autocast(DEVICE, torch.bfloat16):
        plan = layers[0].plan(torch.empty(4, CONTEXT, 128, device=DEVICE), qkv.weight, qkv.bias)
    assert "(e4m3) times" in str(plan) and "(e4m3) times" in str(plan.backward)
    assert wanted_final < wanted[0] / 2
    assert abs(final / wanted_final - 1) < 0.01
