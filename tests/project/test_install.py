"""Every way to install fusemm works from another directory. `make test-project` runs this after a build."""

import email
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import nanobind
import pytest
from manual import MODEL, ROOT, snippets

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# As deep as build/release, so that ccache sees the same relative paths.
BUILD = {"SKBUILD_BUILD_DIR": "build/wheel"}
THIS_ENVIRONMENT = ["--no-build-isolation", "--check-build-dependencies"]
EXPLAIN = ["explain", "A @ A", "A=1024x1024:bf16", "--platform", "h100"]

COMPILED_IN = {"CLI11", "dlpack", "fmt", "nlohmann_json", "xsimd", "xxhash"}
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")

# Follows the README's first example.
USE = """
import sys

assert fusemm.__file__.startswith(sys.argv[1]), fusemm.__file__
a = torch.tensor([[1.0, 2], [3, -4]])
print(fusemm.parse("relu(A @ A) + 1")(A=a).tolist())
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(folder, *what, **environment):
    site = folder / "site"
    run(*PIP, "install", "--target", site, *what, cwd=folder, **BUILD, **environment)
    (folder / "example.py").write_text(snippets("python")["README"][0] + USE)
    output = run(sys.executable, "example.py", site, cwd=folder, PYTHONPATH=str(site))
    assert output.endswith("[[8.0, 1.0], [1.0, 23.0]]\n")
    assert "mainloop=wgmma" in run(site / "bin/fusemm", *EXPLAIN, cwd=folder)
    check_notices(site / "fusemm/notices", COMPILED_IN | {"nanobind", "robin_map"})


def check_notices(folder, libraries):
    notices = {path.stem: path.read_text() for path in folder.iterdir()}
    assert notices.keys() >= libraries
    for library, text in notices.items():
        assert "Copyright" in text and "WARRANT" in text, library
    assert "END OF TERMS AND CONDITIONS" in notices["dlpack"]  # Apache's licence asks for a whole copy.


def test_pip_installs_a_wheel_that_stands_alone(tmp_path):
    run(*PIP, "wheel", *THIS_ENVIRONMENT, ROOT, cwd=tmp_path, **BUILD)
    (wheel,) = tmp_path.glob("fusemm-*.whl")
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert {"fusemm/py.typed", "fusemm/_native.pyi"} <= set(names)
        assert ("fusemm/_native.abi3.so" in names) == (sys.version_info >= (3, 12))
        assert [name for name in names if not name.startswith("fusemm")] == []
        assert [name for name in names if bytes(ROOT) + b"/" in archive.read(name)] == []
        (metadata,) = (email.message_from_bytes(archive.read(name)) for name in names if "METADATA" in name)
    assert metadata.get_payload().startswith("# fusemm")
    assert all("extra ==" in requirement for requirement in metadata.get_all("Requires-Dist"))
    install_and_use(tmp_path, "--no-index", wheel)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a later wheel shows it, and 3.10 lacks more")
def test_the_extension_keeps_to_the_limited_api(tmp_path):
    """Python 3.11 builds no stable wheel, but its headers can hide what such a wheel may not use."""
    units = json.loads((ROOT / "build/release/compile_commands.json").read_text())
    (unit,) = (unit for unit in units if "/fusemm_python.dir/" in unit["command"])
    (tmp_path / "since_3_12.h").write_text(
        "#include <Python.h>\n"
        'extern "C" PyObject* PyObject_Vectorcall(PyObject*, PyObject* const*, size_t, PyObject*);\n'
    )
    limits = ["-DPy_LIMITED_API=0x030B0000", "-DNB_BACKEND_MODULE=any", "-include", tmp_path / "since_3_12.h"]
    run(*shlex.split(unit["command"]), "-fsyntax-only", *limits, cwd=unit["directory"])


@needs_git
def test_pip_installs_an_sdist_of_the_sources_alone(tmp_path):
    script = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("fusemm-*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()} - {"PKG-INFO"}
    tracked = set(run("git", "ls-files", cwd=ROOT).splitlines())
    new = set(run("git", "ls-files", "--others", "--exclude-standard", cwd=ROOT).splitlines())
    assert names - new == {name for name in tracked if (ROOT / name).exists()}

    run("tar", "-xf", sdist, cwd=tmp_path)
    source = tmp_path / sdist.name.removesuffix(".tar.gz")
    # With nanobind where the checkout has it, ccache has the extension too.
    packages = Path(nanobind.__file__).parents[1]
    twin = source / packages.relative_to(ROOT) if packages.is_relative_to(ROOT) else packages
    for folder in packages.glob("nanobind*") if twin != packages else ():
        shutil.copytree(folder, twin / folder.name)
    install_and_use(tmp_path, *THIS_ENVIRONMENT, source, CCACHE_BASEDIR=str(source), PYTHONPATH=str(twin))


@needs_git
def test_pip_installs_the_git_url(tmp_path):
    """This builds the last commit in isolation, in a clone that pip then deletes."""
    install_and_use(tmp_path, f"git+{ROOT.as_uri()}", TMPDIR=str(tmp_path), CCACHE_BASEDIR=str(tmp_path))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved."""
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build/release", "--prefix", "installed", cwd=folder)
    return (folder / "installed").rename(folder / "moved")


def test_cmake_installs_the_notices(prefix):
    check_notices(prefix / "share/doc/fusemm/notices", COMPILED_IN)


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
    run("cmake", "--build", "build", "--target", program, cwd=tmp_path)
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
