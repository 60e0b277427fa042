"""Writes the files beside this one, and fusemm's own reading of them.

Run it only with a release that saves version 1 as the first release did. The files stand for users' files.
"""

import pickle
from pathlib import Path

import fusemm
import numpy as np

FOLDER = Path(__file__).parent
FORMS = [
    ("int8", "tensor", "f32"),
    ("int4", 8, "f16"),
    ("int2", "row", "bf16"),
    ("e4m3", (2, 8), "f32"),
    ("e5m2", 8, "ue8m0"),
    ("e2m1", 16, "ue4m3"),
]

random = np.random.default_rng(0)
values = (random.standard_normal((3, 19)) * np.logspace(-3, 2, 19)).astype(np.float32)
values[0] = 0
tensors = {form[0]: fusemm.quantize(values, *form) for form in FORMS}
codes, scales = random.integers(256, size=(3, 8), dtype=np.uint8), random.standard_normal((3, 2))
for name, grid, points in [
    ("whole zero points", scales.astype(np.float16), np.arange(-3, 3, dtype=np.int8)),
    ("zero points past f16", scales.astype(np.float16), random.standard_normal(6).astype(np.float32)),
    ("zero points and ue8m0", np.arange(124, 130, dtype=np.uint8), np.arange(6, dtype=np.int32)),
]:
    parts = codes, grid.reshape(3, 2), "int4", 8, (3, 16), np.float16, points.reshape(3, 2)
    tensors[name] = fusemm.Quantized(*parts).mT

fusemm.save_quantized(FOLDER / "saved.safetensors", tensors)
(FOLDER / "saved.pickle").write_bytes(pickle.dumps(tensors))
np.savez_compressed(FOLDER / "values.npz", **{name: fusemm.dequantize(q) for name, q in tensors.items()})
