"""Narrow and quantized products on each instruction set that the processor has."""

from math import inf, nan

import fusemm
import pytest
import torch
from codes import BITS, check, known, packed, values_of
from harness import HOST, assert_matches

pytestmark = pytest.mark.usefixtures("simd_level")

TYPES = [torch.float32, torch.bfloat16]


def linear(x, w):
    return (x @ w.mT).float()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", BITS)
def test_every_code_is_decoded(kind, dtype):
    fields = torch.diag(torch.arange(256) % (1 << BITS[kind]))
    q = fusemm.Quantized(packed(fields, BITS[kind]), torch.ones(256), kind, "row", (256, 256), dtype)
    for m in (1, 2, 3, 20):
        check(HOST, linear, torch.ones(m, 256, dtype=dtype), (q, values_of(fields, kind).double()))


@pytest.mark.parametrize("kind", ["int4", "int8", "e2m1"])
@pytest.mark.parametrize(
    ("block", "scale_dtype", "zero_points"),
    [
        (2, "bf16", False),
        (7, "f32", True),
        (16, "ue4m3", False),
        (32, "bf16", True),
        (48, "f32", False),
        (64, "ue8m0", False),
        (384, "f32", False),
        (512, "f16", True),
    ],
)
def test_every_code_finds_its_scale(kind, block, scale_dtype, zero_points):
    w = known(HOST, kind, block, (37, 2200), torch.bfloat16, zero_points, scale_dtype)
    for m in (1, 4, 40):
        check(HOST, linear, HOST.grid(m, 2200, dtype=torch.bfloat16), w)
    check(HOST, lambda g, w: (g @ w).float(), HOST.grid(40, 37, dtype=torch.bfloat16), w)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_int8_is_exact_in_any_layout(rows):
    a, b = (torch.randint(-128, 128, (count, 1300), dtype=torch.int8) for count in (rows, 100))
    a[0], b[0], b[1] = -128, -128, 127
    want = (a.long() @ b.long().mT).int()
    for left in (a, a.mT.contiguous().mT):
        for right in (b.mT, b.mT.contiguous()):
            assert torch.equal(fusemm.jit(torch.matmul)(left, right), want)


@pytest.mark.parametrize("place", [0, 200, 299])
@pytest.mark.parametrize("special", [2.0**-130, -(2.0**-126), inf, nan])
def test_one_special_bf16_among_many(place, special):
    x, w = HOST.grid(70, 300, dtype=torch.bfloat16), HOST.grid(90, 300, dtype=torch.bfloat16)
    x[50], w[7], w[80] = 0, 2.0**100, 0.25
    x[50, place] = special
    for operands in ((x, w), (w, x), (w, x.mT.contiguous().mT)):
        want = linear(*(operand.double() for operand in operands))
        assert_matches(fusemm.jit(linear)(*operands), want, exact=True)


def test_a_subnormal_sum_outlasts_later_blocks_and_the_store():
    x, w = torch.zeros(2, 64, 256, dtype=torch.bfloat16)
    x[:, 0] = w[:, 0] = 2.0**-65
    product = fusemm.jit(lambda x, w: x @ w.mT, config=fusemm.Config(tile=(64, 64, 64)))
    assert (product(x, w).double() == 2.0**-130).all()


def test_subnormal_scales_are_decoded():
    fields = torch.randint(16, (64, 256))
    q = fusemm.Quantized(
        packed(fields, 4), torch.full((64, 8), 2.0**-131), "int4", 32, (64, 256), torch.bfloat16
    )
    x = HOST.grid(64, 256, dtype=torch.bfloat16, step=2.0**100)
    check(HOST, linear, x, (q, values_of(fields, "int4").double() * 2.0**-131))


def test_a_tuning_record_of_the_plain_level_serves_those_that_extend_it(simd_level, monkeypatch):
    x, w = HOST.grid(40, 200, dtype=torch.bfloat16), HOST.grid(50, 200, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setenv("FUSEMM_SIMD", simd_level.replace("amx", "avx512").split("_")[0])
        HOST.check(linear, x, w, exact=True, strategy="autotune", level=1)
    assert "tuned at level 1" in str(check(HOST, linear, x, w))
