"""A node of PyTorch's graph as an expression of the text form, which then serves every size."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Node

from ... import _native
from ..._kinds import name_of_dtype
from ..._libraries import LONG_NAMES
from ..._native import Error, Unsupported
from ..._program import Graph, Options, Program, TensorType, Types
from ..buffers import QuantizedInput
from ..operands import hint_of, type_of
from .nodes import HALVES, REALS, example, has_gaps, is_tensor, is_tuple, tensors_of
from .size_nodes import Sizes

# Our conversions to fp8 saturate, where PyTorch's do not.
_TYPES = {getattr(torch, name) for name in LONG_NAMES.values() if "float8" not in name}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

SEED = object()  # Stands for the seed of a region's dropouts.
_SEED_TYPE = TensorType("int64", ())


@dataclass(frozen=True)
class QuantizedOperand:
    """The node of a Quantized's memory."""

    buffer: Node
    form: str


class Expression(tuple[Any, ...]):
    """Pieces of text, and between them operands: nodes of tensors, QuantizedOperands, sizes and SEED."""

    def text(self, name: Callable[[Any], str]) -> str:
        return "".join(part if isinstance(part, str) else name(part) for part in self)

    @property
    def operands(self) -> list[Any]:
        return [part for part in self if not isinstance(part, str)]


class Spelling(NamedTuple):
    expression: Expression
    is_view: bool = False  # Of its first operand.
    is_product: bool = False
    is_outer: bool = False  # A product that sums nothing, as that of RoPE's angles.
    overwritten: frozenset[int] = frozenset()  # The storage, if it works in place.
    updated: Node | None = None  # The input of the graph that has that storage.


def call(name: str, /, *args: Any, **kwargs: Any) -> Expression:
    keywords = [Expression((f"{key}=", *term(value))) for key, value in kwargs.items()]
    return Expression((name, "(", *_listed([*args, *keywords]), ")"))


def subscript(x: Any, index: Any) -> Expression:
    return Expression((*term(x), "[", *_listed(index if isinstance(index, tuple) else [index]), "]"))


def term(value: Any) -> Expression:
    if isinstance(value, Node) and not tensors_of(value):
        if example(value) is None:
            raise Unsupported(f"it takes {value.name}, which is no tensor or number")
        value = example(value)
    if isinstance(value, Expression):
        return value
    if isinstance(value, torch.SymInt) and value.node.expr.is_number:
        value = hint_of(value)
    if isinstance(value, Node | QuantizedOperand | torch.SymInt) or value is SEED:
        return Expression([value])
    if isinstance(value, list | tuple):
        return Expression(("[", *_listed(value), "]"))
    if isinstance(value, slice):
        return Expression((*term(value.start), ":", *term(value.stop), ":", *term(value.step)))
    if isinstance(value, torch.dtype):
        return Expression([name_of_dtype(value)])
    if value is None or type(value) in (bool, int, float, str):
        return Expression([repr(value)])
    if value is ...:
        return Expression(["..."])
    raise Unsupported(f"it takes a {type(value).__name__}")


def _listed(items: Sequence[Any]) -> Iterator[Any]:
    for index, item in enumerate(items):
        yield from (", ", *term(item)) if index else term(item)


def converted(x: Any, source: Any, dtype: Any) -> Expression:
    """As in Inductor's kernels, a conversion between floating types does not round."""
    if source.is_floating_point and not dtype.is_floating_point and dtype != torch.bool:
        raise Unsupported(f"its result is {dtype}, to which the language would saturate")
    is_loose = source.is_floating_point and dtype in REALS and not inductor_config.emulate_precision_casts
    return call("promote" if is_loose else "cast", x, dtype)


def compared(name: str, x: Any, bound: Any) -> Expression:
    """PyTorch rounds a number to a 16-bit tensor's type: -1e4 is -9984 in bf16."""
    if is_tensor(x) and type(bound) in (int, float) and (dtype := example(x).dtype) in HALVES:
        with unset_fake_temporarily():
            rounded: float = torch.tensor(float(bound), dtype=dtype, device="cpu").item()
        if rounded != bound:
            return call(name, call("cast", x, dtype), rounded)
    return call(name, x, bound)


def check_tensors(node: Node, sizes: Sizes) -> None:
    """Raises Unsupported unless a program could take and give the node's tensors."""
    results = tensors_of(node)
    if not results or (is_tuple(node) and any(user.target is not getitem for user in node.users)):
        raise Unsupported("it is not in the language")
    for tensor in (tensor for source in (node, *node.all_input_nodes) for tensor in tensors_of(source)):
        if type(tensor) is not FakeTensor:
            raise Unsupported(f"it takes a {type(tensor).__name__}")
        if tensor.dtype not in _TYPES or tensor.layout != torch.strided or tensor.device != results[0].device:
            raise Unsupported(f"it has a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
        if not all(map(sizes.can_make, (*tensor.shape, *tensor.stride()))):
            raise Unsupported("a size depends on a tensor's contents")
        if any(hint_of(size) == 0 for size in tensor.shape):
            raise Unsupported("a tensor is empty")
    if results[0].device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it runs on {results[0].device}")


def checked(node: Node, expression: Expression, is_view: bool, sizes: Sizes) -> Spelling:
    """Raises Unsupported unless the language gives the node's types and shapes."""
    operands = expression.operands
    if any(isinstance(operand, Node) and is_tuple(operand) for operand in operands):
        raise Unsupported("it takes a tuple")
    if not all(map(sizes.can_make, operands)):
        raise Unsupported("a size depends on a tensor's contents")
    if not is_view and any(map(has_gaps, tensors_of(node))):
        raise Unsupported("its result has gaps")
    names = iter(f"a{index}" for index in range(len(operands)))
    text = expression.text(lambda operand: next(names))
    try:
        graph = graph_of(
            text, tuple(_SEED_TYPE if x is SEED else type_of(example_of(x), hint_of) for x in operands)
        )
    except Error as error:
        raise Unsupported(f"the language refuses it: {error}") from None
    if graph.result_types != [type_of(tensor, hint_of) for tensor in tensors_of(node)]:
        raise Unsupported("the language would give its result another type")
    return Spelling(expression, is_view, is_product=bool(products_in(graph)))


def example_of(operand: Any) -> Any:
    """Of any operand but SEED."""
    if isinstance(operand, QuantizedOperand):
        return QuantizedInput(example(operand.buffer), operand.form)
    return example(operand) if isinstance(operand, Node) else operand


@lru_cache(maxsize=1024)  # The layers of a model are alike.
def graph_of(text: str, types: Types) -> Graph:
    return Program.from_text(text, Options({})).graph(types)


def products_in(graph: Graph) -> list[tuple[str, TensorType, TensorType]]:
    """The name and the operands of each."""
    nodes, _ = _native.list_nodes(graph.specialization)
    return [
        (name, TensorType(*nodes[operands[0]][1:3]), TensorType(*nodes[operands[1]][1:3]))
        for name, _, _, operands, *_ in nodes
        if name in ("matmul", "grouped_mm")
    ]


class Speller:
    """Spells a graph's nodes, in order. A subclass knows one kind of graph."""

    is_before_autograd: bool

    def __init__(self, graph: torch.fx.Graph) -> None:
        self.graph, self.sizes = graph, Sizes(graph)
        self.sizes.replace_queries()
        self.spellings: dict[Node, Spelling] = {}
        self.obstacles: dict[Node, str] = {}  # Why each of the other nodes has no spelling.

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node.op not in ("call_function", "call_method"):
                continue
            try:
                check_tensors(node, self.sizes)
                is_item = node.target is getitem and is_tuple(node.args[0])
                self.spellings[node] = self._item(node) if is_item else self.spell(node)
            except Unsupported as error:
                self.obstacles[node] = str(error)

    def _item(self, node: Node) -> Spelling:
        whole, index = node.args
        if whole not in self.spellings or type(index) is not int:
            raise Unsupported(self.obstacles.get(whole, "it is not in the language"))
        whole.append(node)  # Nothing may part the two.
        return Spelling(subscript(whole, index), self.spellings[whole].is_view)

    def is_used_outside(self, node: Node, members: Container[Node]) -> bool:
        """Whether a node that is not a member uses it, directly or through members that are views."""
        return any(
            user not in members or (self.spellings[user].is_view and self.is_used_outside(user, members))
            for user in node.users
        )

    def spell(self, node: Node) -> Spelling:
        raise NotImplementedError

    def is_fence(self, node: Node) -> bool:
        """Whether no other node may move past this one, which has no spelling."""
        raise NotImplementedError

    def is_overwritten(self, node: Node) -> bool:
        """Whether the graph writes to its memory at any point."""
        return False

    def memory_of(self, node: Node) -> set[int]:
        """The storages whose readers and writers must stay in order with it."""
        raise NotImplementedError
