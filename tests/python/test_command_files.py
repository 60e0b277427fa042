"""`fusemm run`, and the files that it reads and writes."""

import io
import json
import struct

import numpy as np
import pytest
import safetensors.torch
import torch
from command import Command
from harness import HOST, assert_matches, widen


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path)


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def safetensors_bytes(header, data=b""):
    source = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(source)) + source + data


def test_a_layer_from_files_to_files(command, target):
    x, w, bias = (
        HOST.grid(40, 32, dtype=torch.bfloat16),
        HOST.grid(24, 32, dtype=torch.bfloat16),
        HOST.grid(24),
    )
    safetensors.torch.save_file({"X": x, "layer.0:weight": w}, "model.safetensors", {"format": "pt"})
    np.save("bias.npy", bias.numpy())
    (command.folder / "layer.txt").write_text(
        "H = relu(s * (X @ W.T) + b)\nreturn H.reshape(n, -1), argmax(H, axis=1)\n"
    )
    where = ["--backend", "model"] if target.name == "model" else ["--device", target.device]
    arguments = ["X=model.safetensors", "W=model.safetensors:layer.0:weight", "b=bias.npy", "s=0.5", "n=2"]
    command("run", "@layer.txt", "-o", "out.safetensors:h", *arguments, "-o", "best.npy", *where)

    h = (0.5 * widen(x) @ widen(w).T + bias).relu()
    assert_matches(safetensors.torch.load_file("out.safetensors")["h"], h.reshape(2, -1), exact=True)
    np.testing.assert_array_equal(np.load("best.npy"), h.argmax(1).numpy(), strict=True)


@pytest.mark.parametrize("code", ["b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_npy_of_every_order_version_and_rank(command, code):
    values = np.random.default_rng(1).integers(0, 2 if code == "b1" else 120, (2, 3, 4))
    cases = [
        (values.astype("<" + code), (1, 0)),
        (values.astype(">" + code, order="F"), (2, 0)),
        (np.array(values[0, 0, 1], ">" + code), (3, 0)),
        (values[0, 0].astype(code), (1, 0)),
        (values[:, :0].astype(code, order="F"), (1, 0)),
    ]
    for array, version in cases:
        (command.folder / "a.npy").write_bytes(npy_bytes(array, version))
        command("run", "A", "A=a.npy", "-o", "b.npy", "--device", "cpu")
        np.testing.assert_array_equal(np.load("b.npy"), array.astype(code), strict=True)


def test_npy_headers_of_other_writers(command):
    (command.folder / "a.npy").write_bytes(
        with_header('{"shape":(2L,),"fortran_order":True,"descr":"i1"}', b"\x05\xff")
    )
    assert command("run", "A", "A=a.npy", "--device", "cpu") == "int8 [2]: 5 -1\n"


def test_safetensors_of_every_type(command):
    types = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn,
             torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]  # fmt: skip
    tensors = {f"t{index}": HOST.grid(3, index % 3).abs().to(dtype) for index, dtype in enumerate(types)}
    tensors["scalar"] = torch.tensor(2.5)
    safetensors.torch.save_file(tensors | {"foreign": torch.zeros(2, dtype=torch.uint16)}, "in.safetensors")
    arguments = [f"{name}=in.safetensors" for name in tensors]
    command("run", "return " + ", ".join(tensors), *arguments, "-o", "out.safetensors", "--device", "cpu")
    results = safetensors.torch.load_file("out.safetensors")
    for index, tensor in enumerate(tensors.values()):
        torch.testing.assert_close(results[f"result{index}"], tensor, rtol=0, atol=0)
    assert "would lose" in command.refusal("run", "t1", "t1=in.safetensors", "-o", "in.safetensors:t1")
    assert "would lose" in command.refusal("run", "t1", "t1=in.safetensors", "-o", "./in.safetensors")
    assert "type U16" in command.refusal("run", "foreign", "foreign=in.safetensors")
    assert "no tensor 'A': it has foreign, scalar" in command.refusal("run", "A", "A=in.safetensors")


GOOD_NPY = npy_bytes(np.ones((2, 3), np.float32))
HEADER = "{'descr': '<f4', 'fortran_order': False, 'shape': %s}"
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
BAD_FILES = [
    ("a.npy", b"", "does not begin"),
    ("a.npy", GOOD_NPY[:40], "header claims"),
    ("a.npy", GOOD_NPY[:-1], "takes 24 bytes, but 23"),
    ("a.npy", GOOD_NPY + b"\0", "takes 24 bytes, but 25"),
    ("a.npy", GOOD_NPY[:6] + b"\x04" + GOOD_NPY[7:], "version is 4"),
    ("a.npy", npy_bytes(np.ones(2, np.complex64)), "type is '<c8'"),
    ("a.npy", npy_bytes(np.array([{}])), "type is '|O'"),
    ("a.npy", npy_bytes(np.ones(2, "f4,i4")), "records"),
    ("a.npy", npy_bytes(np.ones([1] * 9, np.float32)), "rank"),
    ("a.npy", with_header(HEADER % "(-1,)"), "a size"),
    ("a.npy", with_header(HEADER % f"({2**62},)"), "63 bits"),
    ("a.npy", with_header(HEADER % "(1,), 'shape': ()", b"0000"), "once"),
    ("a.safetensors", b"abc", "only 3 bytes"),
    ("a.safetensors", b"\xff" * 16, "header claims"),
    ("a.safetensors", safetensors_bytes('{"A": '), "parse error"),
    ("a.safetensors", safetensors_bytes("[" * 9999), "nested"),
    ("a.safetensors", safetensors_bytes('{"A": 1, "A": 1}'), "twice"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY}, bytes(7)), "take 8 bytes, but 7"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY, "B": ENTRY}, bytes(8)), "end at 8"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY | {"shape": [3]}}, bytes(8)), "takes 12 bytes"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY | {"shape": [-1, -2]}}, bytes(8)), "negative"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY | {"shape": "2"}}, bytes(8)), "must be array"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY | {"shape": [2.5]}}, bytes(8)), "but is 2.5"),
    ("a.safetensors", safetensors_bytes({"A": ENTRY | {"shape": [2**63]}}, bytes(8)), "must be int64"),
    ("a.safetensors", safetensors_bytes({"A": {"dtype": "F32"}}), "in 'A', key 'shape' not found"),
    ("a.safetensors", safetensors_bytes({"__metadata__": {"a": 1}}), "must be string"),
    ("a.safetensors", safetensors_bytes('{"A": 1e999}'), "overflow"),
    ("a.safetensors", safetensors_bytes("[]"), "must be object"),
]


@pytest.mark.parametrize("name, contents, cause", BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_a_bad_file_is_named_and_refused(command, name, contents, cause):
    (command.folder / name).write_bytes(contents)
    message = command.refusal("run", "A + 1", f"A={name}", "-o", "out.npy")
    assert f"'{name}'" in message and cause in message


@pytest.mark.parametrize(
    "words, cause",
    [
        (["A @ B", "A=a.npy"], "'B' is missing"),
        (["A", "A=a.npy", "C=a.npy"], "no argument 'C'"),
        (["A", "A=a.npy", "A=a.npy"], "twice"),
        (["A", "a.npy"], "NAME=VALUE"),
        (["A", "A=absent.npy"], "'absent.npy': No such file"),
        (["A", "A=."], "not a regular file"),
        (["A @ A", "A=a.npy"], "[2, 3]"),
        (["A", "A=a.npy", "--strategy", "best"], "known ones are auto"),
        (["A", "A=a.npy", "--config", "tile=8x8"], "3 numbers"),
        (["A", "A=a.npy", "--device", "tpu"], "unknown device"),
        (["return A, A", "A=a.npy", "-o", "old.npy"], "2 results, but 1"),
        (["return A, A", "A=a.npy", "-o", "new.npy", "-o", "./new.npy"], "twice"),
        (["return A, A", "A=a.npy", "-o", "old.npy", "-o", "absent/new.npy"], "absent/new.npy"),
        (["cast(A, bf16)", "A=a.npy", "-o", "old.npy"], "cannot hold bf16"),
        (["A", "A=a.npy", "-o", "out.txt"], "must end in"),
    ],
)
def test_a_bad_request_changes_no_file(command, words, cause):
    (command.folder / "a.npy").write_bytes(GOOD_NPY)
    (command.folder / "old.npy").write_bytes(b"precious")
    device = [] if "--device" in words else ["--device", "cpu"]
    assert cause in command.refusal("run", *words, *device)


def test_an_output_keeps_its_link_and_its_privacy(command):
    (command.folder / "a.npy").write_bytes(GOOD_NPY)
    (command.folder / "real.npy").touch(0o600)
    (command.folder / "link.npy").symlink_to("real.npy")
    command("run", "2 * A", "A=a.npy", "-o", "link.npy", "--device", "cpu")
    assert np.load("real.npy").sum() == 12 and (command.folder / "real.npy").stat().st_mode & 0o777 == 0o600
