"""A function that asks about its arguments gets the truth, or the call is refused."""

import contextlib
import functools
import json
import math
import numbers
import operator
from collections.abc import Iterable

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusemm import Unsupported
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

TENSOR, ARRAY = torch.ones(2), np.ones(2)


def answers(question, x, *subjects):
    """Holds the fused function's answer for each subject, twice, against the plain one's."""
    fused = fusemm.jit(lambda x, subject: (x + 1, question(subject)))
    for subject in subjects * 2:
        got, wanted = fused(x, subject)[1], question(subject)
        assert (got, type(got)) == (wanted, type(wanted))


FLOAT_QUESTIONS = {
    "isinstance": lambda s: (isinstance(s, float), isinstance(s, numbers.Real), isinstance(s, torch.Tensor)),
    "type": lambda s: (type(s) is float, type(s * 2).__name__),
    "isscalar": lambda s: (np.isscalar(s), torch.is_tensor(s)),
    "set": lambda s: s in {1.0, 2.0},
    "tuple": lambda s: s in (1.0, 2.0),
    "dict": lambda s: {1.0: "one"}.get(s),
    "branch": lambda s: "large" if s > 1.5 else "small",
    "comparison": lambda s: (s == 1, (s > 1) is True),
    "math": lambda s: (math.sqrt(s), int(s), round(s), s // 2, max(s, 1.5)),
    "text": lambda s: (str(s), f"{s:.1f}", json.dumps(s)),
    "attributes": lambda s: (s.is_integer(), hasattr(s, "shape")),
    "abstract": lambda s: (isinstance(s, Iterable), torch.overrides.is_tensor_like(s)),
    "bools": lambda s: ((s > 0) + (s > 2), -(s > 2)),
    "itself": lambda s: s,
}


@pytest.mark.parametrize("x", [TENSOR, ARRAY], ids=["PyTorch", "NumPy"])
@pytest.mark.parametrize("name", FLOAT_QUESTIONS)
def test_a_float(name, x):
    answers(FLOAT_QUESTIONS[name], x, 1.0, 2.5)


def test_only_a_float_whose_value_is_asked_for_is_traced_for_each_value():
    log = []
    fused = fusemm.jit(lambda x, s, t: log.append(None) or x * s * math.sqrt(t) * isinstance(s, float))
    for s in (1.0, 2.0, 3.0):
        assert fused(TENSOR, s, 4.0).tolist() == [2 * s] * 2
    assert len(log) == 1
    assert fused(TENSOR, 1.0, 9.0).tolist() == [3] * 2


class Tagged(torch.Tensor):
    def doubled(self):
        return self * 2


def flag_of(tensor):
    return getattr(tensor, "flag", None)


def flagged():
    tensor = torch.ones(2)
    tensor.flag = "set"
    return tensor


QUANTIZED = fusemm.quantize(torch.ones(2, 2), "int8", "row")
TENSOR_QUESTIONS = {
    "isinstance": lambda t: [
        isinstance(t, kind) for kind in (torch.Tensor, nn.Parameter, Tagged, fusemm.Quantized)
    ],
    "is_tensor": lambda t: torch.is_tensor(t),
    "type": lambda t: type(t).__name__,
    "own attribute": lambda t: (getattr(t, "flag", None), hasattr(t, "doubled"), getattr(t, "block", None)),
    "identity": lambda t: (t is TENSOR, operator.is_(t, TENSOR)),
    "hash": lambda t: torch.is_tensor(t) and t in {TENSOR},
    "typed class": lambda t: (isinstance(t, torch.FloatTensor), isinstance(t, nn.Buffer)),
    "conversion": lambda t: torch.is_tensor(t) and (t.float() is t, flag_of(t.to(t.dtype))),
    "metadata": lambda t: (tuple(t.shape), t.ndim, t.dtype, str(t.device)),
}


@pytest.mark.parametrize("name", TENSOR_QUESTIONS)
def test_a_tensor(name):
    subjects = TENSOR, torch.ones(2), nn.Parameter(TENSOR), TENSOR.as_subclass(Tagged), flagged(), QUANTIZED
    answers(TENSOR_QUESTIONS[name], TENSOR, *subjects)


def test_a_subclass_keeps_its_methods():
    assert fusemm.jit(lambda t: t.doubled() + 1)(TENSOR.as_subclass(Tagged)).tolist() == [3, 3]


def test_one_tensor_for_two_arguments():
    fused = fusemm.jit(lambda q, k: q * 2 if q is k else q + k)
    for k in (torch.zeros(2), TENSOR, torch.zeros(2)):
        assert torch.equal(fused(TENSOR, k), TENSOR + k)


def test_the_need_for_gradients_and_the_modes():
    def question(t):
        h = t * 2
        flags = t.requires_grad, h.requires_grad, (h > 0).requires_grad, h.detach().requires_grad
        return (
            *flags,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    fused = fusemm.jit(lambda t: (t + 1, question(t)))
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")) * 2:
        for tensor in (TENSOR, torch.ones(2, requires_grad=True)):
            with mode():
                assert fused(tensor)[1] == question(tensor)


def test_one_of_pytorch_s_settings():
    fused = fusemm.jit(lambda t: t * (2 if torch.are_deterministic_algorithms_enabled() else 3))
    try:
        for is_on in (False, True, False):
            torch.use_deterministic_algorithms(is_on)
            assert fused(TENSOR)[0] == (2 if is_on else 3)
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_array():
    def question(a):
        return [(isinstance(x, np.ndarray), np.isscalar(x), hasattr(x, "to")) for x in (a, a * 2, a.sum())]

    answers(question, ARRAY, ARRAY, np.array(1.0), np.float32(1), np.float64(1))


@pytest.mark.parametrize("question", [lambda a: type(a) is np.ndarray, lambda a: a is ARRAY, id])
def test_what_an_array_s_stand_in_cannot_answer_is_refused(question):
    with pytest.raises(Unsupported, match="cannot be traced for"):
        fusemm.jit(lambda a: -a if (lambda: question(a))() else a)(ARRAY)


def test_the_identity_of_a_container_is_refused():
    default = [1]
    with pytest.raises(Unsupported, match="for a list"):
        fusemm.jit(lambda x, items: -x if items is default else x)(ARRAY, default)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) * 2 if func is F.gelu else result


class Units(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is F.gelu else result


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_subclass_with_operations_of_its_own_is_refused():
    doubling = TENSOR.as_subclass(Doubling)
    for fn, x in ((F.gelu, doubling), (lambda x: x + F.gelu(doubling), TENSOR)):
        with pytest.raises(Unsupported, match="Doubling, whose __torch_function__"):
            fusemm.jit(fn)(x)
    with pytest.raises(Unsupported, match="its own __array_ufunc__"):
        fusemm.jit(np.exp)(ARRAY.view(Units))


def test_a_mode_is_followed_inside_and_refused_outside():
    def inside(mode, x):
        with mode():
            return F.gelu(x)

    torch.testing.assert_close(fusemm.jit(inside)(DoublingMode, TENSOR), 2 * F.gelu(TENSOR))
    with pytest.raises(Unsupported, match="TorchDispatchMode"):
        fusemm.jit(inside)(Watching, TENSOR)
    fused = fusemm.jit(F.gelu)
    fused(TENSOR)
    with pytest.raises(Unsupported, match="DoublingMode"), DoublingMode():
        fused(TENSOR)


@torch.library.custom_op("elsewhere::gelu", mutates_args=())
def custom_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * 5


def relu(x):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(relu, (x,), x)
    return x * 5


@pytest.mark.parametrize(
    "fn", [torch.ops.elsewhere.gelu, torch.ops.elsewhere.gelu.default, custom_gelu, relu]
)
def test_another_s_operation_with_one_of_our_names_is_refused(fn):
    with pytest.raises(
        Unsupported, match=r"(elsewhere.gelu|test_stand_ins.relu).* is not part of the language"
    ):
        fusemm.jit(lambda x: fn(x))(TENSOR)


def test_an_operation_that_has_been_replaced(monkeypatch):
    fused = fusemm.jit(lambda x: F.gelu(x).relu())
    fused(TENSOR)
    monkeypatch.setattr(F, "gelu", lambda x: x * 5)
    assert fused(TENSOR).tolist() == [5, 5]
    monkeypatch.setattr(torch.Tensor, "relu", lambda x: -x)
    assert fused(TENSOR).tolist() == [-5, -5]


def test_a_stored_autocast_is_followed():
    class Layer:
        def __init__(self, **options):
            self.precision = torch.autocast("cpu", **options)

        @fusemm.jit
        def product(self, x):
            with self.precision:
                return x @ x

    layers = [Layer(dtype=torch.bfloat16), Layer(enabled=False), Layer(dtype=torch.half)] * 9
    assert [layer.product(TENSOR).dtype for layer in layers] == [torch.bfloat16, torch.float, torch.half] * 9


def profiled(fn):
    def run(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.profiler.record_function("part"))
            return fn(x)

    return run


@pytest.mark.parametrize(
    "wrap",
    [
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.compiler.disable,
        functools.partial(torch.compile, backend="eager"),
        profiled,
    ],
    ids=["autocast", "no_grad", "disable", "compile", "profiler"],
)
def test_a_helper_under_one_of_pytorch_s_decorators(wrap):
    log, settings = [], {}
    helper = wrap(lambda x: log.append(None) or x * settings["gain"])
    fused = fusemm.jit(lambda x: helper(x) + 1)
    for settings["gain"] in (2, 2, 2, 3, 3):
        assert fused(TENSOR)[0] == settings["gain"] + 1
    assert len(log) == 2


def test_a_mode_that_the_function_leaves_on_is_set_by_every_call():
    fused = fusemm.jit(lambda x: torch.set_grad_enabled(False) and x + 1)
    for _ in range(3):
        with torch.enable_grad():
            fused(TENSOR)
            assert not torch.is_grad_enabled()


def test_an_attribute_of_a_result_is_refused():
    with pytest.raises(Unsupported, match="attribute tag"):
        fusemm.jit(lambda x: (h := x + 1, setattr(h, "tag", 1))[0])(TENSOR)
