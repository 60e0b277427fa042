"""What quantized layers compute. The back end of torch.compile takes these two into its regions."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F


def linear(x: Any, weight: Any, bias: Any) -> Any:
    return F.linear(x, weight, bias)


def conv1d(x: Any, weight: Any, bias: Any) -> Any:
    return F.linear(x, weight.mT, bias)
