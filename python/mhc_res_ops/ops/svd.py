"""Batched singular value decomposition."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import requested, resolve, takes_reference
from . import require
from .library import differentiable

MAX_KERNEL_SIDE = 1024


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
    return side, requested() if 0 < side <= MAX_KERNEL_SIDE else "reference"


def _needs_grad(x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.requires_grad


def _shapes(x: Tensor, rank: int | None) -> tuple[tuple[int, ...], ...]:
    """Of U, S and Vh. Without a `rank` there are all values and no vectors."""
    *batch, m, n = x.shape
    return (*batch, m, rank or 0), (*batch, rank or min(m, n)), (*batch, rank or 0, n)


def _empty_outputs(x: Tensor, rank: int | None, keep: bool, backend: str | None) -> tuple[Tensor, ...]:
    """U, S and Vh; then, for the kernels' backward, room for all of the three in float32."""
    u, s, vh = _shapes(x, rank)
    kept = sum(map(math.prod, _shapes(x, min(x.shape[-2:])))) if keep and not takes_reference(backend, x.device) else 0
    return x.new_empty(u), x.new_empty(s), x.new_empty(vh), x.new_empty(kept, dtype=torch.float32)


def _factors(x: Tensor, kept: Tensor) -> list[Tensor]:
    shapes = _shapes(x, min(x.shape[-2:]))
    parts = kept.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _reference(x: Tensor, rank: int | None, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    if rank is not None:
        return reference.svd(x, rank=rank)
    u, _, vh = _shapes(x, None)
    return x.new_empty(u), reference.svdvals(x), x.new_empty(vh)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, with 0 / 0 = 0: singular values that are equal or zero do no harm unless the loss sees their vectors."""
    return (a / b).where(a != 0, 0)


def _padded(grad: Tensor, side: int) -> Tensor:
    """In float32, with zeros for the columns past the rank."""
    missing = side - grad.shape[-1]
    return torch.nn.functional.pad(grad.float(), (0, missing)) if missing else grad.float()


def _gradient(grads: list[Tensor | None], u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """The gradient of x = U S Vh, from those of the leading columns of U, values of S and rows of Vh."""
    side, s_row, s_column = s.shape[-1], s[..., None, :], s[..., None]
    by_column = grads[0], grads[1], None if grads[2] is None else grads[2].mT
    grad_u, grad_s, grad_v = (None if grad is None else _padded(grad, side) for grad in by_column)
    grad_s = torch.zeros_like(s) if grad_s is None else grad_s
    if grad_u is None and grad_v is None:
        return u * grad_s[..., None, :] @ vh
    along_u = s.new_zeros(side, side) if grad_u is None else u.mT @ grad_u
    along_v = s.new_zeros(side, side) if grad_v is None else vh @ grad_v
    # (a * s[j] + b * s[i]) / (s[j]^2 - s[i]^2), without squares that could overflow
    share = s_row / (s_row + s_column).clamp_min(torch.finfo(s.dtype).tiny)
    turns = torch.lerp(along_v - along_v.mT, along_u - along_u.mT, share)
    core = _ratio(turns, s_row - s_column) + grad_s.diag_embed()
    # On the longer side, the gradient also has a part outside the span of the vectors.
    if grad_v is not None and vh.shape[-1] > side:
        return u @ (core @ vh + _ratio(grad_v - vh.mT @ along_v, s_row).mT)
    if grad_u is not None and u.shape[-2] > side:
        return (u @ core + _ratio(grad_u - u @ along_u, s_row)) @ vh
    return u @ core @ vh


def _backward(ctx: Any, *arguments: Any) -> Tensor:
    *grads, x, _, _, kept = arguments
    with torch.autocast(x.device.type, enabled=False):
        return _gradient(grads, *_factors(x, kept))


@differentiable(_empty_outputs, _reference, _backward, tensors=1, extras=1)
def _svd(x: Tensor, rank: int | None, keep: bool, backend: str | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if resolve(backend, x.device) == "reference":
        return *_reference(x, rank, keep), x.new_empty(0, dtype=torch.float32)
    import mhc_res_ops.kernels.svd as kernels

    u, s, vh, kept = _empty_outputs(x, rank, keep, backend)
    if keep:
        factors = _factors(x, kept)
        kernels.decompose(x, *factors)
        for result, factor in zip((u, s, vh), factors, strict=True):
            result.copy_(factor[tuple(map(slice, result.shape))])
    else:
        kernels.decompose(x, u, s, vh)
    return u, s, vh, kept
