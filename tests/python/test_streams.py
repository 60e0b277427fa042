"""Memory that the user cannot see outlasts the work that uses it, and kernels run in the caller's context."""

import contextlib
import functools

import fusemm
import pytest
import torch
from harness import Target, assert_matches, needs_gpu, widen

pytestmark = needs_gpu
GPU = Target("cuda")
SHARE = 16


def hold_up_the_stream():
    torch.cuda._sleep(500_000_000)


def take_free_memory(size):
    """The allocator hands out what was freed on this stream at once."""
    return [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for _ in range(16)]


def operands(m=48, n=256, k=1024):
    """Each row of the weights has a 7, so that int4 holds them exactly."""
    x, w = GPU.grid(m, k, dtype=torch.float16), GPU.grid(n, k, dtype=torch.float16)
    w[:, 0] = 7
    return x, w


def check(result, x, w):
    assert_matches(result, widen(x) @ widen(w).mT, exact=True)


def prepared(x, w, out):
    fused = fusemm.jit(lambda x, w: x @ w.mT, config=fusemm.Config(split_k=4))
    assert fused.plan(x, w).workspace_bytes > 0
    return fused.prepare(x, w, out=out), fused.plan(x, w).workspace_bytes + 256


def quantized(x, w, out):
    q = fusemm.quantize(w, "int4", "row")
    return functools.partial(fusemm.matmul, x, q.mT, out=out), q.nbytes


def prepared_and_quantized(x, w, out):
    q = fusemm.quantize(w, "int4", "row")
    return fusemm.jit(lambda x, w: x @ w.mT).prepare(x, q, out=out), q.nbytes


# Each gives a call that alone holds some memory, and the size of that.
holders = pytest.mark.parametrize("holder", [prepared, quantized, prepared_and_quantized])


def warmed(holder):
    """Compiling and loading take long, or wait for the GPU, and either would hide a race."""
    x, w = operands()
    out = x.new_empty(48, 256)
    call, size = holder(x, w, out)
    call()
    take_free_memory(size)
    out.zero_()
    torch.cuda.synchronize()
    return call, size, (out, x, w)


@holders
def test_memory_that_is_dropped_lasts_until_another_stream_is_done(holder):
    call, size, tensors = warmed(holder)
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        call()
    del call
    others = take_free_memory(size)
    torch.cuda.synchronize()
    check(*tensors)
    assert all((other == 7).all() for other in others)


@holders
def test_the_next_call_frees_it(holder):
    call, size, (out, x, w) = warmed(holder)
    fusemm.matmul(x, w.mT, out=out)
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        call()
    before = torch.cuda.memory_allocated()
    del call
    torch.cuda.synchronize()
    fusemm.matmul(x, w.mT, out=out)
    assert torch.cuda.memory_allocated() <= before - size


@holders
def test_a_graph_keeps_the_memory_that_it_captured(holder):
    call, size, tensors = warmed(holder)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    del call
    others = take_free_memory(size)
    graph.replay()
    check(*tensors)
    assert all((other == 7).all() for other in others)


def test_tensors_that_rebind_drops_last_until_another_stream_is_done():
    (x, w), (other, _) = operands(), operands()
    out, copy = x.new_zeros(48, 256), x.clone()
    call = prepared(x, w, out)[0]
    call()
    take_free_memory(x.nbytes)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        call()
    call.rebind(other, w)
    del x
    others = take_free_memory(copy.nbytes)
    torch.cuda.synchronize()
    check(out, copy, w)
    assert all((other == 7).all() for other in others)


def test_a_graph_keeps_each_binding_that_it_captured():
    x, weights = operands()[0], [operands()[1] for _ in range(3)]
    held, outs = [fusemm.quantize(w, "int4", "row") for w in weights], x.new_zeros(3, 48, 256)
    call = fusemm.jit(lambda x, w: x @ w.mT).prepare(x, held[0])
    size, graph = held[0].nbytes, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for out in outs:
            call.rebind(x, held.pop(0), out=out)
            call()
    del call
    others = take_free_memory(size)
    graph.replay()
    for out, w in zip(outs, weights, strict=True):
        check(out, x, w)
    assert all((other == 7).all() for other in others)


def test_a_new_quantized_is_ready_for_any_stream():
    x, w = operands()
    fusemm.matmul(x, fusemm.quantize(-w, "int4", "row").mT)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        q = fusemm.quantize(w, "int4", "row")
    check(fusemm.matmul(x, q.mT), x, w)


def test_a_graph_may_quantize():
    (x, w), graph = operands(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fusemm.matmul(x, fusemm.quantize(w, "int4", "row").mT)
    w.neg_()
    graph.replay()
    check(result, x, w)


@functools.cache
def green_context():
    """It is never destroyed, since PyTorch's allocator remembers its streams."""
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    try:
        return contexts.GreenContext.create(num_sms=SHARE, device_id=torch.cuda.current_device())
    except RuntimeError as error:
        pytest.skip(f"no green contexts: {error}")


@contextlib.contextmanager
def as_the_current_context():
    green_context().set_context()
    try:
        yield
    finally:
        green_context().pop_context()


def through_a_stream():
    if not hasattr(green_context(), "Stream"):
        pytest.skip("this PyTorch's green contexts make no streams")
    return torch.cuda.stream(green_context().Stream())


in_a_green_context = pytest.mark.parametrize("entered", [as_the_current_context, through_a_stream])
allows_set_context = pytest.mark.filterwarnings("ignore:.*set_context:FutureWarning")


@allows_set_context
@in_a_green_context
@pytest.mark.parametrize("holder", [prepared, quantized])
def test_a_kernel_follows_the_work_of_a_green_context(entered, holder):
    call, _, (out, x, w) = warmed(holder)
    with entered():
        for _ in "while the kernels load", "warm":
            hold_up_the_stream()
            x.neg_()
            call()
            check(out, x, w)


@allows_set_context
@in_a_green_context
@pytest.mark.parametrize("strategy", ["auto", "autotune"])
def test_a_plan_is_for_the_share_of_a_green_context(entered, strategy):
    (x, w), fused = operands(1024, 1024, 328), fusemm.jit(lambda x, w: x @ w.mT, strategy=strategy)
    whole = str(fused.plan(x, w))
    torch.cuda.synchronize()
    with entered():
        assert f" {SHARE} SMs" in str(fused.plan(x, w))
        check(fused(x, w), x, w)
    assert f" {SHARE} SMs" not in whole and str(fused.plan(x, w)) == whole
