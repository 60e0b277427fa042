"""One small product for each kind of kernel, and all of them under compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import listed, needs_gpu, widen

# Tiles and clusters reach past these sizes, and K is long enough for every stage to be refilled.
M, N, K = 330, 328, 1736
GROUP_SIZES = torch.tensor([0, 1, 5, 0, 2, 70, 1] * 6)
ROWS, GROUPS = int(GROUP_SIZES.sum()), len(GROUP_SIZES)
ENDS, TOKENS = GROUP_SIZES.cumsum(0).int(), torch.arange(ROWS) * 7 % 100


class Codes(NamedTuple):
    shape: tuple
    scheme: tuple


class Kind(NamedTuple):
    function: Callable
    arguments: list  # Each is a shape, Codes or a tensor.
    options: dict
    dtype: torch.dtype = torch.bfloat16


def pinned(mainloop="wgmma", **fields):
    """On few SMs, so that a block takes several tiles."""
    plainest = {"split_k": 1, "stream_k": False} if mainloop == "wgmma" else {}
    return {"config": fusemm.Config(mainloop=mainloop, **plainest | fields), "max_sms": 8}


def linear(x, w):
    return x @ w.mT


def projections(x, w, v, gain):
    h = F.rms_norm(x, gain.shape, gain)
    return h @ w.mT, F.silu(h @ v.mT)


def gathered(x, w, ends, tokens):
    return fusemm.grouped_mm(x[tokens], w, ends)


PLAIN = [(M, K), (N, K)]
INT4 = [(16, 2560), Codes((N, 2560), ("int4", 128))]
FP8_BLOCKS = [Codes((130, 2560), ("e4m3", 128)), Codes((N, 2560), ("e4m3", (128, 128)))]
EXPERTS = [(ROWS, 136), (GROUPS, 136, 64), ENDS]
KINDS = {
    "cluster across": Kind(linear, PLAIN, pinned(tile=(64, 64, 64), cluster=(1, 4), swap_operands=False)),
    "cluster down": Kind(linear, PLAIN, pinned(tile=(64, 32, 64), cluster=(4, 1), swap_operands=False)),
    "square cluster": Kind(linear, PLAIN, pinned(tile=(128, 80, 64), cluster=(2, 2), swap_operands=False)),
    "ping-pong": Kind(
        lambda x, w, bias, residual: F.gelu(x @ w.mT + bias) + residual,
        [*PLAIN, (N,), (M, N)],
        pinned(tile=(128, 128, 64), pingpong=True, cluster=(2, 1)),
    ),
    "split K": Kind(linear, PLAIN, pinned(tile=(128, 128, 64), split_k=2)),
    "stream-K": Kind(linear, PLAIN, pinned(tile=(128, 128, 64), stream_k=True)),
    "split in a cluster": Kind(linear, [(16, K), (N, K)], pinned(split_k=4, split_in_cluster=True)),
    "skew": Kind(linear, [(1024, 712), (329, 712)], pinned(tile=(128, 128, 64), skew=8)),
    "packed": Kind(linear, [(M, 711), (N, 711)], pinned(pack_a=True, pack_b=True)),
    "segments": Kind(lambda x, w, t, b: x @ w.mT + t @ b.mT, [*PLAIN, (M, 16), (N, 16)], pinned()),
    "siblings": Kind(projections, [(16, K), (512, K), (128, K), (K,)], {}),
    "gated": Kind(lambda x, w, v: F.silu(x @ w.mT) * (x @ v.mT), [*PLAIN, (N, K)], pinned()),
    "reductions": Kind(lambda x, w: ((h := x @ w.mT).logsumexp(1), h.amax(0)), PLAIN, pinned()),
    "softmax": Kind(lambda x, w: (x @ w.mT).softmax(-1), [(M, K), (128, K)], pinned()),
    "top-k": Kind(lambda x, w: (x @ w.mT).topk(5).values, [(M, 64), (2000, 64)], pinned()),
    "int4": Kind(linear, INT4, pinned()),
    "int4 in wide tiles": Kind(linear, [(130, 2560), INT4[1]], pinned()),
    "int4 on mma": Kind(linear, INT4, pinned("mma")),
    "int8": Kind(linear, [Codes(shape, ("int8", "row")) for shape in PLAIN], pinned()),
    "fp8": Kind(linear, FP8_BLOCKS, pinned(tile=(128, 256, 128), cluster=(1, 1))),
    "fp8 in a cluster": Kind(linear, FP8_BLOCKS, pinned(tile=(128, 256, 128), cluster=(2, 1))),
    "split f32": Kind(linear, PLAIN, {"precision": "split"} | pinned(), torch.float32),
    "groups": Kind(fusemm.grouped_mm, EXPERTS, pinned(tile=(64, 64, 64))),
    "groups of K": Kind(
        lambda x, y, ends: fusemm.grouped_mm(x.mT, y, ends), [(ROWS, 136), (ROWS, 64), ENDS], pinned()
    ),
    "gather": Kind(gathered, [*EXPERTS, TOKENS], pinned(tile=(64, 64, 64))),
    "gather on mma": Kind(gathered, [*EXPERTS, TOKENS], pinned("mma")),
    "mma": Kind(linear, PLAIN, pinned("mma", tile=(64, 64, 64), warps=(2, 2, 2), split_k=2)),
    "f64": Kind(linear, [(M, 201), (N, 201)], pinned("mma", tile=(128, 64, 16)), torch.float64),
    "sum of parts": Kind(linear, [(32, 8192), (32, 8192)], {"config": fusemm.Config(split_k=32)}),
    "simt": Kind(linear, [(M, 99), (N, 99)], pinned("simt"), torch.float32),
    "gemv": Kind(linear, [(2, K), (N, K)], pinned("gemv")),
    "naive": Kind(linear, [(20, 40), (30, 40)], {"strategy": "naive"}),
    "norm": Kind(lambda x, gain: F.layer_norm(x, (K,), gain), [(M, K), (K,)], {}),
    "long rows": Kind(lambda x: x.softmax(-1), [(8, 50_257)], {}),
    "index_add": Kind(
        lambda x, w, to, places: to.index_add(0, places, x @ w.mT), [*PLAIN, (100, N), TOKENS[:M]], {}
    ),
    "index_copy": Kind(
        lambda x, w, to, places: to.index_copy(0, places, x @ w.mT),
        [*PLAIN, (2 * M, N), torch.arange(M).flip(0) * 2],
        {},
    ),
}


def arguments_of(kind, device):
    def made(argument):
        if isinstance(argument, torch.Tensor):
            return argument.to(device)
        if isinstance(argument, Codes):
            return fusemm.quantize(made(argument.shape), *argument.scheme)
        return (torch.randn(argument) / 4).to(device, kind.dtype)

    return [made(argument) for argument in kind.arguments]


@pytest.mark.parametrize("name", KINDS)
def test_one_kind(gpu, name):
    kind = KINDS[name]
    is_wgmma = kind.options.get("config", fusemm.Config()).mainloop == "wgmma"
    if is_wgmma and gpu.name == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    args = arguments_of(kind, gpu.device)
    plain = [widen(fusemm.dequantize(a) if isinstance(a, fusemm.Quantized) else a) for a in args]
    found, wanted = gpu.jit(kind.function, **kind.options)(*args), kind.function(*plain)
    for result, want in zip(listed(found), listed(wanted), strict=True):
        assert (widen(result) - want).norm() < 0.01 * want.norm()


def test_a_loss_in_chunks(gpu):
    """Its backward pass runs on a thread that has no CUDA context yet."""

    def loss(x, w, labels):
        return F.cross_entropy((x @ w.mT).float(), labels, label_smoothing=0.1)

    x, w, labels = arguments_of(Kind(loss, [(128, 64), (1000, 64), TOKENS[:128]], {}), gpu.device)
    (found,) = torch.autograd.grad(gpu.jit(loss, chunk_rows=64)(x, w.requires_grad_(), labels), w)
    (wanted,) = torch.autograd.grad(loss(x.float(), w.float(), labels), w)
    assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_every_main_loop_is_among_the_kinds():
    kernels = set()
    for kind in KINDS.values():
        plan = fusemm.jit(kind.function, platform="h100", **kind.options).plan(*arguments_of(kind, "cpu"))
        kernels.update(re.findall(r"(\w+)Kernel<", plan.source))
    assert kernels == {"Wgmma", "Mma", "Simt", "Gemv", "Naive", "Pointwise", "SumOfParts", "Lists", "Winners"}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", [pytest.param(tool, marks=needs_gpu) for tool in ("memcheck", "racecheck")])
def test_the_sanitizer_finds_nothing(tool):
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--kernel-name=kns=fusemm", "--error-exitcode=1"]
    tests = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "gpu", "-k", "one_kind or in_chunks"]
    subprocess.run(sanitizer + tests, env=os.environ | {"FUSEMM_DEBUG": "1"}, check=True)
