"""Batched singular value decomposition."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import takes_reference
from ..kernels import SVD_MAX_SIDE
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register


def svd(x: Tensor, *, rank: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """U [..., m, k], S [..., k] and Vh [..., k, n] of `x` [..., m, n], with k = min(m, n) or `rank`, and S descending.

    Each singular vector of the shorter side has its largest entry positive. A matrix that holds NaN or infinity gives
    NaN. If both sides are over 1,024, `torch.linalg.svd` serves.
    """
    side = checked_side(x)
    if rank is not None:
        require.integer("rank", rank, 1, side)
    u, s, vh, *_ = _call(x, side if rank is None else rank, False, _backend(side))
    return u, s, vh


def svdvals(x: Tensor) -> Tensor:
    """S of `svd`, without the work on the vectors."""
    _, s, *_ = _call(x, None, False, _backend(checked_side(x)))
    return s


def checked_side(x: Tensor) -> int:
    """The shorter side of the matrices."""
    require.tensor("x", x)
    if x.dim() < 2:
        raise require.wrong_shape("x", x, "[..., m, n]")
    return min(x.shape[-2:])


def _backend(side: int) -> str | None:
    return requested() if 0 < side <= SVD_MAX_SIDE else "reference"


def factor_shapes(shape: torch.Size, rank: int | None) -> tuple[tuple[int, ...], ...]:
    """Of U, S and Vh. Without a `rank` there are all values and no vectors."""
    *batch, m, n = shape
    return (*batch, m, rank or 0), (*batch, rank or min(m, n)), (*batch, rank or 0, n)


def _whole_shapes(shape: torch.Size, keep: bool) -> tuple[tuple[int, ...], ...]:
    """Of the whole of U, S and Vh, which are float32. They are empty unless the kernels' backward will need them."""
    return factor_shapes(shape, min(shape[-2:])) if keep else ((*shape[:-2], 0),) * 3


def _empty_whole(x: Tensor, keep: bool) -> list[Tensor]:
    return [x.new_empty(shape, dtype=torch.float32) for shape in _whole_shapes(x.shape, keep)]


def _fake(x: Tensor, rank: int | None, keep: bool, backend: str | None) -> tuple[Tensor, ...]:
    whole = _empty_whole(x, keep and not takes_reference(backend, x.device))
    return *map(x.new_empty, factor_shapes(x.shape, rank)), *whole


def _reference(x: Tensor, rank: int | None, keep: bool) -> tuple[Tensor, ...]:
    if rank is not None:
        return *reference.svd_factors(x, rank, lift=keep), *_empty_whole(x, keep=False)
    u_shape, _, vh_shape = factor_shapes(x.shape, None)
    return x.new_empty(u_shape), reference.svdvals(x), x.new_empty(vh_shape), *_empty_whole(x, keep=False)


@functools.lru_cache(maxsize=1024)
def _results(shape: torch.Size, dtype: torch.dtype, rank: int | None, keep: bool) -> tuple[Any, ...]:
    """What the kernels allocate."""
    from ..kernels.runtime import buffer

    leading = [buffer(each, dtype) for each in factor_shapes(shape, rank)]
    return *leading, *(buffer(each, torch.float32) for each in _whole_shapes(shape, keep))


def _svd(
    x: Tensor, rank: int | None, keep: bool, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The leading factors; then, with `keep`, the whole ones. Only a call that autograd records has `keep`."""
    import mhc_res_ops.kernels.svd as kernels

    u, s, vh, whole_u, whole_s, whole_vh = kernels.forward(x, _results(x.shape, x.dtype, rank, keep), keep)
    return u, s, vh, whole_u, whole_s, whole_vh


@backward_op(fake=lambda x, **_: x.new_empty(x.shape))
def _svd_backward(
    grad_u: Tensor | None,
    grad_s: Tensor | None,
    grad_vh: Tensor | None,
    x: Tensor,
    whole_u: Tensor,
    whole_s: Tensor,
    whole_vh: Tensor,
    rank: int | None,
) -> Tensor:
    import mhc_res_ops.kernels.svd as kernels

    require.kept_by_kernels(whole_s)
    grads = (grad_u, grad_s, grad_vh) if rank else (None, grad_s, None)
    factors = [factor.contiguous() for factor in (whole_u, whole_s, whole_vh)]  # `vmap` may have expanded them
    return kernels.backward(grads, factors, rank or whole_s.shape[-1], x.dtype)


_call = register(
    Definition(
        kernel=_svd,
        reference=_reference,
        fake=_fake,
        gradients=lambda named: {"x": _svd_backward(named)},
        outputs=("u", "s", "vh"),
        item_dims={"x": 2},
        kept=("whole_u", "whole_s", "whole_vh"),
        when_recorded={"keep": True},
    )
)
