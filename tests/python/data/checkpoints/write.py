"""Has each tool pack the checkpoints beside this file, and give its own reading of them as values.npz.

pip install auto-gptq==0.7.1 gptqmodel==7.7.0 autoawq==0.2.7.post3 compressed-tensors==0.11.0 \
    nvidia-modelopt==0.49.0 transformers==5.27.1
python write.py [NAME...]
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent
OUTPUTS, INPUTS = 32, 64
MODELOPT_RECIPES = {
    "*q_proj": "FP8_DEFAULT_CFG",
    "*k_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "*o_proj": "NVFP4_DEFAULT_CFG",
    "*experts": "NVFP4_DEFAULT_CFG",
}


def import_alone(name):
    """Without the __init__.py of its packages, which needs the libraries of its day."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))
    return importlib.import_module(name)


def save(folder, tensors, values, files):
    folder.mkdir(exist_ok=True)
    if tensors:
        save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    np.savez_compressed(folder / "values.npz", **{name: t.float().numpy() for name, t in values.items()})
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents) + "\n")


def integer_layer(bits, group, is_shuffled=False, lowest_zero=0):
    """A layer that lies on its grid, so that it packs exactly, and that grid."""
    indices = (torch.randperm(INPUTS) if is_shuffled else torch.arange(INPUTS)) // group
    scales = 2.0 ** torch.randint(-5, -2, (OUTPUTS, INPUTS // group))
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    layer = torch.nn.Linear(INPUTS, OUTPUTS, dtype=torch.float16)
    layer.weight.copy_((torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, indices]) * scales[:, indices])
    return layer, scales, zeros, indices.int()


def auto_gptq(folder):
    linear, scales, zeros, indices = integer_layer(3, 32, is_shuffled=True, lowest_zero=1)
    layer = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        3, 32, INPUTS, OUTPUTS, True
    )
    layer.pack(linear, scales, zeros, indices)
    tensors = layer.state_dict(prefix="proj.")
    layer.bias = None
    config = {"bits": 3, "group_size": 32, "desc_act": True, "sym": False, "is_marlin_format": False}
    values = {"proj.weight": layer(torch.eye(INPUTS).half()).T}
    save(folder, tensors, values, {"config.json": {}, "quantize_config.json": config})


def gptqmodel(folder, version="gptq", names=("two", "three", "four", "eight")):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layers = {"two": (2, 16), "three": (3, 64), "four": (4, 32), "eight": (8, 32)}
    dynamic = {name: {"bits": bits, "group_size": group} for name, (bits, group) in layers.items()}
    config = QuantizeConfig(
        bits=4,
        group_size=32,
        sym=False,
        desc_act=True,
        format=version,
        dynamic=dynamic,
        offload_to_disk=False,
    )
    config.meta = {"quantizer": ["gptqmodel:7.7.0"]}
    tensors, values = {}, {}
    for name in names:
        bits, group = layers[name]
        layer = TorchLinear(bits, group, False, True, INPUTS, OUTPUTS, bias=True)
        layer.pack_original(*integer_layer(bits, group, is_shuffled=name in ("two", "four")))
        layer.post_init()
        values[f"{name}.weight"] = layer.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        tensors |= layer.state_dict(prefix=f"{name}.")
    save(folder, tensors, values, {"config.json": {"quantization_config": config.to_dict()}})


def gptqmodel_v2(folder):
    gptqmodel(folder, "gptq_v2", ["four"])


def autoawq(folder):
    gemm = import_alone("awq.modules.linear.gemm")
    linear, scales, zeros, _ = integer_layer(4, 32)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    values = {"proj.weight": gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T}
    config = import_alone("awq.models._config").AwqConfig(q_group_size=32).to_transformers_dict()
    save(folder, layer.state_dict(prefix="proj."), values, {"config.json": {"quantization_config": config}})


def compressed_order(folder):
    """Later releases no longer write weight_g_idx."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig

    weights = {"num_bits": 4, "group_size": 16, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = QuantizationConfig(config_groups=groups, format="pack-quantized")
    scheme, compressor = config.config_groups["group_0"].weights, PackedQuantizationCompressor()
    linear, scales, _, indices = integer_layer(4, 16, is_shuffled=True)
    parts = {"weight_scale": scales.half(), "weight_g_idx": indices}
    parts |= compressor.compress_weight(linear.weight, scales, scheme, g_idx=indices)
    values = {"proj.weight": compressor.decompress_weight(parts, scheme)}
    tensors = {f"proj.{name}": part for name, part in parts.items()}
    save(folder, tensors, values, {"config.json": {"quantization_config": config.model_dump(mode="json")}})


def fp8(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    tensors, values = {}, {}
    layers = {"proj.weight": ((8, 32), "float"), "experts.down_proj": ((2, 8, 32), "ue8m0")}
    for name, (shape, scale_format) in layers.items():
        config = transformers.FineGrainedFP8Config(weight_block_size=(4, 16), scale_fmt=scale_format)
        tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(
            {name: torch.randn(shape)}
        )
    tensors["fp4.weight"] = torch.randint(-128, 128, (3, 32), dtype=torch.int8)
    tensors["fp4.weight_scale_inv"] = (2.0 ** torch.randint(-4, 2, (3, 2))).to(torch.float8_e8m0fnu)
    for name in (*layers, "fp4.weight"):
        values[name] = Fp8Dequantize(None)._dequantize_one(
            tensors[name], tensors[f"{name}_scale_inv"], torch.float32
        )
    save(
        folder,
        tensors,
        values,
        {"config.json": {"dtype": "bfloat16", "quantization_config": config.to_dict()}},
    )


def gpt_oss(folder):
    """Its packer needs a GPU, so the bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 2), dtype=torch.uint8)
    name = "experts.gate_up_proj"
    tensors = {
        f"{name}_blocks": blocks,
        f"{name}_scales": scales,
        f"{name}_bias": torch.randn(2, 6).bfloat16(),
    }
    config = {"quantization_config": transformers.Mxfp4Config().to_dict()}
    save(folder, tensors, {name: convert_moe_packed_tensors(blocks, scales).mT}, {"config.json": config})


def modelopt(folder, recipes=MODELOPT_RECIPES):
    """A whole export of a small gpt-oss, whose experts have their inputs first."""
    torch.jit.script = lambda function: function  # PyTorch has dropped it.
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = transformers.GptOssConfig(
        vocab_size=4, hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8, dtype="bfloat16"
    )
    config.update({"num_attention_heads": 4, "num_key_value_heads": 1, "num_local_experts": 2})
    config.update({"num_experts_per_tok": 2, "architectures": ["GptOssForCausalLM"]})
    model = transformers.GptOssForCausalLM(config).bfloat16()
    rules = [{"quantizer_name": "*", "enable": False}] + [
        rule | {"quantizer_name": layer + rule["quantizer_name"]}
        for layer, recipe in recipes.items()
        for rule in getattr(mtq, recipe)["quant_cfg"]
        if "cfg" in rule
    ]
    originals = {name: t.clone() for name, t in model.state_dict().items()}
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(torch.arange(4)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    tensors, values = load_file(folder / "model.safetensors"), {}
    for name, original in originals.items():
        codes, scales = tensors[name], name + ("_scale" if name.endswith("weight") else "_weight_scale")
        oriented = (lambda t: t.mT.contiguous()) if original.ndim == 3 else (lambda t: t)
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(oriented(original).shape, torch.float32, oriented(codes))
            grid = {"scale": oriented(tensors[scales]), "double_scale": tensors[f"{scales}_2"]}
            values[name] = packed.dequantize(**grid, block_sizes={-1: 16})
        elif codes.dtype == torch.float8_e4m3fn:
            values[name] = oriented(codes).float() * tensors[scales][..., None]
        if name in values:
            assert (values[name] - oriented(original)).norm() < 0.15 * original.norm()
    save(folder, None, values, {})


def modelopt_fp8(folder):
    modelopt(folder, {"*experts": "FP8_DEFAULT_CFG"})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for write in (
        auto_gptq,
        gptqmodel,
        gptqmodel_v2,
        autoawq,
        compressed_order,
        fp8,
        gpt_oss,
        modelopt,
        modelopt_fp8,
    ):
        if write.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            write(FOLDER / write.__name__)
