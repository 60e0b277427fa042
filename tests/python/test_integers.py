"""Integers wrap, and have the types that their library gives them."""

import fusemm
import numpy as np
import pytest
import torch
import torch.nn.functional as F

TYPES = ["int8", "uint8", "int16", "int32", "int64"]


def extremes(dtype):
    """Every pair of some values at the ends of the type's range and near 0."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, low + 1, low // 2, 0, 1, 3, 100, high // 2 + 1, high], dtype)
    return [grid.copy() for grid in np.meshgrid(values, values)]


def in_pytorch(a, b):
    total = a + b
    return (
        *(total, a - b, a * b, -a, a.abs(), a**3, a.square(), b - 2, a * 100 + 7),
        *(total > b, total == 0, torch.maximum(total, b), total.clamp(1, 100), total.abs(), total.sign()),
        *(
            total.float(),
            total.long(),
            total.bool(),
            total * 0.5,
            total.sum(0),
            total.amax(1),
            total.argmin(1),
        ),
        *(a.to(torch.int8), a.to(torch.uint8), total.to(torch.int16), a.int(), a.sum(0, dtype=torch.int8)),
        *(torch.where(a > b, total, a).double(), torch.cat((total, a.long())), a.add(b, alpha=3), a < 300),
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_pytorch_s_integers_wrap(target, dtype):
    args = [torch.from_numpy(array) for array in extremes(dtype)]
    got = target.jit(in_pytorch)(*(arg.to(target.device) for arg in args))
    torch.testing.assert_close(got, in_pytorch(*args), rtol=0, atol=0, check_device=False)


def in_numpy(a, b):
    total = a + b
    return (
        *(total, a - b, a * b, -a, np.abs(a), a**2, b - 2, total > b, total.max(0), total / 2),
        *(a.astype(np.int8), a.astype(np.uint8), total.astype(np.int64), a.sum(0, np.int8), np.any(total, 0)),
        *(a < 300, a == -1, a > -(2**40), np.clip(total, 1, 100), np.clip(a, -1000, 1000)),
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_numpy_s_integers_wrap(dtype):
    args = extremes(dtype)
    for got, want in zip(fusemm.jit(in_numpy)(*args), in_numpy(*args), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_number_that_numpy_refuses_is_refused():
    with pytest.raises(fusemm.InvalidArgument, match="300: it does not fit int8"):
        fusemm.jit(lambda a: a + 300)(np.ones(2, np.int8))


def test_an_operand_wraps_before_its_product_and_a_result_after(target):
    def product(a, b):
        h = (a + a) @ b
        return h, h.to(torch.int8), h.clamp(-128, 127).to(torch.int8)

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((5, 32), (32, 16)))
    h = (a + a).int() @ b.int()
    got = target.jit(product)(a.to(target.device), b.to(target.device))
    wanted = (h, h.to(torch.int8), h.clamp(-128, 127).to(torch.int8))
    torch.testing.assert_close(got, wanted, check_device=False)


def test_result_types(target):
    def typed(a, flags):
        return (
            F.hardtanh(a),
            F.hardtanh(a, -2.5, 2.5),
            F.relu6(a),
            a.clamp(0.5, 2),
            flags.square(),
            flags**2,
            flags.add(flags, alpha=2),
        )

    a = torch.arange(-4, 9, dtype=torch.int16, device=target.device)
    torch.testing.assert_close(target.jit(typed)(a, a > 0), typed(a, a > 0))
