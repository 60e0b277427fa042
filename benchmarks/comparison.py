"""One function under eager PyTorch, torch.compile and fusemm, as a row of a Markdown table."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import fusemm
import torch
from timing import ON_GPU, Captured, Run, machine, race


def print_header() -> None:
    if not ON_GPU:
        sys.exit("This benchmark needs a GPU.")
    print(f"{machine()}. Times are in microseconds.\n")
    print("| Case | Eager | Compiled | fusemm | Speedup | Compiled's MB | fusemm's MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")


def is_trained(argument: Any) -> bool:
    return bool(getattr(argument, "requires_grad", False))


def step(function: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    """The results, and the gradients that are wanted."""
    arguments = [a.detach().requires_grad_() if is_trained(a) else a for a in arguments]
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    values = [result.detach() for result in results]
    trained = list(filter(is_trained, arguments))
    return [*values, *(torch.autograd.grad(results, trained, values) if trained else ())]


def peak_megabytes(run: Run) -> float:
    run()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return float(torch.cuda.max_memory_allocated() - held) / 1e6


def compare(name: str, function: Callable[..., Any], copies: list[list[Any]], ours: list[list[Any]]) -> bool:
    """Prints a row, and says whether fusemm's results are eager's. A run takes each copy of the arguments."""
    torch.compiler.reset()
    contenders = {
        "eager": (function, copies),
        "compiled": (torch.compile(function, dynamic=False), copies),
        "fusemm": (fusemm.jit(function), ours),
    }
    calls = {who: [partial(step, f, a) for a in arguments] for who, (f, arguments) in contenders.items()}
    peaks = {who: peak_megabytes(steps[0]) for who, steps in calls.items()}
    runs = {who: Captured(partial(in_turn, steps)) for who, steps in calls.items()}
    times = {who: time / len(copies) for who, time in race(runs).items()}
    pairs = zip(runs["fusemm"](), runs["eager"](), strict=True)
    is_right = all((found - wanted).norm() < 0.02 * wanted.norm() for found, wanted in pairs)
    verdict = f"{min(times['eager'], times['compiled']) / times['fusemm']:.2f}x" if is_right else "WRONG"
    cells = [f"{time:,.{0 if time >= 100 else 1}f}" for time in times.values()] + [verdict]
    cells += [f"{peaks[who]:,.0f}" for who in ("compiled", "fusemm")]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return is_right


def in_turn(steps: list[Any]) -> Any:
    return [run() for run in steps][-1]
