"""Each main loop and schedule under the epilogues that stress it, on the model and on a GPU."""

import fusemm
import pytest
import torch
from harness import Target, needs_gpu


def everything(x, gate, up, residual, bias, scale):
    """A column pair, each kind of side input, two stores and reductions along both axes."""
    h = torch.relu(x @ gate.mT + bias) * (x @ up.mT) * scale + residual
    wide = h.float()
    return wide, wide.mT.contiguous(), wide.amax(0), wide.amin(1), wide.argmax(1), wide.amax()


SCHEDULES = {
    "wgmma_cooperative": {"mainloop": "wgmma", "tile": (128, 256, 64), "cluster": (2, 1)},
    "wgmma_pingpong": {"mainloop": "wgmma", "tile": (128, 128, 64), "pingpong": True, "cluster": (1, 2)},
    "wgmma_three_warpgroups": {"mainloop": "wgmma", "tile": (192, 96, 64), "cluster": (2, 2)},
    "wgmma_four_in_a_row": {"mainloop": "wgmma", "tile": (64, 64, 64), "cluster": (1, 4)},
    "wgmma_swapped_split": {"mainloop": "wgmma", "tile": (16, 128, 64), "swap_operands": True, "split_k": 3},
    "wgmma_split_in_cluster": {"tile": (64, 64, 64), "split_k": 3, "split_in_cluster": True},
    "wgmma_swapped_split_in_cluster": {
        "tile": (32, 256, 64),
        "swap_operands": True,
        "split_k": 8,
        "split_in_cluster": True,
    },
    "wgmma_stream_k": {"mainloop": "wgmma", "tile": (128, 128, 64), "pingpong": True, "stream_k": True},
    "wgmma_separate_split": {"mainloop": "wgmma", "tile": (128, 256, 64), "split_k": 5},
    "wgmma_packed": {"mainloop": "wgmma", "pack_a": True, "pack_b": True},
    "mma_split": {"mainloop": "mma", "tile": (64, 64, 64), "warps": (2, 1, 2), "split_k": 2},
    "mma_swapped_stream_k": {
        "mainloop": "mma",
        "tile": (32, 128, 32),
        "swap_operands": True,
        "stream_k": True,
    },
    "simt_split": {"mainloop": "simt", "tile": (64, 64, 16), "split_k": 3},
    "gemv_split": {"mainloop": "gemv", "swap_operands": True, "split_k": 2},
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("m", "n"), [(136, 200), (21, 75)])
def test_every_schedule_under_a_full_epilogue(gpu, name, m, n):
    shapes = (m, 712), (n, 712), (n, 712), (m, n), (n,), (m, 1)
    args = [gpu.grid(*shape, dtype=torch.bfloat16) for shape in shapes]
    config = fusemm.Config(**({"split_k": 1, "stream_k": False} | SCHEDULES[name]))
    gpu.check(everything, *args, exact=True, config=config)
    chosen = gpu.jit(everything, config=config).plan(*args).config
    assert {field: getattr(chosen, field) for field in SCHEDULES[name]} == SCHEDULES[name]


@pytest.mark.parametrize(
    ("width", "cluster"),
    [(16, (1, 1)), (16, (4, 1)), (32, (2, 1)), (48, (2, 1)), (96, (1, 2)), (160, (2, 2)), (208, (1, 1))],
)
def test_a_transposed_operand_fills_a_tile_that_is_no_multiple_of_64(gpu, width, cluster):
    x, w = gpu.grid(200, 264, dtype=torch.bfloat16), gpu.grid(200, 2 * width + 8, dtype=torch.bfloat16)
    config = fusemm.Config(tile=(128, width, 64), cluster=cluster, swap_operands=False, pack_b=False)
    gpu.check(lambda x, w: (x.mT @ w).float(), x, w, exact=True, config=config)


def test_narrow_slabs_serve_column_pairs_and_codes(gpu):
    x, gate, up = (gpu.grid(200, columns, dtype=torch.float16) for columns in (136, 104, 104))
    config = fusemm.Config(tile=(128, 96, 64), swap_operands=False, pack_b=False)
    gpu.check(lambda x, a, b: ((x.mT @ a).relu() - x.mT @ b).float(), x, gate, up, exact=True, config=config)

    x, w = gpu.grid(256, 32, dtype=torch.float16), fusemm.quantize(gpu.grid(192, 256).half(), "int4", 128)
    config = fusemm.Config(tile=(32, 128, 128), swap_operands=True, pack_a=False)
    product = gpu.jit(lambda x, w: (x.mT @ w.mT).float(), config=config)(x, w)
    torch.testing.assert_close(product, x.mT.float() @ fusemm.dequantize(w).mT, atol=0.05, rtol=0.01)


def test_a_tile_that_the_assembler_would_refuse_is_unsupported():
    x = torch.empty(512, 512, dtype=torch.bfloat16)
    config = fusemm.Config(mainloop="wgmma", tile=(192, 256, 64), swap_operands=False)
    with pytest.raises(fusemm.Unsupported, match="too wide for 3 warpgroups"):
        fusemm.jit(lambda x: x @ x.mT, platform="h100", config=config).plan(x)


@pytest.mark.parametrize("tile", [(16, 16, 32), (32, 16, 64), (16, 64, 32)])
def test_batches_of_tiny_products(gpu, tile):
    x, w = gpu.grid(140, 12, 24, dtype=torch.bfloat16), gpu.grid(140, 24, 24, dtype=torch.bfloat16)
    config = fusemm.Config(mainloop="mma", tile=tile, stages=2)
    gpu.check(lambda x, w: (x @ w).float(), x, w, exact=True, config=config)


@pytest.mark.parametrize("pingpong", [False, True])
def test_persistent_blocks_take_many_tiles(gpu, pingpong):
    shapes = (600, 136), (520, 136), (520, 136), (600, 520), (520,), (600, 1)
    args = [gpu.grid(*shape, dtype=torch.float16) for shape in shapes]
    config = fusemm.Config(tile=(128, 128, 64), pingpong=pingpong, cluster=(2, 1), stream_k=False)
    gpu.check(everything, *args, exact=True, config=config, max_sms=4)


@pytest.mark.parametrize(("rows", "paces"), [(4096, False), (32_768, True)])
def test_only_very_long_kernels_keep_in_step(rows, paces):
    x, w = (torch.empty(count, 8192, dtype=torch.bfloat16) for count in (rows, 16_384))
    assert ("keep in step" in str(fusemm.jit(lambda x, w: x @ w.mT, platform="h100").plan(x, w))) == paces


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("schedule", [{"pingpong": True}, {"stream_k": True}, {"split_k": 2}], ids=str)
@pytest.mark.parametrize("garbage", [0, -1, 2**63 - 1])
def test_blocks_keep_in_step_whatever_the_workspace_held(device, schedule, garbage):
    x, w = (Target(device).grid(rows, 8192, dtype=torch.bfloat16) for rows in (2100, 3100))
    config = fusemm.Config(tile=(128, 128, 64), cluster=(2, 1), **schedule)
    function = fusemm.jit(lambda x, w: (x @ w.mT).float(), config=config, max_sms=6)
    plan, wanted = function.plan(x, w), (x.double() @ w.double().mT).float()
    assert "keep in step" in str(plan)
    found = torch.empty_like(wanted)
    for _ in range(2):
        # The allocator hands this memory out again at once.
        torch.full((plan.workspace_bytes // 8,), garbage, device=device)
        assert torch.equal(function(x, w, out=found.zero_()), wanted)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_blocks_that_keep_in_step_share_the_gpu(device):
    x, w = (torch.randn(rows, 8192, device=device, dtype=torch.bfloat16) for rows in (32_768, 16_384))
    functions = [fusemm.jit(lambda x, w: (x @ w.mT).amax(-1), max_sms=sms) for sms in (100, 0)]
    alone = [function(x, w) for function in functions]
    torch.cuda.synchronize()
    together = []
    for function in functions:
        with torch.cuda.stream(torch.cuda.Stream()):
            together.append(function(x, w))
    torch.cuda.synchronize()
    assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize(
    ("width", "last_tile"),
    [
        *((96, last) for last in (1, 3, 11, 16, 32, 33, 63, 64, 70, 95, 96)),
        *((80, last) for last in (2, 17, 79)),
    ],
)
def test_rows_at_every_misalignment_keep_their_neighbours(gpu, dtype, width, last_tile):
    columns = 2 * width + last_tile
    a, b = gpu.grid(150, 8, dtype=torch.float16), gpu.grid(columns, 8, dtype=torch.float16)
    memory = torch.full((150, 305), 99, dtype=dtype, device=gpu.device)
    out = memory[:, 3 : 3 + columns]
    config = fusemm.Config(tile=(128, width, 64), pingpong=True, swap_operands=False)
    function = gpu.jit(lambda a, b: (a @ b.mT).to(dtype), config=config)
    assert "CoalescedStore" in function.plan(a, b, out=out).source
    function(a, b, out=out)
    expected = torch.nn.functional.pad(a.float() @ b.float().mT, (3, 302 - columns), value=99)
    assert torch.equal(memory, expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn])
@pytest.mark.parametrize("k", [1, 7, 270, 1037, 4096, 4099, 4366])
def test_packs_take_rows_at_every_misalignment_and_nothing_beside_them(gpu, dtype, k):
    def among_nans(*rows):
        memory = torch.full((*rows, (k + 4) | 1), torch.nan, device=gpu.device)
        memory[..., 3 : 3 + k] = gpu.grid(*rows, k).clamp(-1, 1)
        return memory.to(dtype)[..., 3 : 3 + k]

    a, b = among_nans(2, 35), among_nans(50)
    function = gpu.jit(lambda a, b: a @ b.mT, config=fusemm.Config(pack_a=True, pack_b=True))
    assert ("RealignedLoad" in function.plan(a, b).source) == (k >= 4096 and dtype.itemsize <= 2)
    result = function(a, b)
    assert torch.equal(result, (a.double() @ b.double().mT).to(result.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_packs_of_transposed_operands_with_odd_sizes(gpu, dtype):
    a, b = (gpu.grid(141, rows, dtype=dtype).mT for rows in (77, 203))
    config = fusemm.Config(mainloop="wgmma", pack_a=True, pack_b=True)
    result = gpu.jit(lambda a, b: a @ b.mT, config=config)(a, b)
    assert torch.equal(result.double(), a.double() @ b.double().mT)


@pytest.mark.parametrize(
    ("dtype", "skew", "pitch"),
    [
        *((torch.bfloat16, 8, pitch) for pitch in range(409, 416)),
        (torch.bfloat16, 16, 417),
        (torch.float32, 8, 411),
        (torch.int8, 16, 415),
    ],
)
def test_skewed_rows_are_stored_by_tma_and_keep_their_neighbours(gpu, dtype, skew, pitch):
    def layer(a, b, bias, scale):
        return ((a @ b.mT + bias) * scale).to(dtype)

    shapes = (2, 144, 8), (403, 8), (403,), (2, 144, 1)
    args = [gpu.grid(*shape, dtype=torch.float16).clamp(-2, 2) for shape in shapes]
    memory = torch.full((2, 144, pitch), 99, dtype=dtype, device=gpu.device)
    function = gpu.jit(layer, config=fusemm.Config(tile=(128, 128, 64), skew=skew))
    plan = function.plan(*args, out=memory[..., :403])
    assert plan.launches == 2
    assert "StagedStore" in plan.source
    function(*args, out=memory[..., :403])
    assert torch.equal(memory, torch.nn.functional.pad(layer(*args), (0, pitch - 403), value=99))


def test_skew_serves_every_output_and_index(gpu):
    def masked(a, b):
        h = a @ b.mT
        rows, columns = (torch.arange(size, device=a.device) for size in h.shape)
        return torch.where(rows[:, None] > columns, h, 0), h.float().mT.contiguous()

    a, b = gpu.grid(2064, 72, dtype=torch.bfloat16), gpu.grid(301, 72, dtype=torch.bfloat16)
    config = fusemm.Config(tile=(128, 128, 64), cluster=(2, 1), skew=8)
    gpu.check(masked, a, b, exact=True, config=config, max_sms=4)


@pytest.mark.parametrize(
    ("function", "rows", "reason"),
    [
        (lambda a, b, c: a @ b.mT + c, 64, "no full side input"),
        (lambda a, b, c: (a @ b.mT, (a @ b.mT).sum(1)), 64, "no reductions"),
        (lambda a, b, c: a @ b.mT, 68, "does not divide the 68 rows"),
    ],
)
def test_skew_refuses_what_it_would_get_wrong(gpu, function, rows, reason):
    args = [gpu.grid(*shape, dtype=torch.bfloat16) for shape in ((rows, 8), (301, 8), (rows, 301))]
    with pytest.raises(fusemm.Unsupported, match=reason):
        gpu.jit(function, config=fusemm.Config(mainloop="wgmma", swap_operands=False, skew=8))(*args)


@pytest.mark.parametrize(
    ("mainloop", "dtype"),
    [
        ("wgmma", torch.float32),
        ("mma", torch.float32),
        ("mma", torch.float64),
        ("mma", torch.float16),
        ("simt", torch.float32),
        ("gemv", torch.float64),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_types_and_layouts(gpu, mainloop, dtype, transposed):
    a, b = gpu.grid(2, 140, 100, dtype=dtype), gpu.grid(100, 68, dtype=dtype)
    if transposed:
        a, b = a.mT.contiguous().mT, b.mT.contiguous().mT
    gpu.check(lambda a, b: a @ b, a, b, exact=True, precision="tf32", config=fusemm.Config(mainloop=mainloop))


@pytest.mark.parametrize("mainloop", ["wgmma", "mma", "simt", "gemv"])
def test_int8_sums_are_exact(gpu, mainloop):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((70, 528), (528, 90)))
    result = fusemm.matmul(
        a.to(gpu.device), b.to(gpu.device), config=fusemm.Config(mainloop=mainloop), **gpu.options
    )
    assert torch.equal(result.cpu(), a.int() @ b.int())


@pytest.mark.parametrize("mainloop", ["wgmma", "mma"])
def test_long_sums_do_not_drift(gpu, mainloop):
    a, b = (torch.rand(16, 1 << 17).to(gpu.device, torch.float16) for _ in range(2))
    config = fusemm.Config(mainloop=mainloop, split_k=1, stream_k=False)
    result = gpu.jit(lambda a, b: (a @ b.mT).float(), config=config)(a, b)
    torch.testing.assert_close(result.double(), a.double() @ b.double().mT, rtol=2e-5, atol=0)


@pytest.mark.parametrize("mainloop", ["wgmma", "mma", "simt"])
def test_a_long_program_with_row_totals(gpu, mainloop):
    def chain(a, b, c):
        h = (a @ b).float()
        for _ in range(6):
            h = torch.tanh(h) + torch.erf(h * c)
        return torch.softmax(h, -1), h.amax(0)

    args = [gpu.grid(*shape, dtype=torch.float16, step=0.25) for shape in ((70, 32), (32, 120), (70, 120))]
    results = gpu.jit(chain, config=fusemm.Config(mainloop=mainloop))(*args)
    for result, want in zip(
        results, chain(*(arg.double() for arg in args[:2]), args[2].float()), strict=True
    ):
        torch.testing.assert_close(result, want, rtol=1e-3, atol=1e-5)


DECODERS = {
    "wgmma": {"mainloop": "wgmma"},
    "wgmma_split": {"mainloop": "wgmma", "tile": (16, 256, 128), "split_k": 2, "cluster": (2, 1)},
    "mma": {"mainloop": "mma"},
    "gemv": {"mainloop": "gemv"},
}


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("code", "block", "dtype"),
    [
        ("int4", 128, torch.bfloat16),
        ("int4", 32, torch.float16),
        ("e2m1", 64, torch.bfloat16),
        ("e2m1", "row", torch.float16),
        ("int8", "row", torch.bfloat16),
        ("int8", 96, torch.float16),
        ("e4m3", 256, torch.bfloat16),
        ("e5m2", 128, torch.float16),
    ],
)
def test_codes_are_decoded_in_the_main_loop(gpu, decoder, code, block, dtype):
    def gated(x, w):
        gate, up = (x @ w.mT).float().chunk(2, dim=-1)
        return gate, gate + up

    x = gpu.grid(19, 1224, dtype=dtype)
    w = fusemm.quantize(torch.randn(140, 1224).to(gpu.device, dtype), code, block=block)
    function = gpu.jit(gated, config=fusemm.Config(**DECODERS[decoder]))
    assert function.plan(x, w).launches == 1
    # At this size, only mma rounds what it has decoded.
    error = 2 * torch.finfo(dtype).eps if decoder == "mma" else 2e-5
    for result, want in zip(function(x, w), gated(x.double(), fusemm.dequantize(w).double()), strict=True):
        torch.testing.assert_close(result, want, rtol=error, atol=error * float(want.abs().mean()) * 2)


@pytest.mark.parametrize("tile", [(256, 128, 128), (192, 192, 128), (128, 256, 128)])
@pytest.mark.parametrize(("code", "block"), [("int4", 128), ("e2m1", 32), ("int8", 64), ("e4m3", 256)])
def test_large_tiles_scale_codes_with_one_rounding(gpu, tile, code, block):
    w = fusemm.quantize(torch.randn(300, 520).to(gpu.device, torch.bfloat16) / 1000, code, block=block)
    function = gpu.jit(lambda x, w: (x @ w.mT).float(), config=fusemm.Config(mainloop="wgmma", tile=tile))
    identity = torch.eye(520, dtype=torch.bfloat16, device=gpu.device)
    assert function.plan(identity, w).launches == 1
    decoded = function(identity, w).mT
    assert torch.equal(decoded, decoded.bfloat16().float())
    torch.testing.assert_close(decoded, fusemm.dequantize(w), rtol=1.01 * 2**-8, atol=0)


@pytest.mark.parametrize(
    ("mainloop", "tile"), [("wgmma", None), ("wgmma", (256, 128, 128)), ("mma", None), ("gemv", None)]
)
def test_zero_points_are_subtracted_in_the_main_loop(gpu, mainloop, tile):
    codes = torch.randint(0, 256, (72, 160), dtype=torch.uint8, device=gpu.device)
    scales = 2.0 ** gpu.grid(72, 5)
    w = fusemm.Quantized(codes, scales, "int4", 64, (72, 320), torch.bfloat16, gpu.grid(72, 5))
    x = gpu.grid(9, 320, dtype=torch.bfloat16)
    function = gpu.jit(lambda w, x: (w @ x.mT).float(), config=fusemm.Config(mainloop=mainloop, tile=tile))
    assert function.plan(w, x).launches == 1
    assert torch.equal(function(w, x).double(), fusemm.dequantize(w).double() @ x.double().mT)


@pytest.mark.parametrize("left_block", [128, "row"])
def test_fp8_block_scales_apply_in_the_main_loop(gpu, left_block):
    x = fusemm.quantize(torch.randn(150, 600).to(gpu.device, torch.bfloat16), "e4m3", block=left_block)
    w = fusemm.quantize(torch.randn(264, 600).to(gpu.device, torch.bfloat16), "e4m3", block=(128, 128))
    function = gpu.jit(lambda x, w: (x @ w.mT).float())
    assert function.plan(x, w).launches == 1
    want = fusemm.dequantize(x).double() @ fusemm.dequantize(w).double().mT
    torch.testing.assert_close(function(x, w).double(), want, rtol=1e-3, atol=0.05)


@pytest.mark.parametrize("rows", [15_900, 16_384, 40_001])
def test_thousands_of_partial_results_are_all_folded(gpu, rows):
    def columns(a, b):
        product = (a @ b).float()
        return product.sum(0), product.argmax(0)

    gpu.check(columns, gpu.grid(rows, 8), gpu.grid(8, 24), exact=True)
