"""quantize and dequantize inside a function."""

import re

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import HOST, assert_matches

BF16 = torch.bfloat16

FORMS = [
    ("e4m3", "row", "f32"),
    ("e4m3", 128, "f32"),
    ("e5m2", 64, "bf16"),
    ("e4m3", 32, "ue8m0"),
    ("int8", 100, "f16"),
    ("int8", "tensor", "f32"),
    ("e4m3", (16, 128), "f32"),
    ("int4", 32, "f16"),
    ("int2", "row", "f32"),
    ("e2m1", 16, "ue4m3"),
]


def linear(x, w):
    return x @ w.mT


def described(q):
    return q.type, q.block, q.scale_dtype, q.shape, q.dtype, q.device


def assert_same(got, want):
    assert isinstance(got, fusemm.Quantized)
    assert described(got) == described(want)
    torch.testing.assert_close(
        fusemm.dequantize(got), fusemm.dequantize(want), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_results_and_values_are_those_of_quantizing_afterwards(target, form):
    def layer(x, w, bias):
        q = fusemm.quantize(linear(x, w) * 1.3 + bias, *form)
        return q, fusemm.dequantize(q), q + 0

    x, w = target.grid(2, 17, 32, dtype=BF16), target.grid(384, 32, dtype=BF16)
    bias = torch.zeros(17, 384, dtype=BF16, device=target.device)
    x[0, 3] = 0
    bias[5, 7] = 0 if form[1] == "tensor" else torch.inf
    want = fusemm.quantize(target.jit(lambda x, w, bias: linear(x, w) * 1.3 + bias)(x, w, bias), *form)
    got, values, acting = target.jit(layer)(x, w, bias)
    assert_same(got, want)
    assert_matches(values, fusemm.dequantize(want).cpu(), exact=True)
    assert_matches(acting, fusemm.dequantize(want).cpu(), exact=True)


def test_short_transposed_and_empty_results(target):
    def layer(x):
        return {"turned": fusemm.quantize(x, "int8", 32).mT, "empty": fusemm.quantize(x[:0], "e4m3", "row")}

    x = target.grid(5, 70)
    got, want = target.jit(layer)(x), layer(x)
    assert_same(got["turned"], want["turned"])
    assert_same(got["empty"], want["empty"])
    assert_matches(fusemm.matmul(x, got["turned"]), fusemm.matmul(x, want["turned"]).cpu(), exact=True)


@pytest.mark.parametrize(
    ("left", "right", "operands"),
    [
        (("e4m3", "row"), ("e4m3", "row"), r"\(e4m3\) times v \(e4m3\)"),
        (("int8", "row"), ("int8", "tensor"), r"\(int8\) times v \(int8\)"),
        (("e4m3", 128), ("e4m3", (128, 128)), r"\(e4m3 codes in groups of 128.* times v \(e4m3 codes"),
        (("e5m2", (10, 128)), ("e4m3", "row"), r"\(e5m2 codes in groups of 128.* times v \(e4m3 codes"),
        (("int4", 32), ("int8", "row"), r"\(bf16\) times v \(int8 codes"),
    ],
)
def test_an_operand_is_multiplied_as_its_codes(target, left, right, operands):
    def layers(x, w, v):
        return linear(fusemm.quantize(linear(x, w).relu(), *left), v).float()

    x, w = target.grid(70, 32, dtype=BF16), target.grid(256, 32, dtype=BF16)
    v = fusemm.quantize(torch.randn(40, 256, dtype=BF16, device=target.device), *right)
    fused = target.jit(layers)
    assert target.name == "cpu" or re.search(operands, str(fused.plan(x, w, v)))
    want = linear(fusemm.dequantize(fusemm.quantize(linear(x, w).relu(), *left)), fusemm.dequantize(v))
    assert (fused(x, w, v) - want).norm() < 4e-3 * want.norm()


@pytest.mark.parametrize("form", [("e4m3", 128), ("int8", 128, "bf16")])
def test_one_kernel_writes_codes_and_scales(form):
    layer = fusemm.jit(lambda x, w: fusemm.quantize(F.glu(linear(x, w)), *form), platform="h100")
    assert layer.plan(*torch.empty(2, 4096, 4096, dtype=BF16)).launches == 1


def test_dequantize_does_not_round_an_argument(target):
    q = fusemm.quantize(torch.randn(6, 40, dtype=BF16, device=target.device), "int8", 16)
    values = target.jit(lambda q: fusemm.dequantize(q.mT))(q)
    assert_matches(values, fusemm.dequantize(q).mT.cpu(), exact=True)


def test_the_text_form_parses_back():
    def layer(x):
        q = fusemm.quantize(x * 2, "e2m1", (2, 16), "ue8m0")
        return q, fusemm.dequantize(q), linear(x, q)

    x = np.linspace(-3, 5, 128, dtype=np.float32).reshape(4, 32)
    text = fusemm.jit(layer).text(x)
    assert fusemm.parse(text).text(x=x) == text
    written = fusemm.parse("return quantize(X * 2, 'e2m1', [2, 16], 'ue8m0')")(X=x)
    assert (
        fusemm.dequantize(written) == fusemm.dequantize(fusemm.quantize(x * 2, "e2m1", (2, 16), "ue8m0"))
    ).all()
    assert fusemm.parse("return quantize(X, int8, 8, f16)")(X=x).scale_dtype == "f16"
    with pytest.raises(fusemm.Unsupported, match="transposed Quantized"):
        fusemm.jit(lambda x: fusemm.quantize(x, "int8", 8).mT).text(x)


def test_a_gradient_passes_a_quantized_operand_but_not_through_it(target):
    def layers(x, u, w):
        return linear(fusemm.quantize(linear(x, u).relu(), "int8", "row"), w).sin()

    x, u, w = target.grid(9, 16), target.grid(32, 16), target.grid(8, 32, step=2**-8).requires_grad_()
    values = fusemm.dequantize(fusemm.quantize(linear(x, u).relu(), "int8", "row"))
    got, want = (
        torch.autograd.grad(y.sum(), w)[0] for y in (target.jit(layers)(x, u, w), linear(values, w).sin())
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    for fn in layers, lambda x, u, w: fusemm.quantize(linear(x, u), "int8", "row"):
        with pytest.raises(fusemm.Unsupported, match="quantize has no gradient"):
            target.jit(fn)(x, u.requires_grad_(), w)


def test_chunks_of_a_loss_keep_blocks_whole():
    def loss(x, w):
        return fusemm.dequantize(fusemm.quantize(linear(x, w), "int8", (32, 64))).square().sum(-1)

    x, w = HOST.grid(64, 8), HOST.grid(128, 8)
    assert_matches(HOST.jit(loss, chunk_rows=16)(x, w), loss(x, w), exact=False)


def test_what_cannot_be_done_is_refused():
    x, layer = torch.ones(4, 32), fusemm.jit(lambda x: fusemm.quantize(x, "int8", "row"))
    with pytest.raises(fusemm.InvalidArgument, match="immutable"):
        layer(x, out=torch.empty(1, dtype=torch.uint8))
    with pytest.raises(fusemm.Unsupported, match="immutable"):
        layer.prepare(x)
    with pytest.raises(fusemm.InvalidArgument, match="acts as f16"):
        layer(x.int())
    with pytest.raises(fusemm.InvalidArgument, match="dequantize takes"):
        fusemm.jit(lambda x: fusemm.dequantize(x + 1))(x)
    with pytest.raises(fusemm.Unsupported, match="class of what quantize gives"):
        fusemm.jit(lambda x: [x * isinstance(q, fusemm.Quantized) for q in [layer(x)]])(x)


def test_compiled_layers_hand_on_their_operands(target):
    first = target.jit(lambda x, w: fusemm.quantize(linear(x, w).relu(), "e4m3", 32))
    second = target.jit(linear)

    def model(x, w, v):
        hidden = first(x, w)
        y = second(hidden, v) * hidden.shape[0]
        again = fusemm.quantize(y, "int8", "row")
        return hidden, y, fusemm.dequantize(again)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows in 6, 6, 9:
        args = target.grid(rows, 16), target.grid(64, 16), target.grid(8, 64)
        (hidden, *got), (wanted_hidden, *want) = compiled(*args), model(*args)
        assert_same(hidden, wanted_hidden)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_codes_are_rounded_from_an_exact_quotient():
    """bf16 values over their scale often lie next to a tie, and the model never approximates."""
    layer = fusemm.jit(lambda x: fusemm.quantize(x, "e4m3", 128), platform="h100")
    source = layer.plan(torch.empty(64, 256, dtype=BF16)).source
    assert "op::div(" in source
    assert "fast::" not in source
