"""docs/architecture.md quotes what the library prints. A quote's fence names the value that it is from."""

import os
import re
import subprocess
import sys

import pytest
from manual import ROOT, snippets

PAGE = (ROOT / "docs/architecture.md").read_text()
QUOTES = re.findall(r"^```\w+ (\S+)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
ESTIMATE = re.compile(r"about [\d.]+ us")
RANKED_CANDIDATE = re.compile(r"(?<=mainloop=wgmma) .*(?=, about)")


def comparable(text):
    """Without what the cost model's constants decide, and with any run of spaces as one."""
    return " ".join(ESTIMATE.sub("about", RANKED_CANDIDATE.sub("", text)).split())


def quotes(quote, printed):
    """Whether the parts between the ellipses are all there, in order."""
    rest = comparable(printed)
    for part in filter(None, map(str.strip, comparable(quote).split("..."))):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return True


def printed_value(name):
    (example,) = snippets("python")["architecture"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/release/python")}
    return subprocess.check_output(
        [sys.executable, "-c", f"{example}print({name})"], env=environment, text=True
    )


def test_every_stage_is_quoted():
    assert {name for name, _ in QUOTES} == {"graph", "plan", "pinned", "pinned.source", "on_cpu"}


@pytest.mark.parametrize(("name", "quote"), QUOTES, ids=[name for name, _ in QUOTES])
def test_a_quote_is_what_the_library_prints(name, quote):
    printed = printed_value(name)
    assert quotes(quote, printed), printed


def test_a_stale_quote_is_found():
    printed = "step 1\n  reads x\n  writes y, about 1.5 us"
    assert quotes("step 1 ... writes y, about 2.0 us", printed)
    assert not quotes("step 1\n  writes y", printed)
    assert not quotes("writes y ... reads x", printed)
