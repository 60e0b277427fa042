"""Random graphs, shapes and strides. All the arithmetic is exact, so every bit must match float64."""

from math import nan, prod

import torch
from harness import assert_matches, listed, on_tensors, widen
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

# On the GPU, each example is a compilation.
EXAMPLES = {"cpu": 150, "model": 40, "cuda": 20}

SIZES = st.sampled_from([8, 16, 24, 72, 136, 1, 2, 3, 17, 65])
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64])


def seeded(target):
    return settings(
        max_examples=EXAMPLES[target.name],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def views(draw, target, shape, dtype):
    """A tensor with its axes in any order, padded, stepped and offset, and the NaNs that surround it."""
    strides, pitch = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape))[::-1])):
        strides[axis] = pitch
        pitch = pitch * shape[axis] + draw(st.sampled_from([0, 0, 8, 1]))
    offset = draw(st.sampled_from([0, 0, 8, 1]))
    memory = torch.full((offset + pitch,), nan, dtype=dtype, device=target.device)
    return memory.as_strided(shape, strides, offset), memory


@st.composite
def inputs(draw, target, shape, dtype):
    view, _ = draw(views(target, shape, dtype))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    return view.copy_(torch.randint(-2, 3, shape, generator=generator))


def halves(x):
    half = x.shape[-1] // 2
    return x[..., :half] - x[..., half : 2 * half] if half else x


def neighbours(x):
    pairs = x[..., : x.shape[-1] // 2 * 2]
    return torch.stack((pairs[..., 1::2], -pairs[..., ::2]), -1).flatten(-2) if pairs.numel() else x


def fitted(y, x):
    """y if it broadcasts with x, or else x."""
    return y if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)) else x


def picks(x, axis, count):
    return torch.arange(count, device=x.device) * 6 % x.shape[axis]


# Each takes two earlier values of rank 1 or more, and gives another.
STEPS = {
    "add": lambda x, y: x + fitted(y, x),
    "sub": lambda x, y: 0.5 * fitted(y, x) - x,
    "mul": lambda x, y: x * fitted(y, x).clamp(-2, 2).round(),
    "maximum": lambda x, y: torch.maximum(x, fitted(y, x)),
    "where": lambda x, y: torch.where(fitted(y, x) > 0, x, -x.abs()),
    "relu": lambda x, y: x.relu(),
    "sum_columns": lambda x, y: x.sum(-1, keepdim=True),
    "sum_first": lambda x, y: x.sum(0, keepdim=True),
    "amax_columns": lambda x, y: x.amax(-1, keepdim=True),
    "amin_outer": lambda x, y: x.amin(tuple(range(x.ndim - 1))) if x.ndim > 1 else x,
    "transpose": lambda x, y: x.transpose(0, -1),
    "flatten": lambda x, y: x.flatten(max(x.ndim - 2, 0)),
    "reshape": lambda x, y: x.reshape(x.shape[::-1]),
    "slice": lambda x, y: x[..., x.shape[-1] // 3 :: 2],
    "halves": lambda x, y: halves(x),
    "neighbours": lambda x, y: neighbours(x),
    "gather_rows": lambda x, y: x[picks(x, 0, 5)],
    "gather_columns": lambda x, y: x.index_select(-1, picks(x, -1, x.shape[-1])),
    "index_add": lambda x, y: x.index_add(0, picks(x, 0, len(x)), -x),
    "index_copy": lambda x, y: x.index_copy(-1, picks(x, -1, 2)[1:], x[..., :1] + 1),
    "cat": lambda x, y: torch.cat((x, y if y.shape == x.shape else x + 1), -1),
}

PLACES = st.integers(0, 3)  # How far back an operand lies.
PROGRAMS = st.lists(st.tuples(st.sampled_from(list(STEPS)), PLACES, PLACES), min_size=1, max_size=7)


def values_of(program, a, b, side):
    values = [side, a @ b]
    for name, *places in program:
        values.append(STEPS[name](*(values[-1 - place % len(values)] for place in places)))
    return values


def is_exact_in_f32(value, halvings):
    """Whether the value, and every sum along it, is."""
    return value.abs().sum() * 2**halvings < 2**24


def test_random_graphs(target):
    @seeded(target)
    @given(PROGRAMS, st.sampled_from([(), (2,)]), SIZES, SIZES, SIZES, DTYPES, st.data())
    def check(program, batch, m, n, k, dtype, data):
        side = data.draw(st.sampled_from([(n,), (m, 1), (m, n), (*batch, m, n)]))
        args = [data.draw(inputs(target, shape, dtype)) for shape in ((*batch, m, k), (k, n), side)]
        shapes = [value.shape for value in values_of(program, *on_tensors(lambda t: t.to("meta"), args))]
        assume(max(map(prod, shapes)) < 200_000)
        halvings = sum(name == "sub" for name, *_ in program)
        assume(
            all(is_exact_in_f32(value, halvings) for value in values_of(program, *on_tensors(widen, args)))
        )
        count = data.draw(st.integers(1, 2))
        target.check(lambda *args: values_of(program, *args)[-count:], *args, exact=True)

    check()


def test_random_updates(target):
    """Any value may overwrite part of an argument that the others still read."""

    @seeded(target)
    @given(PROGRAMS, SIZES, SIZES, st.sampled_from([slice(None), slice(1, None, 2)]), st.data())
    def check(program, m, k, rows, data):
        def layer(a, b, side):
            values = values_of(program, a, b, side)
            last = values[-1] + 0
            side[rows] = next(value for value in values[::-1] if value.shape == side.shape)[rows] + 1
            return last, side.sum(0)

        args = [data.draw(inputs(target, shape, torch.float64)) for shape in ((m, k), (k, m), (m, m))]
        copies = [arg.cpu().clone() for arg in args]
        assume(max(value.numel() for value in values_of(program, *copies)) < 200_000)
        torch.testing.assert_close(
            (target.jit(layer)(*args), args), (layer(*copies), copies), check_device=False
        )

    check()


def test_random_strides(target):
    def layer(a, b, c):
        return a @ b + c, (a @ b).amax(-2)

    @seeded(target)
    @given(st.sampled_from([(), (3,), (2, 2)]), SIZES, SIZES, SIZES, DTYPES, st.data())
    def check(batch, m, n, k, dtype, data):
        shapes = (*batch, m, k), (*batch[data.draw(st.integers(0, 2)) :], k, n), (m, n)
        args = [data.draw(inputs(target, shape, dtype)) for shape in shapes]
        wanted = layer(*on_tensors(widen, args))
        outputs = [data.draw(views(target, tuple(want.shape), dtype)) for want in wanted]
        results = listed(target.jit(layer)(*args, out=[view for view, _ in outputs]))
        for result, want, (_, memory) in zip(results, wanted, outputs, strict=True):
            assert_matches(result, want, exact=True)
            assert memory.isnan().sum() == memory.numel() - want.numel()

    check()
