"""compressed-tensors checkpoints, which data/compressed_tensors/write.py had that library write."""

import json
import shutil
from pathlib import Path

import fusemm
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

CHECKPOINT = Path(__file__).parent / "data" / "compressed_tensors"
MIXED = CHECKPOINT / "mixed"
WITHOUT_GROUPS = {"groups.weight_packed": None, "groups.weight_scale": None}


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
        ({"tensors": {"groups.weight_g_idx": torch.arange(256).int() % 3}}, "'groups.weight'.*weight_g_idx"),
        (
            {"tensors": {"groups.weight_scale": torch.ones(6, 3)}},
            r"'groups.weight'.*scales has shape \[6, 3\]",
        ),
        (
            {"tensors": {"groups.weight_shape": torch.tensor([7, 256])}},
            r"'groups.weight_packed' is.*must be int32 \[7, 32\]",
        ),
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
        ({"tensors": {"nvfp4.weight_global_scale": torch.zeros(1)}}, "weight_global_scale' is 0"),
        ({"config": ("mxfp4-pack", "mxfp6-pack")}, "'mxfp4.weight'.*mxfp6-pack-quantized"),
        ({"config": ('"block"', '"attn_head"')}, "'fp8_blocks.weight'.*attn_head"),
        ({"config": ('"sparsity_config": {}', '"sparsity_config": {"format": "sparse-bitmask"}')}, "bitmask"),
    ],
)
def test_a_layer_that_cannot_be_read_is_named(tmp_path, change, message):
    with pytest.raises(fusemm.Error, match=message):
        fusemm.load_compressed_tensors(changed_checkpoint(tmp_path, **change, source=MIXED))
