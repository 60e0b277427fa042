"""A mixture-of-experts layer with its router, forward and backward, checked against a loop."""

from typing import Any

import fusemm
import torch
import torch.nn.functional as F
from common import DEVICE, check, random

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 512, 256, 128, 16, 4


@fusemm.jit
def router(x: Any, w: Any) -> Any:
    return (x @ w.mT).float().softmax(dim=-1)


@fusemm.jit
def experts(x: Any, up: Any, down: Any, share: Any, order: Any, ends: Any, inverse: Any) -> Any:
    """Three kernels. No token is copied: the first product gathers its rows as it loads them."""
    gate, value = fusemm.grouped_mm(x[order // CHOSEN], up.mT, ends).chunk(2, dim=-1)
    y = fusemm.grouped_mm(F.silu(gate) * value, down.mT, ends) * share[:, None]
    return y[inverse].view(-1, CHOSEN, WIDTH).sum(dim=1)


def layer(x: Any, w: Any, up: Any, down: Any) -> tuple[Any, Any]:
    """PyTorch chooses and sorts. Nothing waits for the device, so a CUDA graph can hold all of it."""
    share, choice = router(x, w).topk(CHOSEN)
    expert, order = choice.flatten().sort(stable=True)
    ends = torch.searchsorted(expert, torch.arange(EXPERTS, device=DEVICE), right=True)
    return experts(x, up, down, share.flatten()[order].to(x.dtype), order, ends, order.argsort()), choice


def loop(choice: Any, x: Any, w: Any, up: Any, down: Any) -> Any:
    shares, total = (x @ w.mT).softmax(dim=-1), torch.zeros_like(x)
    for expert in range(EXPERTS):
        rows = (choice == expert).any(dim=1).nonzero().flatten()
        gate, value = (x[rows] @ up[expert].mT).chunk(2, dim=-1)
        total = total.index_add(
            0, rows, (F.silu(gate) * value) @ down[expert].mT * shares[rows, expert, None]
        )
    return total


def main() -> None:
    values = [
        random(TOKENS, WIDTH).requires_grad_(),
        random(EXPERTS, WIDTH, scale=WIDTH**-0.5).requires_grad_(),
        random(EXPERTS, 2 * HIDDEN, WIDTH, scale=WIDTH**-0.5).requires_grad_(),
        random(EXPERTS, WIDTH, HIDDEN, scale=HIDDEN**-0.5).requires_grad_(),
    ]
    wide = [value.detach().double().requires_grad_() for value in values]
    result, choice = layer(*values)
    wanted = loop(choice, *wide)
    check(result, wanted)

    upstream = random(TOKENS, WIDTH)
    result.backward(upstream)
    wanted.backward(upstream.double())
    for value, exact in zip(values, wide, strict=True):
        # A gradient adds many rounded terms, so its errors go with its largest elements.
        largest = exact.grad.abs().max()
        check(value.grad / largest, exact.grad / largest)


if __name__ == "__main__":
    main()
