"""Arguments, results, options and caches, none of which depends on the back end."""

import collections
import copy
import gc
import pickle
import subprocess
import sys
import weakref

import fusemm
import numpy as np
import pytest
from fusemm import InvalidArgument, Unsupported

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.arange(12, dtype=np.float32).reshape(3, 4)


def same(result, wanted):
    np.testing.assert_array_equal(result, wanted, strict=True)


def counting(fn):
    """The fused function, and a list that grows with each trace."""
    traces = []
    return fusemm.jit(lambda *args: traces.append(None) or fn(*args)), traces


@fusemm.jit
def affine(a, b=B, /, scale=2.0, *, shift=0):
    """Scales and shifts a product."""
    return a @ b * scale + shift


def test_arguments_go_by_position_or_keyword_or_default():
    same(affine(A, B), A @ B * 2)
    same(affine(A, B, 3.0, shift=1), A @ B * 3 + 1)
    same(affine(A, B, shift=B[0], scale=0.5), A @ B * 0.5 + B[0])
    same(fusemm.jit(lambda a, b=B: a @ b)(A), A @ B)
    same(fusemm.jit(lambda *x, **named: x[0] @ x[1] + named["self"])(A, B, self=B[1]), A @ B + B[1])


def test_the_decorator_keeps_the_function_and_takes_options():
    assert (affine.__name__, affine.__doc__) == ("affine", "Scales and shifts a product.")
    same(fusemm.jit(precision="tf32")(affine.__wrapped__)(A, B), A @ B * 2)


def test_results_keep_their_container():
    pair = collections.namedtuple("pair", "product total")
    assert type(fusemm.jit(lambda a: [a, a])(A)) is list
    assert type(fusemm.jit(lambda a: (a,))(A)) is tuple
    assert fusemm.jit(lambda a, b: pair(a @ b, a.sum()))(A, B).total == 15


def test_arguments_and_results_nest():
    pair = collections.namedtuple("pair", "left right")

    def fn(operands, extra, *, more):
        h = operands.left @ operands.right[0] * extra["gain"]
        return {"h": [h + extra["bias"], None], 2: (h.sum(), more[0], h.shape)}, pair(h, extra["gain"] > 1)

    fused = fusemm.jit(lambda *args: fn(*args[:2], more=args[2]))
    for gain in (2.0, 2.0, 0.5):
        args = pair(A, [B]), collections.OrderedDict(gain=gain, bias=B[0] * gain), ["mode"]
        np.testing.assert_equal(fused(*args), fn(*args[:2], more=args[2]))
    assert type(fused(*args)[1]) is pair
    assert "`args[1]['bias']`" in fused.text(*args)


def test_out_has_the_form_of_the_results_or_is_flat():
    fused = fusemm.jit(lambda a: {"up": a + 1, "down": [a - 1, None]})
    up, down = np.empty_like(A), np.empty_like(A)
    for out in ((up, down), {"up": up, "down": [down, None]}):
        result = fused(A, out=out)
        assert result["up"] is up and result["down"][0] is down
    same(up - down, np.full_like(A, 2))
    with pytest.raises(InvalidArgument, match="very form"):
        fused(A, out={"down": [down, None], "up": up})


def test_keys_that_are_equal_but_differ_are_told_apart():
    fused = fusemm.jit(lambda table: [value * key for key, value in table.items()])
    for key in (1, True, 1.0):
        same(fused({key: A > 2})[0], (A > 2) * key)


def test_a_container_that_holds_itself_or_is_changed_is_refused():
    endless = [A]
    endless.append(endless)
    with pytest.raises(InvalidArgument, match="nested 256 deep"):
        fusemm.jit(lambda items: items[0])(endless)
    with pytest.raises(Unsupported, match="changes a list"):
        fusemm.jit(lambda items: items.pop())([A])


def test_floats_change_without_a_trace_and_constants_do_not():
    fused, traces = counting(lambda a, k: a * k)
    for k in (1.0, 2.0, -0.0, 1, 2, 1, True, np.int8(2)):
        same(fused(A, k), A * k)
    assert len(traces) == 5


def test_constants_of_every_kind():
    def fn(a, axes, act, dtype, how):
        return act(a.transpose(axes)).astype(dtype) * (how[0] if how else 1)

    fused = fusemm.jit(fn)
    for rest in [
        ((1, 0), abs, np.int8, None),
        ([0, 1], np.negative, np.dtype("float64"), (0.0,)),
        ([0, 1], np.negative, np.dtype("float64"), (-0.0,)),
        ((0, 1), lambda x: x + 1, "float16", ()),
    ]:
        assert fused(A, *rest).tobytes() == fn(A, *rest).tobytes()


def test_a_new_layout_needs_no_trace_and_a_repeat_no_plan():
    fused, traces = counting(lambda a, b: a @ b)
    fused(A, B)
    hits = fusemm.stats()["cache_hits"]
    same(fused(np.asfortranarray(A), B[:, ::-1]), A @ B[:, ::-1])
    assert (len(traces), fusemm.stats()["cache_hits"]) == (1, hits)
    fused(A, B)
    assert fusemm.stats()["cache_hits"] == hits + 1


def test_traces_are_bounded():
    fused, traces = counting(lambda a, k: a + k)
    for k in [*range(1100), 1099, 0]:
        fused(A, k)
    assert len(traces) == 1101


def test_a_fused_function_inside_another_is_part_of_it():
    text = fusemm.parse("y = relu(x - n)")
    outer = fusemm.jit(lambda a, b: text(x=affine(a, b, shift=fusemm.matmul(a, b)), n=70))
    same(outer(A, B), np.maximum(3 * (A @ B) - 70, 0))


class Layer:
    def __init__(self, gain):
        self.gain = gain

    @fusemm.jit
    def forward(self, a, b):
        return a @ b * self.gain


def test_a_method_follows_its_instance_and_lets_it_go():
    for gain in range(5):  # Some of these reuse an address.
        same(Layer(gain).forward(A, B), A @ B * gain)
    layer = Layer(2)
    assert layer.forward.plan(A, B).launches == 1
    alive = weakref.ref(layer)
    del layer
    assert alive() is None


def test_a_cycle_through_a_function_is_collected():
    layer = Layer(2)
    layer.fused = fusemm.jit(lambda a, act, owner=layer: act(a) * owner.gain)
    layer.launch = layer.fused.prepare(A, lambda x, owner=layer: x + owner.gain)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_functions_copy_and_pickle():
    parsed = fusemm.parse("c = a @ b * 2", config=fusemm.Config())
    for fused in (affine, parsed):
        for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
            same(twin(A, B), A @ B * 2)


def test_the_text_form_takes_its_free_names():
    fused = fusemm.parse("h = s * (a @ b)\nreturn h, sum(h, axis=n)")
    h, total = fused(n=0, b=B, a=A, s=0.5)
    same(h, A @ B / 2)
    same(total, h.sum(0))
    with pytest.raises(InvalidArgument, match=r"takes \(s, a, b, n\).*\(a, c\)"):
        fused(a=A, c=B)


def test_matmul_and_addmm():
    same(fusemm.matmul(A, B, out_dtype=np.float64), (A @ B).astype(np.float64))
    same(fusemm.matmul(A, B, out_dtype="f16"), (A @ B).astype(np.float16))
    same(fusemm.addmm(B[0], A, B), A @ B + B[0])
    same(fusemm.addmm(B[0], A, B, alpha=2.0, beta=-1.0), 2 * A @ B - B[0])


def test_a_prepared_call_keeps_its_tensors_and_notices_when_they_change():
    a = A.copy()
    launch = affine.prepare(a, B + 0)
    gc.collect()
    same(launch(), A @ B * 2)
    a.resize((3, 3), refcheck=False)
    with pytest.raises(InvalidArgument, match="prepare again"):
        launch()


def strided(shape, strides):
    return np.lib.stride_tricks.as_strided(np.zeros(64, np.float32), shape, strides)


BAD_CALLS = [
    (lambda: affine(A, B, 1.0, 2), InvalidArgument, "takes.*too many"),
    (lambda: affine(A, B, gain=1.0), InvalidArgument, "gain"),
    (lambda: fusemm.jit(lambda a: a * 2)(1.0), InvalidArgument, "no argument is a tensor"),
    (lambda: affine(A, {}), InvalidArgument, "matmul cannot take {}"),
    (lambda: affine(A, [B.astype(complex)]), Unsupported, r"argument 'b\[0\]' has complex128"),
    (lambda: affine(A, B, shift=2**64), InvalidArgument, "64-bit"),
    (lambda: affine(A, A), InvalidArgument, r"\[2, 3\] and \[2, 3\]"),
    (lambda: affine(A, B.astype(np.complex64)), Unsupported, "argument 'b' has complex64"),
    (lambda: affine(A, B.astype(">f4")), Unsupported, "argument 'b'.*byte order"),
    (lambda: affine(A, np.ma.array(B)), Unsupported, "MaskedArray"),
    (lambda: affine(A.reshape(*[1] * 7, 2, 3), B), InvalidArgument, "argument 'a'.*rank 9"),
    (
        lambda: affine(np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3), B),
        InvalidArgument,
        "'a'.*multiple",
    ),
    (lambda: affine(strided((2, 3), (2**62, 4)), B), InvalidArgument, "'a'.*overflow"),
    (lambda: affine(A, B, out=np.zeros((2, 4))), InvalidArgument, r"output 0 is f64 \[2, 4\].*f32 \[2, 4\]"),
    (lambda: affine(A, B, out=np.zeros((4, 2), np.float32)), InvalidArgument, r"\[4, 2\].*\[2, 4\]"),
    (lambda: affine(A, B, out=(B, B)), InvalidArgument, "1 results.*2"),
    (lambda: affine(A, B, out=3), InvalidArgument, "output 0 is .*int"),
    (lambda: affine(A, B, out=np.broadcast_to(A @ B, (2, 4))), InvalidArgument, "output 0 is read-only"),
    (lambda: affine(A, B, out=strided((2, 4), (8, 4))), InvalidArgument, "output 0.*with itself"),
    (lambda: fusemm.parse("y = a +"), InvalidArgument, "line 1"),
    (lambda: fusemm.jit(3), InvalidArgument, "takes a function"),
    (lambda: fusemm.jit(abs, speed=1), InvalidArgument, "speed.*precision, strategy"),
    (lambda: fusemm.jit(abs, strategy="best"), InvalidArgument, "best.*auto, autotune"),
    (lambda: fusemm.jit(abs, precision=32), InvalidArgument, "precision is 32"),
    (lambda: fusemm.jit(abs, level=4), InvalidArgument, "4.*1, 2, 3"),
    (lambda: fusemm.jit(abs, config={}), InvalidArgument, "fusemm.Config"),
    (lambda: fusemm.matmul(A, B, config={}), InvalidArgument, "fusemm.Config"),
    (lambda: fusemm.jit(abs, config=fusemm.Config(tile=(64, 0, 8))), InvalidArgument, "tile has 0"),
    (lambda: fusemm.matmul(A, B, config=fusemm.Config(mainloop="wgmma")), Unsupported, "wgmma"),
    (lambda: fusemm.Config(tiles=1), InvalidArgument, "tiles.*mainloop, tile"),
    (lambda: fusemm.Config(tile=(1, 2)), InvalidArgument, "tuple of 3"),
    (lambda: fusemm.Config(stages=True), InvalidArgument, "stages is True"),
    (lambda: fusemm.Config(stream_k=1), InvalidArgument, "True or False"),
]


@pytest.mark.parametrize("call, error, message", BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "fn, outputs, message",
    [
        (lambda a, c: a @ a + c, lambda a, c: a, "argument 'a', which is an operand of a product"),
        (lambda a, c: a @ a + c.T, lambda a, c: c, "argument 'c', which is read at other places"),
        (lambda a, c: a @ a + c[0], lambda a, c: c, "argument 'c', which is read at other places"),
        (lambda a, c: a @ a + c, lambda a, c: c[::-1], "argument 'c', which is read at other places"),
        (
            lambda a, c: (a @ a, (a @ a).sum(0)),
            lambda a, c: (c, c[2]),
            "output 1 shares memory with output 0",
        ),
    ],
)
def test_an_overlap_is_refused_before_anything_is_written(fn, outputs, message):
    a, c = np.ones((4, 4), np.float32), np.ones((4, 4), np.float32)
    with pytest.raises(InvalidArgument, match=message):
        fusemm.jit(fn)(a, c, out=outputs(a, c))
    assert (a == 1).all() and (c == 1).all()


def test_only_the_part_of_an_argument_that_is_read_counts_as_shared():
    memory = np.arange(14, dtype=np.float32).reshape(2, 7)
    wanted = memory[:, :3] @ B + memory[:, 3:]
    fusemm.jit(lambda x, b: x[:, :3] @ b + x[:, 3:])(memory, B, out=memory[:, 3:])
    same(memory[:, 3:], wanted)


def test_errors_share_a_base():
    assert all(
        issubclass(error, fusemm.Error) for error in (InvalidArgument, Unsupported, fusemm.LaunchError)
    )
    assert issubclass(InvalidArgument, ValueError)
    assert type(pickle.loads(pickle.dumps(Unsupported("no")))) is Unsupported


def test_a_config_is_a_value():
    config = fusemm.Config(mainloop="mma", tile=[64, 32, 16], stream_k=False, stages=None)
    assert (config.mainloop, config.tile, config.stream_k, config.stages) == (
        "mma",
        (64, 32, 16),
        False,
        None,
    )
    assert repr(config) == "Config(mainloop='mma', tile=(64, 32, 16), stream_k=False)"
    assert {config, pickle.loads(pickle.dumps(config)), fusemm.Config()} == {config, fusemm.Config()}
    with pytest.raises(AttributeError):
        config.stages = 2


def test_a_plans_config_can_be_pinned(target):
    a, b = target.grid(64, 32), target.grid(32, 48)
    plan = target.jit(affine).plan(a, b)
    assert plan.launches == 1 and plan.config.mainloop in str(plan)
    assert bool(plan.source) == (target.name != "cpu")
    assert target.jit(affine, config=plan.config).plan(a, b).config == plan.config


def test_a_platform_plans_for_host_tensors_but_needs_the_model_to_run_them():
    fused = fusemm.jit(np.matmul, platform="h100")
    assert "__global__" in fused.plan(A, B).source
    with pytest.raises(InvalidArgument, match="backend"):
        fused(A, B)
    with pytest.raises(InvalidArgument, match=r"z80.*h100"):
        fusemm.jit(np.matmul, platform="z80")


def test_the_environment_sets_the_default_strategy(monkeypatch):
    monkeypatch.setenv("FUSEMM_STRATEGY", "residue_first")
    with pytest.raises(Unsupported, match="residue_first"):
        fusemm.jit(np.matmul)(A, B)
    same(fusemm.jit(np.matmul, strategy="auto")(A, B), A @ B)
    monkeypatch.setenv("FUSEMM_STRATEGY", "best")
    with pytest.raises(InvalidArgument, match=r"FUSEMM_STRATEGY.*best"):
        fusemm.jit(np.matmul)


def test_numpy_alone_has_no_bf16():
    # In a process of its own, since importing JAX gives NumPy the type.
    script = "import fusemm, numpy; fusemm.parse('y = cast(a, bf16)')(a=numpy.ones(3))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "Unsupported: NumPy has no type bf16" in done.stderr


def test_no_framework_is_imported_unless_its_tensors_come():
    script = """
import sys, fusemm
assert not {"numpy", "torch", "cupy", "jax"} & set(sys.modules)
import numpy
assert fusemm.matmul(numpy.ones(3), numpy.ones(3)) == 3
assert not {"torch", "cupy", "jax"} & set(sys.modules)
assert "libcuda.so" not in open("/proc/self/maps").read()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
