"""The project configures on a machine that has none of its header-only dependencies."""

import json
import re
import subprocess

import pytest
from manual import ROOT

# A source that needs each, and where in its archive the headers lie.
USERS = {
    "CLI11": ("cli/main.cpp", "include"),
    "dlpack": ("src/api/dlpack.cpp", "include"),
    "fmt": ("src/core/text.cpp", "include"),
    "nlohmann_json": ("src/io/json.cpp", "include"),
    "xsimd": ("src/cpu/simd/portable.cpp", "include"),
    "xxhash": ("src/cache/store.cpp", ""),
}
LICENSES = {"fmt": "LICENSE.rst", "nlohmann_json": "LICENSE.MIT"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Searches see only an empty root, and folders with only a licence stand for the downloads."""
    folder = tmp_path_factory.mktemp("bare")
    options = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("PACKAGE", "INCLUDE")]
    options += [f"-DCMAKE_FIND_ROOT_PATH={folder / 'empty'}", "-DFETCHCONTENT_FULLY_DISCONNECTED=ON"]
    for name, (_, headers) in USERS.items():
        (folder / name / headers).mkdir(parents=True)
        (folder / name / LICENSES.get(name, "LICENSE")).write_text(f"The terms of {name}; [all] of them.\n")
        options.append(f"-DFETCHCONTENT_SOURCE_DIR_{name.upper()}={folder / name}")
    options.append("-DCMAKE_UNITY_BUILD=OFF")  # So that each source has a command of its own.
    options += ["--trace-expand", "--trace-format=json-v1", "--trace-source=dependencies.cmake"]
    options.append(f"--trace-redirect={folder / 'trace'}")
    done = subprocess.run(["cmake", "-S", ROOT, "-B", folder, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.parametrize("name", USERS)
def test_a_download_stands_in_for_a_missing_package(folder, name):
    source, headers = USERS[name]
    units = json.loads((folder / "compile_commands.json").read_text())
    (command,) = (unit["command"] for unit in units if unit["file"] == str(ROOT / source))
    assert f"-isystem {folder / name / headers} " in command


@pytest.mark.parametrize("name", USERS)
def test_a_download_s_licence_is_its_notice(folder, name):
    assert (folder / f"notices/{name}.txt").read_text() == f"The terms of {name}; [all] of them.\n"


def test_a_package_without_a_licence_file_gives_a_warning_and_its_header_s_notice(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/xxhash.h").write_text("/* The terms. */\n#pragma once\n")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(bare NONE)\n"
        f'include("{ROOT}/cmake/notices.cmake")\nfusemm_add_system_notice(xxhash "{tmp_path}/include")\n'
    )
    done = subprocess.run(["cmake", "-B", "build"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "no licence file of xxhash" in done.stderr
    assert (tmp_path / "build/notices/xxhash.txt").read_text() == "/* The terms. */\n"


def test_every_download_has_a_hash(folder):
    calls = map(json.loads, (folder / "trace").read_text().splitlines())
    downloads = [call["args"] for call in calls if call.get("cmd") == "FetchContent_Declare"]
    hashed = {words[0] for words in downloads if re.search(r"URL_HASH SHA256=\w{64}\b", " ".join(words))}
    assert len(downloads) == len(USERS) and hashed == USERS.keys()
