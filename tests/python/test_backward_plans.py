"""The plans of calls that record gradients."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from fusemm._program import Program


def dense(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def operands(target=None, wanted=(True, True, True)):
    shapes, device = ((64, 32), (48, 32), (48,)), target.device if target else "cpu"
    return [torch.randn(s, device=device, requires_grad=on) for s, on in zip(shapes, wanted, strict=True)]


def test_the_plans_are_those_that_autograd_runs(target, monkeypatch):
    layer, args, ran = target.jit(dense), operands(target), []
    plan = layer.plan(*args)
    planned = [str(plan).split("saves")[0], str(plan.backward)]

    def run(program, operands, given=(), run=Program.run):
        call, compiled = program.bind(operands, runs=False)
        ran.append(str(call.plan(compiled.specialization, compiled.labels, ())))
        return run(program, operands, given)

    monkeypatch.setattr(Program, "run", run)
    y = layer(*args)
    torch.autograd.grad(y, args, torch.ones_like(y))
    assert ran == planned


def test_a_plan_lists_what_is_saved():
    plan = fusemm.jit(dense).plan(*operands())
    assert isinstance(plan, fusemm.Plan)
    assert plan.saved == {
        "x": ("f32", (64, 32)),
        "w": ("f32", (48, 32)),
        "bias": ("f32", (48,)),
        "result 1": ("f32", (64, 48)),
    }
    assert "writes result 0 (f32), result 1 (f32)" in str(plan)
    assert "saves result 1 (f32 [64, 48]), as arg3 of the backward pass" in str(plan)
    assert plan.backward.backward is None


def test_only_wanted_gradients_are_planned():
    layer = fusemm.jit(dense)
    assert str(layer.plan(*operands()).backward).count("product") == 2
    assert str(layer.plan(*operands(wanted=(False, True, False))).backward).count("product") == 1


def test_without_gradients_there_is_no_backward_pass():
    layer = fusemm.jit(dense)
    plain = layer.plan(*operands(wanted=(False,) * 3))
    with torch.no_grad():
        unrecorded = layer.plan(*operands())
    assert str(plain) == str(unrecorded) and "result 1" not in str(plain)
    assert (plain.backward, plain.saved, unrecorded.backward) == (None, {}, None)
    assert fusemm.jit(lambda *args: dense(*args).argmax(-1)).plan(*operands()).backward is None


def test_planning_needs_neither_a_gpu_nor_the_memory():
    """The result, its gradient and the saved product would take 2 TiB each."""
    x, w = (torch.empty(1 << 20, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    plan = fusemm.jit(lambda x, w: F.gelu(x @ w.mT), platform="h100").plan(x, w)
    assert plan.saved["result 1"] == ("bf16", (1 << 20, 1 << 20))
    assert "__global__" in plan.backward.source and plan.backward.launches >= 2


def test_modules_floats_and_quantized_weights():
    x, w, _ = operands()
    assert "product 48 x 32 x 64" in str(fusemm.jit(torch.nn.Linear(32, 48)).plan(x.detach()).backward)
    plan = fusemm.jit(lambda x, w, scale: scale * (x @ w.mT)).plan(
        x, fusemm.quantize(w.detach(), "int8", "row"), 0.5
    )
    assert plan.saved == {"w": ("f32", (48, 32)), "scale": None}
    assert "product 64 x 32 x 48" in str(plan.backward)


def test_an_update_is_planned_and_not_made():
    x, w, _ = operands()
    total = torch.zeros(64, 48)
    plan = fusemm.jit(lambda total, x, w: total.add_(x @ w.mT)).plan(total, x, w)
    assert str(plan.backward).count("product") == 2 and not total.any()


def test_a_config_that_suits_only_the_forward_pass():
    x, w, bias = operands()
    plan = fusemm.jit(dense, config=fusemm.Config(split_k=20)).plan(x[:4], w, bias)
    assert plan.config.split_k == 20
    with pytest.raises(fusemm.Unsupported, match="split_k=20 is more than K"):
        _ = plan.backward
