"""A module is a function of its current parameters, mode and hooks, with and without torch.compile."""

import copy
import gc
import random
import sys
import types
import weakref

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm import Unsupported
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

GAIN = 1.0
OFFSET = torch.zeros(4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(fn, counter=None, **options):
    options = {"fullgraph": True} | options
    return torch.compile(lambda *args: fn(*args), backend=counter or "aot_eager", **options)


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    return compiled if request.param == "compiled" else lambda fn: fn


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter that can be switched off."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4)
        self.adapters = nn.ModuleDict({"first": nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 4))})
        self.register_buffer("shift", torch.randn(4))
        self.scaling, self.is_disabled = {"first": 2.0}, False

    def forward(self, x):
        h = self.base(x) + self.shift + OFFSET
        for name, adapter in () if self.is_disabled else self.adapters.items():
            h = h + adapter(x) * self.scaling[name]
        return h * (GAIN if self.base.training else -GAIN)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def add_adapter(m, patch):
    m.adapters["second"], m.scaling["second"] = nn.Linear(8, 4), 0.5


CHANGES = {
    "weights": lambda m, patch: nn.init.normal_(m.base.weight),
    "parameter": lambda m, patch: setattr(m.base, "weight", nn.Parameter(torch.randn(4, 8))),
    "no bias": lambda m, patch: setattr(m.base, "bias", None),
    "frozen": lambda m, patch: m.base.requires_grad_(False),
    "buffer": lambda m, patch: setattr(m, "shift", torch.randn(1, 4)),
    "tied": lambda m, patch: setattr(m.adapters["first"][1], "bias", m.base.bias),
    "global tensor": lambda m, patch: patch.setitem(globals(), "OFFSET", torch.ones(4)),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "switch": lambda m, patch: setattr(m, "is_disabled", True),
    "item": lambda m, patch: m.scaling.update(first=0.25),
    "child": add_adapter,
    "layer": lambda m, patch: m.adapters["first"].append(nn.ReLU()),
    "child's mode": lambda m, patch: m.base.eval(),
    "hook": lambda m, patch: m.base.register_forward_hook(lambda module, args, result: result * 3),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda module, args: (args[0].tanh(),)),
    "forward": lambda m, patch: setattr(m.base, "forward", lambda x: x[:, :4]),
    "class": lambda m, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T),
    "parametrization": lambda m, patch: parametrize.register_parametrization(m.base, "weight", Doubled()),
}


def with_gradients(fn, module, x):
    result = fn(x)
    wanted = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return result, torch.autograd.grad(result.square().sum(), wanted, materialize_grads=True)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_module_is_seen(name, wrap, monkeypatch):
    module, x = Adapted(), torch.randn(3, 8)
    fused = fusemm.jit(module)
    call = wrap(fused)
    for _ in range(2):
        torch.testing.assert_close(with_gradients(call, module, x), with_gradients(module, module, x))
        with torch.no_grad():
            torch.testing.assert_close([fused(x), fused(x)], [module(x)] * 2)
        CHANGES[name](module, monkeypatch)


def test_a_hook_for_all_modules_is_seen():
    module, x = nn.Linear(2, 2), torch.ones(2)
    fused = fusemm.jit(module)
    before = fused(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 3):
        torch.testing.assert_close(fused(x), before * 3)
    torch.testing.assert_close(fused(x), before)


def test_a_module_on_a_device(target):
    module = nn.Sequential(
        nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.5, inplace=True), nn.Linear(32, 8), nn.LayerNorm(8)
    )
    module, x = module.eval().to(target.device), torch.randn(5, 16, device=target.device)
    fused = target.jit(module)
    for _ in range(2):
        got, wanted = with_gradients(fused, module, x), with_gradients(module, module, x)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            torch.testing.assert_close(fused(x), wanted[0], rtol=1e-4, atol=1e-4)
        module.load_state_dict({name: torch.randn_like(t) / 4 for name, t in module.state_dict().items()})
    assert "`self.0.weight`" in fused.text(x) and fused.plan(x).launches >= 2
    module[2].train()
    assert not torch.equal(fused(x), fused(x))


class Block(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), scale
        self.log = []

    @fusemm.jit
    def project(self, x):
        self.log.append(None)
        return {"h": F.gelu(self.linear(x)) * self.scale, "name": "block"}

    def forward(self, x):
        return self.project(x)["h"]

    def plain(self, x):
        return F.gelu(self.linear(x)) * self.scale


def test_equal_layers_share_a_trace_and_a_graph():
    blocks, x, counter = (
        [Block() for _ in range(12)],
        torch.randn(3, 4),
        CompileCounterWithBackend("aot_eager"),
    )
    for block in blocks:
        torch.testing.assert_close(block(x), block.plain(x))
    assert sum(len(block.log) for block in blocks) <= 1
    for block in [*blocks, Block(2.0), *blocks]:
        call = torch.compile(block, backend=counter, fullgraph=True)
        torch.testing.assert_close(with_gradients(call, block, x), with_gradients(block.plain, block, x))
    assert counter.frame_count == 2


def test_a_graph_of_any_size_serves_other_layers_and_keeps_none_alive():
    counter = CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda block, x: block(x), backend=counter, fullgraph=True)
    for rows in (3, 5, 9):
        block, x = Block(), torch.randn(rows, 4)
        torch._dynamo.mark_dynamic(x, 0)
        got = with_gradients(lambda x, block=block: call(block, x), block, x)
        torch.testing.assert_close(got, with_gradients(block.plain, block, x))
    assert counter.frame_count == 1
    alive = weakref.ref(block.linear.weight)
    del block, got
    gc.collect()
    assert alive() is None


def test_a_size_that_chooses_what_is_read_is_never_served_by_another_s_graph():
    small, large = torch.ones(1), torch.zeros(1)
    call = compiled(fusemm.jit(lambda x: x + (small if len(x) < 8 else large)), dynamic=True)
    assert [call(torch.zeros(size))[0] for size in (3, 20, 4)] == [1, 0, 1]


def test_a_module_with_a_fused_method_copies():
    block, x = Block(), torch.randn(4)
    block.bound = block.project
    twin = copy.deepcopy(block)
    nn.init.zeros_(block.linear.weight)
    torch.testing.assert_close(twin.bound(x)["h"], twin.plain(x))
    assert twin.project.__name__ == "project" and isinstance(twin.project, fusemm.Function)


def test_closures_are_told_apart_under_compile():
    def times(factor):
        return fusemm.jit(lambda x: x * factor)

    call, apply = compiled(lambda fused, x: fused(x)), fusemm.jit(lambda x, act: act(x))
    assert [call(times(factor), torch.ones(1)) for factor in (1, 2, 3, torch.tensor(4), torch.tensor(5))] == [
        1,
        2,
        3,
        4,
        5,
    ]
    inside = compiled(lambda x, block, k: apply(x, lambda h: block.linear(h) * k))
    for k, block in ((2, Block()), (2, Block()), (3, Block())):
        torch.testing.assert_close(inside(torch.ones(4), block, k), block.linear(torch.ones(4)) * k)


def test_a_change_inside_the_compiled_code_is_seen():
    block, x = Block(), torch.randn(4)
    table = {"gain": 1}
    fused = fusemm.jit(lambda x: x * table["gain"] * GAIN)

    def changing(x):
        global GAIN
        first = block(x)
        block.scale = 3.0
        second = block(x)
        table["gain"] = 2
        third = fused(x)
        GAIN = 5.0
        fourth = fused(x)
        block.scale, table["gain"], GAIN = 1.0, 1, 1.0
        return first, second, third, fourth

    torch.testing.assert_close(compiled(changing, fullgraph=False)(x), changing(x))


def test_what_a_graph_cannot_hold_runs_outside_it():
    calls = [0]

    def counting(x):
        calls[0] += 1
        return x * calls[0]

    call = compiled(fusemm.jit(counting), fullgraph=False)
    assert [call(torch.ones(1)) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(Unsupported, match="random"):
        compiled(fusemm.jit(lambda x: x * random.random()), fullgraph=False)(torch.ones(1))


def test_layers_with_other_quantized_weights_are_told_apart(wrap):
    class Layer(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.weight = fusemm.quantize(torch.full((4, 8), value), "int8", "row")

        @fusemm.jit
        def forward(self, x):
            return F.linear(x, self.weight) + x @ self.weight.mT + self.weight.shape[0]

    call = wrap(lambda layer, x: layer(x))
    for value in (1.0, 2.0):
        torch.testing.assert_close(call(Layer(value), torch.ones(2, 8)), torch.full((2, 4), 16 * value + 4))


@pytest.mark.parametrize("backend", ["aot_eager", "fusemm"])
def test_a_tangent_is_computed_or_refused_under_compile(backend):
    x, product = torch.eye(2), torch.matmul if backend == "fusemm" else fusemm.matmul
    call = torch.compile(lambda x: product(x * 2, x), backend=backend)
    call(x)
    with forward_ad.dual_level():
        if backend == "fusemm":
            assert torch.equal(forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).tangent, 4 * x)
        else:
            with pytest.raises(Unsupported, match="forward-mode"):
                call(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_takes_the_parameters_and_refuses_torch_func(strict):
    block, x = Block(), torch.randn(3, 4)
    with torch.no_grad():
        exported = torch.export.export(block, (x,), strict=strict).module()
    other = Block()
    exported.load_state_dict(other.state_dict())
    torch.testing.assert_close(exported(x), other.plain(x))
    for transform in (
        lambda: torch.func.grad(lambda x: exported(x).sum())(x),
        lambda: torch.func.jvp(exported, (x,), (x,)),
    ):
        with pytest.raises(Unsupported, match=r"torch\.func"):
            transform()


def test_an_exported_graph_of_any_size():
    block, rows = Block(), torch.export.Dim("rows", min=2, max=4096)
    with torch.no_grad():
        exported = torch.export.export(block, (torch.randn(3, 4),), dynamic_shapes=[{0: rows}]).module()
        x = torch.randn(7, 4)
        torch.testing.assert_close(exported(x), block.plain(x))
        block.scale = 2.0
        with pytest.raises(Unsupported, match="export again"):
            exported(torch.randn(9, 4))


def test_a_global_that_compiled_code_sets_in_another_module_is_seen(monkeypatch):
    other = types.ModuleType("other")
    monkeypatch.setitem(sys.modules, "other", other)
    exec("gain = 1\ndef scaled(x): return x * gain\ndef set_gain(new): global gain; gain = new", vars(other))
    fused = fusemm.jit(other.scaled)
    assert compiled(lambda x: other.set_gain(3) or fused(x), fullgraph=False)(torch.ones(1)) == 3
