"""A call sees all that the plain function would see: globals, closures, attributes and items."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import importlib
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import fusemm
import numpy as np
import pytest
from fusemm import InvalidArgument, Unsupported
from hypothesis import given, settings
from hypothesis import strategies as st

X = np.arange(4.0)
GAIN = 2.0


def same(result, wanted):
    np.testing.assert_allclose(result, wanted, rtol=1e-12, strict=True)


class Counted:
    """A fused function that counts its traces."""

    def __init__(self, fn):
        self.log, self.plain = [], fn
        log = self.log
        self.fused = fusemm.jit(lambda *args: log.append(None) or fn(*args))

    def check(self, *args):
        same(self.fused(*args), self.plain(*args))
        return len(self.log)


@dataclasses.dataclass
class Settings:
    value: float = 2.0
    shared = 2.0

    @property
    def doubled(self):
        return 2 * self.value

    @functools.cached_property
    def cached(self):
        return self.value

    @classmethod
    def of_class(cls):
        return cls.shared

    def __call__(self, x):
        return x * self.value

    def __getitem__(self, index):
        return self.value + index

    def __rmul__(self, other):
        return other * self.value

    def __bool__(self):
        return self.value > 2


class Derived(Settings):
    def of_base(self):
        return super().doubled


class Slotted:
    __slots__ = ("value",)


class Forwarding:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)


@typing.runtime_checkable
class HasNew(typing.Protocol):
    new: float


class Mode(enum.Enum):
    FAST = {"gain": 2.0}  # noqa: RUF012


@functools.cache
def halved(size):
    return size / 2


def first_new(items):
    try:
        return items[:][0].new
    except AttributeError:
        return 2


def optional():
    try:
        import not_installed  # noqa: F401
    except ImportError:
        return 2
    return 3


def scaled(x):
    return x * GAIN


def with_default(x, gain=2.0, *, shift=0.0):
    return x * gain + shift


def world():
    """New state, as a namespace of its own."""
    w = types.SimpleNamespace(
        s=Derived(),
        slotted=Slotted(),
        table={"a": 2.0, "b": {"c": [1.0, 2.0]}},
        ordered=collections.OrderedDict(a=2.0),
        items=[1.0, 2.0],
        names={"a"},
        queue=collections.deque([2.0]),
        local=threading.local(),
        variable=contextvars.ContextVar("variable", default=2.0),
        module=types.ModuleType("settings"),
        suffix="ue",
        act=np.tanh,
        array=np.ones(4),
        matrix=np.eye(4) + 1,
    )
    w.slotted.value = w.local.value = w.module.value = 2.0
    w.forwarding, w.partial = Forwarding(w.s), functools.partial(with_default, gain=2.0)
    w.classes, w.proxy, w.ids, w.lookup = (Slotted,), weakref.proxy(w.s), {id(w.s): 2.0}, w.table.get
    w.fraction, w.logger, w.options = Fraction(1, 2), logging.Logger("test"), {"clock": time.time}
    w.getter, w.polynomial = operator.itemgetter(-1), np.poly1d([1, 2])
    w.reference, w.method = weakref.ref(w.s), w.s.__call__
    return w


def set_value(w, patch):
    w.s.value = 3.0


def set_item(w, patch):
    w.table["a"] = 3.0


def append(w, patch):
    w.items.append(3.0)


def fill(w, patch):
    w.array += 1
    w.matrix[0] = 5


THIS = sys.modules[__name__]

# What a function reads, and a change to it.
CHANGES = {
    "global": (lambda w, x: x * GAIN, lambda w, patch: patch.setattr(THIS, "GAIN", 3.0)),
    "global of a callee": (lambda w, x: scaled(x), lambda w, patch: patch.setattr(THIS, "GAIN", -0.5)),
    "global by name": (lambda w, x: x * globals()["GAIN"], lambda w, patch: patch.setattr(THIS, "GAIN", 3.0)),
    "callee": (lambda w, x: scaled(x), lambda w, patch: patch.setattr(THIS, "scaled", np.exp)),
    "code": (
        lambda w, x: scaled(x),
        lambda w, patch: patch.setattr(scaled, "__code__", (lambda x: -x).__code__),
    ),
    "builtin": (lambda w, x: abs(x), lambda w, patch: patch.setattr(THIS, "abs", np.exp, raising=False)),
    "library": (lambda w, x: x * math.pi, lambda w, patch: patch.setattr(math, "pi", 3)),
    "default": (
        lambda w, x: with_default(x),
        lambda w, patch: patch.setattr(with_default, "__defaults__", (3,)),
    ),
    "keyword": (
        lambda w, x: with_default(x),
        lambda w, patch: patch.setitem(with_default.__kwdefaults__, "shift", 1),
    ),
    "attribute": (lambda w, x: x * w.s.value, set_value),
    "object": (lambda w, x: x * w.s.value, lambda w, patch: setattr(w, "s", Derived(3.0))),
    "class attribute": (lambda w, x: x * w.s.shared, lambda w, patch: patch.setattr(Settings, "shared", 3.0)),
    "hidden class attribute": (lambda w, x: x * w.s.shared, lambda w, patch: setattr(w.s, "shared", 3.0)),
    "class method": (
        lambda w, x: x * w.s.of_class(),
        lambda w, patch: patch.setattr(Derived, "shared", 3, raising=False),
    ),
    "property": (lambda w, x: x * w.s.doubled, set_value),
    "cached property": (lambda w, x: x * w.s.cached, lambda w, patch: setattr(w.s, "cached", 3.0)),
    "super": (lambda w, x: x * w.s.of_base(), set_value),
    "call": (lambda w, x: w.s(x), set_value),
    "special method": (
        lambda w, x: w.s(x),
        lambda w, patch: patch.setattr(Settings, "__call__", lambda s, x: -x),
    ),
    "bound method": (lambda w, x: w.method(x), set_value),
    "subscript": (lambda w, x: x * w.s[1], set_value),
    "operator": (lambda w, x: x * (2 * w.s), set_value),
    "truth": (lambda w, x: -x if w.s else x, set_value),
    "equality": (lambda w, x: -x if w.s == Derived(3.0) else x, set_value),
    "slot": (lambda w, x: x * w.slotted.value, lambda w, patch: setattr(w.slotted, "value", 3.0)),
    "fallback": (lambda w, x: x * w.forwarding.value, set_value),
    "getattr": (lambda w, x: x * getattr(w.s, "new", 2.0), lambda w, patch: setattr(w.s, "new", 3.0)),
    "hasattr": (lambda w, x: -x if hasattr(w.s, "new") else x, lambda w, patch: setattr(w.s, "new", 4.0)),
    "computed name": (lambda w, x: x * getattr(w.s, f"val{w.suffix}"), set_value),
    "vars": (lambda w, x: x * vars(w.s)["value"], set_value),
    "asdict": (lambda w, x: x * dataclasses.asdict(w.s)["value"], set_value),
    "format": (lambda w, x: x * float(f"{w.s.value}"), set_value),
    "format field": (lambda w, x: x * float("{0.value}".format(w.s)), set_value),  # noqa: UP030, UP032
    "weak reference": (lambda w, x: x * w.reference().value, set_value),
    "item": (lambda w, x: x * w.table["a"], set_item),
    "nested item": (lambda w, x: x * w.table["b"]["c"][-1], lambda w, patch: w.table["b"]["c"].append(3.0)),
    "get": (lambda w, x: x * w.table.get("new", 2.0), lambda w, patch: w.table.update(new=3.0)),
    "in": (lambda w, x: -x if "new" in w.table else x, lambda w, patch: w.table.update(new=3.0)),
    "items": (lambda w, x: x * next(iter(w.table.items()))[1], set_item),
    "keywords": (lambda w, x: (lambda a, **rest: x * a)(**w.table), set_item),
    "order": (lambda w, x: x * len(next(reversed(w.ordered))), lambda w, patch: w.ordered.update(new=1)),
    "length": (lambda w, x: x * len(w.items), append),
    "loop": (lambda w, x: sum(x * item for item in w.items), append),
    "native loop": (lambda w, x: x * max(map(abs, w.items)), append),
    "reduce": (lambda w, x: functools.reduce(np.multiply, w.items, x), append),
    "unpacking": (lambda w, x: x * [*w.items][-1], append),
    "set": (lambda w, x: -x if "b" in w.names else x, lambda w, patch: w.names.add("b")),
    "deque": (lambda w, x: x * w.queue[-1], lambda w, patch: w.queue.append(3.0)),
    "partial": (lambda w, x: w.partial(x), lambda w, patch: w.partial.keywords.update(gain=3.0)),
    "thread's own": (lambda w, x: x * w.local.value, lambda w, patch: setattr(w.local, "value", 3.0)),
    "context": (lambda w, x: x * w.variable.get(), lambda w, patch: w.variable.set(3.0)),
    "module": (lambda w, x: x * w.module.value, lambda w, patch: setattr(w.module, "value", 3.0)),
    "environment": (
        lambda w, x: x * int(os.environ.get("GAIN", 2)),
        lambda w, patch: patch.setenv("GAIN", "3"),
    ),
    "function": (lambda w, x: w.act(x), lambda w, patch: setattr(w, "act", np.exp)),
    "sign of zero": (lambda w, x: (x + 1) / (w.items[0] * 0), lambda w, patch: w.items.insert(0, -1.0)),
    "array": (lambda w, x: x @ w.matrix.T + w.array, fill),
    "new array": (lambda w, x: x[:1] + w.array, lambda w, patch: setattr(w, "array", np.ones(9))),
    "array's arithmetic": (lambda w, x: x * np.exp(w.array) + w.matrix[0], fill),
    "array's element": (lambda w, x: -x if w.array[0] > 1 else x, fill),
    "array's size": (lambda w, x: x * len(w.array), lambda w, patch: setattr(w, "array", np.ones(9))),
    "classes": (
        lambda w, x: -x if isinstance(w.s, w.classes) else x,
        lambda w, patch: setattr(w, "classes", (Settings,)),
    ),
    "protocol": (
        lambda w, x: -x if isinstance(w.s, HasNew) else x,
        lambda w, patch: setattr(w.s, "new", 3.0),
    ),
    "weak proxy": (lambda w, x: x * w.proxy.value, set_value),
    "id": (lambda w, x: x * w.ids.get(id(w.s), 3.0), lambda w, patch: setattr(w, "s", Derived())),
    "native method": (lambda w, x: x * w.lookup("a"), set_item),
    "import": (
        lambda w, x: x * importlib.import_module(__name__).GAIN,
        lambda w, patch: patch.setattr(THIS, "GAIN", 3),
    ),
    "enum": (
        lambda w, x: x * Mode.FAST.value["gain"],
        lambda w, patch: patch.setitem(Mode.FAST.value, "gain", 3),
    ),
    "fraction": (lambda w, x: x * float(w.fraction), lambda w, patch: setattr(w, "fraction", Fraction(1, 3))),
    "log level": (
        lambda w, x: -x if w.logger.isEnabledFor(10) else x,
        lambda w, patch: setattr(w.logger, "disabled", True),
    ),
    "cached helper": (lambda w, x: x * halved(x.shape[-1] // 2) * w.s.value, set_value),
    "truth of a dict": (lambda w, x: -x if w.options else x, lambda w, patch: w.options.clear()),
    "stored getter": (lambda w, x: x * w.getter(w.items), append),
    "new special method": (
        lambda w, x: -x if w.slotted else x,
        lambda w, patch: patch.setattr(Slotted, "__len__", lambda s: 0, raising=False),
    ),
    "caught error": (lambda w, x: x * first_new([w.s]), lambda w, patch: setattr(w.s, "new", 3.0)),
    "optional module": (
        lambda w, x: x * optional(),
        lambda w, patch: patch.setitem(sys.modules, "not_installed", THIS),
    ),
    "polynomial": (
        lambda w, x: x * float(w.polynomial(2)),
        lambda w, patch: setattr(w, "polynomial", np.poly1d([3, 2])),
    ),
    "fused function": (lambda w, x: fusemm.jit(scaled)(x), lambda w, patch: patch.setattr(THIS, "GAIN", 3.0)),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_else_nothing_is_traced(name, monkeypatch):
    read, change = CHANGES[name]
    w = world()
    before, counted = read(w, X), Counted(lambda x: read(w, x))
    assert counted.check(X) == counted.check(X + 1) == 1
    change(w, monkeypatch)
    assert not np.array_equal(read(w, X), before)
    assert counted.check(X) == counted.check(X + 1) <= 2


WORLD_CHANGES = [
    name for name in CHANGES if name not in ("code", "sign of zero", "new array", "array's size")
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    reads=st.lists(st.sampled_from(WORLD_CHANGES), min_size=1, max_size=4),
    steps=st.lists(
        st.tuples(st.sampled_from([*WORLD_CHANGES, "undo", "new"]), st.integers(1, 2)), max_size=10
    ),
    data=st.data(),
)
def test_random_changes_between_calls(reads, steps, data):
    state = [world()]

    def fn(x):
        return [CHANGES[name][0](state[0], x) for name in reads]

    fused = fusemm.jit(fn)
    with pytest.MonkeyPatch.context() as patch:
        for name, rows in steps:
            x = np.ones((rows, 1)) * X
            same(fused(x), fn(x))
            if name == "undo":
                patch.undo()
            elif name == "new":
                state[0] = world()
            else:
                CHANGES[data.draw(st.sampled_from([name, *reads]))][1](state[0], patch)
                state.append(state[0].s)  # The weak reference must stay good.
            same(fused(x), fn(x))


def test_a_closure_s_variable_is_followed_and_an_old_value_needs_no_trace():
    gain = 0
    counted = Counted(lambda x: x * gain)
    for gain in (1, 2, 1, 2, True):  # noqa: B007
        counted.check(X)
    assert len(counted.log) == 3


def test_a_change_to_what_is_not_read_needs_no_trace():
    w = world()
    counted = Counted(lambda x: x * w.s.value * w.table["a"])
    counted.check(X)
    w.s.other, w.table["other"], w.items = 1, 2, None
    w.s = Derived()
    assert counted.check(X) == 1


def test_a_float_that_keeps_changing_needs_no_new_kernel():
    settings = Settings()
    fused = fusemm.jit(lambda x: x @ x * settings.value + 1, platform="h100")
    sources = []
    for settings.value in (2.5, 3.5, 4.5, 5.5):
        sources.append(fused.plan(np.eye(8)).source)
    assert sources[1] == sources[2] == sources[3]
    assert "5.5" in fused.text(np.eye(8))


def test_objects_and_functions_are_arguments():
    counted = Counted(lambda x, settings, act: act(x * settings.value))

    def times(factor):
        return lambda h: h * factor

    assert counted.check(X, Settings(), times(2)) == counted.check(X, Settings(), times(2)) == 1
    assert counted.check(X, Settings(3.0), times(2)) == 2
    assert counted.check(X, Settings(3.0), times(3)) == 3


def test_objects_that_were_two_must_stay_two():
    a, b = Settings(), Settings()
    counted = Counted(lambda x, a, b: -x if a is b else x)
    for pair in ((a, b), (a, a), (b, a), (b, b)):
        counted.check(X, *pair)
    assert len(counted.log) == 2


def test_a_function_needs_no_tensor_among_its_arguments():
    w = world()
    fused = fusemm.jit(lambda scale: fusemm.matmul(w.matrix, w.array) * scale)
    for scale in (2.0, 3.0):
        same(fused(scale), w.matrix @ w.array * scale)
        fill(w, None)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="this Python has no lazy imports")
def test_a_lazy_import_is_followed_once_it_is_resolved(monkeypatch):
    monkeypatch.setitem(sys.modules, "gains", gains := types.ModuleType("gains"))
    gains.table, namespace = [2.0], {"__name__": "user"}
    exec("lazy from gains import table\ndef scaled(x): return x * table[0]", namespace)
    counted = Counted(namespace["scaled"])
    assert counted.check(X) <= counted.check(X) == counted.check(X) <= 2
    gains.table[0] = 3.0
    counted.check(X)


@pytest.mark.parametrize("change", ["own", "middle", "bases", "native"])
def test_a_class_s_attribute_is_sought_through_its_bases_at_each_call(change):
    base, other = (type("Base", (float,), {"gain": gain}) for gain in (2.0, 3.0))
    middle = type("Middle", (base,), {})
    kind = type("Kind", (middle,), {})
    number = kind(5.0)
    counted = Counted(lambda x: x * number.gain * number.real)
    assert counted.check(X) == counted.check(X) == 1
    owner, name, value = {
        "own": (kind, "gain", 4.0),
        "middle": (middle, "gain", 4.0),
        "bases": (middle, "__bases__", (other,)),
        "native": (base, "real", 4.0),
    }[change]
    setattr(owner, name, value)
    assert counted.check(X) == counted.check(X) == 2


def test_a_function_among_its_own_globals_is_collected():
    namespace = {"gain": 2.0}
    exec("def scaled(x): return x * gain", namespace)
    namespace["fused"] = fusemm.jit(namespace["scaled"])
    same(namespace["fused"](X), 2 * X)
    alive = weakref.ref(namespace.pop("scaled"))
    del namespace
    gc.collect()
    assert alive() is None


def test_no_object_of_the_caller_s_is_kept_alive():
    fused, weights = fusemm.jit(lambda x, act: act(x)), np.ones(4)
    alive = weakref.ref(weights)
    gc.disable()
    try:
        same(fused(X, functools.partial(lambda w, h: h + w, weights)), X + 1)
        same(fused(X, (lambda w: lambda h: h + w)(weights)), X + 1)
        del weights
        assert alive() is None
    finally:
        gc.enable()


COUNTER, GENERATOR, NUMBERS = (
    itertools.count(),
    np.random.default_rng(),
    (float(n) for n in itertools.count()),
)


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (random.random, "random"),
        (lambda: random.randint(0, 9), "random"),
        (lambda: np.random.rand(), "rand"),
        (lambda: GENERATOR.normal(), "normal"),
        (time.time, "time.time"),
        (lambda: next(COUNTER), "COUNTER"),
        (lambda: next(NUMBERS), "NUMBERS"),
        (lambda: sum(os.urandom(2)), "urandom"),
        (lambda: len(open(__file__).read()), "open"),  # noqa: SIM115
    ],
)
def test_what_cannot_be_followed_is_refused_even_if_the_function_catches_that(draw, name):
    def catching(x):
        try:
            return x * draw()
        except Exception:
            return x

    for fn in (lambda x: x * draw(), catching):
        with pytest.raises(Unsupported, match=f"{name}.*cannot be followed"):
            fusemm.jit(fn)(X)


def test_a_function_that_changes_what_it_reads_runs_at_every_call():
    calls = 0

    def fn(x):
        nonlocal calls
        calls += 1
        return x * calls

    fused = fusemm.jit(fn)
    with pytest.warns(UserWarning, match="traced at every call.*changes something"):
        assert [fused(X)[1] for _ in range(9)] == [*range(1, 10)]
    with pytest.raises(Unsupported, match="must run in Python at every call"):
        fused.prepare(X)
    assert fused.plan(X).launches == 1 and calls == 9


def swap(w):
    w.s, w.other = w.other, w.s
    return w.s.value


def rotate(w):
    w.pool.rotate()
    return w.pool[0].value


def count(w):
    w.counts["calls"] += 1
    return w.counts["calls"]


def take_turns(w):
    w.turns.append(w.turns.pop(0))
    return w.turns[0].value


@pytest.mark.parametrize("step", [swap, rotate, take_turns, count])
def test_a_change_happens_once_for_each_call(step):
    ours, theirs = (world() for _ in range(2))
    for w in (ours, theirs):
        w.other, w.counts = Derived(3.0), collections.Counter(calls=5)
        w.pool, w.turns = collections.deque([w.s, w.other]), [w.s, w.other]
    fused = fusemm.jit(lambda x, s: x * step(ours) * math.sqrt(s))
    assert [fused(X, 1.0)[1] for _ in range(5)] == [step(theirs) for _ in range(5)]


def test_threads_trace_at_once():
    fused = fusemm.jit(lambda x: Settings()(scaled(x)))
    with ThreadPoolExecutor(3) as threads:
        sums = threads.map(lambda size: fused(np.ones(size)).sum(), range(1, 90))
    assert list(sums) == [4 * size for size in range(1, 90)]


def test_a_cache_that_the_function_fills_settles():
    table = {}
    counted = Counted(lambda x: x * table.setdefault("gain", 2.0) * functools.reduce(max, table.values()))
    assert [counted.check(X) for _ in range(4)] == [1, 2, 2, 2]
    settings = Settings()
    same(fusemm.jit(lambda x: x * settings.cached).prepare(X)(), X * 2)


@pytest.mark.parametrize(
    "keep",
    [
        lambda w, h: setattr(w.s, "value", h),
        lambda w, h: w.items.append(h),
        lambda w, h: w.table.update(a=h),
        lambda w, h: vars(w).setdefault("last", [h]),
    ],
)
def test_a_value_that_outlives_its_trace_is_refused_and_nothing_is_changed(keep):
    w = world()
    with pytest.raises(Unsupported, match=r"keeps <traced f64 \[4\]>"):
        fusemm.jit(lambda x: (keep(w, x * 2), x)[1])(X)
    assert (w.s.value, w.items, w.table["a"], hasattr(w, "last")) == (2, [1, 2], 2, False)


def test_a_change_to_an_outside_array_is_refused_and_undone():
    w = world()
    with pytest.raises(Unsupported, match=r"changes w\.array in place"):
        fusemm.jit(lambda x: (w.array.fill(7), x)[1])(X)
    assert w.array.tolist() == [1] * 4


def test_a_prepared_call_reads_captured_arrays_and_notices_other_changes():
    w = world()
    launch = fusemm.jit(lambda x: x * w.array * w.s.value).prepare(X)
    fill(w, None)
    same(launch(), X * 4)
    for change in (set_value, lambda w, patch: vars(w).update(s=Derived(), array=np.ones(4))):
        change(w, None)
        with pytest.raises(InvalidArgument, match="prepare again"):
            launch()


def test_the_caller_s_trace_hook_comes_back():
    def hook(frame, event, arg):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        same(fusemm.jit(scaled)(X), X * 2)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
