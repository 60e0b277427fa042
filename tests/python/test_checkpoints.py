"""Hugging Face folders. data/checkpoints/write.py had each tool pack those that these tests start from."""

import json
import shutil
from pathlib import Path

import fusemm
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

PACKED = Path(__file__).parent / "data" / "checkpoints"
TOOLS = sorted(path.parent.name for path in PACKED.glob("*/values.npz"))
EXPERTS = "model.layers.0.mlp.experts."
FP8 = torch.float8_e4m3fn


def tensors_of(tool):
    return load_file(PACKED / tool / "model.safetensors")


def write(folder, tensors, settings=None, **model):
    save_file(
        {name: t.contiguous() for name, t in tensors.items() if t is not None}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings, **model}))
    return folder


def changed(folder, tool, tensors=(), **settings):
    """With no file of settings but config.json."""
    config = json.loads((PACKED / tool / "config.json").read_text())
    return write(
        folder, tensors_of(tool) | dict(tensors), config.pop("quantization_config") | settings, **config
    )


def assert_has_the_values(loaded, tool):
    wanted = np.load(PACKED / tool / "values.npz")
    assert {name for name, t in loaded.items() if isinstance(t, fusemm.Quantized)} == set(wanted)
    for name, values in wanted.items():
        torch.testing.assert_close(
            fusemm.dequantize(loaded[name]).cpu(), torch.from_numpy(values), rtol=1e-6, atol=0
        )


@pytest.mark.parametrize("tool", TOOLS)
def test_a_checkpoint_reads_as_its_tool_reads_it(target, tool):
    loaded = fusemm.load_checkpoint(PACKED / tool, target.device)
    assert_has_the_values(loaded, tool)
    stored = tensors_of(tool)
    plain = {name: t for name, t in loaded.items() if isinstance(t, torch.Tensor)}
    assert {name for name in stored if name.endswith(("bias", "input_scale", "norm.weight"))} <= plain.keys()
    assert not any(part in name for name in plain for part in ("weight_", "scales", "qzeros", "g_idx"))
    for name, t in plain.items():
        torch.testing.assert_close(t, stored[name].to(target.device), rtol=0, atol=0)
    w = next(t for t in loaded.values() if isinstance(t, fusemm.Quantized))
    x = target.grid(2, w.shape[-1], dtype=w.dtype)
    wanted = (x.float() @ fusemm.dequantize(w).mT).to(w.dtype)
    torch.testing.assert_close(fusemm.matmul(x, w.mT, **target.options), wanted, rtol=2e-2, atol=2e-2)


def test_weights_keep_their_codes_and_the_type_of_their_scales():
    def forms(tool):
        weights = [
            t for t in fusemm.load_checkpoint(PACKED / tool).values() if isinstance(t, fusemm.Quantized)
        ]
        return {(w.type, w.block, w.scale_dtype, w.dtype) for w in weights}

    integers = [("int2", 16), ("int4", 64), ("int4", 32), ("int8", 32)]
    assert forms("gptqmodel") == {(*form, "f16", torch.float16) for form in integers}
    assert forms("gpt_oss") == {("e2m1", 32, "ue8m0", torch.bfloat16)}
    floats = [("e4m3", "tensor", "f32"), ("e4m3", "row", "f32"), ("e2m1", 16, "ue4m3")]
    assert forms("modelopt") == {(*form, torch.bfloat16) for form in floats}


def test_tensors_are_read_one_at_a_time():
    checkpoint = fusemm.Checkpoint(PACKED / "autoawq")
    assert checkpoint.names == ["proj.bias", "proj.weight"]
    assert [checkpoint.shape(name) for name in checkpoint.names] == [(32,), (32, 64)]
    assert [checkpoint.is_quantized(name) for name in checkpoint.names] == [False, True]
    bias = checkpoint.read("proj.bias", library="numpy")
    np.testing.assert_array_equal(bias, tensors_of("autoawq")["proj.bias"].numpy(), strict=True)
    assert isinstance(fusemm.dequantize(checkpoint.read("proj.weight", library="numpy")), np.ndarray)
    with pytest.raises(fusemm.InvalidArgument, match=r"'proj\.qweight'.*no such tensor"):
        checkpoint.read("proj.qweight")


def test_a_plain_model_loads_as_it_is(target, tmp_path):
    tensors = {"weight": torch.randn(3, 4).bfloat16(), "steps": torch.tensor(7), "none": torch.ones(0, 2)}
    tensors |= {"mask": torch.tensor([True, False]), "layer": torch.ones(2), "layer_scale": torch.ones(2)}
    # Python writes what is not JSON.
    write(tmp_path, tensors, time_step_limit=[-float("inf"), float("inf"), float("nan")], name='\\" NaN')
    wanted = {name: t.to(target.device) for name, t in tensors.items()}
    torch.testing.assert_close(fusemm.load_checkpoint(tmp_path, target.device), wanted, rtol=0, atol=0)
    with pytest.raises(fusemm.Unsupported, match=r"'weight'.*NumPy.*bf16"):
        fusemm.load_checkpoint(tmp_path, library="numpy")


def test_symmetric_gptq_has_no_zero_points_unless_its_version_is_wrong(tmp_path):
    sevens = {"four.qzeros": torch.full((2, 4), 0x77777777, dtype=torch.int32)}
    settings = {"sym": True, "dynamic": None, "format": None}
    w = fusemm.load_checkpoint(
        changed(tmp_path, "gptqmodel_v2", sevens, **settings, checkpoint_format="gptq")
    )
    assert w["four.weight"].nbytes < fusemm.load_checkpoint(PACKED / "gptqmodel_v2")["four.weight"].nbytes
    with pytest.raises(fusemm.InvalidArgument, match=r"'four\.qzeros' are off by one"):
        fusemm.load_checkpoint(changed(tmp_path, "gptqmodel_v2", sevens, **settings))


def test_a_zero_point_of_0_wraps_around_in_the_first_gptq(tmp_path):
    tensors = {
        "qweight": torch.zeros(1, 8).int(),
        "qzeros": torch.tensor([[0x2F]]).int(),
        "scales": torch.ones(1, 8),
    }
    write(tmp_path, tensors, {"quant_method": "gptq", "bits": 4, "group_size": -1})
    assert fusemm.dequantize(fusemm.load_checkpoint(tmp_path)["weight"])[:3, 0].tolist() == [0, -3, -1]


@pytest.mark.parametrize("tool, layer", [("autoawq", "proj"), ("gptqmodel_v2", "four")])
def test_integer_experts_may_be_stacked(tmp_path, tool, layer):
    single = tensors_of(tool)
    stacks = {name: torch.stack([t, t]) for name, t in single.items()}
    stacks[f"{layer}.qweight"][1] ^= 0x12345678
    stack = fusemm.load_checkpoint(changed(tmp_path, tool, stacks))[f"{layer}.weight"]
    for index, values in enumerate(fusemm.dequantize(stack)):
        alone = fusemm.load_checkpoint(
            changed(tmp_path, tool, {name: t[index] for name, t in stacks.items()})
        )
        assert torch.equal(values, fusemm.dequantize(alone[f"{layer}.weight"]))


@pytest.mark.parametrize(
    ("shape", "grid"),
    [((4, 6), ()), ((4, 6), (4, 1)), ((4, 4), (4,)), ((3, 4, 6), (3,)), ((3, 4, 6), (3, 2, 1))],
)
def test_fp8_may_have_a_scale_for_each_tensor_row_or_expert(tmp_path, shape, grid):
    codes, scales = torch.randn(shape).to(FP8), torch.rand(grid)
    write(tmp_path, {"a.weight": codes, "a.weight_scale": scales}, {"quant_method": "fp8"})
    values = codes.float().reshape(scales.numel(), -1) * scales.reshape(-1, 1)
    assert torch.equal(fusemm.dequantize(fusemm.load_checkpoint(tmp_path)["a.weight"]), values.reshape(shape))


def test_modelopt_may_hold_fp8_in_blocks(tmp_path):
    codes, scales = torch.randn(256, 128).to(FP8), torch.rand(2, 1, 1, 1)
    write(tmp_path, {"a.weight": codes, "a.weight_scale": scales}, {"quant_algo": "FP8_PB_WO"})
    values = codes.float() * scales.repeat_interleave(128)[:, None]
    assert torch.equal(fusemm.dequantize(fusemm.load_checkpoint(tmp_path)["a.weight"]), values)


def test_experts_with_their_inputs_first_are_transposed(tmp_path):
    codes, scales = torch.randn(2, 8, 12).to(FP8), torch.rand(2, 4, 3)
    tensors = {"gate_up_proj": codes, "gate_up_proj_scale_inv": scales}
    write(
        tmp_path,
        tensors,
        {"quant_method": "fp8", "weight_block_size": [2, 4]},
        text_config={"hidden_size": 8},
    )
    values = codes.float() * scales.repeat_interleave(2, 1).repeat_interleave(4, 2)
    assert torch.equal(fusemm.dequantize(fusemm.load_checkpoint(tmp_path)["gate_up_proj"]), values.mT)


def test_each_expert_may_have_its_own_global_scale(tmp_path):
    name, factors = EXPERTS + "down_proj", torch.tensor([1.0, 3.0])
    whole = tensors_of("modelopt")[f"{name}_weight_scale_2"]
    loaded = fusemm.load_checkpoint(
        changed(tmp_path, "modelopt", {f"{name}_weight_scale_2": whole * factors})
    )
    wanted = torch.from_numpy(np.load(PACKED / "modelopt/values.npz")[name]) * factors[:, None, None]
    torch.testing.assert_close(fusemm.dequantize(loaded[name]), wanted, rtol=1e-6, atol=0)


def test_settings_may_lie_in_the_tools_own_file_but_must_agree(tmp_path):
    write(tmp_path, tensors_of("modelopt"))
    shutil.copy(PACKED / "modelopt/hf_quant_config.json", tmp_path)
    assert_has_the_values(fusemm.load_checkpoint(tmp_path), "modelopt")
    (tmp_path / "hf_quant_config.json").unlink()
    write(tmp_path, tensors_of("autoawq"))
    (tmp_path / "quant_config.json").write_text('{"q_group_size": 32, "w_bit": 4, "version": "GEMM"}')
    assert_has_the_values(fusemm.load_checkpoint(tmp_path), "autoawq")
    with pytest.raises(fusemm.InvalidArgument, match=r"64 in config\.json, but q_group_size is 32 in quant_"):
        fusemm.load_checkpoint(changed(tmp_path, "autoawq", group_size=64))


@pytest.mark.parametrize(
    ("tool", "tensors", "settings", "message"),
    [
        ("autoawq", {"proj.qzeros": None}, {}, "no tensor 'proj.qzeros'"),
        ("autoawq", {"proj.qweight": None}, {}, "no tensor 'proj.qweight'"),
        ("autoawq", {"proj.qweight": torch.ones(64).int()}, {}, "'proj.qweight'.*must be a matrix"),
        ("autoawq", {"proj.qzeros": torch.ones(2, 3).int()}, {}, r"'proj.qzeros'.*must be int32 \[2, 4\]"),
        ("autoawq", {"proj.weight": torch.ones(32, 64)}, {}, "'proj.weight' both quantized and plain"),
        ("autoawq", {}, {"group_size": 16}, r"'proj.scales' is f16 \[2, 32\], but it must be f16 \[4, 32\]"),
        ("autoawq", {}, {"group_size": 0}, "at least 1"),
        ("autoawq", {}, {"bits": "4"}, "for bits, type must be int64"),
        ("autoawq", {}, {"bits": None}, "bits is missing"),
        ("autoawq", {}, {"quant_method": "gptq"}, "'proj.scales' is"),
        ("gptqmodel_v2", {"four.g_idx": None}, {"dynamic": None}, "no tensor 'four.g_idx'"),
        ("gptqmodel_v2", {"four.g_idx": torch.arange(64) % 3}, {"dynamic": None}, "2 groups of 32 columns"),
        ("gptqmodel_v2", {}, {"dynamic": None, "bits": 8}, "'four.qweight' is"),
        ("gptqmodel_v2", {}, {"format": "gptq"}, 'checkpoint_format is "gptq_v2" .* but format is "gptq"'),
        ("compressed_order", {"proj.weight_g_idx": None}, {}, "has no weight_g_idx"),
        ("fp8", {"proj.weight_scale_inv": None}, {}, "no tensor 'proj.weight_scale_inv'"),
        ("fp8", {"experts.down_proj_scale_inv": None}, {}, "no tensor 'experts.down_proj_scale_inv'"),
        ("fp8", {"proj.weight": torch.ones(8, 32)}, {}, "'proj.weight' is f32.*must be e4m3"),
        ("fp8", {}, {"weight_block_size": [8, 8]}, "'experts.down_proj', scales has shape"),
        ("fp8", {}, {"weight_block_size": None}, "gives no block size"),
        ("gpt_oss", {"experts.gate_up_proj_blocks": None}, {}, "no tensor 'experts.gate_up_proj_blocks'"),
        ("gpt_oss", {"experts.gate_up_proj_scales": torch.ones(2, 6, 2)}, {}, "must be uint8"),
        ("modelopt", {EXPERTS + "down_proj_weight_scale_2": None}, {}, "no tensor '.*weight_scale_2'"),
        ("modelopt", {}, {"quantized_layers": {}}, "not among the config's quantized_layers"),
        ("modelopt", {}, {"quant_algo": "FP8"}, "must be e4m3"),
    ],
)
def test_parts_that_disagree_are_named(tmp_path, tool, tensors, settings, message):
    with pytest.raises(fusemm.InvalidArgument, match=message):
        fusemm.load_checkpoint(changed(tmp_path, tool, tensors, **settings))


@pytest.mark.parametrize(
    ("tool", "tensors", "settings", "message"),
    [
        ("autoawq", {}, {"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        ("autoawq", {}, {"quant_method": None}, "names no quant_method"),
        ("autoawq", {}, {"version": "gemv"}, "version is 'gemv'"),
        ("autoawq", {"head.weight": torch.ones(2, 2).char()}, {}, "'head.weight' holds codes"),
        ("autoawq", {"hashes": torch.ones(2).to(torch.uint16)}, {}, "'hashes' has the type U16"),
        ("gptqmodel_v2", {}, {"format": None, "checkpoint_format": "marlin"}, "'marlin'"),
        ("gptqmodel_v2", {}, {"is_marlin_format": True}, "is_marlin_format"),
        ("gptqmodel_v2", {}, {"rotation": "hadamard"}, "rotation"),
        ("gptqmodel_v2", {}, {"dynamic": None, "bits": 5}, "'four.weight', it has 5 bits"),
        ("modelopt", {}, {"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        ("modelopt", {EXPERTS + "down_proj_pre_quant_scale": torch.ones(16)}, {}, "pre_quant_scale"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, tool, tensors, settings, message):
    with pytest.raises(fusemm.Unsupported, match=message):
        fusemm.load_checkpoint(changed(tmp_path, tool, tensors, **settings))


@pytest.mark.parametrize("tool", ["autoawq", "compressed_order", "fp8", "gpt_oss", "modelopt"])
def test_codes_without_their_config_are_not_taken_for_values(tmp_path, tool):
    shutil.copy(PACKED / tool / "model.safetensors", tmp_path)
    with pytest.raises(fusemm.Unsupported, match=r"holds codes, but there is no config\.json"):
        fusemm.load_checkpoint(tmp_path)


def test_shards_are_read_as_one_and_a_damaged_one_is_named(tmp_path):
    def assert_refused(message):
        with pytest.raises(fusemm.InvalidArgument, match=message):
            fusemm.Checkpoint(tmp_path)

    tensors, index = tensors_of("autoawq"), tmp_path / "model.safetensors.index.json"
    files = {name: f"model-0000{number}-of-00004.safetensors" for number, name in enumerate(tensors, 1)}
    shutil.copy(PACKED / "autoawq/config.json", tmp_path)
    assert_refused("no safetensors file")
    for name, file in files.items():
        save_file({name: tensors[name]}, tmp_path / file)
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    assert_has_the_values(fusemm.load_checkpoint(tmp_path), "autoawq")

    index.write_text(json.dumps({"weight_map": files}))
    save_file({"other": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert fusemm.Checkpoint(tmp_path).names == ["proj.bias", "proj.weight"]
    shard = tmp_path / files["proj.bias"]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(f"{shard.name}' as safetensors")
    save_file({}, shard)
    assert_refused(f"'proj.bias' in '{shard.name}', which lacks it")
    shard.unlink()
    assert_refused(f"'proj.bias' in '{shard.name}', which is missing")
    index.unlink()
    assert_refused("one of 4 shards, but it has only 3")
