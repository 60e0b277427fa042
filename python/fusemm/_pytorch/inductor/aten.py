"""How the language spells the nodes of Inductor's graphs, which are functional and taken apart."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ..._native import Unsupported
from .nodes import example, name_of, operator_of
from .spelling import (
    COMPARISONS,
    Expression,
    Speller,
    Spelling,
    call,
    checked,
    compared,
    converted,
    subscript,
)

aten, prims = torch.ops.aten, torch.ops.prims


def _operators(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


# Whatever the overload, the language takes the arguments of these as they are.
_OUR_PRODUCTS = _operators("mm bmm addmm baddbmm _grouped_mm")
VIEWS = _operators("reshape view permute squeeze unsqueeze slice select expand alias split split_with_sizes")
_REDUCTIONS = _operators("sum mean amax amin var_mean")
_POINTWISE = _operators(
    """add sub mul div pow neg abs sqrt rsqrt reciprocal floor ceil trunc round maximum minimum clamp_min
    clamp_max exp exp2 expm1 log log2 log10 log1p sin cos tanh erf erfc sigmoid relu where lt le gt ge eq ne
    isnan isinf logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not clone cat"""
)
PRODUCTS = _OUR_PRODUCTS | _operators("mv addmv dot _int_mm _scaled_mm _scaled_grouped_mm")
_ROOT_OF_A_HALF = 0.5**0.5


def is_view(node: Node) -> bool:
    return operator_of(node) in VIEWS and node.target is not aten.view.dtype


class AtenSpeller(Speller):
    is_before_autograd = False

    def spell(self, node: Node) -> Spelling:
        if any(name_of(source).startswith("inductor_rand") for source in node.all_input_nodes):
            raise Unsupported("Inductor would have to store its random numbers")
        return checked(node, _recomposed(node) or _plain(node), is_view(node), self.sizes)

    def is_fence(self, node: Node) -> bool:
        return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))

    def memory_of(self, node: Node) -> set[int]:
        return set()


def _plain(node: Node) -> Expression:
    operator, name, args, result = operator_of(node), name_of(node), list(node.args), example(node)
    keywords = {key: value for key, value in node.kwargs.items() if key not in ("memory_format", "implicit")}
    if operator in (aten.full, aten.scalar_tensor):
        return call("full", result.shape, args[-1], result.dtype)
    if operator is prims.convert_element_type:
        return converted(args[0], example(args[0]).dtype, args[1])
    if operator is aten.index and len(args[1]) == 1:
        return subscript(args[0], args[1][0])
    if not (is_view(node) or operator in _OUR_PRODUCTS | _REDUCTIONS | _POINTWISE):
        raise Unsupported("it is not in the language")
    if name in COMPARISONS:
        return compared(name, *args)
    if name == "alias" or (name == "squeeze" and args[1:] == [[]]):
        return call("clone", args[0])
    if name == "slice" and len(args) == 1:
        args.append(0)
    elif operator in _REDUCTIONS and args[1:2] == [[]]:
        args[1] = None
    return call(name, *args, **keywords)


def _recomposed(node: Node) -> Expression | None:
    """Inductor takes GELU and SiLU apart. These forms are quicker, and do not cancel in the left tail."""

    def operand(value: Any, operator: Any, *others: Any) -> Any:
        fits = operator_of(value) is operator and not value.kwargs and value.args[1:] == others
        # No cut falls between neighbours.
        return value.args[0] if fits and (value is node or list(value.users) == [value.next]) else None

    if (argument := operand(operand(node, aten.add, 1), aten.erf)) is not None:
        if (scaled := operand(argument, aten.mul, _ROOT_OF_A_HALF)) is not None:
            return call("erfc", call("mul", scaled, -_ROOT_OF_A_HALF))
        return call("erfc", call("neg", argument))
    if (argument := operand(operand(node, aten.add, 1), aten.tanh)) is not None:
        return call("mul", 2, call("sigmoid", call("mul", 2, argument)))
    if operator_of(node) is aten.div and not node.kwargs:
        argument = operand(operand(operand(node.args[1], aten.add, 1), aten.exp), aten.neg)
        if argument is node.args[0]:
            return call("silu", argument)
    return None
