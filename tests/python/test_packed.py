"""Weights that are packed once."""

import copy
import pickle

import fusemm
import numpy as np
import pytest
import torch
from harness import HOST, Target, assert_matches, listed

F = torch.nn.functional


def gated(x, w):
    gate, up = (x @ w.mT).chunk(2, dim=-1)
    return gate.relu() * up


def interleaved(x, w):
    h = F.linear(x, w)
    return h[:, ::2] - h[:, 1::2], h.amax(dim=0)


USES = {
    "linear": F.linear,
    "gated": gated,
    "interleaved": interleaved,
    "on the left": lambda x, w: w @ x.mT,
    "sliced": lambda x, w: x[:, 3:] @ w[5:-7, 3:].mT,
    "along both axes": lambda x, w: (x @ w.mT) @ w,
    "in no product": lambda x, w: (w * x[0], w),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("lines", [64, 70, 384])
@pytest.mark.parametrize("axis", [0, -1])
def test_acts_as_the_matrix(use, lines, axis):
    w = HOST.grid(lines, 64)
    function, packed = fusemm.jit(USES[use]), fusemm.Packed(w, axis)
    for rows in (1, 29):
        x = HOST.grid(rows, 64)
        for result, want in zip(listed(function(x, packed)), listed(USES[use](x, w)), strict=True):
            assert torch.equal(result, want)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("shape", [(37, 192), (5, 1), (0, 128), (9, 0)])
def test_takes_any_type_size_and_strides(dtype, shape):
    x, w = HOST.grid(3, shape[0], dtype=dtype), HOST.grid(shape[0], 2 * shape[1], dtype=dtype)[:, ::2]
    packed = fusemm.Packed(w, axis=0)
    assert (packed.shape, packed.dtype) == (shape, dtype)
    assert_matches(fusemm.matmul(x, packed), x.double() @ w.double(), exact=True)


@pytest.mark.parametrize(("rows", "lines"), [(1, 1024), (16, 1024), (200, 1024), (1, 1001), (16, 1001)])
def test_is_not_packed_again(rows, lines):
    x, w = HOST.grid(rows, 1500), HOST.grid(1500, lines)
    function, packed = fusemm.jit(lambda x, w: (x @ w).relu()), fusemm.Packed(w, axis=0)
    plan = function.plan(x, packed)
    assert (plan.launches, plan.config.pack_b) == (1, False)
    assert torch.equal(function(x, packed), (x @ w).relu())


def test_any_tile_is_right_or_refused():
    x, w = HOST.grid(20, 50), HOST.grid(256, 50)
    packed = fusemm.Packed(w)
    config = fusemm.Config(tile=(7, 128, 16), pack_b=False, split_k=2)
    assert torch.equal(fusemm.jit(F.linear, config=config)(x, packed), x @ w.mT)
    assert torch.equal(fusemm.jit(F.linear, config=fusemm.Config(tile=(7, 27, 16)))(x, packed), x @ w.mT)
    with pytest.raises(fusemm.Unsupported, match="whole panels"):
        fusemm.jit(F.linear, config=fusemm.Config(tile=(7, 27, 16), pack_b=False))(x, packed)


def test_is_never_confused_with_a_tensor_of_its_stored_shape():
    function, x = fusemm.jit(lambda x, w: x @ w), HOST.grid(2, 128)
    w = HOST.grid(128, 128)
    for axis in (0, 1):
        assert torch.equal(function(x, fusemm.Packed(w, axis)), x @ w)
    double = fusemm.jit(lambda w: 2 * w)
    assert double(fusemm.Packed(w)).shape == (128, 128)
    for width in (8, 16, 64):
        assert double(w.view(-1, width, 128)).ndim == 3


def test_is_a_copy_that_outlives_the_matrix():
    x, w = np.ones((2, 8), np.float32), np.ones((128, 8), np.float32)
    launch = fusemm.jit(lambda x, w: x @ w.T).prepare(x, fusemm.Packed(w))
    w[:] = 5
    del w
    x *= 2
    np.testing.assert_array_equal(launch(), 16)


def test_runs_on_the_model():
    x, w = HOST.grid(5, 24), HOST.grid(128, 24)
    assert torch.equal(Target("model").jit(F.linear)(x, fusemm.Packed(w)), x @ w.mT)


def test_passes_gradients_to_the_other_operand():
    x, w = HOST.grid(5, 24).requires_grad_(), HOST.grid(128, 24)
    (gradient,) = torch.autograd.grad(fusemm.jit(gated)(x, fusemm.Packed(w)).sum(), x)
    assert torch.equal(gradient, torch.autograd.grad(gated(x, w).sum(), x)[0])


def test_runs_under_torch_compile():
    x, w = HOST.grid(5, 24), HOST.grid(128, 24)
    function, packed = fusemm.jit(F.linear), fusemm.Packed(w)
    compiled = torch.compile(lambda x: function(x, packed) + 1, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), x @ w.mT + 1)


def test_refusals_name_the_cause():
    w = torch.ones(4, 4)
    packed = fusemm.Packed(w)
    assert copy.deepcopy(packed) is packed
    for error, message, action in [
        (fusemm.InvalidArgument, "must be a tensor", lambda: fusemm.Packed([[1.0]])),
        (fusemm.InvalidArgument, r"\[4\].*must be a matrix", lambda: fusemm.Packed(w[0])),
        (fusemm.InvalidArgument, "axis is 2", lambda: fusemm.Packed(w, 2)),
        (fusemm.InvalidArgument, "axis is 'k'", lambda: fusemm.Packed(w, "k")),
        (fusemm.InvalidArgument, "one library", lambda: fusemm.matmul(w.numpy(), packed)),
        (fusemm.InvalidArgument, "Packed", lambda: fusemm.matmul(w, w, out=packed)),
        (fusemm.InvalidArgument, "one library", lambda: fusemm.jit(lambda x: x @ packed)(w.numpy())),
        (fusemm.Unsupported, "gradient", lambda: fusemm.Packed(w.clone().requires_grad_())),
        (fusemm.Unsupported, "inside a traced", lambda: fusemm.jit(fusemm.Packed)(w)),
        (fusemm.Unsupported, "pack it again", lambda: pickle.dumps(packed)),
    ]:
        with pytest.raises(error, match=message):
            action()
