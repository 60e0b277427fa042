"""The cross-entropy of each token under a language model's head. The logits are never stored."""

from typing import Any

import fusemm
import torch
import torch.nn.functional as F
from common import DEVICE, check, random

TOKENS, WIDTH, WORDS = 128, 128, 8000


@fusemm.jit
def loss(x: Any, head: Any, targets: Any) -> Any:
    return F.cross_entropy((x @ head.mT).float(), targets, reduction="none")


def main() -> None:
    x, head = random(TOKENS, WIDTH), random(WORDS, WIDTH, scale=WIDTH**-0.5)
    targets = torch.randint(WORDS, (TOKENS,), device=DEVICE)

    plan = loss.plan(x, head, targets)
    print(plan)
    print(f"The workspace is {plan.workspace_bytes:,} bytes. The logits would be {4 * TOKENS * WORDS:,}.")
    check(loss(x, head, targets), F.cross_entropy(x.double() @ head.double().mT, targets, reduction="none"))


if __name__ == "__main__":
    main()
