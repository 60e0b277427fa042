"""The tool that fits the cost model, on the timings that are kept with it."""

import re
import shutil
import subprocess

import pytest
from manual import ROOT

TOOL = ROOT / "build/release/bin/cost_model"
HEADER = ROOT / "src/gpu/plan/cost_constants.hpp"
TIMINGS = "".join((ROOT / f"tools/cost_model/{card}.tsv").read_text() for card in ("h100", "h200"))
VALUE = re.compile(r"(?<== )[\d.e+-]+(?=;)")


def run(*words, given=""):
    return subprocess.run([TOOL, *words], input=given, capture_output=True, text=True, check=False)


def median_error(header, timings):
    return float(re.search(r"median error ([\d.]+)%", run("check", header, given=timings).stdout)[1])


def test_the_constants_still_fit_the_timings():
    assert median_error(HEADER, TIMINGS) < 10


def test_a_fit_mends_a_wrong_constant_and_changes_only_values(tmp_path):
    few = "\nproblem".join(TIMINGS.split("\nproblem")[:21]) + "\n"
    header = tmp_path / HEADER.name
    header.write_text(re.sub(r"tma_launch = \d+", "tma_launch = 20000", HEADER.read_text()))
    before = median_error(header, few)
    assert run("fit", header, given=few).returncode == 0
    assert median_error(header, few) < before / 2
    assert VALUE.sub("", header.read_text()) == VALUE.sub("", HEADER.read_text())


@pytest.mark.parametrize("timings", ["", "timing\t1.0\tmainloop=wgmma\n", "no timings at all\n"])
def test_a_fit_to_no_timings_is_refused_and_writes_nothing(tmp_path, timings):
    header = shutil.copy(HEADER, tmp_path)
    result = run("fit", header, given=timings)
    assert (result.returncode, result.stderr.startswith("cost_model: ")) == (1, True)
    assert (tmp_path / HEADER.name).read_text() == HEADER.read_text()


def test_a_seed_decides_the_problems():
    first, again, other = (run("draw", "5", seed).stdout for seed in "112")
    assert first.count("problem\t") == 5
    assert first == again != other
