"""`torch.ops.fusemm.run`: what stands for a program in PyTorch's graphs.

Its first argument says, as JSON, what to run and what comes of it. So it has all that PyTorch's caches must
tell apart, and a graph that holds the text of its programs runs in any process that has imported this module.
"""

from __future__ import annotations

import json
import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from .._kinds import is_held
from .._native import MAX_SPECIALIZATIONS, Unsupported
from .._program import Options, Program
from .buffers import QuantizedInput, quantized_in
from .detection import records_gradients
from .operands import TORCH, hint_of, is_symbolic, tensor_of, type_of
from .passes import described_pass
from .sizes import result_types
from .updates import check_apart

_VERSION = 1
TENSOR = "tensor"
QUANTIZED = "quantized"
UPDATED = "updated"

# What JSON cannot hold goes by a name that no other process has.
_NAMES: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
_NAMED: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _name_of(thing: object) -> str:
    name = _NAMES.setdefault(thing, uuid.uuid4().hex)
    _NAMED[name] = thing
    return name


def _named(name: str) -> Any:
    thing = _NAMED.get(name)
    if thing is None:
        raise Unsupported(
            "the graph refers to a jit function, Quantized or Packed that this process does not have"
        )
    return thing


def describe(source: dict[str, Any], arguments: Sequence[Any], results: Sequence[Any]) -> str:
    """`source` has a program's "text" and "options", or its "name" in this process. Beside a text, a
    "derivative" says which of its passes is meant, for any size, and "new" that it has new results.

    An argument is "tensor" for the operator's next one, `{"quantized": form}` if that is the buffer of one, a
    number, `[i]` for its size i, or the name of a Packed or an exported Quantized. For `run_into` it may be
    "updated", the next of the outputs that follow the new ones.
    A result is a type and a shape, whose sizes are numbers or `[i]`.
    """
    return json.dumps({"version": _VERSION, **source, "arguments": arguments, "results": results})


def call(program: Program, values: Sequence[Any]) -> tuple[Any, ...]:
    results = result_types(program, values)
    sizes: list[Any] = []

    def spell(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return [len(sizes) - 1]
        if type(value) is QuantizedInput:
            return {QUANTIZED: value.form}
        if is_held(value):
            return _name_of(value)
        return TENSOR if isinstance(value, torch.Tensor) else value

    source: dict[str, Any]
    operands = [UPDATED if place in program.updates else value for place, value in enumerate(values)]
    has_symbols = any(map(is_symbolic, values))
    if (has_symbols and program.source is None) or program.options.given.get("config") is not None:
        source = {"name": _name_of(program)}
    elif has_symbols and program.source is not None:
        source = {**program.source, "options": program.options.given}
    else:
        graph = program.graph(tuple(type_of(value, hint_of) for value in values))
        source = {"text": graph.specialization.text, "options": program.options.given}
        operands = [operand for operand in operands if not isinstance(operand, int)]
    if program.has_new_results:
        source["new"] = True
    shapes = [(kind.dtype, [spell(size) for size in kind.shape]) for kind in results]
    description = describe(source, [spell(operand) for operand in operands], shapes)
    tensors = [tensor for tensor in map(tensor_of, operands) if tensor is not None]
    if not program.updates:
        return tuple(RUN(description, tensors, sizes))
    check_apart(program, values)
    updated = [values[place] for place in program.updates]
    return (*call_updating(description, tensors, updated, sizes, len(results) - len(updated)), *updated)


def call_updating(
    description: str, tensors: list[Any], updated: list[Any], sizes: list[Any], count: int
) -> list[Any]:
    """Gives the first `count` results, which are new."""
    new = [
        updated[0].new_empty(shape, dtype=dtype) for dtype, shape in read(description).results(sizes)[:count]
    ]
    RUN_INTO(description, tensors, new + updated, sizes)
    return new


class Description:
    def __init__(self, description: str) -> None:
        fields = json.loads(description)
        if fields["version"] != _VERSION:
            raise Unsupported(f"the graph holds a program of version {fields['version']}, not {_VERSION}")
        self.name: str | None = fields.get("name")
        self._arguments, self._results = fields["arguments"], fields["results"]
        updates = [place for place, argument in enumerate(self._arguments) if argument == UPDATED]
        self._parsed = (
            None
            if self.name
            else Program.from_text(
                fields["text"], Options(fields["options"]), updates, fields.get("new", False)
            )
        )
        if self._parsed and "derivative" in fields:
            self._parsed = described_pass(self._parsed, **fields["derivative"])
        self.is_fitted = bool(self.name or "derivative" in fields)  # Its results' shapes follow a formula.
        held = [item for item in self._arguments if type(item) is str and item not in (TENSOR, UPDATED)]
        self.is_self_contained = not (self.name or held)
        self._takes_only_tensors = all(argument == TENSOR for argument in self._arguments)

    @property
    def program(self) -> Program:
        return self._parsed or _named(self.name or "")

    def operands(
        self,
        tensors: list[Any],
        sizes: list[Any],
        updated: Sequence[Any] = (),
        quantized: Callable[[Any, str], Any] = quantized_in,
    ) -> tuple[Any, ...]:
        if self._takes_only_tensors:
            return tuple(tensors)
        rest = {TENSOR: iter(tensors), UPDATED: iter(updated)}

        def operand(item: Any) -> Any:
            if type(item) is dict:
                return quantized(next(rest[TENSOR]), item[QUANTIZED])
            return next(rest[item]) if item in (TENSOR, UPDATED) else _resolve(item, sizes)

        return tuple(map(operand, self._arguments))

    def results(self, sizes: list[Any]) -> list[tuple[Any, tuple[Any, ...]]]:
        return [
            (TORCH.dtype(dtype), tuple(_resolve(item, sizes) for item in shape))
            for dtype, shape in self._results
        ]


read = lru_cache(maxsize=4 * MAX_SPECIALIZATIONS)(Description)


def _resolve(item: Any, sizes: list[Any]) -> Any:
    if isinstance(item, str):
        return _named(item)
    return sizes[item[0]] if isinstance(item, list) else item


def _refuse_gradients(tensors: list[Any]) -> None:
    if records_gradients(tensors):
        raise Unsupported("a recorded graph's fusemm.run cannot be differentiated symbolically: use no_grad")


def _infer(description: str, tensors: list[Any], sizes: list[Any]) -> list[Any]:
    _refuse_gradients(tensors)
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in read(description).results(sizes)]


def _infer_nothing(description: str, tensors: list[Any], outputs: list[Any], sizes: list[Any]) -> None:
    _refuse_gradients(tensors + outputs)


def refuse_transform(*args: object) -> None:
    raise Unsupported("torch.func cannot transform fusemm: use torch.autograd")


# torch.library.custom_op would more than double the host time of a call. The kernel, which is in dispatch.py,
# records gradients itself. It takes any strides, so Inductor need not copy.
LIBRARY = torch.library.Library("fusemm", "DEF")
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
LIBRARY.define("run(str description, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=_TAGS)
# For a program with updates. PyTorch cannot functionalize an operator that both mutates and returns a list.
LIBRARY.define(
    "run_into(str description, Tensor[] tensors, Tensor(a!)[] outputs, SymInt[] sizes) -> ()", tags=_TAGS
)
for _name, _fake in (("run", _infer), ("run_into", _infer_nothing)):
    LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    # Without this, the fallthrough would make torch.func take the results for constants.
    LIBRARY.impl(_name, refuse_transform, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(f"fusemm::{_name}", _fake, lib=LIBRARY)
# A region in Dynamo's graph, which autograd has yet to see. It decomposes into `run` or `run_into`.
LIBRARY.define("region(str description, Tensor[] tensors, Tensor(a!)[] updated, SymInt[] sizes) -> Tensor[]")
RUN, RUN_INTO = torch.ops.fusemm.run.default, torch.ops.fusemm.run_into.default
REGION = torch.ops.fusemm.region.default
