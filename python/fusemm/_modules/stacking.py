"""Experts that a checkpoint holds one by one, as the one tensor that a model holds."""

from __future__ import annotations

from typing import Any

import torch

from .._native import Unsupported
from .._quantized import Quantized
from .stored import from_parts


def stacked(experts: list[list[Any]]) -> Any:
    """[experts, rows, columns], from each expert's matrices, whose rows follow each other."""
    matrices = [matrix for expert in experts for matrix in expert]
    if len({tuple(map(_format_of, expert)) for expert in experts}) > 1 or (
        len({_format_of(matrix)[1:] for matrix in matrices}) > 1
    ):
        raise Unsupported("its pieces differ in shape or format")
    first, count = matrices[0], len(experts)
    if type(first) is not Quantized:
        return torch.cat(matrices).unflatten(0, (count, -1))

    pieces = [matrix._parts() for matrix in matrices]
    block: Any = first.block
    if len({tuple(piece) for piece in pieces}) > 1 or not _all_share(pieces, "column_order"):
        raise Unsupported("its pieces differ in their parts, or each has its own order of columns")
    if not _all_share(pieces, "tensor_scale"):
        for piece in pieces:
            piece["scales"] = piece["scales"].float() * piece.pop("tensor_scale")
    grids = [name for name in ("scales", "zero_points") if name in pieces[0]]
    is_tile = isinstance(block, tuple)
    if block == "tensor" or (is_tile and any(matrix.shape[0] % block[0] for matrix in experts[0][:-1])):
        # A block would span two pieces, so each row gets scales of its own.
        for piece, matrix in zip(pieces, matrices, strict=True):
            rows = torch.arange(matrix.shape[0], device="cpu") // (block[0] if is_tile else matrix.shape[0])
            piece.update({name: torch.atleast_2d(piece[name])[rows] for name in grids})
        block = block[1] if is_tile else "row"

    joined = {
        name: torch.cat([piece[name] for piece in pieces]).unflatten(0, (count, -1))
        for name in ("data", *grids)
    }
    shape = count, joined["data"].shape[1], first.shape[1]
    return from_parts(pieces[0] | joined, first.type, block, shape, first.dtype)


def _format_of(matrix: Any) -> tuple[object, ...]:
    """The first item is the number of rows."""
    coding = (matrix.type, matrix.block, matrix.scale_dtype) if type(matrix) is Quantized else ()
    return *matrix.shape, *coding


def _all_share(pieces: list[dict[str, Any]], name: str) -> bool:
    return name not in pieces[0] or all(torch.equal(piece[name], pieces[0][name]) for piece in pieces)
