"""How the benchmarks time their contenders."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from math import ceil
from typing import Any, TypeVar

import torch

ON_GPU = torch.cuda.is_available()

Run = Callable[[], Any]
Name = TypeVar("Name")


def machine() -> str:
    return f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, PyTorch {torch.__version__}"


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


class Captured:
    """A replay of `run` as a CUDA graph. Its results start as NaN, so they hold only what a replay wrote."""

    def __init__(self, run: Run) -> None:
        self.run = run  # It owns the memory that the graph reads.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.results = run()
        for result in listed(self.results):
            result.fill_(torch.nan if result.is_floating_point() else 0)

    def __call__(self) -> Any:
        self.graph.replay()
        return self.results


def seconds_each(run: Run, count: int) -> float:
    def now() -> float:
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    # Meanwhile the clock settles to this contender's power draw, and the last one's threads stop spinning.
    for _ in range(count):
        run()
    start = now()
    for _ in range(count):
        run()
    return (now() - start) / count


def race(runs: Mapping[Name, Run], rounds: int = 7, turn_seconds: float = 0.04) -> dict[Name, float]:
    """The median microseconds of each. They take turns in shuffled order, so that drift slows them alike."""
    counts = {name: ceil(turn_seconds / seconds_each(run, 2)) for name, run in runs.items()}
    samples: dict[Name, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name in random.sample(list(runs), len(runs)):
            samples[name].append(seconds_each(runs[name], counts[name]))
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}
