"""What products.py times. Each function is at once the eager peer, the compiler's input and the reference."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

Scheme = tuple[Any, ...]  # The arguments of fusemm.quantize, after the tensor.


@dataclass(frozen=True)
class Workload:
    label: str
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]  # The first two are the operands'.
    sizes: tuple[int, ...]  # M, N and K, after the batch if there is one.
    dtype: Any = torch.bfloat16
    precision: str = "strict"
    library: Callable[..., Any] | None = None  # One call of PyTorch's that does it all.
    schemes: tuple[Scheme | None, Scheme | None] = (None, None)  # How fusemm's operands are quantized.
    type_name: str = ""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.label, self.type_name, " x ".join(map(str, self.sizes)))))

    def typed(self, dtype: Any, name: str, **changes: Any) -> "Workload":
        return replace(self, type_name=name, dtype=dtype, **changes)


def linear(m: int, n: int, k: int) -> Workload:
    return Workload("x @ w.mT", lambda x, w: x @ w.mT, ((m, k), (n, k)), (m, n, k))


def plain(m: int, n: int, k: int) -> Workload:
    return Workload("x @ w", lambda x, w: x @ w, ((m, k), (k, n)), (m, n, k))


def weight_gradient(m: int, n: int, k: int) -> Workload:
    return Workload("x.mT @ w", lambda x, w: x.mT @ w, ((k, m), (k, n)), (m, n, k))


def scores(heads: int, tokens: int, width: int) -> Workload:
    shape = (heads, tokens, width)
    return Workload("Batched", lambda q, k: q @ k.mT, (shape, shape), (heads, tokens, tokens, width))


def f32_result(m: int, n: int, k: int) -> Workload:
    return replace(
        plain(m, n, k).typed(torch.float16, "f16"),
        label="f32 result",
        function=lambda x, w: (x @ w).float(),
        library=lambda x, w: torch.mm(x, w, out_dtype=torch.float32),
    )


def gelu(m: int, n: int, k: int) -> Workload:
    return Workload(
        "Bias and GELU",
        lambda x, w, bias: F.gelu(x @ w.mT + bias, approximate="tanh"),
        ((m, k), (n, k), (n,)),
        (m, n, k),
        library=lambda x, w, bias: torch._addmm_activation(bias, x, w.mT, use_gelu=True),
    )


def addmm(m: int, n: int, k: int) -> Workload:
    return Workload(
        "addmm",
        lambda x, w, addend: (x @ w.mT) / 2 + 2 * addend,
        ((m, k), (n, k), (m, n)),
        (m, n, k),
        library=lambda x, w, addend: torch.addmm(addend, x, w.mT, beta=2, alpha=0.5),
    )


def many_tensors(batch: int, m: int, n: int, k: int) -> Workload:
    def function(x: Any, w: Any, scaled: Any, added: Any, by_row: Any, by_column: Any) -> Any:
        inner = 1.5 * (x @ w) + (scaled / 2 + added)
        outer = (inner + 1).relu() + by_row + by_column
        return outer + inner, inner, inner.float().amax((0, 1)), outer.float().amax((0, 2))

    shapes = (batch, m, k), (batch, k, n), (batch, m, n), (batch, m, n), (m, 1), (n,)
    return Workload("4 side inputs, 2 outputs, 2 maxima", function, shapes, (batch, m, n, k))


def qkv(m: int, width: int) -> Workload:
    def function(x: Any, w: Any, bias: Any) -> Any:
        by_token = (x @ w + bias).view(m // 512, 512, 3, width // 64, 64)
        return by_token.permute(2, 0, 3, 1, 4).contiguous()

    n = 3 * width
    return Workload("QKV by head", function, ((m, width), (width, n), (n,)), (m, n, width))


def swiglu(m: int, n: int, k: int) -> Workload:
    def function(x: Any, w: Any) -> Any:
        both = x @ w.mT
        return F.silu(both[:, : n // 2]) * both[:, n // 2 :]

    return replace(linear(m, n, k), label="SwiGLU", function=function)


def rope(m: int, n: int, k: int) -> Workload:
    def function(x: Any, w: Any, cosines: Any, sines: Any) -> Any:
        real, imaginary = (x @ w.mT).view(m, n // 128, 128).chunk(2, -1)
        return torch.cat([real * cosines - imaginary * sines, imaginary * cosines + real * sines], -1)

    return Workload("RoPE", function, ((m, k), (n, k), (m, 1, 64), (m, 1, 64)), (m, n, k))


def residual(m: int, n: int, k: int) -> Workload:
    def function(x: Any, w: Any, skipped: Any, gamma: Any) -> Any:
        stream = x @ w.mT + skipped
        return stream, stream * gamma, (stream.float() ** 2).sum(-1)

    return Workload("Residual and RMS sum", function, ((m, k), (n, k), (m, n), (n,)), (m, n, k))


def squared_relu_backward(m: int, n: int, k: int) -> Workload:
    def function(upstream: Any, w: Any, saved: Any) -> Any:
        gradient = (upstream @ w) * (2 * saved.relu())
        return gradient, gradient.float().sum(0)

    return Workload("Squared ReLU backward", function, ((m, k), (k, n), (m, n)), (m, n, k))


def logsumexp(m: int, n: int, k: int) -> Workload:
    return replace(linear(m, n, k), label="logsumexp", function=lambda x, w: (x @ w.mT).float().logsumexp(-1))


def least_distance(m: int, n: int, k: int) -> Workload:
    def function(points: Any, centres: Any, squares: Any) -> Any:
        return (squares - 2 * (points @ centres.mT)).float().amin(-1)

    return Workload("Least distance", function, ((m, k), (n, k), (n,)), (m, n, k))


def quantized(label: str, m: int, n: int, k: int, right: Scheme, left: Scheme | None = None) -> Workload:
    return replace(linear(m, n, k), label=label, schemes=(left, right))


def in_f32(*workloads: Workload) -> list[Workload]:
    return [replace(workload, dtype=torch.float32) for workload in workloads]


INT4, INT8, FP8 = ("int4", 128), ("int8", "row"), ("e4m3", "row")

GPU_SUITES = {
    "fused": [
        gelu(16384, 3072, 768),
        addmm(8192, 4096, 1024),
        many_tensors(3, 768, 768, 128).typed(torch.float16, "f16"),
        many_tensors(4, 2048, 2048, 1024).typed(torch.float16, "f16"),
        qkv(16384, 768).typed(torch.float16, "f16"),
        swiglu(4096, 16384, 2048),
        swiglu(16, 28672, 4096),
        rope(4096, 5120, 4096),
        residual(8192, 2048, 2048),
        squared_relu_backward(16384, 4096, 1024),
        logsumexp(4096, 32000, 2048),
        least_distance(65536, 4096, 128).typed(torch.float16, "f16"),
    ],
    "dense": [
        *(linear(size, size, size) for size in (1024, 2048, 4096, 8192)),
        plain(4096, 4096, 4096).typed(torch.float16, "f16"),
        weight_gradient(4096, 4096, 8192),
        linear(4096, 6144, 4096),
        linear(4096, 4096, 14336),
        linear(16384, 3072, 768),
        scores(64, 1024, 128),
    ],
    "awkward": [
        linear(1, 4096, 14336),
        linear(16, 28672, 4096),
        linear(64, 4096, 4096),
        linear(256, 4096, 14336),
        linear(1152, 4096, 8192),
        weight_gradient(256, 256, 65536),
        f32_result(128, 30720, 64),
        linear(4096, 50257, 768),
        linear(4095, 4097, 4093),
    ],
    "wide": [
        linear(4096, 4096, 4096).typed(torch.float32, "f32"),
        linear(4096, 4096, 4096).typed(torch.float32, "TF32", precision="tf32"),
        linear(4096, 4096, 4096).typed(torch.float64, "f64"),
    ],
    "quantized": [
        *(quantized("int4 weights", m, 28672, 4096, INT4) for m in (1, 16, 64, 2048)),
        quantized("int8 weights", 16, 28672, 4096, INT8),
        quantized("int8 x int8", 4096, 8192, 8192, INT8, INT8),
        quantized("fp8 x fp8", 4096, 8192, 8192, FP8, FP8),
    ],
}

CPU_SUITES = {
    "fused": in_f32(
        gelu(512, 3072, 768),
        many_tensors(3, 768, 768, 128),
        qkv(1024, 768),
        swiglu(512, 4096, 512),
        logsumexp(256, 32000, 256),
        least_distance(16384, 1024, 64),
    ),
    "dense": [
        *in_f32(
            *(linear(size, size, size) for size in (64, 256, 1024, 2048)),
            plain(1024, 1024, 1024),
            linear(512, 3072, 768),
            linear(1, 4096, 4096),
            linear(16, 4096, 4096),
            weight_gradient(64, 64, 32768),
            linear(1023, 1025, 1021),
        ),
        linear(1024, 1024, 1024).typed(torch.float64, "f64"),
    ],
}


def random_suite(seed: int, count: int = 60) -> list[Workload]:
    """Plain products of shapes that the cost model was not fitted to."""
    source = random.Random(seed)

    def size(least: int, most: int, multiple: int) -> int:
        return math.ceil(least * math.pow(most / least, source.random()) / multiple) * multiple

    suite: list[Workload] = []
    while len(suite) < count:
        make = source.choice([linear, linear, plain, weight_gradient])
        m, n, k = size(8, 16384, 8), size(256, 32768, 32), size(128, 16384, 32)
        if 1e8 < m * n * k < 2e11:
            suite.append(make(m, n, k))
    return suite
