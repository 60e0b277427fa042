"""Has compressed-tensors write the checkpoints beside this file, and its own reading of them.

pip install compressed-tensors==0.21.0 && python write.py
"""

from pathlib import Path

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

FOLDER = Path(__file__).parent
PACKED = {
    "groups": ((6, 256), {"num_bits": 4, "strategy": "group", "group_size": 128}),
    "zero_points": ((11, 96), {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}),
    "channels": ((5, 42), {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "whole": ((3, 21), {"num_bits": 2, "strategy": "tensor"}),
}
FP8, FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
MICROSCALED = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
MIXED = {
    "packed": ((6, 64), {"num_bits": 4, "strategy": "group", "group_size": 32}),
    "fp8_tensor": ((3, 21), FP8 | {"strategy": "tensor"}),
    "fp8_channels": ((5, 42), FP8 | {"strategy": "channel"}),
    "fp8_blocks": ((8, 48), FP8 | {"strategy": "block", "block_structure": [4, 16]}),
    "int8": ((7, 19), {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "mxfp8": ((4, 64), FP8 | MICROSCALED),
    "mxfp4": ((4, 96), FP4 | MICROSCALED),
    "nvfp4": ((3, 48), FP4 | NVFP4),
}
# They decide the format of a layer.
ACTIVATIONS = {"fp8_channels": FP8 | {"strategy": "tensor"}, "int8": {"strategy": "token", "dynamic": True}}


def calibrate(layer):
    scheme, grid = layer.quantization_scheme.weights, layer.weight_scale.shape
    layer.weight += 0.02
    if scheme.strategy == "block":
        blocks = (
            layer.weight.unflatten(1, (grid[1], -1)).unflatten(0, (grid[0], -1)).transpose(1, 2).flatten(2)
        )
    else:
        blocks = layer.weight.reshape(*grid, -1)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.copy_(generate_gparam(blocks.min(), blocks.max()))
    whole = getattr(layer, "weight_global_scale", None)
    scales, points = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme, whole)
    layer.weight_scale.copy_(scales)
    layer.weight_zero_point.copy_(points)
    if hasattr(layer, "input_scale"):
        layer.input_scale.fill_(1)


def write(folder, layers, dtype, only_format=None):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {name: torch.nn.Linear(k, n, dtype=dtype) for name, ((n, k), _) in layers.items()}
    ).requires_grad_(False)
    groups = {
        name: {"targets": [name], "weights": weights, "input_activations": ACTIVATIONS.get(name)}
        for name, (_, weights) in layers.items()
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.values():
        calibrate(layer)

    compressor = ModelCompressor.from_pretrained_model(model, only_format)
    compressor.compress_model(model)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    weights = {f"{name}.weight": layer.weight for name, layer in model.items()}
    # NumPy has no bf16.
    arrays = {name: (w.float() if w.dtype == torch.bfloat16 else w).numpy() for name, w in weights.items()}
    np.savez(folder / "decompressed.npz", **arrays)


if __name__ == "__main__":
    write(FOLDER, PACKED, torch.float16, "pack-quantized")
    write(FOLDER / "mixed", MIXED, torch.bfloat16)
