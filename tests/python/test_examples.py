"""Each example checks its own result. tests/models runs generate.py, which needs transformers."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"common.py", "generate.py"})
)
def test_example(name, monkeypatch, capsys):
    assert "float64 within" in run(name, monkeypatch, capsys)


def test_the_demo_needs_only_numpy(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "on the CPU" in run("demo.py", monkeypatch, capsys)
