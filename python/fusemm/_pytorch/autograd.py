"""A program as a node of PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._native import Unsupported
from .._program import Program, Types
from .detection import needs_dispatch
from .operands import Run
from .passes import Passes, passes_for, passes_of


def call(program: Program, values: Sequence[Any], run: Run, types: Types = ()) -> tuple[Any, ...]:
    """`run` runs each pass. A caller that knows the operands' types saves the time of finding them."""
    wanted = tuple([getattr(value, "requires_grad", False) for value in values])
    passes = passes_of(program, types, wanted) if types else passes_for(program, values, wanted)
    return tuple(_Node.apply(run, passes, *values)[: passes.results])


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """The saved values are outputs like the results, so that a second derivative sees them."""

    @staticmethod
    def forward(context: Any, run: Run, passes: Passes, *values: Any) -> Any:
        outputs = run(passes.forward, values)
        kept = [values[position] for position in passes.kept_arguments]
        kept += [outputs[index] for index in passes.kept_outputs]
        context.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in kept))
        context.others = [None if isinstance(value, torch.Tensor) else value for value in kept]
        context.run, context.passes, context.sizes = run, passes, passes.sizes(values)
        # A hook may keep a saved value for someone else.
        context.owns_saved = torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        context.has_spent = False
        context.placements = [getattr(value, "placements", None) for value in values]
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(output for output, found in zip(outputs, passes.dependencies, strict=True) if not found)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        passes: Passes = context.passes
        seeded = tuple(gradient is not None for gradient in gradients)
        results: list[Any] = [None] * len(passes.wanted)
        if reached := passes.reached(seeded):
            saved = context.saved_tensors
            if context.has_spent:
                raise RuntimeError("a backward pass that failed has overwritten the saved values: call again")
            kept = zip(saved, context.others, strict=True)
            operands = (
                *context.sizes,
                *(other if tensor is None else tensor for tensor, other in kept),
                *(_in_memory(gradient) for gradient in gradients if gradient is not None),
            )
            # After one pass with retain_graph or create_graph, another may read the saved values.
            context.owns_saved &= not (
                torch._C._autograd._get_current_graph_task_keep_graph() or torch.is_grad_enabled()
            )
            may_spend = context.owns_saved and not context.sizes and not needs_dispatch(operands)
            if may_spend and passes.spendable:
                context.has_spent = not any(_is_shared(saved[place]) for place in passes.spendable)
            found = context.run(passes.backward(seeded, context.has_spent), operands)
            for position, gradient in zip(reached, found, strict=True):
                # A saved value that was overwritten still names this node as its origin.
                own = gradient.detach() if context.has_spent and gradient.requires_grad else gradient
                results[position] = _placed(own, context.placements[position])
        return None, None, *results

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        raise Unsupported("an argument carries a forward-mode gradient, which fusemm does not compute")


def _is_shared(saved: Any) -> bool:
    """Three references to its storage always exist: the graph's, the unpacked tensor's and `storage`."""
    storage = saved.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 3)


def _in_memory(gradient: Any) -> Any:
    """PyTorch hands on gradients that are sparse, lazily zero or lazily negated."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def _placed(gradient: Any, placements: Any) -> Any:
    """A DTensor's gradient is split as the DTensor is."""
    if placements is None or any(placement.is_partial() for placement in placements):
        return gradient
    return gradient.redistribute(placements=placements)
