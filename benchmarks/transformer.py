"""Times a Llama layer, but for its attention, under eager PyTorch, torch.compile and fusemm, on a GPU.

    python benchmarks/transformer.py

It prints a Markdown table. docs/performance.md has the method.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from comparison import compare, print_header

WIDTH, HIDDEN, KEY_WIDTH, HEAD = 2048, 8192, 512, 64  # Llama 3.2 1B
LAYERS = 16  # Decoding goes through them all, so that no weight stays in the L2 cache.


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    x = x.unflatten(-1, (-1, HEAD))
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def before_attention(x: Any, gain: Any, query: Any, key: Any, value: Any, cos: Any, sin: Any) -> Any:
    h = F.rms_norm(x, (WIDTH,), gain, 1e-5)
    return rotated(F.linear(h, query), cos, sin), rotated(F.linear(h, key), cos, sin), F.linear(h, value)


def after_attention(x: Any, attended: Any, gain: Any, out: Any, gate: Any, up: Any, down: Any) -> Any:
    x = x + F.linear(attended, out)
    h = F.rms_norm(x, (WIDTH,), gain, 1e-5)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def random_arguments(function: Any, tokens: int, trains: bool) -> list[Any]:
    def weight(rows: int, columns: int) -> Any:
        return torch.randn(rows, columns) / columns**0.5

    x, gain, square = torch.randn(tokens, WIDTH), torch.rand(WIDTH) + 0.5, weight(WIDTH, WIDTH)
    if function is before_attention:
        angles = torch.randn(tokens, 1, HEAD)
        key, value = weight(KEY_WIDTH, WIDTH), weight(KEY_WIDTH, WIDTH)
        values = [x, gain, square, key, value, angles.cos(), angles.sin()]
    else:
        gate, up = weight(HIDDEN, WIDTH), weight(HIDDEN, WIDTH)
        values = [x, torch.randn_like(x), gain, square, gate, up, weight(WIDTH, HIDDEN)]
    return [value.bfloat16().requires_grad_(trains) for value in values]


def measure(function: Any, tokens: int, trains: bool = False) -> bool:
    with torch.device("cuda"):
        copies = [random_arguments(function, tokens, trains) for _ in range(LAYERS if tokens < 256 else 1)]
    name = f"{function.__name__.replace('_', ' ').capitalize()}, {tokens:,} token{'s' * (tokens > 1)}"
    return compare(name + ", forward and backward" * trains, function, copies, copies)


def main() -> int:
    print_header()
    verdicts = [measure(f, tokens) for f in (before_attention, after_attention) for tokens in (1, 32, 8192)]
    verdicts.append(measure(after_attention, 8192, trains=True))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
