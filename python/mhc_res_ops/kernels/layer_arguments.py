"""What the layer's ops and its kernels must agree on. This imports no Triton."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gradients(NamedTuple):
    """Of the layer's outputs; None where there is no such output or the loss does not use it."""

    out: Tensor | None = None
    y: Tensor | None = None
    post: Tensor | None = None
    comb: Tensor | None = None


class Sources(NamedTuple):
    """The streams, and hc_post's other inputs if it is part of the call."""

    f: Tensor | None
    x: Tensor
    post: Tensor | None = None
    comb: Tensor | None = None


class Weights(NamedTuple):
    """hc_post alone has none."""

    fn: Tensor | None = None
    scale: Tensor | None = None
    base: Tensor | None = None
    norm_weight: Tensor | None = None


class Options(NamedTuple):
    """The defaults stand for options that an op does not have."""

    sinkhorn_iters: int = 1
    eps: float = 0.0
    rms_eps: float = 0.0
    norm_eps: float = 0.0
    convention: str = "deepseek"


def stats_length(n: int, mixes: int) -> int:
    """Of the row that the forward keeps for the backward: a token's mixes, its `pre`, then 1 / rms of its streams."""
    return (mixes + n + 4) // 4 * 4


def forward_outputs(
    shape: torch.Size, dtype: torch.dtype, mixes: int, fused: bool
) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """The sizes and dtypes of x', y, post', comb' and the statistics, or None for those that an op does not have."""
    *batch, n, width = shape
    head = mixes == n
    return [
        (tuple(shape), dtype) if fused else None,
        ((*batch, width), dtype),
        None if head else ((*batch, n), torch.float32),
        None if head else ((*batch, n, n), torch.float32),
        ((*batch, stats_length(n, mixes)), torch.float32),
    ]
