"""Making a Quantized: from a tensor, or from codes and scales."""

import copy
import gc
from math import inf, nan

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from codes import BITS, E2M1, FP8, block_sizes, grid_of, packed, spread, values_of
from harness import Target, needs_gpu
from safetensors.torch import load_file

LARGEST = {"int8": 127, "int4": 7, "int2": 1, "e4m3": 448, "e5m2": 57344, "e2m1": 6}
SCALE_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def assert_same(q, wanted):
    torch.testing.assert_close(fusemm.dequantize(q).cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def largest_in_blocks(t, block):
    if block == "tensor":
        return t.abs().amax()
    rows, columns = block_sizes(block, t.shape)
    whole = F.pad(t.abs(), (0, -t.shape[-1] % columns, 0, -t.shape[-2] % rows))
    return whole.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)


def rounded_scales(exact, scale_dtype):
    if scale_dtype == "ue8m0":
        return torch.exp2(exact.double().log2().ceil().clamp(min=-127)).float()
    if scale_dtype == "ue4m3":
        tensor_scale = exact.amax() / 448
        return (exact / tensor_scale).to(torch.float8_e4m3fn).float() * tensor_scale
    return exact.to(SCALE_TYPES[scale_dtype]).float()


def nearest_codes(ratio, kind):
    ratio = ratio.clamp(-LARGEST[kind], LARGEST[kind])
    if kind == "e2m1":
        even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]
        return ratio.sign() * even_first[(ratio.abs()[..., None].double() - even_first).abs().argmin(-1)]
    return ratio.to(FP8[kind]).float() if kind in FP8 else ratio.round()


def reference(t, kind, block, scale_dtype):
    t = t.float()
    scales = spread(rounded_scales(largest_in_blocks(t, block) / LARGEST[kind], scale_dtype), block, t.shape)
    return nearest_codes(torch.where(scales == 0, 0, t / scales), kind) * scales


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize(
    ("block", "scale_dtype", "shape"),
    [
        ("tensor", "f32", (5, 77)),
        ("row", "f16", (2, 3, 256)),
        (32, "ue8m0", (6, 333)),
        (16, "ue4m3", (7, 130)),
        ((4, 48), "bf16", (2, 9, 200)),
    ],
)
def test_quantize_follows_its_definition(device, kind, block, scale_dtype, shape):
    t = (torch.randn(shape) * torch.logspace(-1, 2, shape[-1])).bfloat16()
    t[..., 1, :] = 0
    q = fusemm.quantize(t.to(device), kind, block, scale_dtype)
    assert (q.type, q.block, q.scale_dtype, q.shape, q.dtype) == (kind, block, scale_dtype, shape, t.dtype)
    assert_same(q, reference(t, kind, block, scale_dtype))


@pytest.mark.parametrize("block", [1, 3, 1000, (1000, 1), (2, 2**62)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 5), (5, 129)])
def test_blocks_of_any_size(block, shape):
    t = torch.randn(shape)
    fitted = tuple(map(min, block_sizes(block, shape), shape))
    assert_same(fusemm.quantize(t, "int4", block), reference(t, "int4", fitted, "f32"))


@pytest.mark.parametrize(
    ("kind", "given", "wanted"),
    [
        ("int4", [7, 0.5, 1.5, 2.5, -3.5, -6.5], [7, 0, 2, 2, -4, -6]),
        ("e2m1", [6, 0.25, 0.75, 1.25, 1.75, -2.5, 3.5, 5], [6, 0, 1, 1, 2, -2, 4, 4]),
    ],
)
def test_ties_go_to_even_codes(device, kind, given, wanted):
    assert (
        fusemm.dequantize(fusemm.quantize(torch.tensor(given, device=device), kind, "row")).tolist() == wanted
    )


def test_powers_of_two_are_their_own_scales_over_the_whole_range(device):
    t = torch.exp2(torch.arange(-127.0, 128.0, dtype=torch.float64)).float()[:, None]
    assert_same(fusemm.quantize(t.to(device), "int2", "row", "ue8m0"), t)
    above = torch.nextafter(t[1:-1], torch.tensor(inf))
    assert_same(fusemm.quantize(above.to(device), "int2", "row", "ue8m0"), t[2:])


@pytest.mark.parametrize("kind", ["int4", "e4m3", "e2m1"])
@pytest.mark.parametrize("scale_dtype", ["f32", "ue8m0", "ue4m3"])
def test_a_block_that_is_not_finite_is_nan_alone(device, kind, scale_dtype):
    t = torch.tensor([[1, nan, 1, 1, -inf, 1, 0, 0]], device=device)
    plain = fusemm.dequantize(fusemm.quantize(t, kind, 2, scale_dtype))[0]
    assert plain.isnan().tolist() == [True, True, False, False] * 2
    assert plain[2:4].tolist() == pytest.approx([1, 1]) and plain[6:].tolist() == [0, 0]


def test_tiny_weights_keep_their_ue4m3_scales(device):
    t = torch.randn(4, 64, device=device) * 1e-9
    assert (fusemm.dequantize(fusemm.quantize(t, "e2m1", 16, "ue4m3")) - t).norm() < 0.2 * t.norm()


HALF_STEP = {"int8": 0.5 / 127, "int4": 0.5 / 7, "int2": 0.5, "e4m3": 16 / 448, "e5m2": 1 / 14, "e2m1": 1 / 6}
SMALLEST_SCALE = {
    "f32": 2.0**-149,
    "f16": 2.0**-24,
    "bf16": 2.0**-133,
    "ue8m0": 2.0**-127,
    "ue4m3": 2.0**-149,
}


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("scale_dtype", SMALLEST_SCALE)
def test_a_subnormal_scale_neither_erases_nor_clips(device, kind, scale_dtype, tmp_path):
    smallest = SMALLEST_SCALE[scale_dtype]
    steps = torch.linspace(0.1, 7.9, 157, dtype=torch.float64)[:, None]
    t = (steps * smallest * LARGEST[kind] * torch.linspace(-1, 1, 64)).float()
    q = fusemm.quantize(t.to(device), kind, "row", scale_dtype)
    error = (fusemm.dequantize(q).cpu().double() - t).abs().amax(-1, keepdim=True)
    widest_scale = smallest * (
        steps.log2().ceil().exp2().clamp(min=1) if scale_dtype == "ue8m0" else steps.ceil()
    )
    assert (error <= widest_scale * LARGEST[kind] * HALF_STEP[kind] * 1.001 + 2.0**-149).all()

    fusemm.save_quantized(tmp_path / "file", {"w": q})
    if scale_dtype != "ue8m0":
        assert torch.equal(load_file(tmp_path / "file")["w.scales"].float()[:, 0] > 0, t.any(-1))
    assert_same(fusemm.load_quantized(tmp_path / "file")["w"], fusemm.dequantize(q).cpu())


def test_a_subnormal_scale_is_the_nearest_where_that_clips_nothing(device):
    t = torch.tensor([[7 * 20.3], [7 * 1.3], [7 * 0.3]]) * 2**-24
    assert_same(
        fusemm.quantize(t.to(device), "int4", "row", "f16"), torch.tensor([[140.0], [10], [2]]) * 2**-24
    )


@pytest.mark.parametrize("kind", ["int8", "e4m3", "e2m1"])
def test_a_small_block_beside_a_large_one_keeps_its_ue4m3_scale(device, kind):
    t = torch.tensor([[1.0], [6e-6], [1.5e-6]]) * torch.linspace(-1, 1, 16)
    error = fusemm.dequantize(fusemm.quantize(t.to(device), kind, 16, "ue4m3")).cpu() - t
    assert (error.norm(dim=-1) < 0.3 * t.norm(dim=-1)).all()


@pytest.mark.parametrize("kind", ["e4m3", "e5m2"])
def test_small_weights_with_f16_scales_enter_a_product(target, kind):
    x, w = target.grid(4, 128, dtype=torch.float16), torch.randn(24, 128).mul(3e-4).half().to(target.device)
    product = target.jit(lambda x, w: (x @ w.mT).float())(x, fusemm.quantize(w, kind, 128, "f16"))
    wanted = x.float() @ w.float().mT
    assert (product - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("largest", "dtype", "kind", "scale_dtype"),
    [
        (7 * 65520, torch.float32, "int4", "f16"),
        (1e8, torch.bfloat16, "e4m3", "f16"),
        (3e38, torch.float32, "int2", "ue8m0"),
        (1e39, torch.float64, "int8", "f32"),
        (1e39, torch.float64, "e2m1", "ue4m3"),
    ],
)
def test_a_scale_that_overflows_is_refused(device, largest, dtype, kind, scale_dtype):
    t = torch.tensor([[1, -largest], [inf, nan]], dtype=dtype, device=device)
    with pytest.raises(fusemm.Unsupported, match=f"past the range of {kind} codes with {scale_dtype} scales"):
        fusemm.quantize(t, kind, "row", scale_dtype)
    plain = fusemm.dequantize(fusemm.quantize(t / 4, kind, "row", scale_dtype))
    assert plain[0, 1].item() == pytest.approx(-largest / 4, rel=0.15) and plain[1].isnan().all()


@pytest.mark.parametrize("unused", [pytest.param(None, marks=needs_gpu)], ids=["cuda"])
def test_f16_scales_are_chosen_under_graph_capture(unused):
    t = torch.randn(4, 64, device="cuda")
    fusemm.quantize(t, "int4", 32, "f16")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = fusemm.quantize(t, "int4", 32, "f16")
    t.mul_(3)
    graph.replay()
    assert_same(q, reference(t.cpu(), "int4", 32, "f16"))


@pytest.mark.parametrize("kind", ["int8", "int4", "e4m3", "e5m2", "e2m1"])
@pytest.mark.parametrize("scale_dtype", ["f32", "bf16", "ue8m0", "ue4m3"])
def test_the_largest_values_stay_finite(device, kind, scale_dtype):
    t = torch.finfo().max * torch.linspace(0.7, 1, 50)[:, None] * torch.tensor([1, -1])
    plain = fusemm.dequantize(fusemm.quantize(t.to(device), kind, "row", scale_dtype))
    torch.testing.assert_close(plain.cpu(), t, rtol=max(4 * HALF_STEP[kind], 0.07), atol=0)


def test_any_strides_are_read():
    t = torch.randn(40, 3, 300).permute(1, 2, 0)[:, ::2]
    assert_same(fusemm.quantize(t, "int4", 16), reference(t, "int4", 16, "f32"))


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("word", [torch.uint8, torch.int32])
def test_every_code_is_wrapped(device, kind, word):
    shape, block = (2, 3, 261), (2, 50)
    fields = torch.randperm(2 * 3 * 261).reshape(shape) % (1 << BITS[kind])
    scales, points = torch.randn(grid_of(block, shape)).half(), torch.randint(-3, 4, grid_of(block, shape))
    # What follows a row's last code in its word is no code.
    data = packed(F.pad(fields, (0, -261 % (8 * word.itemsize // BITS[kind])), value=3), BITS[kind], word)
    scattered = data.to(device).mT.contiguous().mT
    q = fusemm.Quantized(scattered, scales.to(device), kind, block, shape, torch.float16, points.to(device))
    assert_same(q, (values_of(fields, kind) - spread(points, block, shape)) * spread(scales, block, shape))


def test_microscaling_formats_are_wrapped(device):
    ones = torch.full((256, 1), 0x22, dtype=torch.uint8, device=device)
    exponents = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    mx = fusemm.Quantized(ones, exponents.to(device), "e2m1", 2, (256, 2), torch.bfloat16)
    assert mx.scale_dtype == "ue8m0"
    assert_same(mx, exponents.float()[:, None].expand(256, 2))

    scales = torch.linspace(0, 448, 256).to(torch.float8_e4m3fn)
    nv = fusemm.Quantized(ones, scales.to(device), "e2m1", 16, (256, 2), torch.bfloat16, tensor_scale=0.3)
    assert nv.scale_dtype == "ue4m3"
    assert_same(nv, (scales.float() * 0.3)[:, None].expand(256, 2))


def test_it_owns_its_memory_and_never_changes(device):
    data, scales = torch.ones(4, 8, dtype=torch.int8, device=device), torch.ones(4, device=device)
    q = fusemm.Quantized(data, scales, "int8", "row", (4, 8), torch.float32).mT
    data.zero_(), scales.zero_(), gc.collect()
    assert_same(q, torch.ones(8, 4))
    assert copy.deepcopy(q) is q and q.to(device) is q
    with pytest.raises(AttributeError, match="immutable"):
        q.shape = (32,)


def test_it_holds_little_more_than_its_codes():
    assert fusemm.quantize(torch.randn(64, 1024), "int4", 128).nbytes == 64 * 512 + 64 * 8 * 4 + 16


@pytest.mark.parametrize("unused", [pytest.param(None, marks=needs_gpu)], ids=["cuda"])
def test_it_moves_between_devices(unused):
    q = fusemm.quantize(torch.randn(9, 200), "int4", 32)
    there = q.to("cuda")
    assert there.device == "cuda:0" and fusemm.dequantize(there).is_cuda
    assert_same(there, fusemm.dequantize(q))
    assert_same(there.to("cpu"), fusemm.dequantize(q))


def test_numpy_arrays_are_quantized():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((3, 70)), rng.standard_normal((5, 70))
    q = fusemm.quantize(w, "int8", 32)
    assert q.dtype == np.float64 and fusemm.dequantize(q).dtype == np.float32
    np.testing.assert_allclose(fusemm.matmul(x, q.T), x @ fusemm.dequantize(q).T, rtol=1e-12)
    words = np.array([[0x76543210]], np.uint32)
    wrapped = fusemm.Quantized(words, np.ones(1, np.float32), "int4", "row", (1, 8), np.float32)
    assert fusemm.dequantize(wrapped).tolist() == [list(range(8))]


GOOD = {
    "data": torch.zeros(3, 20, dtype=torch.uint8),
    "scales": torch.ones(3, 2),
    "type": "int4",
    "block": 32,
    "shape": (3, 40),
    "dtype": torch.float16,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": GOOD["data"][:, :19]}, r"data has shape \[3, 19\].*have shape \[3, 20\]"),
        ({"data": GOOD["data"].float()}, "data is f32"),
        ({"data": torch.zeros(3, 40, dtype=torch.int8), "type": "e4m3"}, "data is int8, but e4m3"),
        ({"data": [[0]]}, "data is a list"),
        ({"scales": torch.ones(2, 3)}, r"scales has shape \[2, 3\].*needs \[3, 2\]"),
        ({"scales": torch.ones(3, 2).double()}, "scales is f64"),
        ({"scales": np.ones((3, 2), np.float32)}, "scales is not from PyTorch"),
        ({"zero_points": torch.ones(3)}, r"zero_points has shape \[3\]"),
        ({"zero_points": torch.ones(3, 2).bool()}, "zero_points is bool"),
        ({"tensor_scale": 2.0}, "tensor_scale goes only with ue4m3"),
        ({"type": "int3"}, "int8, int4, int2, e4m3, e5m2, e2m1"),
        ({"block": 0}, "block is 0"),
        ({"block": True}, "block is True"),
        ({"block": "column"}, "unknown block 'column'"),
        ({"shape": ()}, "needs an axis"),
        ({"shape": (3, -40)}, "negative"),
        ({"shape": (2**40, 2**20)}, "past the limit"),
        ({"dtype": torch.int8}, "not as int8"),
    ],
)
def test_parts_that_disagree_are_refused_by_name(change, message):
    assert fusemm.Quantized(**GOOD).shape == (3, 40)
    with pytest.raises(fusemm.InvalidArgument, match=message):
        fusemm.Quantized(**GOOD | change)


def test_misuse_is_explained():
    x = torch.ones(2, 8)
    q = fusemm.quantize(x, "int8", "row")
    jit = Target("cpu").jit
    with pytest.raises(fusemm.InvalidArgument, match="f32, f16, bf16, ue8m0, ue4m3"):
        fusemm.quantize(x, "int8", "row", torch.float64)
    with pytest.raises(fusemm.InvalidArgument, match="must be a Quantized"):
        fusemm.dequantize(x)
    with pytest.raises(fusemm.InvalidArgument, match="one library"):
        jit(lambda x: x @ q.mT)(x.numpy())
    with pytest.raises(fusemm.Unsupported, match="outside the function"):
        jit(lambda x: fusemm.Quantized(x, x, "int8", "row", x.shape, x.dtype))(x)
    with pytest.raises(fusemm.InvalidArgument, match="f16 and f32"):
        fusemm.matmul(x.half(), q.mT)
    with pytest.raises(fusemm.InvalidArgument, match="made for PyTorch"):
        fusemm.matmul(x.numpy(), q.mT)
    with pytest.raises(fusemm.InvalidArgument, match="output 0 is of type"):
        fusemm.matmul(x, torch.ones(8, 8), out=q)
    with pytest.raises(fusemm.Unsupported, match="gradient"):
        fusemm.quantize(x.requires_grad_(), "int8", "row")
