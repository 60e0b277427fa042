"""The manual's snippets run, and its links lead somewhere. tests/project has those that build or install."""

import json
import re
import shlex

import fusemm
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from command import Command
from manual import MODEL, PAGES, ROOT, snippets


@pytest.mark.parametrize("page", snippets("python"))
def test_python_snippets(page, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(MODEL)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    for snippet in snippets("python")[page]:
        exec(compile(snippet, page, "exec"), names)
    assert any(isinstance(value, fusemm.Function | torch.nn.Module) for value in names.values())


@pytest.mark.parametrize("page", ["cli", "tuning"])
def test_commands(page, tmp_path):
    def ones(*shape):
        return np.ones(shape, np.float16)

    for name, array in {
        "x": ones(4, 128),
        "a": ones(1024, 512),
        "b": ones(512, 4096),
        "c": ones(4096),
    }.items():
        np.save(tmp_path / name, array)
    model = {"fc1.weight": ones(8, 128), "fc1.bias": ones(8)}
    safetensors.numpy.save_file(model, tmp_path / "model.safetensors")
    (tmp_path / "shapes.csv").write_text("M,N,K\n8,16,32\n")
    command = Command(tmp_path)
    for line in "".join(snippets("sh")[page]).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "fusemm"
        command(*words)


def test_every_other_command_builds_or_installs():
    others = [blocks for page, blocks in snippets("sh").items() if page not in ("cli", "tuning")]
    programs = {line.split()[0] for blocks in others for line in "".join(blocks).splitlines()}
    assert programs <= {"cmake", "make", "pip"}


def test_the_text_form():
    (program,) = snippets("text")["language"]
    ones = torch.ones(2, 2)
    result, top = fusemm.parse(program)(alpha=4.0, A=ones, B=ones, C=ones)
    assert result.tolist() == [[9, 9], [9, 9]] and top.tolist() == [9, 9]


def test_the_metadata_of_a_quantized_file(tmp_path):
    weights = fusemm.quantize(torch.zeros(8192, 4096, dtype=torch.bfloat16), "int4", 128, "f16")
    fusemm.save_quantized(tmp_path / "file", {"NAME": weights})
    with safetensors.safe_open(tmp_path / "file", "np") as file:
        assert json.loads(file.metadata()["fusemm.quantized"]) == json.loads(*snippets("json")["quantized"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
