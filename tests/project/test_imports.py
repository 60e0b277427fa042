"""Each part of the Python package imports only itself and the layers before its own, and never in a circle.

Every import counts: those inside functions, under TYPE_CHECKING and through importlib too.
"""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PYTHON = Path(__file__).resolve().parents[2] / "python"
# A part is a module, or a folder without those of its subfolders that are named here.
LAYERS = [
    "_native",
    "_libraries _nested _nvrtc",
    "_kinds",
    "_arguments _checks _program _tiling _tracing.reads",
    "_tracing",
    "_pytorch",
    "_pytorch.capture",
    "_pytorch.inductor",
    "_packed _prepared",
    "_function",
    "_language",
    "_quantized",
    "_blas _checkpoints",
    "_modules",
    "__init__",
    "torch",
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}
FRAMEWORKS = {"cupy", "jax", "numpy", "torch"}
# It imports a library that the user names, from a fixed list.
COMPUTES_A_NAME = {"fusemm._checks"}


def sources():
    """By module. A package's own code goes by `package.__init__`."""
    paths = [*PYTHON.glob("fusemm/**/*.py"), *PYTHON.glob("fusemm/**/*.pyi")]
    return {".".join(path.relative_to(PYTHON).with_suffix("").parts): path.read_text() for path in paths}


def part_of(module):
    names = module.split(".")[1:]
    return ".".join(names[:2]) if ".".join(names[:2]) in DEPTH else names[0]


def nodes_of(tree, with_functions):
    for node in ast.iter_child_nodes(tree):
        if with_functions or not isinstance(node, ast.FunctionDef | ast.Lambda):
            yield node
            yield from nodes_of(node, with_functions)


def is_import_call(node):
    function = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return function.rpartition(".")[2] in ("import_module", "__import__")


def names_imported(module, source, with_functions=True):
    """Absolute names, of modules or of what they hold. None for one that is computed."""
    package = module.rpartition(".")[0]
    for node in nodes_of(ast.parse(source), with_functions):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif is_import_call(node):
            is_literal = node.args and isinstance(node.args[0], ast.Constant)
            yield importlib.util.resolve_name(node.args[0].value, package) if is_literal else None


def modules_imported(module, files, with_functions=True):
    """Those of the package, with the folders that Python must enter to reach them."""
    for name in filter(None, names_imported(module, files[module], with_functions)):
        names = name.split(".")
        prefixes = [".".join(names[: count + 1]) for count in range(len(names))]
        way = [found for prefix in prefixes for found in (prefix, f"{prefix}.__init__") if found in files]
        yield from (folder for folder in way[:-1] if not module.startswith(folder.removesuffix("__init__")))
        yield from way[-1:]


def faults(files):
    graph = {module: set(modules_imported(module, files)) for module in files}
    for module, imported in graph.items():
        own = part_of(module)
        if own not in DEPTH:
            yield f"{module} is in no layer"
            continue
        if module not in COMPUTES_A_NAME and None in names_imported(module, files[module]):
            yield f"{module} computes the name of an import, which cannot be checked"
        for other in sorted(imported):
            if part_of(other) != own and DEPTH.get(part_of(other), len(LAYERS)) >= DEPTH[own]:
                yield f"{module} imports {other}, but {part_of(other)} is not below {own}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other in a circle: {', '.join(error.args[1])}"

    loaded = ["fusemm.__init__"]
    for module in loaded:
        loaded += sorted(set(modules_imported(module, files, with_functions=False)) - set(loaded))
        names = filter(None, names_imported(module, files[module], with_functions=False))
        for framework in FRAMEWORKS.intersection(name.partition(".")[0] for name in names):
            yield f"importing fusemm loads {module}, which imports {framework}"


def test_modules_import_in_one_direction():
    files = sources()
    assert DEPTH.keys() == set(map(part_of, files))
    assert list(faults(files)) == []


SMALL_PACKAGE = {
    "fusemm.__init__": "from ._function import jit",
    "fusemm._function": "from ._tracing.tracer import ACTIVE\ndef call():\n from ._pytorch import dispatch",
    "fusemm._pytorch.__init__": "",
    "fusemm._pytorch.dispatch": "import torch",
    "fusemm._pytorch.capture.dynamo": "from .. import dispatch",
    "fusemm._tracing.__init__": "",
    "fusemm._tracing.proxy": "",
    "fusemm._tracing.tracer": "from .proxy import Proxy",
}


@pytest.mark.parametrize(
    ("module", "source", "fault"),
    [
        ("_kinds", "from ._function import jit", "_function is not below _kinds"),
        ("_kinds", "import fusemm._function", "_function is not below _kinds"),
        ("_kinds", "from . import jit", "__init__ is not below _kinds"),
        ("_tracing.a", "def f():\n from .._pytorch import dispatch", "_pytorch is not below _tracing"),
        ("_tracing.a", "importlib.import_module('fusemm._function')", "_function is not below _tracing"),
        ("_tracing.a", "__import__(name)", "computes the name"),
        ("_pytorch.a", "from .capture import dynamo", "capture is not below _pytorch"),
        ("_tracing.proxy", "if TYPE_CHECKING:\n from .tracer import Tracer", "in a circle"),
        ("_function", "from ._pytorch import dispatch", "dispatch, which imports torch"),
        ("_elsewhere", "", "in no layer"),
    ],
)
def test_a_wrong_import_is_found(module, source, fault):
    assert list(faults(SMALL_PACKAGE)) == []
    assert any(fault in found for found in faults(SMALL_PACKAGE | {f"fusemm.{module}": source}))
