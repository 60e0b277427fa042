"""Norms that cross their products, products that share a kernel, and the backward pass of a whole layer."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import listed, needs_gpu, on_tensors, widen

BF16 = torch.bfloat16
WIDTH = 320


def mean_square(x):
    return x.float().pow(2).mean(-1, keepdim=True)


RMS_NORMS = {
    "functional": lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-6),
    "no gain": lambda x, gain: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "llama": lambda x, gain: gain * (x.float() * torch.rsqrt(mean_square(x) + 1e-6)).to(x.dtype),
    "gemma": lambda x, gain: (x.float() * (mean_square(x) + 1e-6).rsqrt() * (1 + gain.float())).type_as(x),
    "divided": lambda x, gain: (x / (mean_square(x) + 1e-6).sqrt() * gain).type_as(x),
    "gain first": lambda x, gain: (x * gain * (mean_square(x) + 1e-6) ** -0.5).type_as(x),
    "by the length": lambda x, gain: x / (x * x).sum(-1).sqrt().clamp(min=1e-6)[..., None] * gain,
}
LAYER_NORMS = {
    "layer": lambda x, gain: F.layer_norm(x, x.shape[-1:], gain, gain),
    "layer by hand": lambda x, gain: (
        (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt() * gain
    ),
}
NORMS = RMS_NORMS | LAYER_NORMS


def normal(target, *shape, dtype=BF16):
    return torch.randn(shape).to(target.device, dtype)


def weight(target, *shape, dtype=BF16):
    return normal(target, *shape, dtype=dtype) * shape[-1] ** -0.5


def assert_near(results, wanted, error=0.008):
    for result, want in zip(listed(results), listed(wanted), strict=True):
        assert (widen(result) - want).norm() <= error * want.norm()


def check(target, fn, *args, **options):
    assert_near(target.jit(fn, **options)(*args), fn(*on_tensors(widen, args)))


def plan_for_h100(fn, *shapes, dtype=BF16, gradients=False):
    args = [torch.empty(shape, dtype=dtype, requires_grad=gradients) for shape in shapes]
    return fusemm.jit(fn, platform="h100").plan(*args)


def block_with(norm):
    def block(x, attended, out, gain, gate, up, down):
        x = x + F.linear(attended, out)
        h = norm(x, gain)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    return block


def block_shapes(rows, width, hidden):
    return (
        (*rows, width),
        (*rows, width),
        (width, width),
        (width,),
        (hidden, width),
        (hidden, width),
        (width, hidden),
    )


def block_arguments(target, rows, dtype=BF16, hidden=136, width=WIDTH):
    x, attended, out, gain, *weights = block_shapes(rows, width, hidden)
    inputs = [normal(target, *shape, dtype=dtype) for shape in (x, attended)]
    gains = 1 + normal(target, *gain, dtype=dtype) / 4
    return [
        *inputs,
        weight(target, *out, dtype=dtype),
        gains,
        *(weight(target, *each, dtype=dtype) for each in weights),
    ]


# Long rows


@pytest.mark.parametrize("columns", [257, 1000, 4100, 40_000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_long_rows_are_reduced_and_used_in_one_kernel(gpu, columns, dtype):
    def rowwise(x, gain):
        return x.softmax(-1) * columns, F.layer_norm(x, x.shape[-1:], gain), x.float().mean(-1)

    x, gain = normal(gpu, 5, columns, dtype=dtype), normal(gpu, columns, dtype=dtype)
    gpu.check(rowwise, x, gain, batch_invariant=True)  # Which takes the most fused lowering.
    assert "reduces each row" in str(gpu.jit(rowwise, batch_invariant=True).plan(x, gain))


@pytest.mark.parametrize(
    "fn", [*NORMS.values(), lambda x, gain: x.softmax(-1), lambda x, gain: x.log_softmax(-1)]
)
@pytest.mark.parametrize("shape", [(1, 4096), (8192, 2048), (64, 32_000)])
def test_a_norm_or_a_softmax_alone_is_one_launch(fn, shape):
    assert plan_for_h100(fn, shape, shape[1:]).launches == 1


# A norm before a product


@pytest.mark.parametrize("name", NORMS)
def test_each_block_normalises_a_few_rows_itself(gpu, name):
    def layer(x, gain, w):
        return F.linear(NORMS[name](x, gain), w)

    args = normal(gpu, 3, WIDTH), normal(gpu, WIDTH), weight(gpu, 200, WIDTH)
    check(gpu, layer, *args)
    assert gpu.jit(layer).plan(*args).launches == 1


@pytest.mark.parametrize("name", RMS_NORMS)
@pytest.mark.parametrize("rows", [(1,), (16,), (4, 2048)])
def test_an_rms_norm_between_products_takes_no_launch(name, rows):
    assert plan_for_h100(block_with(NORMS[name]), *block_shapes(rows, 2048, 8192)).launches == 3


@pytest.mark.parametrize("name", NORMS)
def test_a_block_under_each_norm(target, name):
    check(target, block_with(NORMS[name]), *block_arguments(target, (2, 9)))


@pytest.mark.parametrize(
    "config",
    [
        {"tile": (128, 128, 64), "pingpong": True},
        {"tile": (128, 64, 64)},
        {"tile": (16, 128, 64), "swap_operands": True},
        {"tile": (32, 128, 64), "swap_operands": True, "split_k": 2, "split_in_cluster": True},
        {"mainloop": "mma", "split_k": 2},
        {"mainloop": "simt"},
        {"mainloop": "gemv", "swap_operands": True},
    ],
)
@pytest.mark.parametrize(("rows", "width"), [(1, WIDTH), (21, WIDTH), (3, 2248)])
def test_every_main_loop_adds_partial_sums(gpu, config, rows, width):
    block, args = block_with(NORMS["functional"]), block_arguments(gpu, (rows,), width=width)
    check(gpu, block, *args, config=fusemm.Config(**config))
    assert "leaves partial sums" in str(gpu.jit(block, config=fusemm.Config(**config)).plan(*args))


@pytest.mark.parametrize(
    ("dtype", "size", "gain"),
    [(torch.float16, 200.0, 4.0), (torch.float16, 2**-6, 2**-14), (BF16, 2.0**28, 4.0)],
)
def test_a_norm_between_products_keeps_its_range(target, dtype, size, gain):
    def layer(a, b, gains, w):
        return F.linear(F.rms_norm(a @ b, (WIDTH,), gains, 1e-30), w)

    def full(value, *shape):
        return torch.full(shape, value, dtype=dtype, device=target.device)

    result = target.jit(layer)(
        full(size, 40, 1), full(size, 1, WIDTH), full(gain, WIDTH), full(2.0, 24, WIDTH)
    )
    torch.testing.assert_close(result, full(2 * gain * WIDTH, 40, 24), rtol=0.01, atol=0)


def test_a_layer_norm_centres_before_it_rounds(target):
    def layer(offset, a, b, w):
        return F.linear(F.layer_norm(offset.float() + (a @ b).float(), (WIDTH,)).to(w.dtype), w)

    offset = torch.full((1,), 4096.0, device=target.device)
    check(
        target,
        layer,
        offset,
        normal(target, 150, 16),
        weight(target, WIDTH, 16).mT,
        weight(target, 24, WIDTH),
    )


def test_a_narrower_cast_after_a_norm_still_rounds(target):
    def layer(a, b, w):
        return F.rms_norm(a @ b, (WIDTH,)).bfloat16().float() @ w

    args = target.grid(9, 8), target.grid(8, WIDTH), torch.eye(WIDTH, device=target.device)
    result = target.jit(layer)(*args)
    assert torch.equal(result, result.bfloat16().float())


# Products of one left operand


def rotated(h, cos, sin):
    low, high = h.chunk(2, -1)
    return h * cos + torch.cat((-high, low), -1) * sin


def before_attention(x, gain, weights, cos, sin, keys, values, position):
    h = F.rms_norm(x, x.shape[-1:], gain, 1e-6)
    if isinstance(weights, torch.Tensor):
        parts = F.linear(h, weights).split([256, 128, 128], -1)
    else:
        parts = [F.linear(h, w) for w in weights]
    q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
    keys.index_copy_(2, position, rotated(k, cos, sin))
    values.index_copy_(2, position, v)
    return rotated(q, cos, sin)


@pytest.mark.parametrize("is_one_weight", [False, True])
@pytest.mark.parametrize(("batch", "tokens", "launches"), [(1, 1, 1), (3, 1, 1), (2, 70, 3)])
def test_q_k_and_v_share_a_kernel(gpu, is_one_weight, batch, tokens, launches):
    def arguments(convert):
        weights = (
            convert(whole) if is_one_weight else [convert(part) for part in whole.split([256, 128, 128])]
        )
        return *map(convert, inputs), weights, *map(convert, rest)

    inputs, whole = (normal(gpu, batch, tokens, WIDTH), normal(gpu, WIDTH)), weight(gpu, 512, WIDTH)
    tables, caches = normal(gpu, 2, tokens, 64), normal(gpu, 2, batch, 2, 80, 64)
    rest = *tables, *caches, torch.randperm(80, device=gpu.device)[:tokens]
    given, exact = arguments(torch.clone), arguments(widen)
    function = gpu.jit(before_attention)
    assert_near([function(*given), *given[5:7]], [before_attention(*exact), *exact[5:7]])
    assert function.plan(*given).launches <= launches


def heads_with(norm):
    def heads(x, q, k, v, gain, cos, sin):
        split = (F.linear(x, w).unflatten(-1, (-1, len(gain))).transpose(1, 2) for w in (q, k))
        return *(rotated(norm(h, gain), cos, sin) for h in split), F.linear(x, v)

    return heads


def head_shapes(tokens, width, head, queries=4):
    weights = [(heads * head, width) for heads in (queries, 2, 2)]
    return (2, tokens, width), *weights, (head,), (tokens, head), (tokens, head)


def head_arguments(target, tokens, head, dtype=BF16):
    shapes = head_shapes(tokens, WIDTH, head)
    return [
        (weight if 1 <= at <= 3 else normal)(target, *shape, dtype=dtype) for at, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("tokens", "head"), [(1, 64), (70, 128)])
def test_heads_are_normalised_and_rotated(target, name, tokens, head):
    check(target, heads_with(NORMS[name]), *head_arguments(target, tokens, head))


@pytest.mark.parametrize("config", [{"pingpong": True}, {"epilogue_stages": 1}, {"mainloop": "mma"}])
def test_one_epilogue_normalises_and_rotates_a_head(gpu, config):
    heads, args = heads_with(NORMS["llama"]), head_arguments(gpu, 300, 128)
    check(gpu, heads, *args, config=fusemm.Config(**config))
    assert "pointwise" not in str(gpu.jit(heads, config=fusemm.Config(**config)).plan(*args))


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("llama", BF16), ("layer", BF16), ("functional", torch.float32)])
def test_gradients_of_normalised_heads(target, name, dtype, rounds):
    heads, args = heads_with(NORMS[name]), head_arguments(target, 40, 128, dtype)
    upstream = [torch.randn_like(result) for result in heads(*args)]
    wanted = gradients_of(heads, on_tensors(widen, args), on_tensors(widen, upstream))
    gradients = gradients_of(target.jit(heads, rounds_intermediates=rounds), args, upstream)
    assert_near(gradients, wanted, 1e-5 if dtype == torch.float32 else 0.012)


def test_normalised_heads_share_a_kernel_with_the_values():
    assert plan_for_h100(heads_with(NORMS["llama"]), *head_shapes(4096, 2048, 128, queries=32)).launches == 1


def test_a_sum_of_joined_halves_is_exact(target):
    def centred(x, y):
        h = torch.cat((x, -y), -1)
        return h - h.mean(-1, keepdim=True), h.sum(-1)

    target.check(centred, target.grid(37, 64), target.grid(37, 64), exact=True)


@pytest.mark.parametrize("rows", [1, 100, 2048, 16_384])
def test_siblings_of_any_widths_are_one_launch(rows):
    def siblings(x, a, b, c):
        return F.gelu(F.linear(x, a)), F.linear(x, b) * 2, F.linear(x, c).float()

    assert plan_for_h100(siblings, (rows, 2048), (2048, 2048), (520, 2048), (64, 2048)).launches == 1


@pytest.mark.parametrize(
    "config", [{"tile": (128, 128, 64), "cluster": (2, 1)}, {"mainloop": "mma"}, {"split_k": 2}]
)
def test_siblings_under_pinned_choices(gpu, config):
    def siblings(x, a, b, bias):
        return (x @ a.mT).relu(), x @ b.mT + bias

    args = [gpu.grid(*shape, dtype=BF16) for shape in [(150, 264), (200, 264), (72, 264), (72,)]]
    gpu.check(siblings, *args, exact=True, config=fusemm.Config(**config))
    assert gpu.jit(siblings, config=fusemm.Config(**config)).plan(*args).launches == 1


def test_a_kernel_of_several_steps_may_work_in_place(gpu):
    def layer(x, residual, w):
        h = x + residual
        return h, x + F.linear(F.rms_norm(h, h.shape[-1:], eps=1e-6), w)

    args = normal(gpu, 2, 2048), normal(gpu, 2, 2048), weight(gpu, 2048, 2048)
    wanted = layer(*on_tensors(widen, args))
    assert gpu.jit(layer).plan(*args).launches == 1
    assert_near(gpu.jit(layer)(*args, out=(args[1], args[0])), wanted)


def test_a_product_sees_a_weight_that_the_call_has_updated(gpu):
    def step(x, w, change):
        w += change
        return F.linear(x, w)

    args = [gpu.grid(*shape, dtype=BF16) for shape in [(4, 1024), (256, 1024), (256, 1024)]]
    wanted = step(*on_tensors(widen, args))
    assert torch.equal(gpu.jit(step)(*args).cpu(), wanted.to(BF16))


# The backward pass


def gradients_of(fn, args, upstream, **keeping):
    leaves = [arg.detach().requires_grad_() for arg in args]
    return torch.autograd.grad(fn(*leaves), leaves, upstream, **keeping)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, BF16) for name in ("llama", "divided", "layer")),
        ("functional", torch.float16),
        ("functional", torch.float32),
    ],
)
def test_gradients_of_a_block(target, name, dtype):
    block, args = block_with(NORMS[name]), block_arguments(target, (2, 20), dtype)
    upstream = torch.randn_like(args[0])
    wanted = gradients_of(block, on_tensors(widen, args), widen(upstream))
    assert_near(
        gradients_of(target.jit(block), args, upstream), wanted, 1e-5 if dtype == torch.float32 else 0.01
    )


def test_second_derivatives_pass_a_moved_norm(target):
    def penalty(fn, args):
        leaves = [arg.detach().requires_grad_() for arg in args]
        first = torch.autograd.grad(fn(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    block, args = block_with(NORMS["functional"]), block_arguments(target, (3,), torch.float64, hidden=8)
    assert_near(penalty(target.jit(block), args), penalty(block, on_tensors(widen, args)), 1e-10)


def test_a_block_trains_in_its_products():
    tokens, width, hidden = 8192, 2048, 8192
    forward = plan_for_h100(
        block_with(NORMS["llama"]), *block_shapes((tokens,), width, hidden), gradients=True
    )
    saved = sorted(kind[1] for name, kind in forward.saved.items() if name.startswith("result"))
    assert saved == [(tokens, 1), (tokens, width), (tokens, hidden), (tokens, hidden)]
    assert "pointwise" not in str(forward) + str(forward.backward)
    # The gradients of the gate and the value lie over what was saved of them.
    assert forward.backward.workspace_bytes < 1.1 * 2 * tokens * hidden


def test_an_adapter_reads_its_gradient_where_it_is():
    def lora(x, w, a, b):
        return F.linear(x, w) + 2 * F.linear(F.linear(x, a), b)

    forward = plan_for_h100(lora, (4096, 4096), (4096, 4096), (16, 4096), (4096, 16), gradients=True)
    assert "pointwise" not in str(forward.backward)


def test_a_retained_graph_keeps_what_was_saved(target):
    args = [arg.requires_grad_() for arg in block_arguments(target, (32,), hidden=128)]
    result = target.jit(block_with(NORMS["functional"]))(*args)
    first = torch.autograd.grad(result, args, result.detach(), retain_graph=True)
    second = torch.autograd.grad(result, args, result.detach())
    assert all(map(torch.equal, first, second))


def test_what_a_hook_has_seen_is_not_overwritten(target):
    seen = []
    args = [arg.requires_grad_() for arg in block_arguments(target, (32,), hidden=128)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append((x, x.clone())) or x, lambda x: x):
        result = target.jit(block_with(NORMS["functional"]))(*args)
    result.sum().backward()
    assert seen
    assert all(torch.equal(kept, copy) for kept, copy in seen)


def chain(x, w):
    return F.gelu(F.gelu(x @ w) @ w) @ w


def test_a_saved_value_that_the_caller_holds_is_not_overwritten(target):
    x, w = normal(target, 16, 64, dtype=torch.float32), weight(target, 64, 64, dtype=torch.float32)
    result = target.jit(chain)(x.requires_grad_(), w.requires_grad_())
    held = result.grad_fn.saved_tensors
    before = [value.clone() for value in held]
    result.sum().backward()
    assert all(map(torch.equal, held, before))


def test_a_backward_pass_that_failed_does_not_run_on_overwritten_values(target):
    x, w = normal(target, 16, 64), weight(target, 64, 64)
    result = target.jit(chain)(x.requires_grad_(), w.requires_grad_())
    with result.grad_fn.register_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        result.sum().backward()
    with pytest.raises(RuntimeError, match="has overwritten the saved values"):
        result.sum().backward()


def test_a_long_row_wraps_the_indices_that_its_last_pass_reads(gpu):
    index = torch.tensor([0, -1, 2, 3, 4, -2, 0, 1], device=gpu.device)

    def scaled(x, table, index):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) * table[index]

    x, table = normal(gpu, 8, 1024), normal(gpu, 5, 1024)
    assert_near(gpu.jit(scaled)(x, table, index), scaled(widen(x), widen(table), index.cpu()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_tuning_a_backward_pass_leaves_its_saved_values(device):
    def mlp(x, up, down):
        return F.gelu(x @ up) @ down

    args = [torch.randn(shape, device=device, dtype=BF16) / 8 for shape in [(64, 48), (48, 96), (96, 48)]]
    wanted = gradients_of(mlp, on_tensors(widen, args), widen(args[0]))
    assert_near(gradients_of(fusemm.jit(mlp, strategy="autotune"), args, args[0]), wanted, 0.01)


# On a GPU alone


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_recorded_call_follows_contents_scalars_and_streams(device):
    def chain(x, a, b, scale):
        return (x @ a).relu() @ b * scale

    function = fusemm.jit(chain)
    x, a, b = (torch.randint(-2, 3, (16, 16), device=device).float() for _ in range(3))
    out = torch.empty_like(x)
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for call in range(40):
                scale = float(call % 2 + 1)
                function(x.copy_(x.roll(1, 0)), a, b, scale, out=out)
                assert torch.equal(out, chain(x, a, b, scale))


def test_sums_are_right_where_the_accumulators_spill(gpu):
    def heavy(g, w, h, v, a, b, c, gain, r, s):
        product, x = g @ w + h @ v, a + b
        return c + r.abs().rsqrt() * s * x + product * gain, x * gain, (product * x).float().sum(0)

    operands = [gpu.grid(*shape, dtype=BF16) for shape in [(256, 512), (512, 192)] * 2]
    sides = [gpu.grid(*shape, dtype=BF16) for shape in [*[(256, 192)] * 3, (192,)]]
    rows = [gpu.grid(256, 1, dtype=BF16) * 0 + value for value in (4, 2)]
    config = fusemm.Config(tile=(128, 192, 64), pingpong=True, split_k=1, stream_k=False)
    gpu.check(heavy, *operands, *sides, *rows, config=config)
