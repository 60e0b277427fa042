"""Losses over a wide product: their values and gradients, in chunks and whole, and what their plans hold."""

import math
from functools import partial

import fusemm
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, listed, needs_gpu, on_tensors, widen

BF16 = torch.bfloat16
TOKENS, WIDTH, CLASSES = 72, 16, 301

LOSSES = {
    "mean": lambda h, y, c: F.cross_entropy(h, y),
    "none": lambda h, y, c: F.cross_entropy(h, y, reduction="none"),
    "weighted": lambda h, y, c: F.cross_entropy(h, y, weight=c, reduction="sum"),
    "smoothed": lambda h, y, c: F.cross_entropy(h, y, weight=c, label_smoothing=0.2),
    "smoothed evenly": lambda h, y, c: F.cross_entropy(h, y, label_smoothing=0.1),
    "smoothed and capped": lambda h, y, c: F.cross_entropy(3 * torch.tanh(h / 3), y, label_smoothing=0.1),
    "capped": lambda h, y, c: F.cross_entropy(3 * torch.tanh(h / 3), y),
    "z-loss": lambda h, y, c: F.cross_entropy(h, y) + 0.1 * h.logsumexp(-1).square().mean(),
    "nll": lambda h, y, c: F.nll_loss(h.log_softmax(-1), y),
    "gathered": lambda h, y, c: h.log_softmax(-1).gather(-1, y.clamp(min=0)[:, None]),
    "by a mask": lambda h, y, c: (
        h.logsumexp(-1) - torch.where(y[:, None] == torch.arange(CLASSES, device=h.device), h, 0).sum(-1)
    ).mean(),
    "of the total": lambda h, y, c: F.cross_entropy(h, y).exp(),
    "entropy": lambda h, y, c: -(h.softmax(-1) * h.log_softmax(-1)).sum(-1).mean(),
    "soft labels": lambda h, y, c: F.cross_entropy(h, c.softmax(0).expand_as(h)),
    "both ways": lambda h, y, c: h.logsumexp(0).mean() + h.logsumexp(1).mean(),
    "sigmoid": lambda h, y, c: F.softplus(h).mean(),
    "margin": lambda h, y, c: (h.amax(-1) - h.gather(-1, y.clamp(min=0)[:, None])[:, 0]).mean(),
    "over all rows": lambda h, y, c: h.softmax(-1).amax(0).sum() + (h.softmax(-1).mean(0) * c).sum(),
}


def problem(target, dtype=torch.float32, tokens=TOKENS):
    x, w = torch.randn(tokens, WIDTH), torch.randn(CLASSES, WIDTH) * 0.4
    labels = torch.randint(CLASSES, (tokens,)).masked_fill(torch.arange(tokens) % 5 == 0, -100)
    x, w = (t.to(target.device, dtype) for t in (x, w))
    return x, w, labels.to(target.device), torch.rand(CLASSES).to(target.device)


def with_gradients(fn, args, leaves, upstream=1.7):
    args = [a.detach().requires_grad_() if at in leaves else a for at, a in enumerate(args)]
    result = listed(fn(*args))[0]
    weights = upstream + torch.arange(result.numel()).view(result.shape) % 3
    return [result, *torch.autograd.grad(result, [args[at] for at in leaves], weights.to(result))]


def check(target, fn, args, leaves=(0, 1), **options):
    """The oracle runs in float64 throughout, so its `float()` is `double()`."""
    found = with_gradients(target.jit(fn, **options), args, leaves)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        wanted = with_gradients(fn, on_tensors(widen, args), leaves)
    error = {BF16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-12}[args[0].dtype]
    for result, want in zip(found, wanted, strict=True):
        assert (widen(result) - want).norm() <= error * want.norm()
    return found


def of_logits(name):
    return lambda x, w, y, c: LOSSES[name]((x @ w.mT).float(), y, c)


def cross_entropy(x, w, y, *_):
    return F.cross_entropy(F.linear(x, w).float(), y)


@pytest.mark.parametrize("chunk_rows", [0, 32])
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients(target, name, chunk_rows):
    check(target, of_logits(name), problem(target), chunk_rows=chunk_rows)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["mean", "none", "capped", "smoothed", "smoothed evenly"])
def test_narrow_types_in_chunks(target, name, dtype):
    check(target, of_logits(name), problem(target, dtype), chunk_rows=16)


def test_f64_in_chunks(target):
    check(
        target, lambda x, w, y, c: F.cross_entropy(x @ w.mT, y), problem(target, torch.float64), chunk_rows=48
    )


@pytest.mark.parametrize("name", LOSSES)
def test_chunks_with_no_gradient_and_on_an_npu(name):
    args = problem(HOST, torch.float16)
    found = fusemm.jit(of_logits(name), backend="model", platform="ascend910b1", chunk_rows=32)(*args)
    torch.testing.assert_close(found, fusemm.jit(of_logits(name))(*args), rtol=1e-5, atol=1e-5)


LAYOUTS = {
    "batched": lambda loss, x, w, y, c: loss(F.linear(x.view(3, 24, -1), w).flatten(0, 1), y),
    "classes second": lambda loss, x, w, y, c: loss((x.view(3, 24, -1) @ w.mT).mT, y.view(3, 24)),
    "shifted": lambda loss, x, w, y, c: loss(
        (x.view(3, 24, -1) @ w.mT)[:, :-1].reshape(-1, CLASSES), y.view(3, 24)[:, 1:].reshape(-1)
    ),
    "cut": lambda loss, x, w, y, c: loss(F.linear(x, w, c).tanh()[:, :290], y % 290),
    "with a bias": lambda loss, x, w, y, c: loss(F.linear(x, w, c), y),
    "with a temperature": lambda loss, x, w, y, c: loss(x @ w.mT * c[0].exp(), y),
    "over a temperature": lambda loss, x, w, y, c: loss(x @ w.mT / c[0].exp(), y),
    "after a norm": lambda loss, x, w, y, c: loss(F.rms_norm(x, (WIDTH,), c[:WIDTH]) @ w.mT, y),
    "tied": lambda loss, x, w, y, c: loss((x + w[y.clamp(min=0)]) @ w.mT + c, y),
    "with the accuracy": lambda loss, x, w, y, c: (
        loss(h := x @ w.mT + c, y),
        (h.argmax(-1) == y).sum(),
    ),
    "with the logits": lambda loss, x, w, y, c: (loss(h := x @ w.mT + c, y), h),
    "distilled": lambda loss, x, w, y, c: (
        (t := (x.flip(1) @ w.mT + c).log_softmax(-1)).exp() * (t - (x @ w.mT).log_softmax(-1))
    ).sum(),
}


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_work_around_a_loss(target, name, smoothing):
    fn = partial(LAYOUTS[name], partial(F.cross_entropy, label_smoothing=smoothing))
    leaves = (0, 1) if name in ("batched", "classes second", "shifted") else (0, 1, 3)
    check(target, fn, problem(target), leaves, chunk_rows=32)


@pytest.mark.parametrize("leaves", [(0,), (1,)])
def test_one_gradient_alone(target, leaves):
    check(target, cross_entropy, problem(target), leaves, chunk_rows=32)


@pytest.mark.parametrize("name", ["mean", "smoothed"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_logit_far_above_its_sample(target, dtype, name):
    """The sample takes the first 256 classes here. Only the second chunk falls back."""
    x, w, y, c = problem(target, dtype)
    x[:, 0], w[:, 0] = 0, 0
    x[40, 0], w[300, 0] = 16, 16
    check(target, of_logits(name), (x, w, y, c), chunk_rows=32)


@pytest.mark.parametrize("smoothing", [0.1, 1.0])
def test_a_model_that_fits_its_smoothed_labels_keeps_the_digits_of_its_gradients(target, smoothing):
    """The probabilities all but cancel the smoothing."""
    x, w, y, _ = problem(target, BF16)
    labelled = F.one_hot(y.clamp(min=0), CLASSES) * math.log1p((1 - smoothing) * CLASSES / smoothing)

    def loss(x, w, y, labelled):
        return F.cross_entropy((x @ w.mT).float() + labelled, y, label_smoothing=smoothing)

    check(target, loss, (x / 512, w, y, labelled), chunk_rows=32)


def test_a_softmax_whose_classes_are_the_batch_of_a_product(target):
    x, w, *_ = problem(target, tokens=64)
    v = torch.randn(CLASSES, 8, 8, device=target.device)

    def mixed(x, w, v):
        return (x @ w.mT).view(8, 8, -1).softmax(-1).permute(2, 0, 1) @ v

    torch.testing.assert_close(target.jit(mixed, chunk_rows=64)(x, w, v), mixed(x, w, v))


def test_logits_far_from_zero(target):
    x, w, y, _ = problem(target, BF16)
    x[:, 0], w[:, 0] = 16, -8
    found = with_gradients(target.jit(cross_entropy, chunk_rows=32), (x, w, y), (1,))
    x[:, 0] = 0
    wanted = with_gradients(cross_entropy, on_tensors(widen, (x, w, y)), (1,))
    assert found[0].item() == pytest.approx(wanted[0].item(), rel=1e-4)
    assert (widen(found[1]) - wanted[1])[:, 1:].norm() < 6e-3 * wanted[1].norm()


def test_smoothed_logits_far_from_zero(target):
    logits, labels = target.grid(6, 8) + 2.0**20, torch.arange(6, device=target.device)
    check(target, lambda h, y: F.cross_entropy(h, y, label_smoothing=0.5), (logits, labels), leaves=(0,))


def test_a_well_fitted_model_keeps_the_digits_of_its_gradients(target):
    w = F.normalize(torch.randn(CLASSES, 64), dim=-1).to(target.device, BF16)
    y = torch.arange(TOKENS, device=target.device)
    loss, *_ = check(target, lambda x, w, y: cross_entropy(x, w, y) + 1, (14 * w[y], w, y), chunk_rows=32)
    assert loss < 1.005


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64], ids=str)
def test_the_largest_logit_is_found_again_after_a_pass_over_all_rows(target, dtype):
    def loss(x, w, *_):
        h = x @ w[:80].mT
        return h.amax(-1).mean().square() + h.amax(0).mean()

    check(target, loss, problem(target, dtype), chunk_rows=80)


def test_masked_classes(target):
    x, w, y, _ = problem(target)
    mask = torch.zeros(CLASSES, device=target.device).index_fill(
        0, torch.arange(280).to(target.device), -torch.inf
    )
    labels = torch.where(y < 0, y, 280 + y % 21)
    check(
        target, lambda x, w, y, mask: F.cross_entropy(x @ w.mT + mask, y), (x, w, labels, mask), chunk_rows=32
    )


def test_a_nan_stays_in_its_row(target):
    x, w, y, _ = problem(target)
    x[33, 2] = torch.nan
    loss, dx, dw = with_gradients(target.jit(cross_entropy, chunk_rows=32), (x, w, y), (0, 1))
    assert loss.isnan() and dw.isnan().all()
    assert torch.equal(dx.isnan().any(-1).cpu(), torch.arange(TOKENS) == 33)


@pytest.mark.parametrize("chunk_rows", [0, 32])
def test_every_label_ignored(target, chunk_rows):
    x, w, y, _ = problem(target)
    fn = target.jit(cross_entropy, chunk_rows=chunk_rows)
    loss, dx, dw = with_gradients(fn, (x, w, y.fill_(-100)), (0, 1))
    assert loss.isnan() and not dx.any() and not dw.any()


def test_a_loss_scale_saves_small_f16_gradients(target):
    x, w, y, _ = problem(target, torch.float16)

    def tiny(x, w, y):
        return cross_entropy(x, w, y) * 2.0**-20

    found = with_gradients(target.jit(tiny), (x, w, y), (0, 1), upstream=2.0**24)
    wanted = with_gradients(tiny, (x.float(), w.float(), y), (0, 1), upstream=2.0**24)
    for result, want in zip(found, wanted, strict=True):
        assert (result - want).norm() <= 1e-3 * want.norm()


def test_backward_twice_with_other_upstream_values(target):
    x, w, y, _ = problem(target)
    leaves = x.requires_grad_(), w.requires_grad_()
    found, wanted = target.jit(cross_entropy, chunk_rows=32)(x, w, y), cross_entropy(x, w, y)
    for upstream in (3.0, -0.25, 0.0):
        gradients = (
            torch.autograd.grad(loss * upstream, leaves, retain_graph=True) for loss in (found, wanted)
        )
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_an_early_gradient_is_scaled_where_it_lies(target, dtype):
    x, w, y, _ = problem(target, dtype)
    leaves = x.requires_grad_(), w.requires_grad_()
    fn = target.jit(cross_entropy)
    wanted = torch.autograd.grad(3 * fn(x, w, y), leaves, retain_graph=True)
    for _ in range(2):
        x.grad = w.grad = None
        loss = fn(x, w, y)
        saved = {tensor.data_ptr() for tensor in loss.grad_fn.saved_tensors}
        (3 * loss).backward()
        assert [leaf.grad.data_ptr() in saved for leaf in leaves] == [True, dtype != BF16]
        assert not x.grad.requires_grad
        torch.testing.assert_close((x.grad, w.grad), wanted, rtol=0, atol=0)


def test_an_early_gradient_that_the_caller_holds_is_left_alone(target):
    x, w, y, _ = problem(target)
    loss = target.jit(cross_entropy)(x.requires_grad_(), w, y)
    held = loss.grad_fn.saved_tensors[-1]
    before = held.clone()
    (3 * loss).backward()
    assert torch.equal(held, before) and torch.equal(x.grad, 3 * before)


def test_early_gradients_under_autocast(target):
    x, w, y, _ = problem(target)
    wanted = with_gradients(cross_entropy, (x, w, y), (0, 1))
    with torch.autocast(target.device, BF16):
        found = with_gradients(target.jit(cross_entropy), (x, w, y), (0, 1))
    for result, want in zip(found, wanted, strict=True):
        assert (result - want).norm() <= 1e-2 * want.norm()


@pytest.mark.parametrize("classes", [72, CLASSES])
def test_one_element_of_each_row_is_not_rounded(target, classes):
    x, w, y, _ = problem(target, BF16)
    fn = target.jit(lambda x, w, y: (x @ w.mT).gather(1, y[:, None]).float())
    y, w = y % classes, w[:classes]
    wanted = (x.double() * w[y].double()).sum(1, keepdim=True)
    torch.testing.assert_close(fn(x, w, y).double(), wanted, rtol=1e-5, atol=1e-5)


def test_one_element_of_each_short_row_takes_two_launches():
    plan = plan_of(lambda x, w, y, c: (x @ w.mT).gather(1, y[:, None]), 37, 64, classes=72, trains=False)
    assert plan.launches == 2


@pytest.mark.parametrize("chunk_rows", [0, 32])
def test_a_second_derivative(target, chunk_rows):
    x, w, y, _ = problem(target, torch.float64)
    leaves = x.requires_grad_(), w.requires_grad_()

    def loss(x, w, y):
        return F.cross_entropy(x.tanh() @ w.mT, y)

    def second(fn):
        first = torch.autograd.grad(fn(x, w, y).square(), leaves, create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), leaves)

    torch.testing.assert_close(second(target.jit(loss, chunk_rows=chunk_rows)), second(loss))


def test_a_bad_label_in_a_late_chunk_writes_nothing():
    x, w, y, _ = problem(HOST)
    y[-1], out = CLASSES, torch.full((TOKENS,), 7.0)
    fn = fusemm.jit(lambda x, w, labels: F.cross_entropy(x @ w.mT, labels, reduction="none"), chunk_rows=16)
    with pytest.raises(fusemm.InvalidArgument, match=f"argument 'labels' holds the index {CLASSES}"):
        fn(x, w, y, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("pingpong", [False, True])
def test_a_block_carries_its_reductions_along_a_long_row(gpu, pingpong):
    x, w = gpu.grid(130, 8, dtype=BF16, step=0.25), gpu.grid(33_001, 8, dtype=BF16)
    config = fusemm.Config(tile=(64, 128, 64), pingpong=pingpong, cluster=(1, 2))

    def statistics(x, w, y):
        h = (x @ w.mT).to(torch.promote_types(x.dtype, torch.float32))
        return h.logsumexp(-1), h.argmin(-1), h.sum(-1), h.gather(-1, y)

    y = torch.randint(33_001, (130, 1)).index_fill(0, torch.tensor([5]), 33_000).to(gpu.device)
    gpu.check(statistics, x, w, y, config=config, max_sms=12)


def test_the_text_form_round_trips():
    x, w, y, c = problem(HOST)
    text = fusemm.parse("cross_entropy(x @ w.mT, y, weight=c, label_smoothing=0.1)").text(x=x, w=w, y=y, c=c)
    assert fusemm.parse(text).text(x=x, w=w, y=y, c=c) == text
    wanted = F.cross_entropy(x @ w.mT, y, weight=c, label_smoothing=0.1)
    torch.testing.assert_close(fusemm.parse(text)(x=x, w=w, y=y, c=c), wanted)


def test_a_smoothing_out_of_range_is_refused():
    x, w, y, _ = problem(HOST)
    fn = fusemm.jit(lambda x, w, y, share: F.cross_entropy(x @ w.mT, y, label_smoothing=share))
    torch.testing.assert_close(fn(x, w, y, 0.5), F.cross_entropy(x @ w.mT, y, label_smoothing=0.5))
    with pytest.raises(fusemm.InvalidArgument, match=r"label_smoothing is 1\.5"):
        fn(x, w, y, 1.5)


def test_chunk_rows_is_a_multiple_of_16():
    with pytest.raises(fusemm.InvalidArgument, match="chunk_rows is 20: it must be a multiple of 16"):
        fusemm.jit(cross_entropy, chunk_rows=20)


def plan_of(fn, tokens, width=1024, classes=65_536, trains=True):
    x, w = (torch.empty(rows, width, dtype=BF16, requires_grad=trains) for rows in (tokens, classes))
    labels, weights = torch.empty(tokens, dtype=torch.int64), torch.empty(classes)
    return fusemm.jit(fn, platform="h100").plan(x, w, labels, weights)


@pytest.mark.parametrize("name", ["mean", "none", "smoothed", "capped", "z-loss", "entropy"])
def test_the_workspace_does_not_grow_with_the_logits(name):
    small, large = (plan_of(of_logits(name), tokens) for tokens in (8192, 81_920))
    for few, many in (small, large), (small.backward, large.backward):
        assert few.workspace_bytes < 620e6
        assert many.workspace_bytes < few.workspace_bytes + 81_920 * 512


@pytest.mark.parametrize("name", ["mean", "weighted", "smoothed evenly", "capped", "z-loss", "nll"])
def test_training_takes_three_products_and_no_pass_over_the_logits(name):
    plan = plan_of(of_logits(name), 2048)
    steps = [step for step in str(plan).split("\nstep ")[1:] if "65536" in step.split("\n")[0]]
    whole = [step for step in steps if "2048" in step.split("\n")[0] and "runs only if" not in step]
    assert [step.split()[1] for step in whole if "inverts" not in step] == ["product"] * 3
    assert "product" not in str(plan.backward)


def test_shifted_and_cut_logits_are_never_whole():
    def loss(x, w, y, c):
        logits = F.linear(x.view(8, -1, 1024), w, c.to(BF16)).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), y.view(8, -1)[:, 1:].flatten())

    def cut(x, w, y, c):
        return F.cross_entropy((x @ w.mT)[:, :65_000], y)

    for plan in plan_of(loss, 16_384), plan_of(cut, 16_384):
        assert plan.workspace_bytes < 400e6 and "runs only if" in str(plan)


@pytest.mark.parametrize("name", ["mean", "smoothed", "gathered"])
def test_with_no_gradient_there_is_one_product_and_no_logits(name):
    plan = plan_of(of_logits(name), 8192, trains=False)
    assert str(plan).count(": product") == 1 and plan.workspace_bytes < 20e6


@pytest.mark.parametrize("strategy", ["auto", "autotune"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_real_vocabulary_in_a_cuda_graph(device, strategy):
    x, w = (
        torch.randn(5000, 128, device=device).to(BF16),
        torch.randn(50_257, 128, device=device).to(BF16) / 4,
    )
    y = torch.randint(50_257, (5000,), device=device)
    fn = fusemm.jit(cross_entropy, strategy=strategy)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    leaves = x.requires_grad_(), w.requires_grad_()
    with torch.cuda.stream(stream):
        torch.autograd.grad(fn(x, w, y), leaves)
    with torch.cuda.graph(graph, stream=stream):
        found = torch.autograd.grad(fn(x, w, y), leaves)
    for outlier in (1, 400, 1):
        with torch.no_grad():
            x[4500] = w[7] * outlier / 8
        graph.replay()
        wanted = torch.autograd.grad(cross_entropy(x.float(), w.float(), y), leaves)
        for result, want in zip(found, wanted, strict=True):
            assert (result - want).float().norm() < 6e-3 * want.float().norm()


def test_a_loss_of_given_logits_stores_no_log_probabilities(target):
    logits = torch.randn(64, 3001, device=target.device, requires_grad=True)
    labels = torch.randint(3001, (64,), device=target.device)
    labels[2] = -100
    losses = (fn(logits, labels) for fn in (target.jit(F.cross_entropy), F.cross_entropy))
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))
    assert target.jit(F.cross_entropy).plan(logits, labels).workspace_bytes < logits.nbytes / 4
