"""topk: the order of its results, every kernel that can make them, and its gradients."""

import fusemm
import pytest
import torch
from harness import HOST, widen


def by_sorting(x, k, dim=-1, largest=True):
    values, positions = x.cpu().sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), positions.narrow(dim, 0, k)


def assert_equal(found, wanted):
    for result, want in zip(found, wanted, strict=True):
        torch.testing.assert_close(result.cpu(), want.to(result.dtype), rtol=0, atol=0, equal_nan=True)


def search(target, x, w, k, largest=True, **options):
    found = target.jit(lambda x, w: (x @ w.mT).float().topk(k, largest=largest), **options)(x, w)
    assert_equal(found, by_sorting(x.cpu().double() @ w.cpu().double().mT, k, largest=largest))


@pytest.mark.parametrize(("k", "largest"), [(1, True), (2, False), (10, True), (32, True), (32, False)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 2000), (70, 40), (150, 3001)])
def test_the_best_of_a_product(target, rows, columns, k, largest):
    search(
        target,
        target.grid(rows, 24, dtype=torch.float16),
        target.grid(columns, 24, dtype=torch.float16),
        k,
        largest,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8], ids=str)
def test_types_of_product(target, dtype):
    search(target, target.grid(40, 32, dtype=dtype), target.grid(700, 32, dtype=dtype), 5)


@pytest.mark.parametrize(
    "config",
    [
        {"mainloop": "wgmma", "tile": (128, 128, 64), "pingpong": True, "cluster": (2, 1)},
        {"mainloop": "wgmma", "tile": (64, 64, 64), "pingpong": True, "cluster": (1, 2)},
        {"mainloop": "wgmma", "tile": (128, 256, 64), "cluster": (2, 2)},
        {"mainloop": "wgmma", "tile": (64, 64, 64), "split_k": 2},
        {"mainloop": "wgmma", "tile": (64, 64, 64), "split_k": 2, "split_in_cluster": True},
        {"mainloop": "wgmma", "tile": (128, 256, 64), "split_k": 4},
        {"mainloop": "wgmma", "tile": (64, 64, 64), "stream_k": True},
        {"mainloop": "mma"},
        {"mainloop": "simt"},
    ],
    ids=str,
)
def test_every_schedule(gpu, config):
    x, w = gpu.grid(300, 256, dtype=torch.float16), gpu.grid(2100, 256, dtype=torch.float16)
    search(gpu, x, w, 7, config=fusemm.Config(**config), max_sms=0 if "split_in_cluster" in config else 8)


def test_the_naive_kernel_and_an_npu(gpu):
    x, w = gpu.grid(20, 16, dtype=torch.float16), gpu.grid(300, 16, dtype=torch.float16)
    search(gpu, x, w, 7, strategy="naive")
    search(HOST, x.cpu(), w.cpu(), 7, backend="model", platform="ascend910b1")


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("columns", [9, 100, 5000])
def test_nan_ranks_highest_and_infinities_are_elements(target, columns, largest):
    x = torch.randn(6, columns)
    x[0], x[1], x[2] = torch.nan, torch.inf, -torch.inf
    x[3, ::4], x[4, 1::3], x[5] = torch.nan, -torch.inf, torch.arange(columns)
    found = target.jit(lambda x: x.topk(8, largest=largest))(x.to(target.device))
    assert_equal(found, by_sorting(x, 8, largest=largest))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_the_extremes_of_integers(target, dtype, largest):
    limits = torch.iinfo(dtype)
    x = torch.tensor([[limits.min] * 40, [limits.max] * 40, [limits.max - 1, limits.max] * 20], dtype=dtype)
    found = target.jit(lambda x: x.topk(5, largest=largest))(x.to(target.device))
    assert_equal(found, by_sorting(x, 5, largest=largest))


AROUND = {
    "down the columns": lambda h, top: top(h, 0),
    "flipped": lambda h, top: top(h.flip(1), 1),
    "in each head": lambda h, top: top(h.view(-1, 4, 64), 2),
    "across heads": lambda h, top: top(h.view(-1, 8, 32), 1),
    "of everything": lambda h, top: top(h.flatten(), 0),
    "of halves": lambda h, top: top(h[:, :128] * h[:, 128:], 1),
    "joined": lambda h, top: top(torch.cat([h[:, :100], -h], 1), 1),
    "less the maximum": lambda h, top: top(h - h.amax(1, keepdim=True), 1),
    "beside other results": lambda h, top: (*top(h, 1), *top(-h, 1), h.sum(0), h.amax(1), h),
    "of the best": lambda h, top: top(top(h, 1)[0], 0),
}


@pytest.mark.parametrize("name", AROUND)
def test_the_work_around_it(target, name):
    x, w = target.grid(50, 16), target.grid(256, 16)
    found = target.jit(lambda x, w: AROUND[name](x @ w.mT, lambda h, dim: h.topk(4, dim)))(x, w)
    assert_equal(found, AROUND[name](widen(x) @ widen(w).mT, lambda h, dim: by_sorting(h, 4, dim)))


@pytest.mark.parametrize("chunk_rows", [0, 16])
@pytest.mark.parametrize("reduction", [torch.clone, torch.sum], ids=["each", "total"])
def test_the_gradients_of_a_router(target, reduction, chunk_rows):
    def route(x, w):
        shares, _ = (x @ w.mT).softmax(-1).topk(4)
        return reduction((shares / shares.sum(-1, keepdim=True)).square())

    leaves = [
        torch.randn(rows, 8, dtype=torch.float64, device=target.device, requires_grad=True)
        for rows in (40, 64)
    ]
    results = [fn(*leaves) for fn in (target.jit(route, chunk_rows=chunk_rows), route)]
    upstream = torch.rand_like(results[0])
    torch.testing.assert_close(
        *([result, *torch.autograd.grad(result, leaves, upstream)] for result in results)
    )


def test_the_text_form_round_trips():
    x = torch.randn(5, 50)
    text = fusemm.parse("v, i = topk(x, 3, dim=0, largest=False); return v, i").text(x=x)
    assert fusemm.parse(text).text(x=x) == text
    assert_equal(fusemm.parse(text)(x=x), by_sorting(x, 3, 0, largest=False))


def test_limits_are_named():
    with pytest.raises(fusemm.Unsupported, match="k is 33, past the limit of 32"):
        fusemm.jit(lambda x: x.topk(33))(torch.ones(40))
    with pytest.raises(fusemm.InvalidArgument, match=r"k is 5, and must be from 0 to the size of axis -1"):
        fusemm.jit(lambda x: x.topk(5))(torch.ones(4))


@pytest.mark.parametrize("platform", ["h100", "a100"])
def test_a_search_holds_no_scores(platform):
    x, w = torch.empty(8192, 128, dtype=torch.float16), torch.empty(262_144, 128, dtype=torch.float16)
    plan = fusemm.jit(lambda x, w: (x @ w.mT).topk(32), platform=platform).plan(x, w)
    assert plan.workspace_bytes < 8192 * 262_144 / 16 and str(plan).count(": product") == 1
