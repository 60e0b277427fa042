"""What Inductor's generated code calls for the operator: a launch that is bound when that code is loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.virtualized import V

from .. import operator
from ..buffers import quantized_in  # noqa: F401  (Generated code calls it.)


def bound(description: str) -> Callable[..., Any]:
    return operator.read(description).program.bound()


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    """The operator itself takes the first call of each size, and any that is out of the ordinary."""
    wrapper = V.graph.wrapper_code
    references = [tensor.codegen_reference() for tensor in node.inputs]
    (description, tensors, *rest), _ = node.unflatten_args(references, node.constant_args)
    outputs = rest[0] if len(rest) > 1 else []
    sizes = [wrapper.val_to_arg_str(size) for size in rest[-1]]
    read, name = operator.read(description), "fusemm_" + hashlib.sha256(description.encode()).hexdigest()[:16]
    wrapper.add_import_once(f"import {__name__} as fusemm_launches")
    wrapper.add_import_once(f"{name}_description = {description!r}")
    lists = [tensors, outputs, sizes] if outputs else [tensors, sizes]
    line = f"{node.python_kernel_name}({name}_description, {', '.join(f'[{_joined(x)}]' for x in lists)})"
    if read.is_self_contained:
        wrapper.add_import_once(f"{name} = fusemm_launches.bound({name}_description)")
        new = len(outputs) - len(read.program.updates)
        operands = read.operands(
            tensors, sizes, outputs[new:], "fusemm_launches.quantized_in({}, {!r})".format
        )
        given = f"({_joined(outputs[:new])})" if outputs else "None"
        line = f"{name}(({_joined(operands)}), {given}) or {line}"
    write_line(line if outputs else f"{node.get_name()} = {line}")


def _joined(items: Any) -> str:
    return "".join(f"{item}, " for item in items)


for _operator in (operator.RUN, operator.RUN_INTO):
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{_operator}"] = CustomCodegen(python=_write_call)
