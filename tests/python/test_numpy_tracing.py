"""NumPy code has NumPy's meanings and result types, and the neutral functions serve any library."""

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusemm import InvalidArgument, Unsupported
from harness import listed


def grid(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def check(fn, *args):
    results, wanted = listed(fusemm.jit(fn)(*args)), listed(fn(*args))
    for result, want in zip(results, map(np.asarray, wanted), strict=True):
        assert type(result) is np.ndarray
        error = 8 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, want, rtol=error, atol=error, strict=True)


def updated(h, v, s):
    h = h.copy()
    h += v.astype(np.float64)
    total = h.sum()
    before = total
    total += 1
    return h, before, total


# h is [2, 6, 8], v is [8] and s is a float.
MEANINGS = {
    "ufuncs": lambda h, v, s: (
        np.exp(h),
        np.maximum(h, v),
        np.rint(h * s),
        np.fabs(h),
        np.equal(h, v),
        np.sign(h),
    ),
    "transpose": lambda h, v, s: (h.T, h.transpose(), h.transpose(1, 0, 2), np.transpose(h, (2, 0, 1)), h.mT),
    "axes": lambda h, v, s: (
        h.swapaxes(0, 1),
        np.moveaxis(h, 0, -1),
        np.expand_dims(v, (0, 2)),
        np.flip(h, 1),
    ),
    "shapes": lambda h, v, s: (
        h.reshape(h.size),
        h.reshape(4, -1),
        h.flatten(),
        h[:1, :1].squeeze(0),
        h[::-1, ::-2],
    ),
    "max": lambda h, v, s: (h.max(1), np.min(h, axis=(0, 2), keepdims=True), h.argmax(), np.argmin(h, -1)),
    "no_axes": lambda h, v, s: (h.sum(()), h.max(axis=())),
    "statistics": lambda h, v, s: (h.var(1), h.std(-1, ddof=1), np.mean(h > 0), h.astype(np.int32).var()),
    "sum_types": lambda h, v, s: (
        (h > 0).sum(0),
        h.astype(np.int8).sum(),
        h.sum(1, np.float64),
        (h > 2).any(1),
    ),
    "split": lambda h, v, s: [*np.split(h, 2, axis=-1), *np.split(v, [1, 5]), *np.array_split(v, 3)],
    "joins": lambda h, v, s: (
        np.concatenate([v, v.astype(np.int32)]),
        np.stack([v, v], 1),
        np.concatenate((h, v), None),
    ),
    "where": lambda h, v, s: (
        np.where(h, v, 0),
        np.where(h > 0, 1.5, s),
        np.where(v > 0, h.astype(np.int32), s),
    ),
    "clip": lambda h, v, s: (
        h.clip(-1, 1),
        np.clip(h, None, s),
        np.clip(h.astype(np.int16), -0.5, v),
        h.clip(min=0),
    ),
    "products": lambda h, v, s: (
        h @ v,
        np.dot(h, h[0].T),
        v.dot(v),
        np.dot(h, 2),
        np.dot(s, h),
        h.astype(np.float16) @ h.mT,
    ),
    "indices": lambda h, v, s: (
        np.tril(h, 1),
        h + np.arange(8, like=h),
        v * fusemm.arange(8),
        np.zeros_like(v) + s,
    ),
    "strong_scalars": lambda h, v, s: (h * np.float64(2), np.float16(2) * h, h / np.sqrt(s), h * (s + 1)),
    "functions_of_scalars": lambda h, v, s: (h * np.sum(s), h * np.round(s), h * np.clip(s, 0, 1)),
    "result_types": lambda h, v, s: (h.mean(1, dtype=int), h.mean(1, dtype=np.float64), np.round(h > 0)),
    "type_names": lambda h, v, s: (
        h.astype(float),
        h.astype("int16"),
        h.astype("f8"),
        h.astype(v.dtype),
        v.astype(bool),
    ),
    "in_place": updated,
}


@pytest.mark.parametrize("name", MEANINGS)
def test_meaning(name):
    check(MEANINGS[name], grid(2, 6, 8), grid(8), 0.25)


def test_a_numpy_bool_is_a_constant():
    for flag in (np.True_, np.False_):
        check(lambda v, flag: v * flag + (1 if flag else 2), grid(8), flag)


TYPES = [np.bool_, np.uint8, np.int8, np.int32, np.int64, np.float16, np.float32, np.float64]


@pytest.mark.parametrize("left", TYPES)
def test_promotion(left):
    def mix(a, b, s):
        return (
            a + b,
            a / (b + 1.0),
            a * s,
            a * 2,
            a < b,
            np.maximum(a, b),
            np.sqrt(a),
            b.sum(dtype=np.float32) + a,
        )

    for right in TYPES:
        check(mix, abs(grid(5)).astype(left), abs(grid(3, 5)).astype(right), 0.5)


@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_a_numpy_scalar_argument_keeps_its_type_and_may_change(kind):
    fused, x = fusemm.jit(lambda x, s: x * s), grid(4, dtype=np.float16)
    for scale in (kind(2), kind(3)):
        np.testing.assert_array_equal(fused(x, scale), x * scale, strict=True)


REFUSALS = [
    (lambda h: h + [1] * 8, InvalidArgument, "pass an array"),
    (lambda h: np.asarray(h), Unsupported, "conversion to an array"),
    (lambda h: np.cumsum(h), Unsupported, "cumsum"),
    (lambda h: h.cumprod(), Unsupported, "cumprod"),
    (lambda h: np.cbrt(h), Unsupported, "cbrt"),
    (lambda h: np.add.reduce(h), Unsupported, "add.reduce"),
    (lambda h: np.exp(h, where=h > 0), Unsupported, "where"),
    (lambda h: h.sum(initial=1), Unsupported, "initial"),
    (lambda h: h.reshape(-1, order="F"), Unsupported, "order"),
    (lambda h: h.view(np.int32), Unsupported, "view"),
    (lambda h: h.round(2), Unsupported, "decimals"),
    (lambda h: np.dot(h, h.mT), Unsupported, "use matmul"),
    (lambda h: np.reciprocal(h.astype(np.int32)), Unsupported, "reciprocal"),
    (lambda h: h.astype(np.uint8).sum(), Unsupported, "uint64"),
    (lambda h: (h > 0) - (h > 1), InvalidArgument, "subtract"),
    (lambda h: np.split(h, 4, axis=1), InvalidArgument, "4 equal pieces"),
    (lambda h: h.squeeze(1), InvalidArgument, "size must be 1"),
]


@pytest.mark.parametrize("fn, error, message", REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusal(fn, error, message):
    with pytest.raises(error, match=message):
        fusemm.jit(fn)(grid(2, 6, 8))


NEUTRAL = {
    **dict.fromkeys(["abs", "square", "floor", "round", "exp", "tanh", "erf", "sin", "cos", "sigmoid"], ()),
    **dict.fromkeys(["sqrt", "rsqrt", "reciprocal", "log", "relu", "silu", "hardswish", "gelu", "elu"], ()),
    **dict.fromkeys(["sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp"], (1, True)),
    **dict.fromkeys(["softmax", "unsqueeze", "flatten"], (1,)),
    **{"softplus": (2.0,), "leaky_relu": (0.5,), "pow": (1.5,), "clamp": (1.0, 2.0), "chunk": (2, -1)},
    **{"reshape": ((4, -1),), "permute": ((2, 0, 1),), "transpose": (0, 1)},
}


@pytest.mark.parametrize("name", NEUTRAL)
def test_a_neutral_function_is_pytorchs_for_any_library_traced_or_not(name):
    x, ours, rest = abs(grid(2, 6, 8)) + 0.5, getattr(fusemm, name), NEUTRAL[name]
    wanted = listed((getattr(torch, name, None) or getattr(F, name))(torch.from_numpy(x), *rest))
    for given in (x, torch.from_numpy(x)):
        for results in (ours(given, *rest), fusemm.jit(lambda x: ours(x, *rest))(given)):
            assert all(type(result) is type(given) for result in listed(results))
            torch.testing.assert_close([torch.as_tensor(result) for result in listed(results)], wanted)


def test_neutral_functions_of_several_operands():
    def neutral(x, w):
        h = fusemm.linear(x, w, w[:, 0])
        both = fusemm.stack([fusemm.maximum(h, 1), fusemm.minimum(h, 1)], axis=1)
        joined = fusemm.cat([h, fusemm.expand(h[:1], (3, -1))])
        return both, joined, fusemm.cast(fusemm.where(h > 0, h, 0.5), "f16"), fusemm.bmm(both, both.mT)

    def plain(x, w):
        h = x @ w.T + w[:, 0]
        both = np.stack([np.maximum(h, 1), np.minimum(h, 1)], axis=1)
        return (
            both,
            np.concatenate([h, *[h[:1]] * 3]),
            np.where(h > 0, h, 0.5).astype(np.float16),
            both @ both.mT,
        )

    args = grid(4, 8), grid(5, 8)
    for results in (neutral(*args), fusemm.jit(neutral)(*args)):
        for result, want in zip(results, plain(*args), strict=True):
            np.testing.assert_array_equal(result, want, strict=True)
