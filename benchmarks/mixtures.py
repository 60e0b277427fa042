"""Times a mixture-of-experts layer under eager PyTorch, torch.compile and fusemm, on a GPU.

    python benchmarks/mixtures.py

It prints a Markdown table. docs/performance.md has the method.
"""

import sys
from typing import Any, NamedTuple

import fusemm
import torch
import torch.nn.functional as F
from comparison import compare, print_header


class Mixture(NamedTuple):
    name: str
    tokens: int
    width: int = 2048
    hidden: int = 768
    experts: int = 128
    chosen: int = 8
    is_uneven: bool = False  # The n-th expert is then chosen about 1/n as often as the first.
    trains: bool = False
    is_int4: bool = False


MIXTURES = [
    Mixture("Qwen3-30B, 8,192 tokens", 8192),
    Mixture("The same, forward and backward", 8192, trains=True),
    Mixture("2,048 tokens, uneven groups", 2048, is_uneven=True),
    Mixture("16 tokens", 16),
    Mixture("16 tokens, int4 weights", 16, is_int4=True),
    Mixture("Mixtral 8x7B, 4,096 tokens", 4096, width=4096, hidden=14336, experts=8, chosen=2),
]


def layer(x: Any, up: Any, down: Any, share: Any, token: Any, ends: Any, slots: Any) -> Any:
    gate, value = F.grouped_mm(x[token], up.mT, offs=ends).chunk(2, dim=-1)
    return (F.grouped_mm(F.silu(gate) * value, down.mT, offs=ends) * share[:, None])[slots].sum(dim=1)


def random_arguments(mixture: Mixture) -> list[Any]:
    _, tokens, width, hidden, experts, chosen, is_uneven, trains, _ = mixture
    with torch.device("cuda"):
        odds = 1 / torch.arange(1, experts + 1) if is_uneven else torch.ones(experts)
        expert, order = odds.expand(tokens, experts).multinomial(chosen).flatten().sort(stable=True)
        ends = torch.searchsorted(expert, torch.arange(experts), right=True).int()
        values = [
            torch.randn(tokens, width),
            torch.randn(experts, 2 * hidden, width) / width**0.5,
            torch.randn(experts, width, hidden) / hidden**0.5,
            torch.rand(len(order)),
        ]
        indices = [order // chosen, ends, order.argsort().view(tokens, chosen)]
    return [value.bfloat16().requires_grad_(trains) for value in values] + indices


def measure(mixture: Mixture) -> bool:
    plain = random_arguments(mixture)
    ours = list(plain)
    if mixture.is_int4:
        ours[1:3] = (fusemm.quantize(weight, "int4", 128) for weight in plain[1:3])
        plain[1:3] = (fusemm.dequantize(weight).bfloat16() for weight in ours[1:3])
    return compare(mixture.name, layer, [plain], [ours])


def main() -> int:
    print_header()
    verdicts = [measure(mixture) for mixture in MIXTURES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
