"""How the language spells the nodes of Dynamo's graphs: the calls that the model's own code makes."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ... import _native
from ..._native import Unsupported
from ..._tracing import torch_clamps
from ..._tracing.torch_stand_ins import COMPUTED_ATTRIBUTES, name_of_function
from ..._tracing.torch_tracer import CLAMPS, name_in_language
from ..capture.dynamo import call_at
from ..linear_layers import conv1d, linear
from .nodes import REALS, example, is_input, is_tensor, name_of, shape_of, storages_of, tensors_of
from .spelling import (
    COMPARISONS,
    SEED,
    Expression,
    QuantizedOperand,
    Speller,
    Spelling,
    call,
    checked,
    compared,
    converted,
    subscript,
    term,
)

_ARITHMETIC = {name: name for name in ("add", "sub", "mul", "pow", "matmul", "mod")} | {
    "truediv": "div",
    "floordiv": "floor_divide",
}
_OPERATORS = {
    **{getattr(operator, name): name for name in (*COMPARISONS, "neg", "pos", "abs", "invert", "xor")},
    **{getattr(operator, name): ours for name, ours in _ARITHMETIC.items()},
    **{getattr(operator, f"i{name}"): f"{ours}_" for name, ours in _ARITHMETIC.items()},
    operator.and_: "and",
    operator.or_: "or",
    operator.getitem: "subscript",
    getattr: "attribute",
}
_CONVERSIONS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long"}
# The language's parameters of these differ from PyTorch's.
_SPELLED_OTHERWISE = {"tensordot", "index", "copy"}
# They say where and how a result is held, which the example shows.
_PLACEMENT = {"device", "memory_format", "_stacklevel", "non_blocking", "pin_memory", "layout"}
# Of the parameter `inplace`, by function.
_INPLACE_POSITIONS = {
    "leaky_relu": 2,
    "elu": 2,
    "celu": 2,
    "hardtanh": 3,
    "_threshold": 3,
    "dropout": 3,
} | dict.fromkeys(("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid"), 1)
_HARMLESS = {"_log_api_usage_once", "_assert_scalar", "_check", "Size", "get_device_capability"}
_NUMBERS = (int, float, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool)
# After these, an example no longer shows what its node gave.
_RESHAPING_IN_PLACE = frozenset(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_ set_".split()  # noqa: SIM905
)


def can_be_read(graph: Graph) -> bool:
    """Under the transforms of torch.func, only the graph that Inductor gets has plain tensors."""
    return not any(
        name_of(node) in _RESHAPING_IN_PLACE or name_of(node).endswith(("_increment_nesting", "_dual_level"))
        for node in graph.nodes
        if name_of(node) != "autocast_increment_nesting"
    )


def plain_name(node: Node) -> tuple[str, bool]:
    """PyTorch's name for what the node does, and whether it does that in place. Raises Unsupported."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.target in _OPERATORS:
        name = _OPERATORS[node.target]
    elif str(node.target).removesuffix(".default") == "transformers.grouped_mm_fallback":
        name = "grouped_mm"
    else:
        name = name_of_function(node.target)
    if name.endswith("_"):
        return name.removesuffix("_"), True
    flag = node.args[_INPLACE_POSITIONS[name] :][:1] if name in _INPLACE_POSITIONS else ()
    return name, bool(node.kwargs.get("inplace", any(flag)))


class CallSpeller(Speller):
    is_before_autograd = True

    def __init__(self, graph: Graph, options: dict[str, Any]) -> None:
        super().__init__(graph)
        self._options = options
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._holders = defaultdict(list)
        self._written: set[int] = set()
        self._without_gradients: set[Node] = set()
        records = True
        for node in graph.nodes:
            for storage in storages_of(node):
                self._holders[storage].append(node)
            self._written.update(*map(storages_of, _written_at(node)))
            if name_of(node) in ("_set_grad_enabled", "_enter_inference_mode"):
                records = name_of(node) == "_set_grad_enabled" and bool(node.args[0])
            if not records:
                self._without_gradients.add(node)

    def spell(self, node: Node) -> Spelling:
        if (ours := call_at(node)) is not None:
            return self._quantized_layer(node, ours)
        name, is_in_place = plain_name(node)
        args = list(map_aggregate(node.args[: _INPLACE_POSITIONS.get(name)], _settled))
        keywords = {
            key: map_aggregate(value, _settled)
            for key, value in node.kwargs.items()
            if key not in _PLACEMENT and key != "inplace"
        }
        if name == "where" and node.op == "call_method":
            args[:2] = args[1::-1] if len(args) > 1 else []
        _check_is_worth_taking(node, name)
        if is_in_place:
            return self._in_place(node, _expression(node, name, args, keywords))
        if name in ("matmul", "mm", "bmm") and _sums_nothing(node):
            outer = checked(node, call("mul", *args), False, self.sizes)
            return outer._replace(is_product=True, is_outer=True)

        sources = [source for source in node.all_input_nodes if storages_of(source) & storages_of(node)]
        if sources and sources[0] is not node.args[0]:
            raise Unsupported("it returns one of its operands")
        try:
            spelling = checked(node, _expression(node, name, args, keywords), bool(sources), self.sizes)
        except Unsupported:
            if not is_tensor(node) or example(node).dtype not in REALS:
                raise
            autocast = _autocast_to(example(node).dtype)
            args, keywords = map_aggregate((args, keywords), autocast)
            spelling = checked(node, _expression(node, name, args, keywords), bool(sources), self.sizes)
        if (
            spelling.is_product
            and sum(len(shape_of(x)) > 2 for x in filter(is_tensor, node.all_input_nodes)) > 1
        ):
            raise Unsupported("it may be part of an attention, which Inductor must see whole")
        return spelling

    def _quantized_layer(self, node: Node, ours: Any) -> Spelling:
        if ours.function not in (linear, conv1d) or list(ours.forms) != [1]:
            raise Unsupported("it is a function of fusemm's own")
        if not ours.options.items() <= self._options.items():
            raise Unsupported("the layer has options of its own")
        x, buffer, *bias = node.args[1:]
        weight = QuantizedOperand(buffer, ours.forms[1])
        operands = x, weight if ours.function is linear else call("mT", weight), *bias
        autocast = (call("promote", operand, example(node)[0].dtype) for operand in operands)
        return checked(node, term([call("linear", *autocast)]), False, self.sizes)

    def _in_place(self, node: Node, value: Expression) -> Spelling:
        """Spells it as a new value. From here on, nothing may read its target's memory under another name."""
        target, place = node.args[0], self._places[node]
        if not (is_tensor(target) and is_tensor(node)):
            raise Unsupported("it is not in the language")
        (storage,) = storages_of(target)
        earlier = [holder for holder in self._holders[storage] if self._places[holder] < place]
        inputs = list(filter(is_input, self._holders[storage]))
        later_uses = (self._places[user] > place for x in earlier if x is not target for user in x.users)
        if any(later_uses) or (inputs and (inputs != [target] or example(node).requires_grad)):
            raise Unsupported("it overwrites memory that is shared")
        if node in self._without_gradients and example(target).requires_grad:
            raise Unsupported("it changes a value but not its gradient")
        dtype = example(node).dtype
        spelling = checked(node, converted(value, dtype, dtype), False, self.sizes)
        target.replace_all_uses_with(node, lambda user: self._places[user] > place)
        return spelling._replace(overwritten=frozenset([storage]), updated=target if inputs else None)

    def is_fence(self, node: Node) -> bool:
        """Such as a change of autocast, of the gradient mode or of the stream."""
        has_tensors = any(map(tensors_of, (node, *node.all_input_nodes)))
        leaves = torch.utils._pytree.tree_leaves(example(node))
        is_number = bool(leaves) and all(isinstance(leaf, _NUMBERS) for leaf in leaves)
        return not (has_tensors or is_number or is_input(node) or name_of(node) in _HARMLESS)

    def is_overwritten(self, node: Node) -> bool:
        return not self._written.isdisjoint(storages_of(node))

    def memory_of(self, node: Node) -> set[int]:
        return set().union(*map(storages_of, node.all_input_nodes))


def _written_at(node: Node) -> list[Node]:
    """The nodes whose memory is written. Versions tell, but for running statistics. `data` has its own."""
    if name_of(node).removeprefix("native_") in ("batch_norm", "instance_norm"):
        return [source for source in node.all_input_nodes if is_tensor(source) and example(source).dim() == 1]
    return [node] if any(not x.is_inference() and x._version > 0 for x in tensors_of(node)) else []


def _expression(node: Node, name: str, args: list[Any], keywords: dict[str, Any]) -> Expression:
    name, result = name_in_language(name), tensors_of(node)[0]
    if name == "subscript":
        return subscript(*args)
    if name == "attribute":
        return call(COMPUTED_ATTRIBUTES.get(args[1], "an_attribute"), args[0])
    if name in _CONVERSIONS:
        return converted(args[0], example(node.args[0]).dtype, result.dtype)
    if name in COMPARISONS and len(args) == 2:
        return compared(name, *args)
    if name == "add" and _is_first_position(args[0]) and not result.is_floating_point() and not keywords:
        return call("expand", args[1], result.shape)  # So a cache's counter serves as its index.
    if name == "sign" and result.is_floating_point():
        return call("nan_to_num", call("sign", *args, **keywords))  # PyTorch's sign of NaN is 0.
    if name == "dropout":
        return _dropout(*args, **keywords)
    if name in CLAMPS and not torch_clamps.is_closed():
        return call(name, *args, **keywords, bounds="open")
    if name in _SPELLED_OTHERWISE or not _native.is_known(name):
        raise Unsupported("it is not in the language")
    return call(name, *args, **keywords)


def _dropout(input: Any, p: Any = 0.5, train: bool = True, *, training: bool = True) -> Expression:
    if not (train and training) or p == 0:
        return call("clone", input)
    if inductor_config.fallback_random:
        raise Unsupported("fallback_random asks for eager PyTorch's random numbers")
    return call("dropout", input, p, seed=SEED)


def _check_is_worth_taking(node: Node, name: str) -> None:
    if name == "embedding" and example(node).requires_grad:
        raise Unsupported("Inductor adds up a table's gradient faster where many tokens are alike")


def _is_first_position(value: Any) -> bool:
    return isinstance(value, Node) and (value.target, value.args, len(value.users)) == (torch.arange, (1,), 1)


def _sums_nothing(product: Node) -> bool:
    shapes = [example(operand).shape for operand in product.args if is_tensor(operand)]
    is_of_matrices = [len(shape) > 1 for shape in shapes] == [True, True]
    return is_of_matrices and type(shapes[0][-1]) is int and shapes[0][-1] == 1


def _autocast_to(dtype: Any) -> Callable[[Any], Any]:
    """Whichever way autocast converts an operation's operands, it is to the type of the result."""

    def convert(value: Any) -> Any:
        is_eligible = is_tensor(value) and example(value).dtype in REALS[:-1]
        return call("promote", value, dtype) if is_eligible else value

    return convert


def _settled(value: Any) -> Any:
    """Under dynamic=True, even a norm's epsilon is symbolic. A model's own floats become constants again."""
    number = example(value) if isinstance(value, Node) else None
    if not isinstance(number, torch.SymFloat) or dynamo_config.assume_static_by_default:
        return value
    sources = number.node.shape_env.var_to_sources
    origins = [sources[symbol][0] if symbol in sources else None for symbol in number.node.expr.free_symbols]
    is_held = all(origin is not None and "." in origin.name for origin in origins)
    return float(number) if is_held and number.node.hint is not None else value
