"""The frame that Dynamo is compiling. All that fusemm knows of Dynamo's insides is here.

Dynamo has a variable for each value. One that existed before the frame began has a source: an expression in
the frame's locals and globals, by which guards and graphs find that value again in each later call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo import variables
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.variables.base import VariableTracker

from ..._native import Unsupported
from ..._tracing.reads import Guards, Load, Step, is_constant

# Gives a variable's value, from those of the frame's sources.
Recipe = Callable[[Sequence[Any]], Any]


class Frame:
    def __init__(self, context: Any) -> None:
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._sources: list[Any] = []  # Those that recipes use.
        self.values: list[Any] = []  # What they give in the call that is being compiled.

    def local(self, name: str) -> Any:
        return self._tx.symbolic_locals[name]

    def set_local(self, name: str, value: Any) -> None:
        self._tx.symbolic_locals[name] = self._variable(value)

    def _variable(self, value: Any) -> Any:
        if type(value) is tuple:
            return variables.TupleVariable([self._variable(item) for item in value])
        return value if isinstance(value, VariableTracker) else VariableTracker.build(self._tx, value)

    def items(self, sequence: Any) -> list[Any]:
        return [item.realize() for item in sequence.items]

    def constant(self, variable: Any) -> Any:
        if isinstance(variable, variables.SymNodeVariable):
            return variable.evaluate_expr(self._tx.output)
        return variable.as_python_constant()

    def constant_if_any(self, variable: Any) -> Any:
        return variable.as_python_constant() if variable.is_python_constant() else variable

    def attribute_set(self, variable: Any, name: str) -> Any:
        """The variable that the compiled code has assigned to an object's attribute."""
        return self._tx.output.side_effects.load_attr(variable, name)

    def function_modes(self) -> list[type]:
        return [mode.python_type() for mode in self._tx.symbolic_torch_function_state.mode_stack]

    def example(self, variable: Any, otherwise: Any) -> Any:
        """A fake tensor or a symbolic size, if the variable is one."""
        return variable.as_proxy().node.meta["example_value"] if _is_in_graph(variable) else otherwise

    def recipe_of_argument(self, variable: Any) -> Recipe:
        """Tensors and sizes are the graph's to pass, and Dynamo's to guard."""
        return (lambda values: None) if _is_in_graph(variable) else self.recipe(variable)

    def recipe(self, variable: Any) -> Recipe:
        variable = variable.realize()
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._recipe_of_function(variable)
        is_number = isinstance(variable, variables.SymNodeVariable | variables.ConstantVariable)
        if variable.source is not None and not is_number:
            index = len(self._sources)
            self._sources.append(variable.source)
            self.values.append(self._value_of(variable.source))
            return lambda values: values[index]
        if not is_number and not variable.is_python_constant():
            raise Unsupported(f"it gets a {variable.python_type().__name__} that the compiled code has made")
        value = self.constant(variable) if is_number else variable.guard_as_python_constant()
        if not (is_constant(value) or callable(value)):
            raise Unsupported(f"it gets a {type(value).__name__} that the compiled code has made")
        return lambda values: value

    def _recipe_of_function(self, variable: Any) -> Recipe:
        """For one that the compiled code has defined."""
        if variable.kwdefaults is not None:
            raise Unsupported("it gets a function with keyword defaults that the compiled code has made")
        code, namespace = variable.get_code(), variable.f_globals
        contents = map(
            self._tx.output.side_effects.load_cell, variable.closure.items if variable.closure else ()
        )
        cells = [self.recipe(content) for content in contents]
        defaults = [self.recipe(item) for item in variable.defaults.items] if variable.defaults else []
        return lambda values: FunctionType(
            code,
            namespace,
            None,
            tuple(default(values) for default in defaults) or None,
            tuple(CellType(cell(values)) for cell in cells),
        )

    def _value_of(self, source: Any) -> Any:
        root = self._tx.output.root_tx
        return source.get_value({"G": root.f_globals, "L": root.f_locals}, _get_closure_vars(), {})

    def guard(self, holds: Callable[..., bool]) -> None:
        """It is called with the sources' values before each run of the graph."""
        code = f"___fusemm_reads_are_unchanged({', '.join(source.name for source in self._sources)})"

        def FUSEMM_READS(builder: Any, guard: Any) -> None:
            known = _get_closure_vars() | {"___fusemm_reads_are_unchanged": holds}
            builder.add_python_lambda_leaf_guard_to_root([code], [code], known)

        install_guard(sources.GlobalStateSource().make_guard(FUSEMM_READS))

    def inputs_for(self, guards: Guards, function: Any, leaves: tuple[Any, ...]) -> list[Any]:
        """A variable for each tensor or buffer that the guards capture, and None for each other operand."""
        values = guards.values(function, leaves)
        assert values is not None
        self._check_unchanged(guards.steps, values)
        inputs: list[Any] = []
        for step in guards.captured:
            value = values[step]
            is_input = isinstance(value, torch.Tensor) or has_buffer(value)
            inputs.append(
                self.input_at(self._source_of(guards.steps, values, step), value) if is_input else None
            )
        return inputs

    def input_at(self, source: Any, value: Any) -> Any:
        """The variable of a tensor, or of a Quantized's buffer."""
        if self._value_of(source) is not value:
            raise Unsupported(f"{source.name} is not the tensor that the function reads there")
        if has_buffer(value):
            source, value = sources.AttrSource(source, "_buffer"), value._buffer
        return VariableTracker.build(self._tx, value, source)

    def _source_of(self, steps: Sequence[Step], values: Sequence[Any], index: int) -> Any:
        step, value = steps[index], values[index]
        for source, known in zip(self._sources, self.values, strict=True):
            if known is value:
                return source
        # Classes, modules and namespaces are the same in every call.
        is_shared = (
            step.load in (Load.ROOT, Load.FIXED) or step.argument == "__globals__" or isinstance(value, type)
        )
        if is_shared:
            return sources.GlobalSource(self._tx.output.install_global_by_id("___fusemm", value))
        if step.load is Load.ITEM and steps[step.source].argument == "__dict__":
            return sources.AttrSource(
                self._source_of(steps, values, steps[step.source].source), step.argument
            )
        if step.load not in _SOURCES or not variables.ConstantVariable.is_literal(step.argument):
            raise Unsupported("the function reaches a tensor in a way that Dynamo has no expression for")
        return _SOURCES[step.load](self._source_of(steps, values, step.source), step.argument)

    def _check_unchanged(self, steps: Sequence[Step], values: Sequence[Any]) -> None:
        """Dynamo puts off what the compiled code writes, so the function has not seen that."""
        effects = self._tx.output.side_effects
        names = {step.argument for step in steps if type(step.argument) is str}
        # Dynamo takes a write to another module's global for one to an attribute of that module.
        modules = (sys.modules.get(str(value.get("__name__"))) for value in values if type(value) is dict)
        read = {id(value) for value in (*values, *modules)}
        for address, variable in effects.id_to_variable.items():
            is_global = isinstance(variable, variables.NewGlobalVariable)
            if (is_global or address in read) and effects.is_modified(variable):
                written = effects.store_attr_mutations.get(variable)
                if written is None or names.intersection(written) or _is_container(variable):
                    raise Unsupported("the compiled code changes something that the function reads")


_SOURCES = {
    Load.ITEM: sources.DictGetItemSource,
    Load.INDEX: sources.GetItemSource,
    Load.ATTRIBUTE: sources.AttrSource,
    Load.CLASS_ATTRIBUTE: sources.AttrSource,
}


def has_buffer(operand: object) -> bool:
    """Not for an exported graph: it would store the bytes, and their layout is free to change."""
    return hasattr(type(operand), "_buffer") and not torch.compiler.is_exporting()


def _is_in_graph(variable: Any) -> bool:
    if isinstance(variable, variables.SymNodeVariable):
        return variable.python_type() is int
    return isinstance(variable, variables.TensorVariable) and issubclass(variable.python_type(), torch.Tensor)


def _is_container(variable: Any) -> bool:
    return issubclass(getattr(variable, "value_type", object), dict | list | set)
