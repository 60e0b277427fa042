"""Functions that change their arguments in place."""

import operator

import fusemm
import numpy as np
import pytest
import torch
from harness import HOST, assert_matches, listed, needs_gpu, on_tensors, widen


def writes_rows(c, x, i):
    c[:, i] = x[:3] @ x.mT


def writes_two_caches_in_one(c, x, i):
    keys, values = c.unbind()
    keys[i], values[i] = x[:3] @ x.mT, x[3:6]
    return values[0] * 2


def writes_by_two_indices(c, x, i):
    c[i % 2, :, i] = x[:3]


def writes_through_a_flat_view(c, x, i):
    c.view(-1, 8).index_copy_(0, i + 5, x[:3])
    return c[1] @ x


def writes_slices(c, x, i):
    c[0, 2:5] = 1
    c[1, 1::3, ::2] += x[:3, :4]
    c[..., -1].mul_(2)


def accumulates(c, x, i):
    return c.add_(x.mT @ x, alpha=2)


def adds_rows(c, x, i):
    c[0].index_add_(0, i // 4, x[:3])


def returns_the_old_rows(c, x, i):
    old = c[:, i]
    c[:, i] = x[:3]
    return old, c


def reads_its_transpose(c, x, i):
    c += c.mT.clone()


def multiplies_itself(c, x, i):
    x.copy_(x @ x)


def swaps(c, x, i):
    kept = x.clone()
    x[:] = c[0]
    c[0] = kept


def shifts(c, x, i):
    c[:, 1:] = c[:, :-1].clone()


def changes_its_index(c, x, i):
    i //= 2
    rows = x[i]
    i += 1
    return rows


def fills_by_a_mask(c, x, i):
    c[c < 0] = 5
    x.zero_()


def a_view_sees_the_change(c, x, i):
    h = x @ x
    row = h[2]
    h.relu_()
    h.mT[i] = 7
    return row, h


def stores_a_reduction(c, x, i):
    c[0, 0] = (x @ c[1]).sum(0)


UPDATES = [
    *(
        writes_rows,
        writes_two_caches_in_one,
        writes_by_two_indices,
        writes_through_a_flat_view,
        writes_slices,
    ),
    *(accumulates, adds_rows, returns_the_old_rows, reads_its_transpose, multiplies_itself, swaps, shifts),
    *(changes_its_index, fills_by_a_mask, a_view_sees_the_change, stores_a_reduction),
]


def operands(target, dtype=torch.float32):
    return (
        target.grid(2, 8, 8, dtype=dtype),
        target.grid(8, 8, dtype=dtype),
        torch.tensor([6, 1, 4], device=target.device),
    )


def check(op, fn, args):
    plain = on_tensors(lambda tensor: widen(tensor).clone(), args)
    for _ in range(2):  # The second call takes the warm path.
        results, wanted = listed(op(*args)), listed(fn(*plain))
        for got, want in zip([*results, *args], [*wanted, *plain], strict=True):
            if want is not None:
                assert_matches(got, want, exact=True)
            assert [got is arg for arg in (*args, None)] == [want is arg for arg in (*plain, None)]


@pytest.mark.parametrize("fn", UPDATES)
def test_updates_do_what_pytorch_does(target, fn):
    check(target.jit(fn), fn, operands(target))


@pytest.mark.parametrize("fn", [writes_rows, accumulates, changes_its_index])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tuning_updates_once(device, fn):
    check(fusemm.jit(fn, strategy="autotune", level=1), fn, [tensor.to(device) for tensor in operands(HOST)])


@pytest.mark.parametrize("fn", [writes_two_caches_in_one, accumulates, returns_the_old_rows, swaps])
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(fn, dynamic):
    torch.compiler.reset()
    op = fusemm.jit(fn)
    check(
        torch.compile(lambda *args: op(*args), backend="aot_eager", fullgraph=True, dynamic=dynamic),
        fn,
        operands(HOST),
    )


def test_an_exported_graph_updates_a_buffer():
    class Cache(torch.nn.Module):
        write = staticmethod(fusemm.jit(writes_two_caches_in_one))

        def __init__(self):
            super().__init__()
            self.register_buffer("c", torch.zeros(2, 8, 8))

        def forward(self, x, i):
            return self.write(self.c, x, i)

    _, x, i = operands(HOST)
    exported, plain = torch.export.export(Cache(), (x, i)).module(), torch.zeros(2, 8, 8)
    assert torch.equal(exported(x, i), writes_two_caches_in_one(plain, x, i))
    assert torch.equal(exported.c, plain)


@pytest.mark.parametrize(
    "fn", [writes_rows, writes_slices, accumulates, adds_rows, returns_the_old_rows, swaps]
)
def test_gradients_pass_through_an_update(fn):
    *leaves, i = operands(HOST, torch.float64)
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def gradients(fn):
        c, x = (leaf.clone() for leaf in leaves)
        results = [result for result in listed(fn(c, x, i)) if result is not None]
        return torch.autograd.grad(sum(each.square().sum() for each in (*results, c, x)), leaves)

    torch.testing.assert_close(gradients(fusemm.jit(fn)), gradients(fn))


def test_autograd_notices_an_update():
    c, x, i = operands(HOST)
    op, scale = fusemm.jit(writes_rows), torch.ones((), requires_grad=True)
    for _ in range(2):
        loss = (c * scale).sum()
        op(c, x, i)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_parameter_is_updated_only_under_no_grad():
    layer = torch.nn.Linear(8, 8, bias=False)
    step, before = fusemm.jit(lambda g: layer.weight.sub_(g.mT @ g)), layer.weight.detach().clone()
    with pytest.raises(fusemm.InvalidArgument, match="leaf"):
        step(torch.ones(2, 8))
    with torch.no_grad():
        assert step(torch.ones(2, 8)) is layer.weight
    assert torch.equal(layer.weight, before - 2)


@pytest.mark.parametrize("fn", [writes_rows, writes_two_caches_in_one])
def test_a_large_cache_is_never_copied(fn):
    c, x, i = operands(HOST)
    plan = fusemm.jit(fn, platform="h100").plan(c.new_empty(2, 2**16, 8), x, i)
    assert plan.workspace_bytes < 4096 and "reads c " not in str(plan)


def test_prepare_and_out():
    c, x, i = operands(HOST)
    plain, out = c.clone(), torch.empty(8)
    launch = fusemm.jit(writes_two_caches_in_one).prepare(c, x, i, out=out)
    i.copy_(torch.tensor([0, 2, 3]))
    assert launch() is out
    assert torch.equal(out, writes_two_caches_in_one(plain, x, i)) and torch.equal(c, plain)
    with pytest.raises(fusemm.InvalidArgument, match="arguments that it updates"):
        fusemm.jit(accumulates)(c, x, i, out=plain)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_captured_graph_follows_new_positions(device):
    c, x, i = (tensor.to(device) for tensor in operands(HOST))
    plain, graph = c.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fusemm.jit(writes_rows)(c, x, i)
    for _ in range(2):
        graph.replay()
        writes_rows(plain, x, i)
        i.add_(1)
    assert torch.equal(c, plain)


def test_the_text_form_updates():
    c, x, i = operands(HOST)
    wanted = c.index_copy(1, i, x[:3].expand(2, 3, 8))
    op = fusemm.parse("return update(c, index_copy(c, 1, i, expand(x[:3], [2, 3, 8]))), c + 1")
    before = c + 1
    updated, old = op(c=c, i=i, x=x)
    assert updated is c and torch.equal(c, wanted) and torch.equal(old, before)


def test_numpy_updates():
    def step(c, x, i, count):
        first = c[0, 0, 0] * 1
        c[:, i] = x[:3]
        c[0, 0, 0] = 9
        count += 1
        return first

    args = [*(tensor.numpy() for tensor in operands(HOST)), np.zeros((), np.int64)]
    plain = [arg.copy() for arg in args]
    assert fusemm.jit(step)(*args) == step(*plain)
    assert all(map(np.array_equal, args, plain))
    args[0].flags.writeable = False
    with pytest.raises(fusemm.InvalidArgument, match="'c' is read-only"):
        fusemm.jit(step)(*args)


def test_a_reshaped_tensor_may_outlive_an_update_but_not_be_read_after_it():
    def step(x, reads_again):
        flat = x.reshape(-1)
        x.add_(flat.flip(0).view(x.shape))
        return flat + 0 if reads_again else x.new_ones(flat.shape)

    x = torch.arange(4.0).view(2, 2)
    assert fusemm.jit(step)(x, False).shape == (4,) and x.tolist() == [[3, 3], [3, 3]]
    with pytest.raises(fusemm.Unsupported, match="may or may not be shared"):
        fusemm.jit(step)(x, True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_refuses_an_update_of_what_it_also_reads(backend):
    op = fusemm.jit(lambda a, b: a.add_(1) * b)

    def model(x, row):
        h = x * 1
        return op(h[0], h[row])

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, dynamic=False)
    assert compiled(torch.ones(2, 2), 1).tolist() == [2, 2]
    with pytest.raises(Exception, match=r"share.* memory with"):
        compiled(torch.ones(2, 2), 0)


def test_autograd_refuses_before_the_first_update():
    op, x = fusemm.jit(lambda a, b, x: (a.add_(x), b.add_(x))), torch.ones(4, requires_grad=True)
    halves = torch.zeros(2, 4)
    for second in (
        torch.zeros(1).expand(4),
        x.repeat(2).chunk(2)[0],
        halves[1],
        torch.from_numpy(halves[0].numpy()),
    ):
        with pytest.raises(fusemm.InvalidArgument, match="'b'"):
            op(halves[0], second, x)
        assert not halves.any()


def test_an_update_by_a_wider_value_is_seen_rounded():
    op = fusemm.jit(lambda c, x: c.add_(x).float())
    assert op(torch.zeros(2).half(), torch.tensor([1e6, 2049])).tolist() == [torch.inf, 2048]


def through_a_row(x, y):
    row = x[y.argmax()]
    row *= 0
    x[:, y.argmin()] += 3
    return row + x @ y


def through_one_element(x, y):
    view, scalar = x[0, 0, ...], x[1, 1]
    view += 1
    scalar += 1
    return x * scalar + y


@pytest.mark.parametrize("fn", [through_a_row, through_one_element])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_subscripts_are_views_where_the_library_makes_them(fn, make):
    args, plain = ([make([[1.0, 2.0], [3.0, 4.0]]), make([1.0, 2.0])] for _ in range(2))
    assert fusemm.jit(fn)(*args).tolist() == fn(*plain).tolist()
    assert [arg.tolist() for arg in args] == [arg.tolist() for arg in plain]


def test_numpy_never_computes_unseen_with_what_is_updated():
    outside = np.ones(2)

    def adds(x):
        x += 1
        return x + outside[0]

    for fn, message in [
        (lambda x: np.copyto(np.zeros(2), x), "NumPy has made"),
        (lambda x: operator.iadd(x[:1].reshape(()), 1), "may or may not be shared"),
        (lambda x: np.copyto(outside[:1], x[:1]), "view of an outside one"),
        (lambda x: (np.copyto(outside, x), x + outside * 2), "NumPy reads it too"),
    ]:
        with pytest.raises(fusemm.Unsupported, match=message):
            fusemm.jit(fn)(np.zeros(2))
    op = fusemm.jit(adds)
    assert op(np.ones(2)).tolist() == [3, 3]
    with pytest.raises(fusemm.InvalidArgument, match="shares memory"):
        op(outside)
    assert outside.tolist() == [1, 1]


def test_a_buffer_is_allocated_and_then_filled():
    def fills(x, i):
        both = x.new_empty(2, 8)
        both[0], both[1] = x[range(8), i[0]], torch.empty_like(x[0]).copy_(x[1])
        return both

    _, x, i = operands(HOST)
    assert torch.equal(fusemm.jit(fills)(x, i), fills(x, i))
    with pytest.raises(fusemm.Unsupported, match="bound of a slice"):
        fusemm.jit(lambda x, i: x[i[0] :] + 1)(x, i)


def test_what_is_refused():
    c, x, i = operands(HOST)
    before = c.clone()
    with pytest.raises(fusemm.InvalidArgument, match="'c' is updated, and shares memory with argument 'x'"):
        fusemm.jit(writes_rows)(c, c[1], i)
    with pytest.raises(fusemm.InvalidArgument, match="memory with itself"):
        fusemm.jit(writes_rows)(c[:1].expand(2, 8, 8), x, i)
    with pytest.raises(fusemm.Unsupported, match="may or may not be shared"):
        fusemm.jit(lambda c: c.reshape(-1).neg_())(c)
    with pytest.raises(fusemm.Unsupported, match="through detach"):
        fusemm.jit(lambda x: x.detach().neg_())(x)
    with pytest.raises(fusemm.Unsupported, match="through expand"):
        fusemm.jit(lambda x: x.expand(2, 8, 8).neg_())(x)
    with pytest.raises(fusemm.InvalidArgument, match="immutable"):
        fusemm.jit(lambda q: q.neg_())(fusemm.quantize(x, "int8", "row"))
    assert torch.equal(c, before)
