"""Runs the graphs that the fusemm back end would hand to Inductor, whose C++ compiles are slow."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from fusemm._pytorch.inductor.backend import _JointPass, _Pass
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table


def rewritten(fn, decisions, options=None, **keywords):
    def compiler(module, inputs):
        _Pass(options or {}, decisions.append, None)(module.graph)
        module.recompile()
        return make_boxed_func(module)

    def partition(joint, inputs, **more):
        _JointPass(None)(joint.graph)
        return min_cut_rematerialization_partition(joint, inputs, **more)

    backend = aot_autograd(
        fw_compiler=compiler,
        decompositions=select_decomp_table(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return torch.compile(fn, backend=backend, fullgraph=True, **keywords)
