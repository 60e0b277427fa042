"""The README and the pages of docs."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The checkpoint that the snippets call "model".
MODEL = ROOT / "tests/python/data/checkpoints/modelopt"


def snippets(language):
    """By the name of each page that has any."""
    pattern = re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return {page.stem: found for page in PAGES if (found := pattern.findall(page.read_text()))}
