"""A prepared call is given other tensors."""

import gc
import threading
import weakref

import fusemm
import numpy as np
import pytest
import torch
from fusemm import InvalidArgument
from harness import HOST, assert_matches, widen


def layer(x, w, scale=1.0):
    return scale * (x @ w.mT)


def check(result, x, w, scale=1.0):
    assert_matches(result, scale * (widen(x) @ widen(w).mT), exact=True)


def operands(target):
    """Each row of the weights has a 7, so that int4 holds them exactly."""
    x, w = target.grid(16, 256, dtype=torch.float16), target.grid(64, 256, dtype=torch.float16)
    w[:, 0] = 7
    return x, w


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("holds", [lambda w: w, lambda w: fusemm.quantize(w, "int4", "row")])
def test_one_launch_serves_every_layer(target, holds):
    layers = [(x, w, holds(w)) for x, w in (operands(target) for _ in range(3))]
    x, _, held = layers[0]
    launch = target.jit(layer).prepare(x, held, 1.0)
    result, before = launch(), fusemm.stats()
    for scale in range(12):  # A GPU records calls that come again.
        for x, w, held in layers:
            launch.rebind(x, held, 2.0 ** (scale // 10))
            assert launch() is result
            check(result, x, w, 2.0 ** (scale // 10))
    assert fusemm.stats() == before


def test_out_gives_other_outputs_and_updates_follow_their_arguments(target):
    def remember(x, w, cache):
        cache[1] = x @ w.mT
        return x @ w.mT

    x, w = operands(target)
    first, second, out = x.new_zeros(2, 16, 64), x.new_zeros(2, 16, 64), x.new_zeros(16, 64)
    launch = target.jit(remember).prepare(x, w, cache=first)
    launch.rebind(x, w, cache=second, out=out)
    assert launch() is out
    check(out, x, w)
    check(second[1], x, w)
    assert not first.any()


@torch.no_grad()
def test_equal_modules_share_a_launch(target):
    first, second, plain = (torch.nn.Linear(8, 4, bias, target.device) for bias in (True, True, False))
    x = target.grid(3, 8)
    launch = target.jit(lambda module, x: module(x)).prepare(first, x)
    launch.rebind(second, x)
    with pytest.raises(InvalidArgument, match="something that the function reads"):
        launch.rebind(plain, x)
    torch.testing.assert_close(launch(), second(x))


def test_a_method_keeps_its_instance_and_reads_it_again():
    class Layer:
        @fusemm.jit
        def forward(self, x):
            return x @ self.w

    owner, x = Layer(), np.ones((2, 2), np.float32)
    owner.w = x * 2
    launch = owner.forward.prepare(x)
    owner.w = x * 3
    launch.rebind(x * 5)
    np.testing.assert_array_equal(launch(), x * 30)


def test_dropout_still_draws_at_each_call(target):
    x, w = operands(target)
    launch = target.jit(lambda x, w: torch.nn.functional.dropout(x @ w.mT, 0.5)).prepare(-x, w)
    launch.rebind(x, w)
    first, second = launch().clone(), launch()
    assert not torch.equal(first, second)
    assert ((first == 0) | (widen(first) == 2 * widen(x) @ widen(w).mT).to(first.device)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: (x[:8], w), r"argument 'x' is f16 \[8, 256\].*prepared for f16 \[16, 256\]"),
        (lambda x, w: (x, w.float()), "argument 'w' is f32"),
        (lambda x, w: (x, 2.0), "argument 'w' is a float"),
        (lambda x, w: (x, w, 2.0), "as many"),
        (lambda x, w: (x, fusemm.quantize(w, "int8", "row")), r"argument 'w' is .*Quantized"),
        (lambda x, w: (x, w.mT.contiguous().mT), r"argument 'w' has strides \[1, 64\].*\[256, 1\]"),
        (lambda x, w: (shifted(x), w), "argument 'x' .* aligned to 2 bytes.*prepared for 16"),
    ],
)
def test_a_refusal_names_the_difference_and_changes_nothing(target, change, message):
    x, w = operands(target)
    launch = target.jit(layer).prepare(x, w)
    with pytest.raises(InvalidArgument, match=message):
        launch.rebind(*change(*operands(target)))
    check(launch(), x, w)


def test_other_codes_and_overlaps_are_refused(target):
    x, w = operands(target)
    q = fusemm.quantize(w, "int4", "row")
    launch = target.jit(layer).prepare(x, q)
    with pytest.raises(InvalidArgument, match=r"int8 codes.*prepared for .*int4 codes"):
        launch.rebind(x, fusemm.quantize(w, "int8", "row"))
    with pytest.raises(InvalidArgument, match="shares memory with argument 'x'"):
        launch.rebind(x, q, out=x.view(-1)[: 16 * 64].view(16, 64))
    check(launch(), x, w)


def test_a_better_alignment_is_taken(target):
    x, w = operands(target)
    launch = target.jit(layer).prepare(shifted(-x), shifted(w), out=shifted(x.new_empty(16, 64)))
    launch.rebind(x, w, out=x.new_empty(16, 64))
    check(launch(), x, w)


def test_it_holds_the_new_tensors_and_drops_the_old(target):
    (x, w), (other, _) = operands(target), operands(target)
    launch, old, copy = target.jit(layer).prepare(other, w), weakref.ref(other), x.clone()
    launch.rebind(x, w)
    del other, x
    gc.collect()
    assert old() is None
    check(launch(), copy, w)


def test_a_run_sees_one_binding_while_another_thread_rebinds():
    x, w = operands(HOST)
    launch, is_done = fusemm.jit(layer).prepare(x, w), threading.Event()

    def rebind():
        while not is_done.is_set():
            for sign in (1, -1):
                launch.rebind(sign * x, sign * w)

    thread = threading.Thread(target=rebind)
    thread.start()
    try:
        for _ in range(20):
            check(launch(), x, w)
    finally:
        is_done.set()
        thread.join()
