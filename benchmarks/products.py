"""Times products and their epilogues under fusemm and its peers, and checks fusemm's results against f64.

    python benchmarks/products.py [--suites fused,dense] [--only TEXT] [--json FILE]

It prints a Markdown table for each suite. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from math import ceil, inf
from pathlib import Path
from typing import Any

import fusemm
import torch
from timing import ON_GPU, Captured, Run, listed, machine, race
from workloads import CPU_SUITES, FP8, GPU_SUITES, INT4, INT8, Workload, random_suite

DEVICE = "cuda" if ON_GPU else "cpu"
OURS = {"untuned": "auto", "tuned": "autotune"}
COMPILED_SUITES = ("fused", "awkward")
# Three times an H100's L2 cache.
ROTATED_BYTES = 150 << 20
LIMITS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-14, torch.float64: 2**-43}

Arguments = list[Any]


def random_arguments(workload: Workload) -> Arguments:
    arguments = [torch.randn(shape, dtype=workload.dtype, device=DEVICE) for shape in workload.shapes]
    arguments[1] /= workload.sizes[-1] ** 0.5
    return arguments


def argument_sets(workload: Workload) -> list[Arguments]:
    """On a GPU, so many that no call finds its inputs in the cache."""
    first = random_arguments(workload)
    held = sum(argument.nbytes for argument in first) / (4 if any(workload.schemes) else 1)
    count = min(ceil(ROTATED_BYTES / held), 32) if ON_GPU else 1
    return [first] + [random_arguments(workload) for _ in range(count - 1)]


def with_codes(workload: Workload, arguments: Arguments) -> Arguments:
    pairs = zip(arguments, workload.schemes, strict=False)
    return [fusemm.quantize(t, *scheme) if scheme else t for t, scheme in pairs] + arguments[2:]


def pytorch_quantized(workload: Workload, x: Any, w: Any) -> Run | None:
    """PyTorch's own kernel for these codes, if it has a fast one. That for int8 applies no scales."""
    ones = partial(torch.ones, device=DEVICE)
    if workload.schemes == (None, INT4):
        codes = torch.randint_like(w[:, ::2], 256, dtype=torch.uint8).contiguous()
        table = ones(w.shape[1] // 128, len(w), 2, dtype=x.dtype)
        return partial(torch._weight_int4pack_mm, x, torch._convert_weight_to_int4pack(codes, 8), 128, table)
    if workload.schemes == (INT8, INT8):
        x, w = ((127 * t / t.abs().amax(1, True)).to(torch.int8) for t in (x, w))
        return partial(torch._int_mm, x, w.mT)
    if workload.schemes == (FP8, FP8):
        x, w = ((448 * t / t.abs().amax(1, True)).to(torch.float8_e4m3fn) for t in (x, w))
        return partial(torch._scaled_mm, x, w.mT, ones(len(x), 1), ones(1, len(w)), out_dtype=workload.dtype)
    return None


def peers(workload: Workload, suite: str, sets: list[Arguments]) -> dict[str, list[Run]]:
    functions: dict[str, Callable[..., Any]] = {"eager": workload.function}
    if workload.library:
        functions["library"] = workload.library
    if suite in COMPILED_SUITES:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(workload.function, dynamic=False)
    calls: dict[str, list[Run]] = {
        name: [partial(function, *arguments) for arguments in sets] for name, function in functions.items()
    }
    if suite == "dense" and not ON_GPU:
        calls["numpy"] = [partial(workload.function, *(argument.numpy() for argument in sets[0]))]
    if kernels := [kernel for x, w, *_ in sets if (kernel := pytorch_quantized(workload, x, w))]:
        calls["library"] = kernels
    return calls


def one_after_another(calls: list[Run]) -> Run:
    def run() -> Any:
        for call in calls[:-1]:
            call()
        return calls[-1]()

    run()
    return Captured(run) if ON_GPU else calls[0]


def worst_error(workload: Workload, arguments: Arguments, results: Any) -> float:
    """As a share of what the result's type allows."""
    values = (fusemm.dequantize(a) if isinstance(a, fusemm.Quantized) else a for a in arguments)
    shares = []
    for result, exact in zip(
        listed(results), listed(workload.function(*(value.double() for value in values))), strict=True
    ):
        limit = LIMITS[torch.float16 if workload.precision == "tf32" else result.dtype]
        errors = (result - exact).abs() / (exact.abs() + exact.square().mean().sqrt())
        shares.append(float(errors.max().nan_to_num(inf)) / (4 * limit))
    return max(shares)


def measure(workload: Workload, suite: str) -> dict[str, Any]:
    torch.backends.cuda.matmul.allow_tf32 = workload.precision == "tf32"
    sets = argument_sets(workload)
    calls = peers(workload, suite, sets)
    our_sets = [with_codes(workload, arguments) for arguments in sets]
    # The untuned function is planned first, while there is no record for it to find.
    for name, strategy in OURS.items():
        function = fusemm.jit(workload.function, strategy=strategy, precision=workload.precision)
        calls[name] = [partial(function, *arguments) for arguments in our_sets]

    repeats = ceil(8 / len(sets)) if ON_GPU else 1
    runs = {name: one_after_another(each * repeats) for name, each in calls.items()}
    times = race(runs, rounds=5, turn_seconds=0.03) if ON_GPU else race(runs, turn_seconds=0.15)
    return {
        "suite": suite,
        "name": workload.name,
        "peer": min(times.keys() - OURS.keys(), key=times.__getitem__),
        "microseconds": {name: time / (repeats * len(sets)) for name, time in times.items()},
        "error": max(worst_error(workload, our_sets[-1], runs[name]()) for name in OURS),
    }


def speedup(row: dict[str, Any], ours: str = "tuned") -> float:
    return float(row["microseconds"][row["peer"]] / row["microseconds"][ours])


def run_suite(suite: str, workloads: list[Workload]) -> list[dict[str, Any]]:
    print(f"\n| {suite} | Best peer | Its time | Untuned | Tuned | Speedup |\n|---|---|--:|--:|--:|--:|")
    rows = []
    for workload in workloads:
        row = measure(workload, suite)
        times = " | ".join(f"{row['microseconds'][name]:,.1f}" for name in (row["peer"], *OURS))
        verdict = f"{speedup(row):.2f}x" if row["error"] < 1 else "WRONG"
        print(f"| {workload.name} | {row['peer']} | {times} | {verdict} |", flush=True)
        rows.append(row)
    untuned, tuned = (statistics.geometric_mean(speedup(row, name) for row in rows) for name in OURS)
    print(f"| **Geometric mean** | | | {untuned:.2f}x | | **{tuned:.2f}x** |")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    suites = GPU_SUITES if ON_GPU else CPU_SUITES
    parser.add_argument("--suites", default=",".join(suites), help="of these and random: %(default)s")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--seed", type=int, default=0, help="of the random suite's shapes")
    parser.add_argument("--json", type=Path, help="write every time here")
    options = parser.parse_args()
    suites = suites | {"random": random_suite(options.seed)}
    chosen = {}
    for suite in options.suites.split(","):
        if suite not in suites:
            parser.error(f"unknown suite {suite!r}: the known ones are {', '.join(suites)}")
        if workloads := [workload for workload in suites[suite] if options.only in workload.name]:
            chosen[suite] = workloads
    if not chosen:
        parser.error(f"no case's name holds {options.only!r}")

    print(f"{machine()}. Times are in microseconds.")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("FUSEMM_CACHE_DIR", empty_cache)
        rows = [row for suite, workloads in chosen.items() for row in run_suite(suite, workloads)]
    if options.json:
        options.json.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1))
    return 0 if all(row["error"] < 1 for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
