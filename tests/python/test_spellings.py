"""The spellings around a linear layer, in PyTorch, NumPy, einops and the neutral functions."""

import warnings

import einops
import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from einops.layers.torch import EinMix, Rearrange, Reduce
from fusemm import InvalidArgument, Unsupported
from fusemm._pytorch.capture.symbolic import autocast_as
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode


def traces_of(fn, *args):
    """The results of the last of ten calls, and how many of them ran the function."""
    runs = []

    def counted(*args):
        runs.append(1)
        return fn(*args)

    fused = fusemm.jit(counted)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = [fused(*args) for _ in range(10)]
    return results[-1], len(runs)


def packs_and_unpacks(h):
    packed, shapes = einops.pack([h, h[:, 0]], "b * d")
    return einops.unpack(packed * 2, shapes, "b * d")[0]


EINOPS = {
    "rearrange": lambda h: einops.rearrange(h, "b s (n d) -> b n s d", n=2),
    "a list": lambda h: einops.rearrange([h, -h], "two b s d -> b s (d two)"),
    "mean": lambda h: einops.reduce(h, "b s (n d) -> b n", "mean", n=2),
    "max": lambda h: einops.reduce(h, "b s d -> d b", "max"),
    "prod": lambda h: einops.reduce(h, "b s d -> s", "prod"),
    "repeat": lambda h: einops.repeat(h, "b s d -> b (s copy) d", copy=3),
    "einsum": lambda h: einops.einsum(h, h, "batch i dim, batch j dim -> batch i j"),
    "pack": packs_and_unpacks,
    "parse_shape": lambda h: h * einops.parse_shape(h, "_ s _")["s"],
}


@pytest.mark.parametrize("convert", [torch.from_numpy, np.asarray], ids=["torch", "numpy"])
@pytest.mark.parametrize("name", EINOPS)
def test_einops_is_traced_once(name, convert):
    x, w = convert(torch.randn(2, 3, 5).double().numpy()), convert(torch.randn(5, 8).double().numpy())
    got, traces = traces_of(lambda x, w: EINOPS[name](x @ w), x, w)
    torch.testing.assert_close(got, EINOPS[name](x @ w))
    assert traces == 1


def test_the_layers_of_einops():
    model = nn.Sequential(
        Rearrange("b (s d) -> b s d", d=4),
        EinMix("b s d -> b s (n e)", weight_shape="d n e", bias_shape="n e", d=4, n=2, e=3),
        Reduce("b s e -> b e", "max"),
    )
    x = torch.randn(5, 12)
    got, traces = traces_of(model, x)
    torch.testing.assert_close(got, model(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model[1].weight) for y in (got, model(x))))
    assert traces == 1

    fused = fusemm.jit(model)
    fused(x)
    model[2].reduction = "sum"
    torch.testing.assert_close(fused(x), model(x))


LOSSES = {
    "MSELoss": lambda: nn.MSELoss(reduction="sum"),
    "L1Loss": nn.L1Loss,
    "SmoothL1Loss": lambda: nn.SmoothL1Loss(beta=0.3),
    "HuberLoss": nn.HuberLoss,
    "SoftMarginLoss": nn.SoftMarginLoss,
    "KLDivLoss": lambda: nn.KLDivLoss(reduction="batchmean"),
    "BCEWithLogitsLoss": lambda: nn.BCEWithLogitsLoss(torch.rand(6), pos_weight=torch.rand(6)),
    "CrossEntropyLoss": lambda: nn.CrossEntropyLoss(torch.rand(6), label_smoothing=0.1),
    "NLLLoss": lambda: nn.NLLLoss(ignore_index=2),
    "CosineSimilarity": nn.CosineSimilarity,
    "PairwiseDistance": nn.PairwiseDistance,
}


@pytest.mark.parametrize("name", LOSSES)
def test_modules(name):
    layers = nn.Sequential(
        nn.Linear(8, 4), nn.PReLU(4), nn.SELU(inplace=True), nn.ConstantPad1d(1, 0.5), nn.GroupNorm(2, 6),
        nn.CELU(0.5, inplace=True), nn.Softsign(), nn.Threshold(-0.2, -1.0, inplace=True),
    )  # fmt: skip
    loss, x = LOSSES[name](), torch.randn(5, 8)
    y = torch.arange(5) if name in ("CrossEntropyLoss", "NLLLoss") else torch.rand(5, 6)
    got, traces = traces_of(lambda x, y: loss(layers(x), y).sum(), x, y)
    want = loss(layers(x), y).sum()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(total, [*layers.parameters()]) for total in (got, want)))
    assert traces == 1


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss, F.huber_loss])
def test_a_loss_s_weight_is_not_dropped(loss, reduction):
    x, y, weight = torch.randn(3, 4), torch.randn(3, 4), torch.rand(3, 4)
    want = loss(x, y, reduction=reduction, weight=weight)
    torch.testing.assert_close(fusemm.jit(loss)(x, y, reduction=reduction, weight=weight), want)
    torch.testing.assert_close(fusemm.jit(lambda x: loss(x, y, reduction=reduction, weight=weight))(x), want)


def test_in_place_forms_and_views():
    def fn(x):
        h = x @ x
        kept, copied = h.diagonal(), h.diag()
        h.lerp_(x, 0.25).addcdiv_(x, x.cosh(), value=2).atan2_(x).tan_()
        torch.linalg.diagonal(h, offset=1).fill_(7)
        torch.atleast_3d(h).mul_(2)
        h.roll(1).zero_(), h.repeat(1, 1).zero_(), F.pad(h, (0, 0)).zero_()
        return h, kept, copied

    x = torch.randn(4, 4, dtype=torch.float64)
    torch.testing.assert_close(fusemm.jit(fn)(x), fn(x))


def test_results_have_their_fields():
    def fn(x):
        return x.aminmax(dim=0).max, x.topk(1).indices, fusemm.topk(x, 1, axis=0).values

    x = torch.randn(4, 5)
    torch.testing.assert_close(fusemm.jit(fn)(x), (x.amax(0), x.argmax(1, True), x.amax(0, True)))


def test_a_float_that_chooses_a_formula_is_traced_for_each_value():
    x, norm = torch.randn(4, 5), fusemm.jit(lambda x, p: x.norm(p + 1, 1))
    for p in (0.0, 1.0, 2.0, 0.0):
        torch.testing.assert_close(norm(x, p), x.norm(p + 1, 1))


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda h: h.repeat_interleave(h.argmax(0), 1), Unsupported, "depend on values"),
        (lambda h: torch.linalg.matrix_norm(h, 2), Unsupported, "only 'fro'"),
        (lambda h: torch.linalg.norm(h, 1), Unsupported, "only 'fro'"),
        (lambda h: torch.einsum("ij->ji", h).add_(1), Unsupported, "may or may not be shared"),
        (lambda h: F.pad(h, (4, 0), "reflect"), InvalidArgument, "too short"),
        (lambda h: F.pad(h, (1, 1, 1, 1), "reflect"), Unsupported, "all axes but the first"),
        (lambda h: F.pad(h, (-3, -2)), InvalidArgument, "drop more"),
        (lambda h: h.repeat(2), InvalidArgument, "a count for each axis"),
        (lambda h: h.long().norm(), InvalidArgument, "floating type"),
        (lambda h: torch.cdist(h, h.mT), InvalidArgument, r"\[3, 4\] and \[4, 3\]"),
        (lambda h: torch.cdist(h, h, -1), InvalidArgument, "at least 0"),
        (lambda h: F.prelu(h, h[:, 0]), InvalidArgument, "a vector of 4"),
        (lambda h: F.binary_cross_entropy_with_logits(h, h[0]), InvalidArgument, "target has shape"),
        (lambda h: F.huber_loss(h, h, delta=0.0), InvalidArgument, "above 0"),
    ],
)
def test_refusals(fn, error, message):
    with pytest.raises(error, match=message):
        fusemm.jit(fn)(torch.ones(3, 4))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_result_types_under_autocast(device):
    def everything(x, h, labels):
        unary = """tan asin acos atan sinh cosh asinh acosh atanh arcsin prod nansum nanmean norm trace diag
            logit frac selu celu"""
        paired = "atan2 hypot logaddexp xlogy fmax kron inner cdist dist tensordot"
        losses = """kl_div mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss cosine_similarity
            binary_cross_entropy_with_logits pairwise_distance cross_entropy"""
        results = {"cross_entropy of labels": F.cross_entropy(h, labels), "nll_loss": F.nll_loss(h, labels)}
        for kind, y in (("wide", x), ("narrow", h)):
            found = {
                **{name: getattr(torch, name)(y) for name in unary.split()},
                **{name: getattr(torch, name)(y, y) for name in paired.split()},
                **{name: getattr(F, name)(y, y) for name in losses.split()},
                **{name: getattr(torch.linalg, name)(y) for name in ("norm", "vector_norm", "matrix_norm")},
                **{mode: F.pad(y, (1, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")},
                **{terms: torch.einsum(terms, y, y) for terms in ("ij,jk", "ij,ij->ij", "ij,ij->i")},
                "mixed einsum": torch.einsum("ij,jk", y, h),
                "mixed tensordot": torch.tensordot(y, h if device == "cuda" else y, 1),
                "weighted": F.l1_loss(y, y, reduction="none", weight=y),
                "normalize": F.normalize(y),
                "softmin": F.softmin(y, 1),
                "group_norm": F.group_norm(y, 2),
                "prelu": F.prelu(y, x[0]),
                "vecdot": torch.linalg.vecdot(y, y),
                "addr": torch.addr(y, y[0], y[0]),
                "addbmm": torch.addbmm(y, y[None], y[None]),
                "addcdiv": torch.addcdiv(h, y, h),
            }
            results |= {f"{kind} {name}": result for name, result in found.items()}
        return results

    # Fake tensors need no GPU, but torch.autocast would ask for one.
    with FakeTensorMode(), autocast_as(device, torch.float16), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = torch.empty(4, 4, device=device)
        args = x, x.half(), torch.empty(4, dtype=torch.int64, device=device)
        got, want = (fn(*args) for fn in (fusemm.jit(everything), everything))
    assert [name for name in want if got[name].dtype != want[name].dtype] == []


NUMPY = {
    "ufuncs": lambda h: np.arctan(h) + np.tan(h) + np.sinh(h) + np.cosh(h) + np.arcsinh(h) + np.radians(h),
    "pairs": lambda h: np.arctan2(h, 2) + np.hypot(h, h[0]) + np.logaddexp(h, h[:, :1]) + np.fmin(h, 1),
    "prod": lambda h: h.prod(1) + np.prod(h, (0, 1), keepdims=True) + np.prod(h, ())[:, 0],
    "nan": lambda h: np.nansum(h, 0) + np.nanmean(h, 0) + np.count_nonzero(h, axis=0),
    "trace by einsum": lambda h: np.einsum("ii", h[:, :3]),
    "sum by einsum": lambda h: np.einsum("ij,i->j", h, np.float32([1, 2, 3]), optimize=True),
    "tensordot": lambda h: np.tensordot(h, h * 0.5, (0, 0)) + np.inner(h.T, h.T * 0.5) + np.outer(h[0], h[1]),
    "vecdot": lambda h: np.vecdot(h, h),
    "kron": lambda h: np.kron(h, h[0]),
    "norm": lambda h: (
        np.linalg.norm(h) + np.linalg.norm(h, 1, axis=0) + np.linalg.norm(h, "fro", keepdims=True)
    ),
    "vector_norm": lambda h: np.linalg.vector_norm(h, ord=np.inf, axis=1),
    "repeat": lambda h: h.repeat(2, axis=1).ravel() - np.repeat(h, 2)[::-1],
    "tile": lambda h: np.tile(h, 2) + np.tile(h[0], (2, 1, 2)),
    "roll": lambda h: np.roll(h, 5) + np.roll(h, -1, (0, 1)) + np.roll(h, (1, 2), 1),
    "pad": lambda h: np.pad(h, ((1, 0), (2, 3)), constant_values=7),
    "pad modes": lambda h: (
        np.pad(h, 2, "edge") + np.pad(h, (2, 2), "reflect") * np.pad(h, [[2], [2]], "wrap")
    ),
    "diagonals": lambda h: np.diag(np.diag(h, 1), -1) + np.diagflat(h[0]) + h.diagonal(-1)[0],
    "trace": lambda h: h.trace(1),
    "hstack": lambda h: np.hstack([h[0], 1.5, h[1]]),
    "stacks": lambda h: np.dstack([np.vstack([h, h[0]]), np.column_stack([h.T, h[1]])]),
    "flips": lambda h: np.fliplr(h) - np.flipud(h) + np.atleast_3d(h)[..., 0] + np.atleast_2d(h[0]),
    "arange": lambda h: h * np.arange(0.5, 2.5, 0.5, like=h),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize("name", NUMPY)
def test_numpy(name, dtype):
    h = (3 * torch.randn(3, 4)).numpy().astype(dtype)
    got, want = fusemm.jit(NUMPY[name])(h), np.asarray(NUMPY[name](h))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


NEUTRAL = [
    *((name, getattr(torch, name), "x") for name in ("tan", "atan", "sinh", "cosh", "selu", "celu", "prod")),
    *((name, getattr(torch, name), "x, y") for name in ("atan2", "logaddexp", "cdist", "tensordot")),
    *((name, getattr(F, name), "x, y") for name in ("mse_loss", "l1_loss", "kl_div", "cosine_similarity")),
    *((name, getattr(F, name), "x, labels") for name in ("cross_entropy", "nll_loss")),
    ("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, "x, y, y"),
    ("softsign", F.softsign, "x"),
    ("prelu", F.prelu, "x, y[0]"),
    ("lerp", torch.lerp, "x, y, 0.3"),
    ("vector_norm", torch.linalg.vector_norm, "x, 3.0, 1"),
    ("normalize", F.normalize, "x, 1.0"),
    ("tile", torch.tile, "x, (2, 1, 3)"),
    ("repeat_interleave", torch.repeat_interleave, "x, 2, 1"),
    ("roll", torch.roll, "x, 1, 1"),
    ("pad", F.pad, "x, (1, 2), 'constant', 0.5"),
    ("diagonal", torch.diagonal, "x, 1"),
]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(("name", "eager", "arguments"), NEUTRAL, ids=[row[0] for row in NEUTRAL])
def test_neutral_names_and_the_text_form(name, eager, arguments):
    tensors = {"x": torch.randn(3, 4), "y": torch.rand(3, 4), "labels": torch.arange(3)}
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    want = eager(*eval(f"({arguments},)", {}, tensors))
    torch.testing.assert_close(getattr(fusemm, name)(*eval(f"({arguments},)", {}, arrays)), want.numpy())
    program = fusemm.parse(f"x; y; labels; {name}({arguments})")
    torch.testing.assert_close(program(**tensors), want)
