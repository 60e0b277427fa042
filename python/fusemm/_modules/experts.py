"""The experts of transformers' models as two grouped products, with plain or Quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypedDict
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


# These are dicts, since PyTorch 2.11 cannot compile a call that takes a named tuple.
class _Projection(TypedDict):
    weight: Any
    bias: Any
    is_transposed: bool


class _Layer(TypedDict):
    """A trace does not follow what this file reads, so all of it is an argument."""

    up: _Projection
    down: _Projection
    gate: Callable[..., Any]
    norm: Callable[..., Any] | None
    is_split: bool  # Over ranks. Any number past the last expert's then stands for one on another rank.


class _Routing(TypedDict):
    """A row is one choice of one token. The rows are sorted by expert."""

    experts: Any  # Of each row.
    order: Any  # Each row's place among the choices.
    inverse: Any  # Each choice's row.
    ends: Any
    numbers: Any  # Of the experts, and one more, which means none.


def register_experts() -> None:
    """Makes "fusemm" a value of transformers' `experts_implementation`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("fusemm", forward)


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """One function if the model's gate and norm are in the language, and else three, with those between."""
    options = getattr(module, "jit_options", {})
    arguments = _layer_of(module), hidden_states, top_k_weights, _routing(top_k_index, module.num_experts)
    if torch.compiler.is_dynamo_compiling():
        fuses = False  # A refusal would break the graph, so _try_tracing asks first, and sets this.
        comptime(_try_tracing)
        return run_formula(_fused, options, None, *arguments) if fuses else _unfused(options, *arguments)
    if module not in _UNFUSED:
        try:
            return run_formula(_fused, options, None, *arguments)
        except Unsupported:
            pass  # If the cause is not the model's code, the parts raise it again.
    result = _unfused(options, *arguments)
    _UNFUSED.add(module)
    return result


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _layer_of(module: Any) -> _Layer:
    def projection(name: str) -> _Projection:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return {"weight": getattr(module, name), "bias": bias, "is_transposed": module.is_transposed}

    up, down = weight_names(module)
    return {
        "up": projection(up),
        "down": projection(down),
        "gate": module._apply_gate if up == "gate_up_proj" else module.act_fn,
        "norm": module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None,
        "is_split": getattr(module, "_is_expert_parallel", True),  # Older versions do not say.
    }


def _routing(choices: Any, count: int) -> _Routing:
    experts, order = choices.flatten().sort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    numbers = torch.arange(count + 1, device=order.device)
    ends = torch.searchsorted(experts, numbers[:-1], right=True)
    return {"experts": experts, "order": order, "inverse": inverse, "ends": ends, "numbers": numbers}


def _try_tracing(context: Any) -> None:
    """Runs while Dynamo compiles `forward`. Either answer gives the right results, so it needs no guard."""
    frame = Frame(context)
    try:
        layer = _layer_of(frame.recipe(frame.local("module"))(frame.values))
        weight = layer["up"]["weight"]
        width = weight.shape[1 if layer["up"]["is_transposed"] else 2]
        x = torch.empty(2, width, dtype=weight.dtype, device=weight.device, requires_grad=True)
        routing = _routing(torch.zeros(2, 1, dtype=torch.int64, device=x.device), weight.shape[0])
        Function(_fused, {}).text(layer, x, x.new_empty(2, 1), routing)
    except Unsupported:
        return
    frame.set_local("fuses", True)


def _fused(layer: _Layer, x: Any, shares: Any, routing: _Routing) -> Any:
    tracer = ACTIVE.get()
    assert tracer is not None
    rows = tracer.inline(layer["gate"], (_first_product(layer["up"], x, shares.shape[-1], routing),), {})
    rows = _product(layer["down"], rows, routing)
    if layer["norm"] is not None:
        rows = tracer.inline(layer["norm"], (rows, _nearest_experts(routing)), {})
    return _combined(rows, shares, routing, layer["is_split"], x.dtype)


def _unfused(options: dict[str, Any], layer: _Layer, x: Any, shares: Any, routing: _Routing) -> Any:
    rows = run_formula(_first_product, options, None, layer["up"], x, shares.shape[-1], routing)
    rows = run_formula(_product, options, None, layer["down"], layer["gate"](rows), routing)
    if layer["norm"] is not None:
        rows = layer["norm"](rows, _nearest_experts(routing))
    return run_formula(_combined, options, None, rows, shares, routing, layer["is_split"], x.dtype)


def _nearest_experts(routing: _Routing) -> Any:
    """The rows of other ranks' experts lie past the last end. They may read any bias, since none counts."""
    return routing["experts"].clamp(max=routing["ends"].shape[0] - 1)


def _first_product(up: _Projection, x: Any, chosen: int, routing: _Routing) -> Any:
    return _product(up, x[routing["order"] // chosen], routing)


def _product(projection: _Projection, rows: Any, routing: _Routing) -> Any:
    """Autocast has no rule for a grouped product, so this is linear's."""
    weight, bias, device = projection["weight"], projection["bias"], rows.device.type
    is_narrowed = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_narrowed else weight.dtype
    right = weight if projection["is_transposed"] else weight.mT
    product = grouped_mm(rows.to(dtype), right.to(dtype), routing["ends"])
    return product if bias is None else product + bias[_nearest_experts(routing)].to(dtype)


def _combined(rows: Any, shares: Any, routing: _Routing, is_split: bool, dtype: Any) -> Any:
    count = routing["ends"].shape[0]
    experts = routing["experts"].clamp(max=count) if is_split else routing["experts"]
    # The lookup refuses a number that is out of range.
    is_here = routing["numbers"].index_select(0, experts) < count
    # In the rows' type, the shares get their gradient without a saved copy of the rows.
    scaled = rows * shares.flatten()[routing["order"], None].to(rows.dtype)
    chosen = scaled.where(is_here[:, None], 0)[routing["inverse"]]
    return chosen.unflatten(0, shares.shape).sum(dim=1).to(dtype)
