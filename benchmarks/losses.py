"""Times losses and a search over a wide product under eager PyTorch, torch.compile and fusemm, on a GPU.

    python benchmarks/losses.py

It prints a Markdown table. docs/performance.md has the method.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from comparison import compare, print_header


def cross_entropy(x: Any, head: Any, labels: Any) -> Any:
    return F.cross_entropy(F.linear(x, head).float(), labels)


def capped(x: Any, head: Any, labels: Any) -> Any:
    return F.cross_entropy(30 * torch.tanh(F.linear(x, head).float() / 30), labels)


def smoothed(x: Any, head: Any, labels: Any) -> Any:
    return F.cross_entropy(F.linear(x, head).float(), labels, label_smoothing=0.1)


def log_probabilities(x: Any, head: Any, labels: Any) -> Any:
    return F.linear(x, head).float().log_softmax(-1).gather(-1, labels[:, None])


def best_ten(x: Any, keys: Any, _: Any) -> Any:
    return F.linear(x, keys).float().topk(10).values


# The name, the function, its tokens, width and vocabulary, and whether it trains.
CASES = [
    ("Llama 3.2 1B", cross_entropy, 8192, 2048, 128_256, True),
    ("The same, with label smoothing", smoothed, 8192, 2048, 128_256, True),
    ("Gemma 2 2B, with a soft cap", capped, 4096, 2304, 256_000, True),
    ("GPT-2", cross_entropy, 16_384, 768, 50_257, True),
    ("Qwen3 1.7B's log-probabilities, no gradient", log_probabilities, 8192, 2048, 151_936, False),
    ("The ten best of 131,072, no gradient", best_ten, 4096, 768, 131_072, False),
]


def measure(name: str, function: Any, tokens: int, width: int, words: int, trains: bool) -> bool:
    with torch.device("cuda"):
        x, head = torch.randn(tokens, width), torch.randn(words, width) * 3 / width**0.5
        arguments = [
            *(t.bfloat16().requires_grad_(trains) for t in (x, head)),
            torch.randint(words, (tokens,)),
        ]
    torch.cuda.empty_cache()
    return compare(f"{name}, {tokens:,} rows", function, [arguments], [arguments])


def main() -> int:
    print_header()
    verdicts = [measure(*case) for case in CASES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
