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
MIXED = CHECKPOINT / "mixed"
WITHOUT_GROUPS = {"groups.weight_packed": None, "groups.weight_scale": None}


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


def assert_is_the_checkpoint(weights):
    wanted = np.load(CHECKPOINT / "decompressed.npz")
    assert weights.keys() == set(wanted)
    for name, q in weights.items():
        assert torch.equal(fusemm.dequantize(q).to(q.dtype).cpu(), torch.from_numpy(wanted[name]))


def test_a_compressed_tensors_checkpoint_reads_as_that_library_reads_it(target):
    weights = fusemm.load_compressed_tensors(CHECKPOINT, target.device)
    assert_is_the_checkpoint(weights)
    q = weights["zero_points.weight"]
    assert (q.type, q.block, q.shape) == ("int4", 32, (11, 96))
    x = target.grid(2, 96, dtype=torch.float16)
    wanted = (x.float() @ fusemm.dequantize(q).mT).half()
    torch.testing.assert_close(fusemm.matmul(x, q.mT, **target.options), wanted, rtol=2e-3, atol=2e-3)


def changed_checkpoint(folder, tensors=(), config=("", ""), source=CHECKPOINT):
    saved = load_file(source / "model.safetensors") | dict(tensors)
    save_file({name: t for name, t in saved.items() if t is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text((source / "config.json").read_text().replace(*config))
    return folder


def test_a_weight_may_span_shards_and_number_its_groups(tmp_path):
    scale = {"groups.weight_scale": load_file(CHECKPOINT / "model.safetensors")["groups.weight_scale"]}
    save_file(scale | {"groups.weight_g_idx": torch.arange(256).int() // 128}, tmp_path / "more.safetensors")
    assert_is_the_checkpoint(
        fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, dict.fromkeys(scale)))
    )
    shutil.copy(CHECKPOINT / "model.safetensors", tmp_path)
    with pytest.raises(fusemm.InvalidArgument, match="two files have"):
        fusemm.load_compressed_tensors(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": {"groups.weight_g_idx": torch.arange(256).int() % 2}}, "'groups.weight'.*weight_g_idx"),
        (
            {"tensors": {"groups.weight_scale": torch.ones(6, 3)}},
            r"'groups.weight'.*scales has shape \[6, 3\]",
        ),
        ({"tensors": {"groups.weight_shape": torch.tensor([7, 256])}}, "'groups.weight'.*data has shape"),
        ({"tensors": {"groups.weight_shape": None}}, "no tensor 'groups.weight_shape'"),
        ({"tensors": {"zero_points.weight_zero_point": None}}, "has no weight_zero_point"),
        ({"tensors": {"zero_points.weight_zero_point": torch.ones(1, 3).int()}}, r"must be int32 \[2, 3\]"),
        (
            {"config": ('"group_size": 128', '"group_size": 40'), "tensors": WITHOUT_GROUPS},
            "several config groups",
        ),
        ({"config": ('"group_size": 32', '"group_size": 0')}, "at least 1"),
        ({"config": ('"num_bits": 2', '"num_bits": 3')}, "num_bits 3"),
        ({"config": ("pack-quantized", "marlin-24")}, "'channels.weight'.*marlin-24"),
        ({"config": ('"transform_config": {}', '"transform_config": {"a": 1}')}, "transform_config"),
        ({"config": ("quantization_config", "other")}, "config.json.*quantization_config"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, change, message):
    with pytest.raises(fusemm.Error, match=message):
        fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, **change))


def assert_is_the_mixed_checkpoint(weights):
    wanted = np.load(MIXED / "decompressed.npz")
    assert weights.keys() == set(wanted)
    for name, q in weights.items():
        # The library rounds each step to bf16.
        torch.testing.assert_close(
            fusemm.dequantize(q).cpu(), torch.from_numpy(wanted[name]), rtol=2**-7, atol=0
        )


def test_every_layer_of_a_mixed_checkpoint_is_read(target):
    weights = fusemm.load_compressed_tensors(MIXED, target.device)
    assert_is_the_mixed_checkpoint(weights)
    assert {
        name.removesuffix(".weight"): (q.type, q.block, q.scale_dtype) for name, q in weights.items()
    } == {
        "packed": ("int4", 32, "bf16"),
        "fp8_tensor": ("e4m3", "tensor", "bf16"),
        "fp8_channels": ("e4m3", "row", "bf16"),
        "fp8_blocks": ("e4m3", (4, 16), "bf16"),
        "int8": ("int8", "row", "bf16"),
        "mxfp8": ("e4m3", 32, "ue8m0"),
        "mxfp4": ("e2m1", 32, "ue8m0"),
        "nvfp4": ("e2m1", 16, "ue4m3"),
    }
    for q in weights.values():
        x = target.grid(2, q.shape[1], dtype=torch.bfloat16)
        wanted = (x.float() @ fusemm.dequantize(q).mT).bfloat16()
        torch.testing.assert_close(fusemm.matmul(x, q.mT, **target.options), wanted, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("place", ["text_config", "compression_config"])
def test_the_config_may_lie_elsewhere_and_leave_out_formats(tmp_path, place):
    config = json.loads((MIXED / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        del group["format"]
    inner = {"quantization_config": config} if place == "text_config" else config
    wide = load_file(MIXED / "model.safetensors")["fp8_blocks.weight_scale"].float()
    changed_checkpoint(tmp_path, {"fp8_blocks.weight_scale": wide}, source=MIXED)
    (tmp_path / "config.json").write_text(json.dumps({place: inner, "torch_dtype": "float16"}))
    weights = fusemm.load_compressed_tensors(tmp_path)
    assert_is_the_mixed_checkpoint(weights)
    types = [weights[f"{name}.weight"].dtype for name in ("nvfp4", "fp8_blocks", "int8")]
    assert types == [torch.float16, torch.float16, torch.bfloat16]


def test_codes_of_any_name_and_either_fp8_are_found(tmp_path):
    codes, scales = torch.randn(2, 3, 8).to(torch.float8_e5m2), torch.rand(2, 3, 1)
    more = {
        "experts.up": codes,
        "experts.up_scale": scales,
        "layer": torch.ones(3),
        "layer_scale": torch.ones(3),
    }
    weights = fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, more, source=MIXED))
    assert torch.equal(fusemm.dequantize(weights.pop("experts.up")), codes.float() * scales)
    assert_is_the_mixed_checkpoint(weights)


def test_the_weights_of_a_dense_group_are_plain(tmp_path):
    change = {"fp8_channels.weight": torch.ones(5, 42)}, ("float-quantized", "dense")
    weights = fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, *change, source=MIXED))
    assert set(np.load(MIXED / "decompressed.npz")) - weights.keys() == {"fp8_channels.weight"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": {"fp8_tensor.weight_scale": None}}, "no tensor 'fp8_tensor.weight_scale'"),
        ({"tensors": {"int8.weight_scale": None}}, "no tensor 'int8.weight_scale'"),
        ({"tensors": {"int8.weight": None}}, "no tensor 'int8.weight'"),
        ({"tensors": {"fp8_tensor.weight": torch.ones(3, 21)}}, "'fp8_tensor.weight'.*stores weight as f32"),
        ({"tensors": {"fp8_blocks.weight_scale": torch.ones(3, 2)}}, "'fp8_blocks.weight'.*scales has shape"),
        ({"tensors": {"nvfp4.weight_global_scale": None}}, "'nvfp4.weight'.*no weight_global_scale"),
        ({"tensors": {"nvfp4.weight_global_scale": torch.ones(2)}}, "'nvfp4.weight'.*one floating-point"),
        ({"config": ("mxfp4-pack", "mxfp6-pack")}, "'mxfp4.weight'.*mxfp6-pack-quantized"),
        ({"config": ('"block"', '"attn_head"')}, "'fp8_blocks.weight'.*attn_head"),
        ({"config": ('"sparsity_config": {}', '"sparsity_config": {"format": "sparse-bitmask"}')}, "bitmask"),
    ],
)
def test_a_layer_that_cannot_be_read_is_named(tmp_path, change, message):
    with pytest.raises(fusemm.Error, match=message):
        fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, **change, source=MIXED))


def test_a_missing_shard_is_named(tmp_path):
    index = {"weight_map": {"whole.bias": "model.safetensors", "last.weight": "second.safetensors"}}
    (changed_checkpoint(tmp_path) / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(fusemm.InvalidArgument, match=r"'last\.weight' in 'second\.safetensors'"):
        fusemm.load_compressed_tensors(tmp_path)
