"""The type in which autocast runs each operation of the language."""

from __future__ import annotations

from typing import Any

import torch

from .._native import InvalidArgument
from .proxy import Proxy

# The types that autocast converts.
TYPES = (torch.float16, torch.bfloat16, torch.float32)


def _has_policy(operator: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key))


_NARROWED = {"matmul", "mm", "bmm", "linear", "addmm", "baddbmm", "addbmm", "vecdot", "prelu"}
_WIDENED = {
    *("cross_entropy", "nll_loss", "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("soft_margin_loss", "binary_cross_entropy_with_logits", "cdist", "prod"),
}

_WIDENED_ON_CPU = {*_WIDENED, "binary_cross_entropy", "trace"}
# These have no policy on the CPU, but may call a product that has.
_CONTRACTIONS = {"einsum": torch.einsum, "tensordot": torch._VF.tensordot, "inner": torch.inner}
_PADDING_OPERATORS = {"reflect": "reflection_pad", "replicate": "replication_pad"}

_NARROWED_ON_CUDA = {*_NARROWED, "mv", "addmv", "addr", "einsum"}
_WIDENED_ON_CUDA = {
    *_WIDENED,
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "square", "reciprocal", "rsqrt", "softplus"),
    *("tan", "asin", "arcsin", "acos", "arccos", "sinh", "cosh"),
    *("sum", "logsumexp", "softmax", "log_softmax", "softmin", "layer_norm", "group_norm", "normalize"),
    *("norm", "vector_norm", "linalg_norm", "matrix_norm", "dist", "pairwise_distance", "cosine_similarity"),
}
if _has_policy("rms_norm", "AutocastCUDA"):  # Only newer releases.
    _WIDENED_ON_CUDA.add("rms_norm")
_PROMOTED_ON_CUDA = {"dot", "vdot", "tensordot", "inner"}


def is_tensor_proxy(operand: object) -> bool:
    return isinstance(operand, Proxy) and not operand._value.is_weak


def type_on_cpu(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], narrow: Any) -> Any:
    """None if the operands keep their types."""
    if name in _NARROWED:
        return narrow
    if name in _CONTRACTIONS:
        return narrow if _calls_a_product(name, args, kwargs) else None
    if name == "pad" and (operator := _PADDING_OPERATORS.get(args[2])) and 1 <= len(args[1]) // 2 <= 3:
        return torch.float32 if _has_policy(f"{operator}{len(args[1]) // 2}d", "AutocastCPU") else None
    return torch.float32 if name in _WIDENED_ON_CPU else None


def type_on_cuda(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], narrow: Any) -> Any:
    """None if the operands keep their types."""
    if name == "binary_cross_entropy":
        raise InvalidArgument(
            "CUDA's autocast refuses binary_cross_entropy as unsafe: use binary_cross_entropy_with_logits"
        )
    if name in _PROMOTED_ON_CUDA:
        types = {operand.dtype for operand in (*args, *kwargs.values()) if is_tensor_proxy(operand)}
        return torch.float32 if torch.float32 in types else None
    # PyTorch divides a number by multiplying it with the reciprocal.
    is_reciprocal = name == "div" and bool(args) and not is_tensor_proxy(args[0])
    if is_reciprocal or (name in _WIDENED_ON_CUDA and kwargs.get("dtype") is None):
        return torch.float32
    return narrow if name in _NARROWED_ON_CUDA else None


def _calls_a_product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """That depends on which sizes are 1, so PyTorch is asked with a miniature of the call."""

    def miniature(operand: Any) -> Any:
        if not isinstance(operand, Proxy):
            return operand
        return torch.zeros([min(size, 2) for size in operand.shape], dtype=torch.float32, device="cpu")

    try:
        keywords = {keyword: miniature(arg) for keyword, arg in kwargs.items()}
        return bool(_CONTRACTIONS[name](*map(miniature, args), **keywords).dtype != torch.float32)
    except (RuntimeError, IndexError, TypeError, ValueError):  # The language will name the fault.
        return True
