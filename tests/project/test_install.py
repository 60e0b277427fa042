"""Every way to install fusemm works from another directory. `make test-project` runs this after a build."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from manual import MODEL, ROOT, snippets

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# As deep as build/release, so that ccache sees the same relative paths.
BUILD = {"SKBUILD_BUILD_DIR": "build/wheel"}
THIS_ENVIRONMENT = ["--no-build-isolation", "--check-build-dependencies"]
EXPLAIN = ["explain", "A @ A", "A=1024x1024:bf16", "--platform", "h100"]

USE = """
import sys
import fusemm
import numpy as np

assert fusemm.__file__.startswith(sys.argv[1]), fusemm.__file__
a = np.array([[1, 2], [3, -4]], np.float32)
print(fusemm.parse("relu(A @ A) + 1")(A=a).tolist())
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(folder, *what, **environment):
    site = folder / "site"
    run(*PIP, "install", "--target", site, *what, cwd=folder, **BUILD, **environment)
    assert (
        run(sys.executable, "-c", USE, site, cwd=folder, PYTHONPATH=str(site))
        == "[[8.0, 1.0], [1.0, 23.0]]\n"
    )
    assert "mainloop=wgmma" in run(site / "bin/fusemm", *EXPLAIN, cwd=folder)


def test_pip_installs_the_checkout(tmp_path):
    install_and_use(tmp_path, *THIS_ENVIRONMENT, ROOT)


def test_pip_installs_a_wheel_that_stands_alone(tmp_path):
    run(*PIP, "wheel", *THIS_ENVIRONMENT, ROOT, cwd=tmp_path, **BUILD)
    (wheel,) = tmp_path.glob("fusemm-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert {"fusemm/py.typed", "fusemm/_native.pyi"} <= set(names)
        assert [name for name in names if not name.startswith("fusemm")] == []
        assert [name for name in names if bytes(ROOT) + b"/" in archive.read(name)] == []
    install_and_use(tmp_path, "--no-index", wheel)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_pip_installs_the_git_url(tmp_path):
    """This builds the last commit in isolation, in a clone that pip then deletes."""
    install_and_use(tmp_path, f"git+{ROOT.as_uri()}", TMPDIR=str(tmp_path), CCACHE_BASEDIR=str(tmp_path))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved."""
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build/release", "--prefix", "installed", cwd=folder)
    return (folder / "installed").rename(folder / "moved")


def test_cmake_installs_the_command(prefix):
    assert "mainloop=wgmma" in run(prefix / "bin/fusemm", *EXPLAIN, cwd=prefix)


@pytest.mark.parametrize(
    ("project", "program", "output"),
    [
        ("tests/project/consumer", "consumer", "8 1 1 23"),
        ("examples/cpp", "layer", "float64"),
        ("examples/c", "dense", "H = [[2, 2.5], [0, 0]], top = [2.5, 0]"),
    ],
)
def test_an_outside_program_finds_the_installed_library(tmp_path, prefix, project, program, output):
    shutil.copytree(ROOT / project, tmp_path / "source")
    run("cmake", "-S", "source", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert output in run(tmp_path / "build" / program, cwd=tmp_path)


def test_the_cpp_snippets_of_the_manual_run(tmp_path, prefix):
    shutil.copytree(ROOT / "tests/project/snippets", tmp_path, dirs_exist_ok=True)
    shutil.copytree(MODEL, tmp_path / "model")
    pages = snippets("cpp")
    for page, (snippet,) in pages.items():
        # Up to its last include or function, a snippet is at file scope.
        outside, inside = re.fullmatch(
            r"(?s)(.*^(?:#include[^\n]*|}(?=\n\n))$)?(.*)", snippet, re.MULTILINE
        ).groups("")
        (tmp_path / f"{page}.cpp").write_text(
            f'#include "given.hpp"\nusing namespace given::{page};\n{outside}\nint main() {{{inside}}}\n'
        )
    run(prefix / "bin/fusemm", "configs", "--dtype", "f16", "--header", "configs.hpp", cwd=tmp_path)
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    for page in pages:
        run(tmp_path / "build" / page, cwd=tmp_path, FUSEMM_CACHE_DIR="cache")
    assert (tmp_path / "weights.safetensors").exists()
