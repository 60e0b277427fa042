"""Times losses and a search over a wide product under eager PyTorch, torch.compile and fusemm, on a GPU.

    python benchmarks/losses.py

It prints a Markdown table. docs/performance.md has the method.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Loss(NamedTuple):
    model: str
    function: Callable[..., Any]
    tokens: int
    width: int
    words: int
    trains: bool = True

    @property
    def name(self) -> str:
        return f"{self.model}, {self.tokens:,} rows"


LOSSES = [
    Loss("Llama 3.2 1B", cross_entropy, 8192, 2048, 128_256),
    Loss("The same, with label smoothing", smoothed, 8192, 2048, 128_256),
    Loss("Gemma 2 2B, with a soft cap", capped, 4096, 2304, 256_000),
    Loss("GPT-2", cross_entropy, 16_384, 768, 50_257),
    Loss("Qwen3 1.7B's log-probabilities", log_probabilities, 8192, 2048, 151_936, trains=False),
    Loss("The ten best of 131,072", best_ten, 4096, 768, 131_072, trains=False),
]


def random_arguments(loss: Loss) -> list[Any]:
    _, _, tokens, width, words, trains = loss
    with torch.device("cuda"):
        x, head = torch.randn(tokens, width), torch.randn(words, width) * 3 / width**0.5
        return [*(t.bfloat16().requires_grad_(trains) for t in (x, head)), torch.randint(words, (tokens,))]


def measure(loss: Loss) -> bool:
    arguments = random_arguments(loss)
    torch.cuda.empty_cache()
    return compare(loss.name, loss.function, [arguments], [arguments])


def main() -> int:
    print_header()
    verdicts = [measure(loss) for loss in LOSSES]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
