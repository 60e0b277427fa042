"""The nodes of Inductor's graphs, and how the language spells them."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import lowering
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..._kinds import name_of_dtype
from ..._libraries import LONG_NAMES
from ..operands import hint_of

aten, prims = torch.ops.aten, torch.ops.prims

REALS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TYPES = {getattr(torch, name) for name in LONG_NAMES.values()}

# Keyed by operator, whatever the overload. The language takes their arguments as they are.
PRODUCTS = {getattr(aten, name): name for name in ("mm", "bmm", "addmm", "baddbmm")}
OTHER_PRODUCTS = {aten._int_mm, aten._scaled_mm}
_VIEWS = {
    getattr(aten, name): name
    for name in ("reshape", "view", "permute", "squeeze", "unsqueeze", "slice", "select")
} | {aten.expand: "expand", aten.alias: "clone"}
_REDUCTIONS = {getattr(aten, name): name for name in ("sum", "mean", "amax", "amin")}
_POINTWISE = {
    getattr(aten, name): name
    for name in """add sub mul div pow neg abs sqrt rsqrt reciprocal floor ceil trunc round maximum minimum
    clamp_min clamp_max exp exp2 expm1 log log2 log10 log1p sin cos tanh erf erfc sigmoid relu where
    lt le gt ge eq ne isnan isinf logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not
    clone""".split()  # noqa: SIM905
} | {prims.convert_element_type: "promote"}
COMPARISONS = {aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne}
_CONSTANTS = {aten.full, aten.scalar_tensor}
_ROOT_OF_A_HALF = 0.5**0.5


def operator_of(node: Any) -> Any:
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    return str(getattr(operator_of(node) or node.target, "__name__", node.target))


def example(node: Node) -> Any:
    """The fake tensor or the number that the node gives."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(map(hint_of, example(node).shape))


def elements(node: Node) -> int:
    return prod(shape_of(node))


def stored_elements(node: Node) -> int:
    """A broadcast counts once."""
    steps = zip(shape_of(node), example(node).stride(), strict=True)
    return prod(size for size, stride in steps if hint_of(stride) != 0)


def is_view(node: Node) -> bool:
    return operator_of(node) in _VIEWS and node.target is not aten.view.dtype


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def is_reduction(node: Node) -> bool:
    return operator_of(node) in _REDUCTIONS


def is_pointwise(node: Node) -> bool:
    return operator_of(node) in _POINTWISE


def is_constant(node: Node) -> bool:
    if operator_of(node) not in _CONSTANTS or node.all_input_nodes:
        return False
    return example(node).dtype in (*REALS, torch.bool)


def product_operands(product: Node) -> tuple[Node, Node]:
    first = 1 if operator_of(product) in (aten.addmm, aten.baddbmm) else 0
    return product.args[first], product.args[first + 1]


def needs_memory(user: Node) -> bool:
    """Whether Inductor must store the node's operands for it, and cannot fuse their arithmetic into it."""
    return user.target not in lowering.lowerings or user.target in lowering.needs_realized_inputs


def _has_no_hint(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def obstacle(node: Node) -> str | None:
    """Why the language cannot do what the node does."""
    operator = operator_of(node)
    is_known = is_view(node) or is_pointwise(node) or is_reduction(node) or operator in (*PRODUCTS, aten.cat)
    if not is_known or not is_tensor(node) or node.kwargs.get("rounding_mode") or node.kwargs.get("decimals"):
        return "it is not in the language"
    # Our conversions to integers and to fp8 saturate, where PyTorch's do not.
    if example(node).dtype not in (*REALS, torch.bool):
        return f"its result is {example(node).dtype}"
    for source in (node, *node.all_input_nodes):
        value = example(source)
        if not is_tensor(source):
            if not (is_view(node) and isinstance(value, torch.SymInt)):
                return "it computes with a symbolic number"
        elif (
            value.dtype not in _TYPES or value.layout != torch.strided or value.device != example(node).device
        ):
            return f"it takes a {value.layout} tensor of {value.dtype} on {value.device}"
        elif any(map(_has_no_hint, (*value.shape, *value.stride()))):
            return "a size depends on a tensor's contents"
    return None if example(node).device.type in ("cpu", "cuda") else f"it runs on {example(node).device}"


def spell(node: Node, name: Callable[[Node], str], is_inside: Callable[[Any], bool]) -> str:
    """An expression of the text form. `name` gives a variable for a node."""

    def term(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(term, value))}]"
        if isinstance(value, torch.dtype):
            return name_of_dtype(value)
        return name(value) if isinstance(value, Node) else repr(value)

    operator, args = operator_of(node), list(node.args)
    keywords = {key: value for key, value in node.kwargs.items() if key not in ("memory_format", "implicit")}
    if operator in _CONSTANTS:
        return f"full({term(shape_of(node))}, {term(args[-1])}, {term(example(node).dtype)})"
    if shorter := _recomposed(node, is_inside):
        return shorter[0].format(term(shorter[1]))
    if (bound := _rounded_bound(node)) is not None:
        return f"{name_of(node)}(cast({term(args[0])}, {term(example(args[0]).dtype)}), {term(bound)})"
    word = (PRODUCTS | _VIEWS | _REDUCTIONS | _POINTWISE).get(operator, "cat")
    if word == "promote" and (args[1] == torch.bool or inductor_config.emulate_precision_casts):
        word = "cast"
    elif word == "slice" and len(args) == 1:
        args.append(0)
    elif is_reduction(node) and args[1:2] == [[]]:
        args[1] = None
    elif word == "squeeze" and args[1:] == [[]]:
        return term(args[0])
    terms = [*map(term, args), *(f"{key}={term(value)}" for key, value in keywords.items())]
    return f"{word}({', '.join(terms)})"


def _rounded_bound(node: Node) -> float | None:
    """The number of a comparison, if PyTorch rounds it to a 16-bit tensor's type: -1e4 is -9984 in bf16."""
    if operator_of(node) not in COMPARISONS or not isinstance(node.args[1], int | float):
        return None
    dtype = example(node.args[0]).dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return None
    with unset_fake_temporarily():
        rounded: float = torch.tensor(float(node.args[1]), dtype=dtype, device="cpu").item()
    return None if rounded == node.args[1] else rounded


def _recomposed(node: Node, is_inside: Callable[[Any], bool]) -> tuple[str, Node] | None:
    """Inductor takes GELU and SiLU apart. These forms are quicker, and do not cancel in the left tail."""

    def operand(value: Any, operator: Any, *others: Any) -> Any:
        fits = is_inside(value) and operator_of(value) is operator and not value.kwargs
        return value.args[0] if fits and value.args[1:] == others else None

    if (argument := operand(operand(node, aten.add, 1), aten.erf)) is not None:
        if (scaled := operand(argument, aten.mul, _ROOT_OF_A_HALF)) is not None:
            return f"erfc({{}} * {-_ROOT_OF_A_HALF})", scaled
        return "erfc(-{})", argument
    if (argument := operand(operand(node, aten.add, 1), aten.tanh)) is not None:
        return "2 * sigmoid(2 * {})", argument
    if operator_of(node) is aten.div:
        argument = operand(operand(operand(node.args[1], aten.add, 1), aten.exp), aten.neg)
        if argument is node.args[0]:
            return "silu({})", argument
    return None
