"""What a traced function returns, as the outputs of its program and the form around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from .. import _native
from .._kinds import HOLDERS, is_array
from .._native import InvalidArgument, QuantizedData, Unsupported, Value
from .._nested import Tree, flatten, is_flat, unflatten
from .proxy import Proxy
from .reads import is_constant
from .tracer import Tracer


@dataclass(frozen=True)
class Results:
    """Where the program's outputs stand in what the function returns."""

    tree: Tree
    constants: dict[int, Any]  # The other leaves, by position.
    count: int  # Of the tensors that it returns.
    # The output that each of those is, if some are updated operands or some updates are not returned.
    order: tuple[int, ...] | None = None
    # For each of those that is the memory of a Quantized, one of that form with no memory.
    quantized: dict[int, Any] = field(default_factory=dict)

    @property
    def forms(self) -> dict[int, str]:
        return {index: blank._held.form for index, blank in self.quantized.items()}

    def packer(self) -> Callable[[tuple[Any, ...]], Any]:
        if self.order is not None or self.quantized:
            return self._pack
        if self.tree is None:
            return itemgetter(0)
        return tuple if self.tree == (tuple, *[None] * self.count) else self._pack

    def is_same_as(self, other: Results) -> bool:
        return (self.tree, self.order, self.forms) == (other.tree, other.order, other.forms) and _is_same(
            (*self.constants.items(),), (*other.constants.items(),)
        )

    def returned(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return outputs if self.order is None else tuple(outputs[index] for index in self.order)

    def _pack(self, outputs: tuple[Any, ...]) -> Any:
        leaves = list(self.returned(outputs))
        for index, blank in self.quantized.items():
            leaves[index] = blank._over(leaves[index])
        return unflatten(self.tree, with_constants(tuple(leaves), self.constants))

    def outputs_in(self, out: object) -> tuple[Any, ...]:
        """`out` has the results' own form, or is a sequence of their tensors."""
        leaves: list[Any] = []
        tree = flatten(out, leaves)
        if tree == self.tree and all(_is_same(leaves[at], leaf) for at, leaf in self.constants.items()):
            return tuple(leaf for at, leaf in enumerate(leaves) if at not in self.constants)
        if tree is not None and not is_flat(tree):
            raise InvalidArgument("out must be a tuple of tensors, or have the very form of the results")
        if len(leaves) != self.count:
            raise InvalidArgument(f"the function has {self.count} results, but out has {len(leaves)} tensors")
        return tuple(leaves)


def with_constants(outputs: tuple[Any, ...], constants: dict[int, Any]) -> Iterator[Any]:
    leaves = list(outputs)
    for position, constant in constants.items():
        leaves.insert(position, constant)
    return iter(leaves)


def _is_same(a: object, b: object) -> bool:
    return _native.are_equal((a,), (b,))


def results_of(tracer: Tracer, returned: object) -> tuple[list[Value], Results, list[int]]:
    """The program's results, their form, and the positions of the operands that the last of them update."""
    updated = {at: memory for at, memory in enumerate(tracer.memories) if memory.is_updated}
    if updated:
        tracer.keep_apart_from_updates()
    leaves: list[Any] = []
    tree = flatten(returned, leaves)
    values: list[Value] = []
    order: list[int] = []  # Updates count from the end.
    constants, quantized = {}, {}
    for position, leaf in enumerate(leaves):
        if tracer.is_stand_in(leaf) or is_array(leaf):
            if tracer.sees_uses_of(leaf) and tracer.is_stand_in(leaf) and vars(leaf):
                raise Unsupported(
                    f"the function gives a result the attribute {next(iter(vars(leaf)))}: set it outside"
                )
            result = tracer.inward(leaf)
            if result._is_operand and result._memory in updated.values():
                order.append([*updated.values()].index(result._memory) - len(updated))
            elif made := _native.quantized_result(result._value, tracer.gpu):
                quantized[len(order)] = object.__new__(HOLDERS[QuantizedData])._hold(made[1], tracer.library)
                order.append(len(values))
                values.append(made[0])
            else:
                order.append(len(values))
                values.append(_stored(tracer, result))
        elif is_constant(leaf):
            constants[position] = leaf
        else:
            raise InvalidArgument(
                f"the function returned a {type(leaf).__name__}: it may return tensors and constants, "
                "in tuples, lists and dicts"
            )
    values += [_native.apply("update", [memory.original, memory.value], {}) for memory in updated.values()]
    if not values:
        raise InvalidArgument(
            f"the function returned {returned!r}, but it must return at least one tensor, or update one"
        )
    results = Results(tree, constants, len(order), tuple(order) if updated else None, quantized)
    return values, results, list(updated)


def _stored(tracer: Tracer, result: Proxy) -> Value:
    value = result._value
    if value.is_weak:  # The plain function returns a float.
        tracer.pass_as_they_are(result._scalars)
    dtype = tracer.library.result_type(value.dtype)
    return value if dtype == value.dtype else _native.apply("cast", [value, _native.DType(dtype)], {})
