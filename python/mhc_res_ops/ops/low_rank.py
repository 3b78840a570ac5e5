"""Randomised truncated SVD."""

from typing import Any

from torch import Tensor

from .. import reference
from ..kernels import SVD_MAX_SIDE
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register
from .svd import checked_side, factor_shapes, svd

MAX_ITERS = 100
MAX_INT = 2**63 - 1


def svd_lowrank(
    x: Tensor, rank: int, *, oversample: int = 8, iters: int = 2, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Nearly `svd(x, rank=rank)`, for matrices of any size, and in far less time if `rank` is small.

    It decomposes the part of `x` that lies in `rank + oversample` directions, which it finds by `iters` power steps
    from a random start. The same `seed` gives the same start on every device. PyTorch's generators are left alone.
    """
    side = checked_side(x)
    require.integer("rank", rank, 1, side)
    require.integer("oversample", oversample, 0, MAX_INT)
    require.integer("iters", iters, 0, MAX_ITERS)
    require.integer("seed", seed, 0, MAX_INT)
    if rank + oversample >= side:
        return svd(x, rank=rank)
    return _call(x, rank, oversample, iters, seed, requested() if rank + oversample <= SVD_MAX_SIDE else "reference")


def _fake(x: Tensor, rank: int, **_: Any) -> tuple[Tensor, ...]:
    return tuple(map(x.new_empty, factor_shapes(x.shape, rank)))


def _svd_lowrank(
    x: Tensor, rank: int, oversample: int, iters: int, seed: int, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    import mhc_res_ops.kernels.svd.low_rank as kernels

    return kernels.forward(x, kernels.Settings(rank, oversample, iters, seed))


@backward_op(fake=lambda x, **_: x.new_empty(x.shape))
def _svd_lowrank_backward(
    grad_u: Tensor | None,
    grad_s: Tensor | None,
    grad_vh: Tensor | None,
    x: Tensor,
    rank: int,
    oversample: int,
    iters: int,
    seed: int,
) -> Tensor:
    import mhc_res_ops.kernels.svd.low_rank as kernels

    return kernels.backward(grad_u, grad_s, grad_vh, x, kernels.Settings(rank, oversample, iters, seed))


_call = register(
    Definition(
        kernel=_svd_lowrank,
        reference=reference.svd_lowrank,
        fake=_fake,
        gradients=lambda named: {"x": _svd_lowrank_backward(named)},
        outputs=("u", "s", "vh"),
        item_dims={"x": 2},
    )
)
