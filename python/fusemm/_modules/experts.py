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


class _Inputs(NamedTuple):
    """All that a layer's function reads is an argument, since traces do not follow fusemm's own code.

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
    inputs = _inputs_of(module, hidden_states, top_k_index, top_k_weights)
    if torch.compiler.is_dynamo_compiling():
        fuses = False  # A refusal would break the graph, so _try_tracing asks first, and sets this.
        comptime(_try_tracing)
        return run_formula(_fused, options, None, *own, *inputs) if fuses else _unfused(options, *own, inputs)
    if module not in _UNFUSED:
        try:
            return run_formula(_fused, options, None, *own, *inputs)
        except Unsupported:
            pass  # If the cause is not the model's code, the parts raise it again.
    result = _unfused(options, *own, inputs)
    _UNFUSED.add(module)
    return result


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _gate_and_norm(module: Any) -> tuple[Any, Any]:
    gate = module._apply_gate if getattr(module, "has_gate", True) else module.act_fn
    return gate, module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None


def _inputs_of(module: Any, x: Any, choices: Any, shares: Any) -> _Inputs:
    experts, order = choices.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    numbers = torch.arange(module.num_experts + 1, device=order.device)
    ends = torch.searchsorted(experts, numbers[:-1], right=True)
    up, down = (
        (getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None)
        for name in weight_names(module)
    )
    is_split = getattr(module, "_is_expert_parallel", True)  # Older versions of transformers do not say.
    return _Inputs(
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
        inputs = _inputs_of(module, x, x.new_zeros(2, 1, dtype=torch.int64), x.new_empty(2, 1))
        Function(_fused, {}).text(*_gate_and_norm(module), *inputs)
    except Unsupported:
        return
    frame.set_local("fuses", True)


def _fused(gate: Callable[..., Any], norm: Callable[..., Any] | None, *fields: Any) -> Any:
    inputs, tracer = _Inputs(*fields), ACTIVE.get()
    assert tracer is not None
    rows = _down(tracer.inline(gate, (_up(*inputs),), {}), *inputs)
    if norm is not None:
        rows = tracer.inline(norm, (rows, _nearest_experts(inputs)), {})
    return _combined(rows, *inputs)


def _unfused(
    options: dict[str, Any], gate: Callable[..., Any], norm: Callable[..., Any] | None, inputs: _Inputs
) -> Any:
    rows = run_formula(_down, options, None, gate(run_formula(_up, options, None, *inputs)), *inputs)
    if norm is not None:
        rows = norm(rows, _nearest_experts(inputs))
    return run_formula(_combined, options, None, rows, *inputs)


def _nearest_experts(inputs: _Inputs) -> Any:
    """The rows of other ranks' experts lie past the last end. They may read any bias, since none counts."""
    return inputs.experts.clamp(max=inputs.ends.shape[0] - 1)


def _up(*fields: Any) -> Any:
    inputs = _Inputs(*fields)
    return _product(inputs.x[inputs.order // inputs.shares.shape[-1]], inputs.up, inputs.up_bias, inputs)


def _down(rows: Any, *fields: Any) -> Any:
    inputs = _Inputs(*fields)
    return _product(rows, inputs.down, inputs.down_bias, inputs)


def _product(rows: Any, weight: Any, bias: Any, inputs: _Inputs) -> Any:
    """Autocast has no rule for a grouped product, so this is linear's."""
    device = rows.device.type
    is_narrowed = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_narrowed else weight.dtype
    product = grouped_mm(
        rows.to(dtype), (weight if inputs.is_transposed else weight.mT).to(dtype), inputs.ends
    )
    return product if bias is None else product + bias[_nearest_experts(inputs)].to(dtype)


def _combined(rows: Any, *fields: Any) -> Any:
    inputs = _Inputs(*fields)
    count = inputs.ends.shape[0]
    experts = inputs.experts.clamp(max=count) if inputs.is_split else inputs.experts
    is_here = inputs.numbers.index_select(0, experts) < count  # The lookup refuses a number out of range.
    # In the rows' type, the shares get their gradient without a saved copy of the rows.
    scaled = rows * inputs.shares.flatten()[inputs.order, None].to(rows.dtype)
    chosen = scaled.where(is_here[:, None], 0)[inputs.inverse]
    return chosen.unflatten(0, inputs.shares.shape).sum(dim=1).to(inputs.x.dtype)
