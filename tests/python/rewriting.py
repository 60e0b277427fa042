"""Runs the graphs that the fusemm back end would hand to Inductor, whose C++ compiles are slow."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from fusemm._pytorch.inductor.backend import _followed_by, _JointPass, _Pass
from fusemm._pytorch.inductor.taker import Taker
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table


def rewritten(fn, decisions, options=None, is_early=True, fullgraph=True, **keywords):
    """Unless it `is_early`, nothing is taken before Inductor's graphs, as under a checkpoint."""
    taker = Taker(options or {}, decisions.append)

    def compiler(module, inputs):
        _Pass(taker, None)(module.graph)
        module.recompile()
        return make_boxed_func(module)

    def partition(joint, inputs, **more):
        _JointPass(None)(joint.graph)
        return min_cut_rematerialization_partition(joint, inputs, **more)

    def backend(module, inputs):
        finish = taker.take_calls(module) if is_early else None
        trace = aot_autograd(
            fw_compiler=compiler,
            decompositions=select_decomp_table(),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )
        return _followed_by(trace(module, inputs), finish)

    return torch.compile(fn, backend=backend, fullgraph=fullgraph, **keywords)
