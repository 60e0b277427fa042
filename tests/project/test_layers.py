"""Each folder includes only itself and the layers before its own, and no target includes another."""

import re
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAYERS = [
    "core",
    "cache io gpu/tile",
    "ir gpu/device",
    "grad lower",
    "target",
    "target/model cpu npu gpu/plan",
    "npu/model gpu/codegen",
    "gpu/loops gpu/cuda gpu/model",
    "tune",
    "api",
    "quantization",
    "c cli python",
]
TARGETS = {"cpu", "gpu", "npu"}
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer.split()}
# The public headers that core does not implement.
PUBLIC = {
    "value.hpp": "ir",
    "function.hpp": "api",
    "memory.hpp": "api",
    "quantized.hpp": "quantization",
    "checkpoint.hpp": "quantization",
    "fusemm.hpp": "quantization",
    "fusemm.h": "c",
}


def folder_of(name):
    """Of a file, named as an #include names it."""
    first, *rest = PurePosixPath(name).parts
    if first == "fusemm":
        return PUBLIC.get(rest[-1], "core")
    inner = f"{first}/{rest[0]}"
    return inner if inner in DEPTH else first


def faults(name, source):
    own = folder_of(name)
    if own not in DEPTH:
        yield f"{name}: the folder {own} is in no layer"
        return
    for header in re.findall(r'^\s*#\s*include\s*"([^"]+/[^"]+)"', source, re.MULTILINE):
        other = folder_of(header)
        if name.startswith("fusemm/") and not header.startswith("fusemm/"):
            yield f"{name} is public, and includes the private {header}"
        elif other != own and DEPTH.get(other, len(LAYERS)) >= DEPTH[own]:
            yield f"{name} includes {header}, but {other} is not below {own}"
        elif len(TARGETS & {own.split("/")[0], other.split("/")[0]}) > 1:
            yield f"{name} includes {header}, of another target"


def sources():
    for folder, base in [("src", "src"), ("include", "include"), ("python", ""), ("cli", "")]:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".cpp", ".hpp", ".cuh", ".h"):
                yield path.relative_to(ROOT / base).as_posix(), path.read_text()


def test_folders_include_in_one_direction():
    files = dict(sources())
    assert {"core/text.hpp", "fusemm/value.hpp", "python/src/module.cpp"} <= files.keys()
    assert [fault for name, source in files.items() for fault in faults(name, source)] == []


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("ir/a.cpp", "lower/step.hpp"),
        ("cpu/a.cpp", "gpu/tile/a.hpp"),
        ("gpu/plan/a.cpp", "gpu/loops/wgmma/a.hpp"),
        ("ir/a.cpp", "../api/a.hpp"),
        ("lower/a.cpp", "fusemm/function.hpp"),
        ("fusemm/function.hpp", "core/text.hpp"),
        ("elsewhere/a.cpp", "core/text.hpp"),
    ],
)
def test_a_wrong_include_is_found(name, header):
    assert len(list(faults(name, f'#include "{header}"'))) == 1
