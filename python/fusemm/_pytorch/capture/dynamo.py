"""A call as one node of Dynamo's graph. Dynamo reads this file's bytecode, but not that of the function.

The function is traced while Dynamo compiles. Its guards join Dynamo's, and the tensors that it captures
become inputs. Where that cannot be done the graph breaks, and the call runs as it does without Dynamo.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from ..._arguments import Arguments
from ..._kinds import HOLDERS, is_held
from ..._libraries import Torch, first_foreign
from ..._native import QuantizedData, Unsupported, are_equal
from ..._nested import flatten, unflatten
from ..._program import Options
from ..._tracing.outline import TensorOutline
from ..._tracing.reads import Guards
from ..._tracing.results import with_constants
from ..._tracing.trace import Tracing
from .. import dispatch
from ..buffers import QuantizedInput, form_of, is_of_form
from ..operands import TORCH, is_symbolic
from .frame import Frame, Recipe, has_buffer
from .symbolic import AnySize, split_symbols, weakly

_CALLS: dict[str, _CompiledCall] = {}
# By form and GPU, what stands for a Quantized that a graph makes while the calls that take it are traced.
_MADE: dict[tuple[str, int | None], Any] = {}


def call(
    eagerly: Any, body: Any, options: dict[str, Any], args: Any, kwargs: dict[str, Any], out: Any
) -> Any:
    """`eagerly` takes the same arguments as the body, and `out`."""
    leaves: list[Any] = []
    out_leaves: list[Any] = []
    forms = (
        tuple(kwargs),
        flatten((*args, *kwargs.values()), leaves),
        flatten(out, out_leaves),
        tuple(options),
    )
    # _trace_call reads `given`, and sets `obstacle` or `node`.
    given = forms, torch.autograd.forward_ad._current_level, body, leaves, out_leaves, [*options.values()]  # noqa: F841
    obstacle, node = "Dynamo has left this frame to Python", None
    comptime(_trace_call)
    if node is None:
        torch._dynamo.graph_break(msg=obstacle)
        return _without_dynamo(eagerly, args, kwargs, out)
    name, operands, tree, constants, quantized = node
    results = list(_node(name, *operands))
    for index, *description in quantized:
        results[index] = _quantized_over(results[index], *description)
    return unflatten(tree, with_constants(tuple(results), constants))


def _quantized_over(buffer: Any, form: str, dtype: str, shape: tuple[int, ...], gpu: int | None) -> Any:
    """Dynamo can follow this, and makes the object again if it leaves the graph."""
    made = object.__new__(HOLDERS[QuantizedData])
    known = {
        "_buffer": buffer,
        "_form": form,
        "_dtype": dtype,
        "_shape": shape,
        "_gpu": gpu,
        "_library": TORCH,
    }
    for name, value in known.items():
        object.__setattr__(made, name, value)
    return made


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_dynamo(function: Any, args: Any, kwargs: dict[str, Any], out: Any) -> Any:
    return function(*args, **kwargs, out=out)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(name: str, *operands: Any) -> Any:
    return _CALLS[name].run(*operands)


def call_at(node: Any) -> _CompiledCall | None:
    """The call that a node of Dynamo's graph makes, if it is one of ours."""
    return _CALLS[node.args[0]] if node.target is _node else None


def _trace_call(context: Any) -> None:
    frame = Frame(context)
    forms, dual_level, body, leaves, out, options = frame.items(frame.local("given"))
    try:
        if frame.constant(dual_level) >= 0:
            raise Unsupported("a graph does not see forward-mode gradients")
        if (mode := first_foreign(frame.function_modes())) is not None:
            raise Unsupported(f"the TorchFunctionMode {mode.__name__} is active")
        keywords, tree, out_tree, option_names = frame.constant(forms)
        arguments = Arguments(keywords, tree, tuple(frame.items(leaves)))
        site = _CallSite(frame, body, arguments, dict(zip(option_names, frame.items(options), strict=True)))
        inputs = site.inputs + site.targets(unflatten(out_tree, map(frame.constant_if_any, frame.items(out))))
    except torch._dynamo.exc.RestartAnalysis:
        raise
    # Without Dynamo the call may work, or else it raises this where the user can catch it.
    except Exception as error:
        frame.set_local("obstacle", f"fusemm cannot be part of the graph: {error}")
        return
    name = uuid.uuid4().hex
    _CALLS[name] = site.node
    frame.guard(site.node.holds)
    results = site.trace.results
    _MADE.update({(form_of(blank), blank._gpu): blank for blank in results.quantized.values()})
    quantized = tuple((at, form_of(q), q._dtype, q._shape, q._gpu) for at, q in results.quantized.items())
    frame.set_local("node", (name, inputs, results.tree, results.constants, quantized))


class _CallSite:
    """Traces a call whose body, leaves and options are Dynamo's variables."""

    def __init__(self, frame: Frame, body: Any, arguments: Arguments, options: dict[str, Any]) -> None:
        variables = arguments.leaves
        roots = [frame.recipe(body), *(_recipe_of_leaf(frame, variable) for variable in variables)]
        choices = {name: frame.recipe(option) for name, option in options.items()}
        function, *found = (root(frame.values) for root in roots)
        examples = [frame.example(variable, leaf) for variable, leaf in zip(variables, found, strict=True)]
        arguments, outline, sizes = split_symbols(function, arguments._replace(leaves=tuple(examples)))
        outline = outline._replace(leaves=tuple(map(_with_real_class, outline.leaves, variables)))
        chosen = {name: choice(frame.values) for name, choice in choices.items()}
        tracing = Tracing(function, Options(chosen), arguments, outline, must_repeat=True, sizes=sizes)
        self.trace, captured = tracing.run()
        if not isinstance(self.trace.context.library, Torch):
            raise Unsupported(f"its tensors are from {self.trace.context.library.name}")

        any_size = AnySize(self.trace, outline, sizes, is_guarded=True)
        operands = [*(examples[position] for position in any_size.positions), *captured]
        inputs = [
            _buffer_of(frame, variables[at], examples[at]) if has_buffer(examples[at]) else variables[at]
            for at in any_size.positions
        ]
        inputs += frame.inputs_for(self.trace.guards, function, arguments.leaves)
        self.inputs = tuple(
            variable for variable, x in zip(inputs, operands, strict=True) if _fits_in_graph(x)
        )
        self.node = _CompiledCall(any_size, self.trace.guards, roots, [*choices.values()], operands)
        self.node.start_from(frame.values)

    def targets(self, out: Any) -> tuple[Any, ...]:
        return () if out is None else self.trace.outputs_in(out)


class _CompiledCall:
    """All that the compiled frame needs of a call. It keeps none of the caller's objects alive."""

    def __init__(
        self,
        any_size: AnySize,
        guards: Guards,
        roots: list[Recipe],
        options: list[Recipe],
        operands: list[Any],
    ) -> None:
        self._any_size, self._guards, self._roots, self._options = any_size, guards, roots, options
        self.options = any_size.program.options.given
        self._count, self._has_symbols = len(operands), any(map(is_symbolic, operands))
        self.forms = {at: form_of(x) for at, x in enumerate(operands) if has_buffer(x)}
        outside = {at: x for at, x in enumerate(operands) if not _fits_in_graph(x)}
        self._held = {at: weakref.ref(x) for at, x in outside.items() if is_held(x)}
        self._constants = {at: x for at, x in outside.items() if not is_held(x)}

    @property
    def function(self) -> Any:
        """While the frame is being compiled."""
        return self._any_size.witness()[0]

    def start_from(self, values: Sequence[Any]) -> None:
        self._chosen = tuple([option(values) for option in self._options])
        self._witness(values)

    def holds(self, *values: Any) -> bool:
        """Whether the graph serves a call in which the frame's sources have these values."""
        function, *leaves = [root(values) for root in self._roots]
        captured = self._guards.run(function, tuple(leaves))
        if captured is None or not are_equal(
            tuple([option(values) for option in self._options]), self._chosen
        ):
            return False
        if self._held or self.forms:
            operands = [*(leaves[position] for position in self._any_size.positions), *captured]
            if any(operands[at] is not held() for at, held in self._held.items()):
                return False
            if not all(is_of_form(operands[at], form) for at, form in self.forms.items()):
                return False
        if self._has_symbols:
            self._witness(values)
        return True

    def _witness(self, values: Sequence[Any]) -> None:
        alive, roots = weakly(values), self._roots
        self._any_size.witness = lambda: tuple(root(alive()) for root in roots)

    def run(self, *given: Any) -> tuple[Any, ...]:
        if self._held or self._constants:
            others = self._constants | {at: held() for at, held in self._held.items()}
            given = tuple(with_constants(given, dict(sorted(others.items()))))
        if self.forms:
            forms = self.forms
            given = tuple(QuantizedInput(x, forms[at]) if at in forms else x for at, x in enumerate(given))
        program = self._any_size.program
        operands, out = self._any_size.seeded(given[: self._count]), given[self._count :]
        outputs = dispatch.call(program, operands, out) if out else dispatch.run(program, operands)
        return self._any_size.results.returned(outputs)


def _recipe_of_leaf(frame: Frame, variable: Any) -> Recipe:
    if variable.source is not None or variable.python_type() is not HOLDERS[QuantizedData]:
        return frame.recipe_of_argument(variable)
    form, gpu = (frame.constant(frame.attribute_set(variable, name)) for name in ("_form", "_gpu"))
    return lambda values: _MADE[form, gpu]


def _buffer_of(frame: Frame, variable: Any, example: Any) -> Any:
    if variable.source is None:
        return frame.attribute_set(variable, "_buffer")
    return frame.input_at(variable.source, example)


def _fits_in_graph(operand: object) -> bool:
    return isinstance(operand, torch.Tensor | torch.SymInt) or has_buffer(operand)


def _with_real_class(leaf: Any, variable: Any) -> Any:
    """An outline has the class of Dynamo's fake tensor, and the function must see the real one's."""
    return leaf._replace(kind=variable.python_type()) if type(leaf) is TensorOutline else leaf
