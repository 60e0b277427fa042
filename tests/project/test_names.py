"""One name means one type, so a search for it finds one definition."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFINITION = re.compile(
    r"^(?P<indent> *)(?:template <.*> )?"
    r"(?:(?:struct|class|union|enum class) (?:alignas\(\w+\) )?(?P<type>\w+)(?: final)?(?: :[^;{]*)? \{"
    r"|using (?P<alias>\w+) =)",
    re.MULTILINE,
)
RAW_STRING = re.compile(r'R"(\w*)\(.*?\)\1"', re.DOTALL)


def repeated_names(sources):
    """Members may share a name, as every reducer's State does, since their owners tell them apart."""
    files = defaultdict(list)
    in_a_namespace = set()
    for path, source in sources.items():
        for found in DEFINITION.finditer(RAW_STRING.sub("", source)):
            if found["alias"] and found["indent"]:
                continue
            name = found["type"] or found["alias"]
            files[name].append(path)
            if not found["indent"]:
                in_a_namespace.add(name)
    return {name: files[name] for name in in_a_namespace if len(files[name]) > 1}


def test_no_name_means_two_types():
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text()
        for folder in ("src", "cli", "python/src")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".hpp", ".cuh")
    }
    assert "src/lower/step.hpp" in sources
    assert repeated_names(sources) == {}


def test_a_repeated_name_is_found():
    sources = {
        "a": "struct Tile {\n  struct State {};\n};\nusing Axis = int;\nclass Plan;\n",
        "b": "class Plan : Base {\n  struct Tile {};\n  struct State {};\n};\nenum class Axis {};\n",
    }
    assert repeated_names(sources) == {"Tile": ["a", "b"], "Axis": ["a", "b"]}
