"""Times fusemm beside those of quack, Humming, Liger and DeepGEMM that are installed, on their cases.

    python benchmarks/peers.py [--only TEXT] [--untuned]

It prints a Markdown table. docs/performance.md has the method.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import ceil
from typing import Any

import fusemm
import losses
import mixtures
import torch
from comparison import step
from libraries import Case
from products import argument_sets, one_after_another
from timing import ON_GPU, Run, listed, machine, race
from workloads import GPU_SUITES, INT4, Workload, quantized

# The package of each, and our module for it.
LIBRARIES = {
    "quack": ("quack", "quack_kernels"),
    "Humming": ("humming", "humming_kernels"),
    "Liger": ("liger_kernel", "liger_kernels"),
    "DeepGEMM": ("deep_gemm", "deepgemm_kernels"),
}
WORKLOADS = [
    *(workload for suite in ("fused", "dense", "awkward", "quantized") for workload in GPU_SUITES[suite]),
    quantized("MXFP4 weights", 16, 28672, 4096, ("e2m1", 32, "ue8m0")),
    quantized("fp8 in blocks", 4096, 8192, 8192, ("e4m3", (128, 128)), ("e4m3", 128)),
]

Kernels = dict[str, Callable[..., Run]]


def product_case(workload: Workload) -> Case:
    return Case(workload.name, workload.label, workload.function, argument_sets(workload), workload.schemes)


def experts_case(name: str, kind: str, mixture: mixtures.Mixture) -> Case:
    schemes = (None, INT4, INT4) if mixture.is_int4 else ()
    return Case(name, kind, mixtures.layer, [mixtures.random_arguments(mixture)], schemes)


def loss_case(name: str, loss: losses.Loss) -> Case:
    return Case(name, loss.function.__name__, loss.function, [losses.random_arguments(loss)])


def cases() -> Iterator[tuple[str, str, Callable[[], Case]]]:
    """The name and kind of each, and what allocates it."""
    for workload in WORKLOADS:
        yield workload.name, workload.label, partial(product_case, workload)
    for mixture in mixtures.MIXTURES:
        name, kind = f"Experts: {mixture.name}", "int4 experts" if mixture.is_int4 else "experts"
        yield name, kind, partial(experts_case, name, kind, mixture)
    for loss in losses.LOSSES:
        name = f"Loss: {loss.name}"
        yield name, loss.function.__name__, partial(loss_case, name, loss)


def our_runs(case: Case, strategy: str) -> list[Run]:
    function = fusemm.jit(case.function, strategy=strategy)
    runs: list[Run] = []
    for arguments in case.sets:
        pairs = zip(arguments, case.schemes, strict=False)
        coded = [fusemm.quantize(t, *scheme) if scheme else t for t, scheme in pairs]
        runs.append(partial(step, function, coded + arguments[len(coded) :]))
    return runs


def check(case: Case, results: Any, expected: list[Any]) -> None:
    """That a contender did the whole job. Each quantizes in its own way, so the bound is then loose."""
    bound = 0.25 if any(case.schemes) else 0.02
    for found, wanted in zip(listed(results), expected, strict=True):
        error = (found.reshape(wanted.shape).float() - wanted).norm() / wanted.float().norm()
        if not error < bound:
            raise ValueError(f"a result is off by {error:.3f} of its norm")


def measure(case: Case, libraries: dict[str, Kernels], strategies: dict[str, str]) -> dict[str, float]:
    """The microseconds of each contender that can run the case."""
    expected = step(case.function, case.sets[-1])
    is_short = case.kind not in ("cross_entropy", "smoothed", "capped")
    repeats = ceil(8 / len(case.sets)) if is_short else 1

    def checked(calls: list[Run]) -> Run:
        # Liger's losses wait for the device, which a graph cannot hold.
        run = one_after_another(calls * repeats) if is_short else calls[0]
        check(case, run(), expected)
        return run

    runs = {}
    for name, kernels in libraries.items():
        try:
            runs[name] = checked([kernels[case.kind](case, *arguments) for arguments in case.sets])
        except Exception as error:
            print(f"{name} cannot run {case.name}: {error!r:.200}", file=sys.stderr)
    if not runs:
        return {}
    runs |= {name: checked(our_runs(case, strategy)) for name, strategy in strategies.items()}
    times = race(runs, rounds=5, turn_seconds=0.03)
    return {name: time / (repeats * len(case.sets)) for name, time in times.items()}


def run_cases(only: str, libraries: dict[str, Kernels], strategies: dict[str, str]) -> list[float]:
    columns = [*libraries, *strategies]
    print(f"| Case | {' | '.join(columns)} | Speedup |\n|---|{'--:|' * (len(columns) + 1)}")
    speedups = []
    for name, kind, allocate in cases():
        serving = {library: kernels for library, kernels in libraries.items() if kind in kernels}
        if only not in name or not serving or not (times := measure(allocate(), serving, strategies)):
            continue
        best = min(time for who, time in times.items() if who in libraries)
        speedups.append(best / times[columns[-1]])
        cells = [
            f"{times[who]:,.{0 if times[who] >= 1000 else 1}f}" if who in times else "" for who in columns
        ]
        print(f"| {name} | {' | '.join(cells)} | {speedups[-1]:.2f}x |", flush=True)
        torch.cuda.empty_cache()
    return speedups


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--untuned", action="store_true", help="do not tune fusemm")
    options = parser.parse_args()
    installed = {name: module for name, (package, module) in LIBRARIES.items() if find_spec(package)}
    if not ON_GPU or not installed:
        parser.error(f"it needs a GPU, and one of {', '.join(LIBRARIES)}")
    libraries = {name: import_module(f"libraries.{module}").KERNELS for name, module in installed.items()}
    # The untuned function is planned first, while there is no record for it to find.
    strategies = {"Untuned": "auto"} | ({} if options.untuned else {"Tuned": "autotune"})

    print(f"{machine()}. Times are in microseconds.\n")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("FUSEMM_CACHE_DIR", empty_cache)
        speedups = run_cases(options.only, libraries, strategies)
    if not speedups:
        parser.error(f"no library that is installed serves a case whose name holds {options.only!r}")
    blanks = " |" * (len(libraries) + len(strategies))
    print(f"| **Geometric mean** |{blanks} **{statistics.geometric_mean(speedups):.2f}x** |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
