"""Tells the library where pip has put NVRTC."""

import sys
from functools import cache
from pathlib import Path

from . import _native


@cache
def point_at_nvrtc() -> None:
    """NVIDIA's pip packages put it where the system's loader does not look."""
    folders = [
        Path(root, "nvidia", package, "lib") for package in ("cu13", "cuda_nvrtc") for root in sys.path
    ]
    _native.search_for_nvrtc_in([str(folder.absolute()) for folder in folders if folder.is_dir()])
