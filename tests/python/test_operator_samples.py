"""PyTorch's samples of every operator are refused by jit, or have eager's values, types and gradients."""

from functools import cache
from itertools import count, islice

import fusemm
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.uint8, torch.bool]
ERROR = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

REFUSALS = (fusemm.Unsupported, fusemm.InvalidArgument)
SAMPLE_NUMBERS = count()

PRODUCTS = "matmul __rmatmul__ mm bmm mv dot linear addmm addmm.decomposed baddbmm addmv addbmm vdot"
# These are products only if they sum over an axis.
CONTRACTIONS = "einsum tensordot inner"
NORMS = "norm linalg.norm linalg.norm.subgradients_at_zero linalg.vector_norm masked.norm"

# Every sample of these runs, in every type for which PyTorch has it.
WHOLLY_ACCEPTED = """abs add sub mul true_divide neg addcmul clamp clamp_min clamp_max maximum minimum
    ceil floor trunc round sign square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos
    tanh erf erfc sigmoid relu relu6 leaky_relu elu gelu silu mish logsigmoid softplus hardtanh
    hardsigmoid hardswish glu eq ne lt le gt ge isnan isinf isposinf isneginf isfinite nan_to_num where
    masked_fill tril triu logical_and max.reduction_with_dim max.reduction_no_dim min.reduction_with_dim
    argmax argmin logsumexp var std softmax log_softmax layer_norm rms_norm reshape view flatten permute
    movedim expand flip chunk split stack outer index_select index_copy index_add
    scatter_add take take_along_dim
    acos acosh asin asinh atan atan2 atanh cosh sinh tan hypot deg2rad rad2deg logaddexp xlogy logit
    special.ndtr addcdiv lerp frac fmax fmin prelu celu selu softsign tanhshrink threshold softshrink
    hardshrink softmin group_norm normalize cosine_similarity cdist dist pairwise_distance norm norm.fro
    norm.inf var_mean std_mean aminmax prod cross_entropy nll_loss kl_div mse_loss l1_loss smooth_l1_loss
    huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits kron linalg.vecdot
    repeat tile roll fliplr flipud constant_pad_nd pad.constant pad.reflect pad.replicate
    pad.replicate_negative pad.circular diagonal linalg.diagonal diag diag_embed diagflat trace atleast_1d
    atleast_2d atleast_3d broadcast_tensors hstack vstack dstack column_stack pixel_shuffle
    pixel_unshuffle eye"""
# Some samples of these ask for more than the language has.
PARTLY_ACCEPTED = f"""{PRODUCTS} pow to half float long bool narrow cat transpose any all amax amin sum mean
    gather index_fill index_put scatter
    {CONTRACTIONS} addr arange count_nonzero nanmean nansum repeat_interleave topk linalg.norm
    linalg.vector_norm linalg.matrix_norm"""


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".").removeprefix("nn.functional.")


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    """PyTorch leaves the order of a tie open. Here the lowest position comes first."""
    ranked = x.sort(dim=dim, descending=largest, stable=True)
    return [part.narrow(dim, 0, k) if x.ndim else part for part in ranked]


def as_functions(op, sample):
    """The plain and the fused function of the sample's tensors alone, and those tensors."""
    leaves, nesting = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def filled(tensors):
        given = dict(zip(places, tensors, strict=True))
        return tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], nesting)

    def apply(first, args, kwargs):
        return op.op(first, *args, **kwargs)

    def fused(*tensors):
        operands = filled(tensors)
        # As arguments, floats are run-time scalars. In a closure they are constants.
        if next(SAMPLE_NUMBERS) % 2 and tensors:
            return fusemm.jit(apply)(*operands)
        return fusemm.jit(lambda anchor: apply(*operands))(torch.ones(()))

    def plain(*tensors):
        first, args, kwargs = filled(tensors)
        return (stable_topk if op.name == "topk" else op.op)(first, *args, **kwargs)

    return plain, fused, [leaves[place] for place in places]


def outcome(function, tensors, dtype_of=lambda tensor: tensor.dtype):
    """The results, and then a gradient or None for each tensor that requires one."""
    args = [t.detach().to(dtype_of(t)).requires_grad_(t.requires_grad) for t in tensors]
    results = tree_leaves(function(*args))
    tracked, wanted = ([t for t in group if t.requires_grad] for group in (results, args))
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randint(1, 4, t.shape, generator=generator).to(t.dtype) for t in tracked]
    gradients = torch.autograd.grad(tracked, wanted, weights, allow_unused=True) if tracked else ()
    return [*results, *gradients]


def widened(tensor):
    return torch.float64 if tensor.is_floating_point() else tensor.dtype


def as_summed(tensor):
    """An int8 product is int32 here, and wraps in PyTorch."""
    return torch.int32 if tensor.dtype == torch.int8 else tensor.dtype


def is_close(got, want, error):
    if not got.is_floating_point():
        return torch.equal(got, want)
    got, want = got.double(), want.to(got.dtype).double()
    # Where terms cancel, the error is that of the terms.
    typical = want.abs().nan_to_num(0, 0, 0).mean().item() if want.numel() else 0
    return torch.allclose(got, want, rtol=error, atol=error * max(typical, 0.1), equal_nan=True)


def describe(value):
    return None if value is None else (value.dtype, value.shape, value.requires_grad)


def is_accepted(op, sample):
    """Fails if the sample is accepted and comes out wrong."""
    function, fused, tensors = as_functions(op, sample)
    if op.name == "byte" and tensors[0].is_floating_point():
        tensors = [tensors[0].abs()]  # Out of range PyTorch's result is undefined, and ours saturates.
    try:
        found = outcome(fused, tensors)
    except REFUSALS:
        return False
    is_product = name_of(op) in PRODUCTS.split() or (
        name_of(op) in CONTRACTIONS.split() and found[0].dtype == torch.int32
    )
    eager = outcome(function, tensors, as_summed) if is_product else outcome(function, tensors)
    if name_of(op) in NORMS.split() and eager[-1] is None:
        eager[-1] = torch.zeros_like(tensors[0])  # The norm of order 0 has a gradient of 0, and not None.
    label = f"{name_of(op)} of {sample.summary()}"
    assert list(map(describe, found)) == list(map(describe, eager)), label
    error = max(ERROR.get(t.dtype, 0) for t in (*tensors, *eager) if t is not None)
    for index, (got, want) in enumerate(zip(found, eager, strict=True)):
        if got is not None and not is_close(got, want, error):
            # Eager has errors of its own: it rounds to 16 bits at each step.
            closer = outcome(function, tensors, widened)[index]
            assert is_close(got, closer, error), f"{label}: {got} for {want}"
    return True


def samples_of(op, dtype):
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    return op.sample_inputs_func(op, "cpu", dtype, has_gradient and dtype.is_floating_point)


@cache
def verdicts_on(name):
    """Whether each sample is accepted. An operator that is refused at first is not tried further."""
    torch.manual_seed(1)
    op = OPERATORS[name]
    types = [dtype for dtype in TYPES if dtype in op.supported_dtypes("cpu")]
    if not types or not any(is_accepted(op, sample) for sample in islice(samples_of(op, types[0]), 8)):
        return [False]
    return [is_accepted(op, sample) for dtype in types for sample in samples_of(op, dtype)]


# Jiterator's operators are for GPUs alone, and an empty tensor may hold anything.
OPERATORS = {
    name_of(op): op for op in op_db if not op.name.startswith("jiterator") and "empty" not in op.name
}


@pytest.mark.parametrize("name", WHOLLY_ACCEPTED.split())
def test_every_sample_is_right(name):
    assert all(verdicts_on(name))


@pytest.mark.parametrize("name", PARTLY_ACCEPTED.split())
def test_some_samples_are_right_and_none_is_wrong(name):
    assert any(verdicts_on(name))


def test_most_operators_agree_and_none_is_wrong():
    accepted = {name for name in OPERATORS if any(verdicts_on(name))}
    assert {"__radd__", "log_softmax.with_dtype"} <= accepted
    assert len(accepted) >= 300
