"""No subcommand loses a user's file by default, or leaves a draft."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import fusemm
import numpy as np
import pytest
import safetensors.numpy
from command import Command

CPU = ["--device", "cpu"]
INT4 = ["--type", "int4", "--block", "row"]
BENCH = ["--shapes", "shapes.csv", "--seconds", "0", *CPU, "--json"]
RUN = ["run", "2 * X", "X=x.npy", *CPU, "-o"]
# Each ends with its output.
WRITERS = {
    "npy": [*RUN, "out.npy"],
    "safetensors": [*RUN, "out.safetensors"],
    "quantize": ["quantize", "x.npy", *INT4, "-o", "out.safetensors"],
    "bench": ["bench", *BENCH, "out.json"],
    "tune": ["tune", *BENCH, "out.json"],
    "explain": ["explain", "X + 1", "X=4:f32", *CPU, "--svg", "out.svg"],
    "configs": ["configs", "--header", "out.hpp"],
    "tile": ["tile", "64", "64", "64", "--json", "out.json"],
    "export": ["cache", "export", "out.json"],
}
X = np.ones((2, 8), np.float32)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    (tmp_path / "shapes.csv").write_text("M,N,K\n2,4,8\n")
    (tmp_path / "program.txt").write_text("X + 1")
    return Command(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_only_an_earlier_output_is_replaced_without_force(command, name):
    words, output = WRITERS[name], command.folder / WRITERS[name][-1]
    for mine in "my notes", '{"format": "mine"}', "<svg xmlns='http://www.w3.org/2000/svg'/>":
        output.write_text(mine)
        message = command.refusal(*words)
        assert output.name in message and "--force" in message
    command(*words, "--force")
    first = output.stat().st_ino
    command(*words)
    assert output.stat().st_ino != first
    output.chmod(0o444)
    assert "read-only" in command.refusal(*words)


@pytest.mark.parametrize("name", ["safetensors", "quantize"])
def test_a_checkpoint_is_kept(command, name):
    safetensors.numpy.save_file({"result0": X, "bias": X}, "out.safetensors")
    assert "would lose its tensor 'bias'" in command.refusal(*WRITERS[name])
    safetensors.numpy.save_file({}, "out.safetensors", {"licence": "mine"})
    assert "would lose its metadata 'licence'" in command.refusal(*WRITERS[name])


def test_quantize_replaces_only_the_tensors_that_it_makes_again(command):
    np.save("y.npy", X)
    command(*WRITERS["quantize"], "--scale-dtype", "ue4m3")
    command("quantize", "y.npy", *WRITERS["quantize"][1:])
    assert fusemm.load_quantized("out.safetensors").keys() == {"x", "y"}
    assert "would lose its tensor 'y." in command.refusal(*WRITERS["quantize"])
    # The refusal comes before any input is read.
    assert "would lose" in command.refusal("quantize", "absent.npy", *INT4, "-o", "out.safetensors")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "source"),
    [
        (RUN, "x.npy"),
        (["bench", *BENCH], "shapes.csv"),
        (["explain", "@program.txt", "X=4:f32", *CPU, "--svg"], "program.txt"),
    ],
)
def test_an_input_is_kept_under_any_name(command, words, source, link):
    if link:
        link(source, f"other_{source}")
    assert "also an input" in command.refusal(*words, f"other_{source}" if link else f"./{source}")


def test_force_updates_an_input_in_place(command):
    command(*RUN, "x.npy", "--force")
    np.testing.assert_array_equal(np.load("x.npy"), 2 * X)


def test_an_export_keeps_the_records_of_other_caches(command):
    command(*WRITERS["tune"])
    command("cache", "export", "records.json")
    other = Command(command.folder, "other")
    assert "records that this cache has too" in other.refusal("cache", "export", "records.json")
    other("cache", "import", "records.json")
    other("cache", "export", "records.json")


def test_a_tiling_with_fields_of_the_users_is_kept(command):
    command(*WRITERS["tile"])
    output = command.folder / "out.json"
    output.write_text(json.dumps(json.loads(output.read_text()) | {"transLength": 4}))
    assert "--force" in command.refusal(*WRITERS["tile"])


def test_links_and_pipes_are_written_through(command):
    os.symlink("later.npy", "link.npy")
    command(*RUN, "link.npy")
    assert os.path.islink("link.npy") and np.load("later.npy").sum() == 32
    os.symlink("loop.npy", "loop.npy")
    assert "symbolic links" in command.refusal(*RUN, "loop.npy")
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        piped = pool.submit((command.folder / "pipe").read_text)
        command("bench", *BENCH, "pipe")
    assert json.loads(piped.result())["format"] == "fusemm bench"


def test_more_outputs_than_stay_open(command):
    names = [f"{index}.npy" for index in range(140)]
    command("run", ", ".join(["X"] * len(names)), "X=x.npy", *CPU, *(f"--output={name}" for name in names))
    assert all(np.array_equal(np.load(name), X) for name in names) and not list(command.folder.glob(".*"))


# Raises a signal once a draft is written, and may act as a file system that has no nameless files.
INTERRUPTER = """
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>

__attribute__((constructor)) static void heed_signals() { signal(SIGINT, SIG_DFL), signal(SIGHUP, SIG_DFL); }

extern "C" int fsync(int) { return raise(atoi(getenv("SIGNAL"))); }

extern "C" int open(const char* path, int flags, ...) {
  if ((flags & O_TMPFILE) == O_TMPFILE && *getenv("DRAFTS") == 'h') return errno = EOPNOTSUPP, -1;
  va_list rest;
  va_start(rest, flags);
  return openat(AT_FDCWD, path, flags, va_arg(rest, int));
}
"""


@pytest.fixture(scope="module")
def interrupter(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("no C++ compiler")
    library = tmp_path_factory.mktemp("interrupter") / "library.so"
    compiler = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=INTERRUPTER, text=True, check=True)
    return str(library)


def has_nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("name", ["npy", "quantize", "configs"])
@pytest.mark.parametrize("drafts", ["nameless", "hidden"])
def test_an_interrupt_changes_nothing(command, interrupter, name, drafts):
    def interrupted(number):
        return command.start(*WRITERS[name], LD_PRELOAD=interrupter, DRAFTS=drafts, SIGNAL=str(int(number)))

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    if drafts == "nameless" and has_nameless_files(command.folder):
        numbers.append(signal.SIGKILL)
    for _ in "without the output", "with it":
        before = command.files()
        for number in numbers:
            assert interrupted(number).returncode == -number and command.files() == before
        assert interrupted(0).returncode == 0
        assert command.files().keys() == before.keys() | {command.folder / WRITERS[name][-1]}
