"""Checks of the arguments that name a library, a device or a file, or must be a tensor."""

from __future__ import annotations

import importlib
import os
import re

from ._kinds import ARRAY_CLASSES, KINDS
from ._libraries import Library
from ._native import InvalidArgument

PathName = str | os.PathLike[str]


def checked_library(what: str, tensor: object) -> Library:
    library = KINDS[type(tensor)]
    if not isinstance(library, Library):
        raise InvalidArgument(f"{what} is a {type(tensor).__name__}, but it must be a tensor")
    return library


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgument(f"{what} is {name!r}, but it must be a str")
    return name


def library_named(name: str) -> Library:
    if checked_name("library", name) not in ARRAY_CLASSES:
        raise InvalidArgument(f"unknown library {name!r}: the known ones are {', '.join(ARRAY_CLASSES)}")
    library = KINDS[getattr(importlib.import_module(name), ARRAY_CLASSES[name])]
    assert isinstance(library, Library)
    return library


def gpu_named(device: object, library: Library) -> int | None:
    found = re.fullmatch(r"cpu|(cuda)(?::(\d{1,4}))?", str(device))
    if found is None:
        raise InvalidArgument(f"device is {device!r}, but it must be 'cpu', 'cuda' or such as 'cuda:0'")
    if found[1] is None:
        return None
    if library.name == "NumPy":
        raise InvalidArgument(f"device is {device!r}, but NumPy's arrays are all on the host")
    return library.current_gpu() if found[2] is None else int(found[2])


def encoded_path(path: PathName) -> bytes:
    if not isinstance(path, str | os.PathLike) or b"\0" in os.fsencode(path):
        raise InvalidArgument(f"{path!r} is not a path")
    return os.fsencode(path)
