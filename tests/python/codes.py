"""Quantized operands whose codes and scales are known, and what they mean, worked out in PyTorch."""

import fusemm
import torch
import torch.nn.functional as F
from harness import assert_matches, listed, widen

BITS = {"int8": 8, "int4": 4, "int2": 2, "e4m3": 8, "e5m2": 8, "e2m1": 4}
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def block_sizes(block, shape):
    """Rows and columns, for any block but "tensor"."""
    return (1, shape[-1]) if block == "row" else (1, block) if isinstance(block, int) else block


def grid_of(block, shape):
    if block == "tensor":
        return ()
    rows, columns = block_sizes(block, shape)
    return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


def spread(grid, block, shape):
    """From a value for each block to one for each element."""
    if block == "tensor":
        return grid.expand(shape)
    rows, columns = block_sizes(block, shape)
    return grid.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def packed(fields, bits, word=torch.uint8):
    fields = F.pad(fields, (0, -fields.shape[-1] % (8 * word.itemsize // bits))).unflatten(
        -1, (-1, 8 // bits)
    )
    return (fields << torch.arange(0, 8, bits)).sum(-1).to(torch.uint8).view(word)


def values_of(fields, kind):
    if kind in FP8:
        return fields.to(torch.uint8).view(FP8[kind]).float()
    half = 1 << BITS[kind] - 1
    return E2M1[fields] if kind == "e2m1" else ((fields ^ half) - half).float()


def as_scales(scales, scale_dtype):
    """Powers of two in that type, and the tensor's scale."""
    if scale_dtype == "ue8m0":
        return (scales.log2() + 127).to(torch.uint8), None
    if scale_dtype == "ue4m3":
        return (scales * 64).to(FP8["e4m3"]), 1 / 64
    return scales.to({"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[scale_dtype]), None


def known(target, kind, block, shape, dtype=torch.float16, zero_points=False, scale_dtype="f32", order=None):
    """A Quantized and its values in float64. They are so few that their products sum exactly in f32."""
    if kind in FP8:
        fields = (torch.randint(-7, 8, shape) / 2).to(FP8[kind]).view(torch.uint8).long()
    elif kind == "int8":
        fields = torch.randint(-20, 21, shape) % 256
    else:
        fields = torch.randint(1 << BITS[kind], shape)
    scales = 2.0 ** torch.randint(-3, 0, grid_of(block, shape))
    points = torch.randint(-2, 3, scales.shape) * zero_points
    given, of_tensor = as_scales(scales, scale_dtype)
    data, *tables = (part.to(target.device) for part in (packed(fields, BITS[kind]), given, points.char()))
    optional = (
        tables[1] if zero_points else None,
        of_tensor,
        None if order is None else order.to(target.device),
    )
    q = fusemm.Quantized(data, tables[0], kind, block, shape, dtype, *optional)
    values = (values_of(fields, kind) - spread(points, block, shape)) * spread(scales, block, shape)
    return q, values.double()[..., slice(None) if order is None else order.argsort()]


def check(target, fn, *args, exact=True, **options):
    """Each argument is a tensor or what `known` gives. Returns the plan."""
    given = [arg[0] if isinstance(arg, tuple) else arg for arg in args]
    plain = [arg[1] if isinstance(arg, tuple) else widen(arg) for arg in args]
    function = target.jit(fn, **options)
    for result, want in zip(listed(function(*given)), listed(fn(*plain)), strict=True):
        assert_matches(result, want, exact)
    return function.plan(*given)
