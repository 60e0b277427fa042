"""Saving and loading quantized tensors."""

import json
import pickle
import shutil
from pathlib import Path

import fusemm
import numpy as np
import pytest
import torch
from codes import BITS, packed
from harness import needs_gpu
from safetensors import safe_open
from safetensors.torch import load_file, save_file

CHECKPOINT = Path(__file__).parent / "data" / "compressed_tensors"


def assert_same(a, b):
    assert repr(a) == repr(b)
    torch.testing.assert_close(fusemm.dequantize(a), fusemm.dequantize(b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_what_is_loaded_is_what_was_saved(tmp_path, device):
    t = torch.randn(2, 5, 133, dtype=torch.bfloat16) * torch.logspace(-3, 3, 133).bfloat16()
    t[0, 0], t[1, 4, 7] = 0, float("nan")
    forms = [("tensor", "f32"), ("row", "f16"), ((2, 64), "bf16"), (32, "ue8m0"), (16, "ue4m3")]
    saved = {f"{kind} {form}": fusemm.quantize(t, kind, *form) for kind in BITS for form in forms}
    saved["a.data"] = fusemm.quantize(t[0], "int4", 8).mT
    saved["a"] = fusemm.quantize(t[0, 1], "int4", 8)
    saved["zeros"] = fusemm.quantize(t[0, :1], "e2m1", 16, "ue4m3")
    saved |= {f"empty {form}": fusemm.quantize(t[:, :, :0], "int4", *form) for form in forms}
    saved["no rows"] = fusemm.quantize(t[:, :0], "int8", (2, 2))
    data, points = torch.randint(256, (3, 9), dtype=torch.uint8), torch.randn(3, 2)
    saved['"é\n'] = fusemm.Quantized(data, points.exp(), "int4", 9, (3, 17), torch.float32, points)
    saved = {name: q.to(device) for name, q in saved.items()}

    fusemm.save_quantized(tmp_path / "first", saved)
    loaded = fusemm.load_quantized(tmp_path / "first", device)
    assert loaded.keys() == saved.keys()
    for name, q in saved.items():
        assert_same(loaded[name], q)
    fusemm.save_quantized(tmp_path / "second", loaded)
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()


@pytest.fixture
def small_file(tmp_path):
    """With its tensors and description, as the safetensors library reads them."""
    data, scales = packed(torch.arange(30).reshape(2, 15) % 16, 4), torch.tensor([[0.5, 2], [3, 4]]).half()
    path = tmp_path / "small.safetensors"
    fusemm.save_quantized(path, {"w": fusemm.Quantized(data, scales, "int4", 8, (2, 15), torch.bfloat16)})
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fusemm.quantized"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    assert tensors.keys() == {"w.data", "w.scales"}
    assert torch.equal(tensors["w.data"], data) and torch.equal(tensors["w.scales"], scales)
    return path, tensors, header


def test_version_1_of_the_format(small_file):
    assert small_file[2] == {
        "version": 1,
        "tensors": {
            "w": {
                "type": "int4",
                "block": "8",
                "scale_dtype": "f16",
                "shape": [2, 15],
                "dtype": "bf16",
                "has_zero_points": False,
                "transposed": False,
            }
        },
    }


def test_files_and_pickles_of_version_1_keep_their_values():
    folder = CHECKPOINT.parent / "version_1"
    wanted = np.load(folder / "values.npz")
    pickled = pickle.loads((folder / "saved.pickle").read_bytes())
    for loaded in (fusemm.load_quantized(folder / "saved.safetensors", library="numpy"), pickled):
        assert loaded.keys() == wanted.keys()
        assert {q.scale_dtype for q in loaded.values()} == {"f32", "f16", "bf16", "ue8m0", "ue4m3"}
        for name, q in loaded.items():
            np.testing.assert_array_equal(fusemm.dequantize(q), wanted[name], name, strict=True)


@pytest.mark.parametrize(
    ("tensors", "fields", "message"),
    [
        ({"w.scales": torch.ones(2, 3).half()}, {}, r"scales has shape \[2, 3\]"),
        ({"w.scales": torch.ones(2, 2)}, {}, "scales is f32, but scale_dtype is f16"),
        ({"w.zero_points": torch.ones(2, 2)}, {}, "has_zero_points is false"),
        ({}, {"has_zero_points": True}, "no tensor 'w.zero_points'"),
        ({}, {"shape": [2, 17]}, r"data has shape \[2, 8\]"),
        ({}, {"shape": [2**62, 2**62]}, "63 bits"),
        ({}, {"type": "int2"}, "data has shape"),
        ({}, {"block": "4x"}, "unknown block"),
        ({}, {"dtype": 3}, "string"),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(small_file, tensors, fields, message):
    path, saved, header = small_file
    header["tensors"]["w"] |= fields
    save_file(saved | tensors, path, {"fusemm.quantized": json.dumps(header)})
    with pytest.raises(
        fusemm.InvalidArgument, match=f"cannot load 'w' of '.*small.safetensors': .*{message}"
    ):
        fusemm.load_quantized(path)


def test_other_files_are_refused(small_file):
    path, saved, header = small_file
    save_file(saved, path, {"fusemm.quantized": json.dumps(header | {"version": 3})})
    with pytest.raises(fusemm.Unsupported, match="format version 3"):
        fusemm.load_quantized(path)
    with pytest.raises(fusemm.InvalidArgument, match="save_quantized did not write it"):
        fusemm.load_quantized(CHECKPOINT / "model.safetensors")


def test_a_failed_save_keeps_the_old_file(small_file):
    path = small_file[0]
    before = path.read_bytes()
    with pytest.raises(fusemm.InvalidArgument, match="'b' is a Tensor"):
        fusemm.save_quantized(path, {"a": fusemm.load_quantized(path)["w"], "b": torch.ones(1)})
    assert path.read_bytes() == before


def test_a_save_replaces_only_the_same_tensors(small_file):
    path = small_file[0]
    q = fusemm.quantize(torch.ones(2, 4), "int8", "row")
    fusemm.save_quantized(path, {"w": q, "v": q})
    checkpoint = shutil.copy(CHECKPOINT / "model.safetensors", path.parent)
    notes = shutil.copy(CHECKPOINT / "config.json", path.parent)
    for kept, cause in (
        (path, "its tensor 'v.data'"),
        (checkpoint, "its tensor"),
        (notes, "other than safetensors"),
    ):
        before = Path(kept).read_bytes()
        with pytest.raises(fusemm.InvalidArgument, match=cause):
            fusemm.save_quantized(kept, {"w": q})
        assert Path(kept).read_bytes() == before
        fusemm.save_quantized(kept, {"w": q}, force=True)
        assert fusemm.load_quantized(kept).keys() == {"w"}


def test_pickles_and_libraries(small_file):
    q = fusemm.load_quantized(small_file[0])["w"].mT
    assert_same(pickle.loads(pickle.dumps(q)), q)
    for_numpy = pickle.loads(pickle.dumps(fusemm.load_quantized(small_file[0], library="numpy")["w"]))
    np.testing.assert_array_equal(fusemm.dequantize(for_numpy), fusemm.dequantize(q).mT.numpy(), strict=True)
    with pytest.raises(fusemm.InvalidArgument, match="torch, numpy, cupy, jax"):
        fusemm.load_quantized(small_file[0], library="os")
    with pytest.raises(fusemm.InvalidArgument, match="device is 'tpu'"):
        fusemm.load_quantized(small_file[0], "tpu")
