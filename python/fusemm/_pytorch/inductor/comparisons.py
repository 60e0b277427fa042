"""Makes both sides of a comparison alike in Inductor's graphs, whichever kernels compute them."""

from __future__ import annotations

from math import inf
from operator import getitem

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..operator import RUN
from . import aten
from .nodes import HALVES, add_call, example, is_tensor, operator_of
from .spelling import COMPARISONS

# The result of each is among the elements of its first operand.
_SELECTIONS = {
    getattr(aten.aten, name)
    for name in "amax amin aminmax max min median nanmedian kthvalue mode topk sort cummax cummin".split()  # noqa: SIM905
}
_TESTS = {getattr(aten.aten, name) for name in (*COMPARISONS, "isinf")}
_COPIES = {aten.aten.clone, aten.prims.convert_element_type}


def drop_widenings(graph: Graph) -> None:
    """PyTorch's decompositions test a 16-bit value for infinity in f32, where ours would still be finite."""
    for node in filter(_is_test, list(graph.nodes)):
        sources = {operand: _narrow_source(operand) for operand in node.all_input_nodes}
        types = {getattr(example(source), "dtype", None) for source in sources.values()}
        numbers = [arg for arg in node.args if not isinstance(arg, Node)]
        if len(types) > 1 or not all(number in (inf, -inf) for number in numbers):
            continue
        for operand, source in sources.items():
            node.replace_input_with(operand, source)
            if not operand.users:
                graph.erase_node(operand)


def round_operands(graph: Graph) -> None:
    """Inductor holds 16-bit values unrounded too, and would compare them so with what our kernels stored."""
    for node in filter(_is_test, list(graph.nodes)):
        for operand in filter(_has_16_bits, node.all_input_nodes):
            node.meta["low_precision_pointwise_barrier"] = True
            is_in_memory = _origin(operand).op == "placeholder" or _origin(operand).target is RUN
            if example(operand).is_cpu and not is_in_memory:
                node.replace_input_with(operand, _through_its_bits(operand))


def _through_its_bits(value: Node) -> Node:
    """PyTorch 2.11's CPU kernels skip the barrier's two conversions, but cannot skip these."""
    for dtype in (torch.int16, example(value).dtype):
        with value.graph.inserting_after(value), example(value).fake_mode:
            value = add_call(value.graph, aten.aten.view.dtype, value, dtype)
    return value


def save_searched_values(joint: Graph) -> None:
    """A backward pass must not look for a maximum among values that it computes again: our GELU and
    Inductor's differ in the last bit, so it would find none."""
    for node in joint.nodes:
        if not _is_test(node) or len(node.all_input_nodes) < 2:
            continue
        for selection in map(_origin, node.all_input_nodes):
            if operator_of(selection) in _SELECTIONS and not _is_checkpointed(selection):
                _base_of(selection.args[0]).meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_test(node: Node) -> bool:
    return operator_of(node) in _TESTS


def _has_16_bits(node: Node) -> bool:
    return is_tensor(node) and example(node).dtype in HALVES


def _narrow_source(node: Node) -> Node:
    is_conversion = operator_of(node) is aten.prims.convert_element_type
    is_wide = is_conversion and example(node).dtype in (torch.float32, torch.float64)
    return node.args[0] if is_wide and _has_16_bits(node.args[0]) else node


def _base_of(node: Node) -> Node:
    while aten.is_view(node):
        node = node.args[0]
    return node


def _origin(node: Node) -> Node:
    while aten.is_view(node) or node.target is getitem or operator_of(node) in _COPIES:
        node = node.args[0]
    return node


def _is_checkpointed(node: Node) -> bool:
    """If so, the backward pass computes the maximum again too, and so finds it."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
