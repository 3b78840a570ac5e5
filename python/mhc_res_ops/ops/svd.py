"""Batched singular value decomposition."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import resolve, takes_reference
from ..kernels import SVD_MAX_SIDE
from ..override import requested
from . import require
from .library import differentiable, operator


def svd(x: Tensor, *, rank: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """U [..., m, k], S [..., k] and Vh [..., k, n] of `x` [..., m, n], with k = min(m, n) or `rank`, and S descending.

    Each singular vector of the shorter side has its largest entry positive. A matrix that holds NaN or infinity gives
    NaN. If both sides are over 1,024, `torch.linalg.svd` serves.
    """
    side, backend = _check(x)
    if rank is not None:
        require.integer("rank", rank, 1, side)
    return _svd(x, side if rank is None else rank, _needs_grad(x), backend)[:3]


def svdvals(x: Tensor) -> Tensor:
    """S of `svd`, without the work on the vectors."""
    _, backend = _check(x)
    return _svd(x, None, _needs_grad(x), backend)[1]


def _check(x: Tensor) -> tuple[int, str | None]:
    """Returns the shorter side and the backend."""
    require.tensor("x", x)
    if x.dim() < 2:
        raise require.wrong_shape("x", x, "[..., m, n]")
    side = min(x.shape[-2:])
    return side, requested() if 0 < side <= SVD_MAX_SIDE else "reference"


def _needs_grad(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def _shapes(x: Tensor, rank: int | None) -> tuple[tuple[int, ...], ...]:
    """Of U, S and Vh. Without a `rank` there are all values and no vectors."""
    *batch, m, n = x.shape
    return (*batch, m, rank or 0), (*batch, rank or min(m, n)), (*batch, rank or 0, n)


def _kept(x: Tensor, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the whole of U, S and Vh in float32, if the kernels' backward will need them."""
    shapes = _shapes(x, min(x.shape[-2:])) if keep else ((0,),) * 3
    u, s, vh = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return u, s, vh


def _empty_outputs(x: Tensor, rank: int | None, keep: bool, backend: str | None) -> tuple[Tensor, ...]:
    return *map(x.new_empty, _shapes(x, rank)), *_kept(x, keep and not takes_reference(backend, x.device))


def _reference(x: Tensor, rank: int | None, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    if rank is not None:
        return reference.svd(x, rank=rank)
    u, _, vh = _shapes(x, None)
    return x.new_empty(u), reference.svdvals(x), x.new_empty(vh)


@operator(fake=lambda grad_u, grad_s, grad_vh, x, *_: x.new_empty(x.shape), tensors=7)
def _svd_backward(
    grad_u: Tensor | None,
    grad_s: Tensor | None,
    grad_vh: Tensor | None,
    x: Tensor,
    u: Tensor,
    s: Tensor,
    vh: Tensor,
    rank: int | None,
) -> Tensor:
    import mhc_res_ops.kernels.svd_backward as kernels

    grads = (grad_u, grad_s, grad_vh) if rank else (None, grad_s, None)
    return kernels.backward(grads, [u, s, vh], rank or s.shape[-1], x.dtype)


def _backward(ctx: Any, *arguments: Any) -> Tensor:
    *grads, x, rank, _, u, s, vh = arguments
    return _svd_backward(*grads, x, u, s, vh, rank)


@differentiable(_empty_outputs, _reference, _backward, tensors=1, extras=3)
def _svd(
    x: Tensor, rank: int | None, keep: bool, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    if resolve(backend, x.device) == "reference":
        return *_reference(x, rank, keep), *_kept(x, False)
    import mhc_res_ops.kernels.svd as kernels

    outputs: Any = _empty_outputs(x, rank, keep, backend)
    kernels.decompose(x, *outputs[3:] if keep else outputs[:3])
    if keep:
        for result, factor in zip(outputs[:3], outputs[3:], strict=True):
            result.copy_(factor.as_strided(result.shape, factor.stride()))
    return outputs
