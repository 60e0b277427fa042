"""Gathers, scatters and the integer operations that compute their indices."""

import subprocess
import sys
import textwrap

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, assert_matches, listed, needs_gpu, on_tensors, widen


def places(target, size, *shape, dtype=torch.int64):
    return torch.randint(size, shape).to(target.device, dtype)


def check_exactly(target, fn, *args, **options):
    """Unlike Target.check, it gives the plain function real indices."""
    results = listed(target.jit(fn, **options)(*args))
    plain = listed(fn(*on_tensors(torch.Tensor.cpu, args)))
    assert [result.dtype for result in results] == [result.dtype for result in plain]
    for result, want in zip(results, listed(fn(*on_tensors(widen, args))), strict=True):
        assert_matches(result, want, exact=True)


# x is [9, 6, 16], w is [24, 16], i is [5, 1] under 9, and j is [4] under 6, with no repeats.
INDEXED = {
    "rows": lambda x, w, i, j: x[i] @ w.mT,
    "middle_axis": lambda x, w, i, j: x[:, j] @ w.mT,
    "along_k": lambda x, w, i, j: x[..., j] @ w[:, j + 7].mT,
    "neighbours": lambda x, w, i, j: x[i, j] @ w.mT,
    "parted": lambda x, w, i, j: x[i, :, j],
    "after_an_integer": lambda x, w, i, j: x[2, :, j],
    "parted_by_none": lambda x, w, i, j: x[i, None, j],
    "without_axes": lambda x, w, i, j: x[i[0, 0], :, j],
    "negative": lambda x, w, i, j: x[i - 9, -1 - j] @ w.mT,
    "list": lambda x, w, i, j: x[[3, -1, 3]] @ w.mT,
    "twice": lambda x, w, i, j: x[i[:, 0]][:, j] @ w[j[j % 4]].mT,
    "of_a_product": lambda x, w, i, j: (x @ w.mT)[i, j].float(),
    "by_a_result": lambda x, w, i, j: w[(x @ w.mT).float().argmax(-1)],
    "paired_columns": lambda x, w, i, j: F.relu(x[i] @ w[:12].mT) * (x[i] @ w[12:].mT),
    "row_scale": lambda x, w, i, j: (x[0, :4] @ w.mT) * w[j, :1] + w[j[:1], 3],
    "summed_rows": lambda x, w, i, j: (x[i, j] * w[:4, :1]).sum(1),
    "gather": lambda x, w, i, j: x.gather(1, (i + j)[:, :3, None].expand(5, 3, 10) % 6),
    "take_along_dim": lambda x, w, i, j: torch.take_along_dim(x @ w.mT, (i + j).reshape(1, 1, 20), 2),
    "take": lambda x, w, i, j: torch.take(x, i * 50 + j),
    "embedding": lambda x, w, i, j: F.embedding(i + j, w, padding_idx=5) @ w.mT,
    "one_hot": lambda x, w, i, j: F.one_hot(i + j, 16) * w[0],
    "index_add": lambda x, w, i, j: x.index_add(0, i[:, 0], x[:5] * 2, alpha=3) @ w.mT,
    "index_add_columns": lambda x, w, i, j: w.index_add(1, j // 2, w[:, :4]),
    "index_copy": lambda x, w, i, j: x.index_copy(1, j, x[:, :4] @ w[:16].mT),
    "index_copy_twice": lambda x, w, i, j: (
        (y := x.index_copy(1, j, -x[:, :4])),
        y.index_copy(2, j, x[..., :4]),
        y[0] + 1,
    ),
    "one_index": lambda x, w, i, j: x.index_copy(1, j[:1], x[:, 5:] * 2),
    "index_fill": lambda x, w, i, j: x.index_fill(2, j, 7),
    "index_put": lambda x, w, i, j: x.index_put((i, j), w[:4], accumulate=True),
    "scatter": lambda x, w, i, j: w.scatter(1, (i + j) % 16, x[0, :5] @ w[:4].mT),
    "scatter_a_number": lambda x, w, i, j: w.scatter(0, (i + j).mT[:, :1], 2.0),
    "scatter_add": lambda x, w, i, j: w.scatter_add(1, (i + j) // 3, x[0, :5, :4]),
    "scatter_add_down": lambda x, w, i, j: w.scatter_add(0, i.expand(5, 16), x[0, :5]),
    "empty": lambda x, w, i, j: (x[j[:0]] @ w.mT, w.index_add(0, j[:0], w[:0])),
}


def operands(target, dtype):
    j = torch.randperm(6)[:4].to(target.device)
    return target.grid(9, 6, 16, dtype=dtype), target.grid(24, 16, dtype=dtype), places(target, 9, 5, 1), j


@pytest.mark.parametrize("name", INDEXED)
def test_indexing_gives_what_pytorch_does(target, name):
    check_exactly(
        target, INDEXED[name], *operands(target, torch.float32 if "twice" in name else torch.float16)
    )


@pytest.mark.parametrize("name", INDEXED)
def test_the_text_form_and_an_npu_give_the_same(name):
    args = operands(HOST, torch.float32)
    op = fusemm.jit(INDEXED[name])
    parsed = fusemm.parse(op.text(*args))
    assert parsed.text(*args) == op.text(*args)
    torch.testing.assert_close(parsed(*args), op(*args), rtol=0, atol=0)
    on_npu = fusemm.jit(INDEXED[name], backend="model", platform="ascend910b1")
    torch.testing.assert_close(on_npu(*args), op(*args), rtol=0, atol=0)


@pytest.mark.parametrize("name", INDEXED)
def test_first_and_second_gradients(name):
    *tensors, i, j = operands(HOST, torch.float64)
    tensors = [tensor.requires_grad_() for tensor in tensors]

    def derivatives(fn):
        loss = sum(result.square().sum() for result in listed(fn(*tensors, i, j)))
        first = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(each.sum() for each in first), tensors, materialize_grads=True)

    torch.testing.assert_close(derivatives(fusemm.jit(INDEXED[name])), derivatives(INDEXED[name]))


def test_the_text_form_has_subscripts_and_shifts():
    x, _, i, j = operands(HOST, torch.float32)
    assert torch.equal(fusemm.parse("x[i, 1:, (j << 1) + 1 >> 1]")(x=x, i=i, j=j), x[i, 1:, j])


def add_at(x, i, j):
    total = np.zeros_like(x)
    np.add.at(total, (i, j), x[0, :4])
    return total


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i, j: x[2, :, j],
        lambda x, i, j: x[:, i % 6, ..., j],
        lambda x, i, j: x[:, 2, j.astype(np.uint8)],
        lambda x, i, j: np.take(x, i, axis=-1),
        lambda x, i, j: np.take_along_axis(x[0], (j - 4)[None], 1),
        lambda x, i, j: (i // (j - 7), i % -3, i << j, ~i & j),
        add_at,
    ],
)
def test_numpy_has_its_own_rules(fn):
    x, _, i, j = (tensor.numpy() for tensor in operands(HOST, torch.float32))
    for got, want in zip(listed(fusemm.jit(fn)(x, i, j)), listed(fn(x, i, j)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_division_and_bits(target, dtype):
    def all_of(a, b):
        divisor = b + (b == 0)
        return (
            a // divisor,
            a % divisor,
            a & b,
            a | b,
            a ^ b,
            ~a,
            (a << b) // 3,
            (a + a) >> b,
            a // 8,
            100 % divisor,
        )

    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min + 1, -70, -8, -1, 0, 1, 3, 7, 8, 31, 32, 64, limits.max]).to(dtype)
    a, b = edges[:, None], edges[None]
    for got, want in zip(
        target.jit(all_of)(a.to(target.device), b.to(target.device)), all_of(a, b), strict=True
    ):
        assert torch.equal(got.cpu(), want)


def test_no_division_traps(target):
    lowest = torch.iinfo(torch.int32).min
    a, b = (
        torch.tensor(values, dtype=torch.int32, device=target.device) for values in ([lowest, 5], [-1, 0])
    )
    assert [each.tolist() for each in target.jit(lambda a, b: (a // b, a % b))(a, b)] == [[lowest, 0], [0, 0]]


LOOPS = {
    "wgmma": {"mainloop": "wgmma", "tile": (128, 256, 64), "pack_a": False, "pack_b": False},
    "wgmma_pingpong": {"mainloop": "wgmma", "tile": (64, 64, 64), "pingpong": True, "stream_k": True},
    "wgmma_swapped": {"mainloop": "wgmma", "tile": (64, 192, 64), "swap_operands": True, "split_k": 2},
    "wgmma_packed": {"mainloop": "wgmma", "pack_a": True, "pack_b": True},
    "mma": {"mainloop": "mma", "tile": (64, 64, 64), "pack_a": False, "pack_b": False},
    "simt": {"mainloop": "simt", "tile": (64, 64, 16)},
    "gemv": {"mainloop": "gemv"},
}


@pytest.mark.parametrize("loop", [*LOOPS, "naive"])
@pytest.mark.parametrize("axis", ["rows", "k"])
def test_every_main_loop_gathers(gpu, loop, axis):
    def layer(x, w, table, i, j):
        product = x[i] @ w[j[:136]].mT if axis == "rows" else x[i].mT @ w[j]
        return (product + table[j[:136] if axis == "k" else i]).float()

    x, w, table = (gpu.grid(50, 136, dtype=torch.bfloat16) for _ in range(3))
    args = x, w, table, places(gpu, 50, 300), places(gpu, 50, 300, dtype=torch.int32)
    options = {"strategy": "naive"} if loop == "naive" else {"config": fusemm.Config(**LOOPS[loop])}
    check_exactly(gpu, layer, *args, **options)
    if loop == "wgmma":
        plan = gpu.jit(layer, **options).plan(*args)
        assert (plan.launches, plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize("loop", ["wgmma", "wgmma_swapped", "mma", "simt"])
@pytest.mark.parametrize("axis", [0, 1])
def test_every_main_loop_scatters(gpu, loop, axis):
    x, w, base = (gpu.grid(*shape, dtype=torch.bfloat16) for shape in [(72, 136), (72, 136), (72, 72)])
    index = torch.randperm(72).to(gpu.device)
    config = fusemm.Config(**LOOPS[loop])
    check_exactly(
        gpu, lambda x, w, base, i: base.index_copy(axis, i, x @ w.mT), x, w, base, index, config=config
    )


@pytest.mark.parametrize(("count", "size"), [(5000, 3), (3000, 70_000), (300, 1500)])
def test_repeated_indices_add_in_order_and_the_last_copy_wins(target, count, size):
    values, index = torch.randn(count, 2), torch.randint(size, (count,)) // 2 * 2
    op = target.jit(lambda x, index, values: (x.index_add(0, index, values), x.index_copy(0, index, values)))
    added, copied = op(*(tensor.to(target.device) for tensor in (torch.zeros(size, 2), index, values)))
    sums, last = np.zeros((size, 2), np.float32), np.zeros((size, 2), np.float32)
    for place, row in zip(index.tolist(), values.numpy(), strict=True):
        sums[place] += row
        last[place] = row
    assert np.array_equal(added.cpu().numpy(), sums) and np.array_equal(copied.cpu().numpy(), last)


def test_a_wide_result_sees_a_gathered_sum_unrounded(target):
    x, w = (
        torch.tensor([values], dtype=torch.bfloat16, device=target.device) for values in ([256, 1], [1, 1])
    )
    assert target.jit(lambda x, w, i: (x @ w.mT)[i].float())(x, w, places(target, 1, 2)).tolist() == [
        [257],
        [257],
    ]


def test_the_backward_pass_keeps_no_gathered_copy():
    x, w, i = HOST.grid(5, 16).requires_grad_(), HOST.grid(8, 16).requires_grad_(), places(HOST, 5, 100)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    ):
        fusemm.jit(lambda x, w, i: x[i] @ w.mT)(x, w, i)
    assert {tensor.data_ptr() for tensor in kept} == {x.data_ptr(), w.data_ptr(), i.data_ptr()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_offsets_past_32_bits(device):
    table = torch.empty(2**24 + 2**16, 128, dtype=torch.int8, device=device)
    rows = torch.tensor([len(table) - 1, 0, 2**24], dtype=torch.int32, device=device)
    values = torch.randint(-3, 4, (3, 128), dtype=torch.int8, device=device)
    fusemm.jit(lambda table, rows, values: table.index_copy_(0, rows, values))(table, rows, values)
    product = fusemm.jit(lambda table, rows, values: table[rows] @ values.mT)(table, rows, values)
    assert torch.equal(product.cpu(), values.cpu().int() @ values.cpu().int().mT)
    flat = fusemm.jit(lambda table, rows: table.view(-1)[rows.long() * 128 + 5])(table, rows)
    assert torch.equal(flat, values[:, 5]) and torch.equal(table[-1], values[0])


# Each has an index into 4 places. The first two cannot wrap.
BAD = {
    "index_select": lambda x, i: x.index_select(0, i) @ x,
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "side_input": lambda x, i: x[:2] @ x + x[i],
    "second_axis": lambda x, i: x[:2][[0, 1], i],
    "index_put": lambda x, i: x.index_put((i,), x[:2] @ x),
    "one_place": lambda x, i: x.index_put((i[1:],), x[:1]),
}


@pytest.mark.parametrize("options", [{}, {"backend": "model"}, {"strategy": "autotune"}], ids=str)
@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_is_named_and_nothing_is_written(options, name):
    op, x = fusemm.jit(BAD[name], **options), torch.ones(4, 4)
    out = torch.zeros_like(BAD[name](x, torch.tensor([0, 1])))
    for bad in (4, -5, 2**32 + 1, -(2**63), *([-1] if name.startswith(("index_s", "index_a")) else [])):
        with pytest.raises(fusemm.InvalidArgument, match=f"'i' holds the index {bad}, .* size of 4"):
            op(x, torch.tensor([1, bad]), out=out)
    assert not out.any()


@pytest.mark.parametrize("options", [{}, {"backend": "model"}], ids=str)
def test_a_bad_index_that_is_computed_late_leaves_earlier_results_alone(options):
    def late(x, w, table):
        product = x @ w
        return product, table[product.long()]

    out = torch.zeros(8, 3).mT, torch.zeros(3, 8)
    with pytest.raises(fusemm.InvalidArgument, match="computes holds the index 6"):
        fusemm.jit(late, **options)(torch.ones(3, 6), torch.ones(6, 8), torch.ones(5), out=out)
    assert not out[0].any() and not out[1].any()


def test_an_output_may_not_be_an_index_or_what_is_gathered():
    x, i = torch.ones(4, 4), torch.arange(4)
    with pytest.raises(fusemm.InvalidArgument, match="other places"):
        fusemm.jit(lambda x, i: x[i])(x, i, out=x)
    with pytest.raises(fusemm.InvalidArgument, match="is an index"):
        fusemm.jit(lambda x, i: x[i, 0].long())(x, i, out=i)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x, i: x[i > 1], fusemm.Unsupported, "mask"),
        (lambda x, i: x[x[0]], fusemm.InvalidArgument, "int32 or int64"),
        (lambda x, i: x[i, i[:3]], fusemm.InvalidArgument, "do not broadcast"),
        (lambda x, i: x[:0][i], fusemm.InvalidArgument, "is empty"),
        (lambda x, i: x.index_add(0, i, x[:3]), fusemm.InvalidArgument, "values are"),
        (lambda x, i: x.gather(0, i), fusemm.InvalidArgument, "rank"),
        (lambda x, i: F.one_hot(i), fusemm.Unsupported, "num_classes"),
        (lambda x, i: F.embedding(i, x, max_norm=1.0), fusemm.Unsupported, "max_norm"),
        (lambda x, i: i // 0, fusemm.InvalidArgument, "by 0"),
        (lambda x, i: x % 2, fusemm.Unsupported, "integers"),
    ],
)
def test_what_is_refused(fn, error, message):
    with pytest.raises(error, match=message):
        fusemm.jit(fn)(torch.ones(4, 4), torch.arange(4))


FAULTS = {
    "x[i] @ x": "holds the index 64",
    "x[i].mT @ x[:2]": "holds the index 64",
    "x[:2] + x[i]": "holds the index 64",
    "x.index_add(0, i, x[:2])": "holds the index 64",
    "x.index_copy(0, i, x[:2])": "holds the index 64",
    "fusemm.grouped_mm(x[:8], x.expand(2, 64, 64), i)": "ends a group at 64",
    "fusemm.grouped_mm(x[:8].mT, x[:8], i)": "ends a group at 64",
}


@pytest.mark.parametrize("expression", [pytest.param(each, marks=needs_gpu) for each in FAULTS])
def test_a_kernel_fails_with_a_message(expression):
    """In a process of its own, since no CUDA call works after it."""
    script = f"""
        import fusemm, torch
        x, i = torch.ones(64, 64, device="cuda").half(), torch.tensor([1, 64], device="cuda")
        fusemm.jit(lambda x, i: {expression})(x, i)
        torch.cuda.synchronize()
    """
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=False
    )
    assert run.returncode != 0
    assert f"a kernel stopped because argument 'i' {FAULTS[expression]}" in run.stderr
