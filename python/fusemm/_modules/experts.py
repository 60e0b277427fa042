"""The experts of transformers' models as two grouped products, with plain or Quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch._dynamo.comptime import comptime

from .._blas import run_formula
from .._function import Function
from .._language import grouped_mm
from .._native import Unsupported
from .._pytorch.capture.frame import Frame
from .._tracing.tracer import ACTIVE

# The layers whose gate or norm has been refused, so that they are not traced in vain at every call.
_UNFUSED: WeakSet[Any] = WeakSet()


class _Call(NamedTuple):
    """A trace does not follow what this file reads, so all of it is an argument.

    The fields are passed one by one, since a warm call with nested arguments takes more host time.
    """

    x: Any
    shares: Any
    # A row is one choice of one token, and the rows are sorted by expert.
    experts: Any  # Of each row.
    order: Any  # Each row's place among the choices.
    inverse: Any  # Each choice's row.
    ends: Any
    numbers: Any  # Of the experts, and one more, which means none.
    up: Any
    up_bias: Any
    down: Any
    down_bias: Any
    is_transposed: bool
    is_split: bool  # Over ranks. Any number past the last expert's then stands for one on another rank.


def register_experts() -> None:
    """Makes "fusemm" a value of transformers' `experts_implementation`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("fusemm", forward)


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """One function if the model's gate and norm are in the language, and else three, with those between."""
    options, own = getattr(module, "jit_options", {}), _gate_and_norm(module)
    call = _call_of(module, hidden_states, top_k_index, top_k_weights)
    if torch.compiler.is_dynamo_compiling():
        fuses = False  # A refusal would break the graph, so _try_tracing asks first, and sets this.
        comptime(_try_tracing)
        return run_formula(_fused, options, None, *own, *call) if fuses else _unfused(options, *own, call)
    if module not in _UNFUSED:
        try:
            return run_formula(_fused, options, None, *own, *call)
        except Unsupported:
            pass  # If the cause is not the model's code, the parts raise it again.
    result = _unfused(options, *own, call)
    _UNFUSED.add(module)
    return result


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _gate_and_norm(module: Any) -> tuple[Any, Any]:
    gate = module._apply_gate if getattr(module, "has_gate", True) else module.act_fn
    return gate, module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None


def _call_of(module: Any, x: Any, choices: Any, shares: Any) -> _Call:
    experts, order = choices.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    numbers = torch.arange(module.num_experts + 1, device=order.device)
    ends = torch.searchsorted(experts, numbers[:-1], right=True)
    up, down = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in weight_names(module)
    )
    is_split = getattr(module, "_is_expert_parallel", True)  # Older versions of transformers do not say.
    return _Call(
        x, shares, experts, order, inverse, ends, numbers, *up, *down, module.is_transposed, is_split
    )


def _try_tracing(context: Any) -> None:
    """Runs while Dynamo compiles `forward`. Either answer gives the right results, so it needs no guard."""
    frame = Frame(context)
    try:
        module = frame.recipe(frame.local("module"))(frame.values)
        weight = getattr(module, weight_names(module)[0])
        width = weight.shape[1 if module.is_transposed else 2]
        x = torch.empty(2, width, dtype=weight.dtype, device=weight.device, requires_grad=True)
        call = _call_of(module, x, x.new_zeros(2, 1, dtype=torch.int64), x.new_empty(2, 1))
        Function(_fused, {}).text(*_gate_and_norm(module), *call)
    except Unsupported:
        return
    frame.set_local("fuses", True)


def _fused(gate: Callable[..., Any], norm: Callable[..., Any] | None, *fields: Any) -> Any:
    call, tracer = _Call(*fields), ACTIVE.get()
    assert tracer is not None
    rows = _down(tracer.inline(gate, (_up(*call),), {}), *call)
    if norm is not None:
        rows = tracer.inline(norm, (rows, _nearest_experts(call)), {})
    return _combined(rows, *call)


def _unfused(
    options: dict[str, Any], gate: Callable[..., Any], norm: Callable[..., Any] | None, call: _Call
) -> Any:
    rows = run_formula(_down, options, None, gate(run_formula(_up, options, None, *call)), *call)
    if norm is not None:
        rows = norm(rows, _nearest_experts(call))
    return run_formula(_combined, options, None, rows, *call)


def _nearest_experts(call: _Call) -> Any:
    """The rows of other ranks' experts lie past the last end. They may read any bias, since none counts."""
    return call.experts.clamp(max=call.ends.shape[0] - 1)


def _up(*fields: Any) -> Any:
    call = _Call(*fields)
    return _product(call.x[call.order // call.shares.shape[-1]], call.up, call.up_bias, call)


def _down(rows: Any, *fields: Any) -> Any:
    call = _Call(*fields)
    return _product(rows, call.down, call.down_bias, call)


def _product(rows: Any, weight: Any, bias: Any, call: _Call) -> Any:
    """Autocast has no rule for a grouped product, so this is linear's."""
    device = rows.device.type
    is_narrowed = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_narrowed else weight.dtype
    product = grouped_mm(rows.to(dtype), (weight if call.is_transposed else weight.mT).to(dtype), call.ends)
    return product if bias is None else product + bias[_nearest_experts(call)].to(dtype)


def _combined(rows: Any, *fields: Any) -> Any:
    call = _Call(*fields)
    count = call.ends.shape[0]
    experts = call.experts.clamp(max=count) if call.is_split else call.experts
    is_here = call.numbers.index_select(0, experts) < count  # The lookup refuses a number out of range.
    # In the rows' type, the shares get their gradient without a saved copy of the rows.
    scaled = rows * call.shares.flatten()[call.order, None].to(rows.dtype)
    chosen = scaled.where(is_here[:, None], 0)[call.inverse]
    return chosen.unflatten(0, call.shares.shape).sum(dim=1).to(call.x.dtype)
