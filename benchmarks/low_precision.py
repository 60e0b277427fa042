"""Times products and layers in low precision on a GPU, beside the same function in PyTorch's own types.

    python benchmarks/low_precision.py

It prints a Markdown table. docs/performance.md has the method.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import fusemm
import torch
import torch.nn.functional as F
from comparison import in_turn, step
from timing import ON_GPU, Captured, machine, race

WIDTH, HIDDEN = 4096, 14336  # Llama 3 8B
Schemes = dict[int, tuple[Any, ...]]


def mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def lora(x: Any, w: Any, a: Any, b: Any) -> Any:
    return F.linear(x, w) + 2 * F.linear(F.linear(x, a), b)


def measure(
    name: str,
    function: Callable[..., Any],
    shapes: list[tuple[int, int]],
    schemes: Schemes,
    trained: tuple[int, ...] = (),
    precision: str = "strict",
) -> None:
    """Eager takes the values that the quantized operands hold. Few tokens go through several weights."""
    dtype = torch.float32 if precision == "split" else torch.bfloat16
    plain, narrow = [], []
    for _ in range(3 if shapes[0][0] < 256 else 1):
        values = [(torch.randn(shape, device="cuda") / shape[1] ** 0.5).to(dtype) for shape in shapes]
        values = [value.requires_grad_(index in trained) for index, value in enumerate(values)]
        coded = {index: fusemm.quantize(values[index], *scheme) for index, scheme in schemes.items()}
        narrow.append([coded.get(index, value) for index, value in enumerate(values)])
        plain.append(
            [fusemm.dequantize(coded[i]).to(dtype) if i in coded else v for i, v in enumerate(values)]
        )
    ours: Callable[..., Any] = fusemm.jit(function, precision=precision)
    contenders = {"eager": (function, plain), "fusemm": (ours, narrow)}
    runs = {}
    for who, (f, copies) in contenders.items():
        run = partial(in_turn, [partial(step, f, arguments) for arguments in copies])
        run()  # cuBLAS cannot start under capture.
        runs[who] = Captured(run)
    eager, fused = (time / len(plain) for time in race(runs).values())
    pairs = zip(runs["fusemm"](), runs["eager"](), strict=True)
    difference = max((found - wanted).float().norm() / wanted.float().norm() for found, wanted in pairs)
    print(f"| {name} | {eager:,.1f} | {fused:,.1f} | {eager / fused:.2f}x | {difference:.1e} |", flush=True)


def main() -> None:
    if not ON_GPU:
        sys.exit("This benchmark needs a GPU.")
    print(f"{machine()}. Times are in microseconds.\n")
    print("| Case | Eager | fusemm | Speedup | Difference |\n|---|--:|--:|--:|--:|")

    def product(name: str, m: int, n: int, k: int, schemes: Schemes, precision: str = "strict") -> None:
        measure(f"{name}, {m} x {n} x {k}", F.linear, [(m, k), (n, k)], schemes, precision=precision)

    product("Split f32", 4096, 4096, 4096, {}, "split")
    product("MXFP4 weights", 16, 28672, 4096, {1: ("e2m1", 32, "ue8m0")})
    product("NVFP4 weights", 16, 28672, 4096, {1: ("e2m1", 16, "ue4m3")})
    for name, left, right in (("rows", "row", "row"), ("blocks", 128, (128, 128)), ("groups", 128, 128)):
        product(f"fp8 in {name}", 4096, 8192, 8192, {0: ("e4m3", left), 1: ("e4m3", right)})
    weights = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    in_fp8: Schemes = dict.fromkeys((1, 2, 3), ("e4m3", "row"))
    for tokens in (16, 4096):
        measure(f"MLP, fp8 weights, {tokens:,} tokens", mlp, [(tokens, WIDTH), *weights], in_fp8, (), "fp8")
    measure("MLP, training in fp8, 8,192 tokens", mlp, [(8192, WIDTH), *weights], {}, (0, 1, 2, 3), "fp8")
    adapted = [(1024, WIDTH), (WIDTH, WIDTH), (16, WIDTH), (WIDTH, 16)]
    measure("Training LoRA on int4, 1,024 tokens", lora, adapted, {1: ("int4", 128)}, (0, 2, 3))


if __name__ == "__main__":
    main()
