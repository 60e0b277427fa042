"""Times the CPU back end by size, threads, SIMD level and kind of weights, and beside its peers."""

import argparse
import os
import re
import shutil
import subprocess
from functools import partial
from typing import Any
from unittest import mock

import fusemm
import torch
from timing import Run, race

LEVELS = ["portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx", "neon", "neon_dot"]


def product(x: Any, w: Any, transposed: bool = True) -> Run:
    """Planned now, for the present thread count and SIMD level."""
    launch: Run = fusemm.jit(lambda x, w: x @ (w.mT if transposed else w)).prepare(x, w)
    launch()
    return launch


def scaling() -> None:
    calls, sizes = {}, {}
    for threads in (1, torch.get_num_threads()):
        torch.set_num_threads(threads)
        for size in (1024, 4096):
            name = f"{size} cubed, {threads} threads"
            calls[name], sizes[name] = product(torch.randn(size, size), torch.randn(size, size)), size
    for name, microseconds in race(calls, turn_seconds=0.3).items():
        print(f"{name}: {2e-3 * sizes[name] ** 3 / microseconds:.0f} GFLOP/s")


def levels() -> None:
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.int8):
        x, w = (32 * torch.randn(2, 1024, 1024)).to(dtype)
        calls = {}
        for level in LEVELS:
            try:
                with mock.patch.dict(os.environ, FUSEMM_SIMD=level):
                    calls[level] = product(x, w)
            except fusemm.Unsupported:
                continue
        rates = (f"{name} {2e-3 * 1024**3 / microseconds:.0f}" for name, microseconds in race(calls).items())
        print(dtype, *rates, "GOP/s")


def show(label: str, microseconds: dict[str, float]) -> None:
    print(f"{label}:", ", ".join(f"{name} {time / 1e3:.2f}" for name, time in microseconds.items()), "ms")


def packing() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        w = torch.randn(4096, 4096, dtype=dtype)
        packed = fusemm.Packed(w)
        for rows in (1, 16, 128):
            x = torch.randn(rows, 4096, dtype=dtype)
            calls = {"x @ w.mT": product(x, w), "x @ w": product(x, w, False), "packed": product(x, packed)}
            show(f"{dtype} {rows} rows", race(calls))


def quantized() -> None:
    w = torch.randn(4096, 4096)
    forms: list[Any] = [
        ("int4", 128, "f16"),
        ("int4", 32, "bf16"),
        ("e2m1", 16, "ue4m3"),
        ("int8", "row"),
        ("e4m3", 128),
    ]
    weights = {"f32": w} | {f"{form[0]}/{form[1]}": fusemm.quantize(w, *form) for form in forms}
    for rows in (1, 4, 8, 16, 32, 128, 512):
        x = torch.randn(rows, 4096)
        show(f"{rows} rows", race({name: product(x, weight) for name, weight in weights.items()}, rounds=15))


def onednn_int8(x: Any, w: Any) -> Run:
    """PyTorch's quantized linear layer, with its weights packed beforehand."""
    onednn, outputs = torch.ops.onednn, len(w)
    weights = onednn.qlinear_prepack(w, x.shape), torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    unsigned = (x.short() + 128).byte()
    return partial(
        onednn.qlinear_pointwise, unsigned, 1.0, 128, *weights, None, 1.0, 0, torch.float32, "none", [], ""
    )


def ggml_times(rows: int, n: int, k: int) -> dict[str, float]:
    """From llama.cpp's own benchmark, if that is on the PATH."""
    if (program := shutil.which("test-backend-ops")) is None:
        return {}
    cases = f"type_a=(q4_0|q8_0|bf16),type_b=f32,m={n},n={rows},k={k},"
    words = [program, "perf", "-b", "CPU", "-o", "MUL_MAT", "-p", cases]
    report = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    return {
        f"llama.cpp {kind}": float(time)
        for kind, time in re.findall(r"type_a=(\w+).* ([\d.]+) us/run", report)
    }


def peers() -> None:
    # The sizes and the threads are those of llama.cpp's benchmark.
    n, k = 4096, 14336
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 2))
    w = torch.randn(n, k, dtype=torch.bfloat16)
    weights = {"bf16": w} | {kind: fusemm.quantize(w, kind, 32, "f16") for kind in ("int4", "int8")}
    w_codes = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    for rows in (1, 8, 512):
        x, x_codes = (
            torch.randn(rows, k, dtype=w.dtype),
            torch.randint(-128, 128, (rows, k), dtype=torch.int8),
        )
        calls = {name: product(x, weight) for name, weight in weights.items()}
        calls["int8 x int8"] = product(x_codes, w_codes)
        calls["PyTorch bf16"] = partial(torch.mm, x, w.mT)
        calls["oneDNN int8 x int8"] = onednn_int8(x_codes, w_codes)
        show(f"{rows} rows", race(calls) | ggml_times(rows, n, k))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scaling, levels, packing, quantized, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
