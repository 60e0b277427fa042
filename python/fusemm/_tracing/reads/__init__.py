"""Finds all that a function reads while it is traced, so that each later call can check it.

`follower` watches the bytecode as it runs, through a `shadow` of each frame, and tells a `record` what is
read from which object. The record's `places` become `guards`, which the extension module runs. `objects` and
`code` say what can be followed.
"""

from .code import origin_of
from .follower import Follower
from .guards import Guards, Load, Step
from .objects import is_constant
from .observer import UNKNOWN, Observer, Query
from .record import Reads

__all__ = [
    "UNKNOWN",
    "Follower",
    "Guards",
    "Load",
    "Observer",
    "Query",
    "Reads",
    "Step",
    "is_constant",
    "origin_of",
]
