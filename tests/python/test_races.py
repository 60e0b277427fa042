"""The ring of operand stages under racecheck, where threads read a stage and not only the tensor cores."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import needs_gpu

pytestmark = [
    *needs_gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# K is long enough for every stage to be refilled.
PRODUCT = """
import fusemm, torch

def operand(rows, form):
    values = torch.randn(rows, 2560, device="cuda", dtype=torch.bfloat16)
    return fusemm.quantize(values, *form) if form else values

def wide(x):
    return fusemm.dequantize(x) if isinstance(x, fusemm.Quantized) else x.float()

x, w = operand(130, {left}), operand(300, {right})
config = fusemm.Config(mainloop="wgmma", split_k=1, stream_k=False, **{config})
wanted = wide(x) @ wide(w).mT
assert (fusemm.matmul(x, w.mT, config=config) - wanted).norm() < 0.01 * wanted.norm()
"""
FP8_BLOCKS = {"left": ("e4m3", 128), "right": ("e4m3", (128, 128))}
CASES = {
    "fp8_blocks": FP8_BLOCKS | {"config": {"tile": (128, 256, 128), "cluster": (1, 1)}},
    "fp8_blocks_in_a_cluster": FP8_BLOCKS | {"config": {"tile": (128, 256, 128), "cluster": (2, 1)}},
    "int4": {"left": None, "right": ("int4", 128), "config": {}},
}


@pytest.mark.parametrize("name", CASES)
def test_a_stage_is_read_before_it_is_refilled(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    racecheck = ["compute-sanitizer", "--tool=racecheck", "--kernel-name=kns=fusemm", "--error-exitcode=1"]
    program = [sys.executable, "-c", PRODUCT.format(**CASES[name])]
    subprocess.run(racecheck + program, env=os.environ | {"FUSEMM_DEBUG": "1"}, check=True)
