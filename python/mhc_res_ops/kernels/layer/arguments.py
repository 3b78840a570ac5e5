"""What the layer's ops and its kernels must agree on. This imports no Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sources(NamedTuple):
    """The streams, and hc_post's other inputs if it is part of the call. Inside a kernel these are addresses."""

    x: Tensor
    f: Tensor | None = None
    post: Tensor | None = None
    comb: Tensor | None = None  # None beside an f stands for the identity


class Weights(NamedTuple):
    """hc_post alone has none, and hc_collapse only the last."""

    fn: Tensor | None = None
    scale: Tensor | None = None
    base: Tensor | None = None
    norm_weight: Tensor | None = None

    def contiguous(self) -> "Weights":
        for weight in self:
            if weight is not None and not weight.is_contiguous():
                return Weights(*[None if each is None else each.contiguous() for each in self])
        return self


class Options(NamedTuple):
    """The defaults stand for options that an op does not have."""

    sinkhorn_iters: int = 1
    eps: float = 0.0
    rms_eps: float = 0.0
    norm_eps: float = 0.0
    convention: str = "deepseek"
    post_scale: float = 2.0
    post_eps: float = 0.0
    rms_eps_outside: bool = False
    shifted: bool = False  # y is collapsed with a given pre, and the one that the streams give is a result


class Outputs(NamedTuple):
    """The sizes and dtypes of the forward's results. Those that an op does not have are None."""

    out: Any  # x'
    y: Any
    pre: Any  # of the shifted layer
    post: Any
    comb: Any
    stats: Any  # a StatsRow for each token


class Gradients(NamedTuple):
    """Of the layer's outputs; None where there is no such output or the loss does not use it."""

    out: Tensor | None = None
    y: Tensor | None = None
    post: Tensor | None = None
    comb: Tensor | None = None
    pre: Tensor | None = None


class PackedGradients(NamedTuple):
    """Of the layer's inputs. Those after x and f are float32, a pair is flat, and what does not apply is empty."""

    x: Tensor | None  # None where it is the gradient of x' itself
    f: Tensor
    comb_and_post: Tensor
    fn_and_norm_weight: Tensor
    base_and_scale: Tensor
    pre: Tensor | None = None  # of the shifted layer


def row_length(values: int) -> int:
    """Rows of float32 are padded to 16 bytes, so that they can move in vectors."""
    return (values + 3) // 4 * 4


@dataclass(frozen=True)
class StatsRow:
    """Where the values lie that the forward keeps of each token for the backward. The mixes come first.

    Exported programs record the length, so it cannot change.
    """

    pre: int  # that y was collapsed with
    inverse_rms: int  # of the token's streams; it also fills the padding
    length: int


def stats_row(n: int, mixes: int) -> StatsRow:
    return StatsRow(pre=mixes, inverse_rms=mixes + n, length=row_length(mixes + n + 1))


def has_matrix(n: int, fn_rows: int) -> bool:
    """Whether fn has rows for comb, beyond those for pre and post."""
    return fn_rows > 2 * n


def room_for_mixes(n: int, fn_rows: int) -> int:
    """The layer without a matrix leaves room for the mixes of one, and so shares the full layer's tiles and kernels."""
    return (2 + n) * n if fn_rows == 2 * n else fn_rows


def describe_outputs(x_shape: torch.Size, dtype: torch.dtype, fn_rows: int, with_post: bool, shifted: bool) -> Outputs:
    """The size and the dtype of each. Without a matrix comb is empty, since a registered op cannot return None."""
    *batch, n, width = x_shape
    head, side = fn_rows == n, n if has_matrix(n, fn_rows) else 0
    return Outputs(
        out=(tuple(x_shape), dtype) if with_post else None,
        y=((*batch, width), dtype),
        pre=((*batch, n), torch.float32) if shifted else None,
        post=None if head else ((*batch, n), torch.float32),
        comb=None if head else ((*batch, side, side), torch.float32),
        stats=((*batch, stats_row(n, room_for_mixes(n, fn_rows)).length), torch.float32),
    )
