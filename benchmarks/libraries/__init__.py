"""Other kernel libraries, as peers.py runs them.

Each module has `KERNELS`: for each kind of case that the library serves, a function from the case and
one set of its arguments to a run. What a server does once, such as repacking a weight, is not timed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from workloads import Scheme


class Case(NamedTuple):
    name: str
    kind: str
    function: Callable[..., Any]
    sets: list[list[Any]]
    schemes: tuple[Scheme | None, ...] = ()  # How each argument is quantized, for those that are.


def _weighted_sum(rows: Any, share: Any, slots: Any) -> Any:
    return (rows * share[:, None])[slots].sum(dim=1)


# None of the libraries has a kernel that brings the experts' rows back to their tokens.
weighted_sum = torch.compile(_weighted_sum, dynamic=False)


def starts_and_end(ends: Any) -> Any:
    return torch.nn.functional.pad(ends, (1, 0))
