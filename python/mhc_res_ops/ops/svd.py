"""Batched singular value decomposition."""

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
    side, backend = _check(x)
    if rank is not None:
        require.integer("rank", rank, 1, side)
    u, s, vh, *_ = _call(x, side if rank is None else rank, False, backend)
    return u, s, vh


def svdvals(x: Tensor) -> Tensor:
    """S of `svd`, without the work on the vectors."""
    _, backend = _check(x)
    _, s, *_ = _call(x, None, False, backend)
    return s


def _check(x: Tensor) -> tuple[int, str | None]:
    """Returns the shorter side and the backend."""
    require.tensor("x", x)
    if x.dim() < 2:
        raise require.wrong_shape("x", x, "[..., m, n]")
    side = min(x.shape[-2:])
    return side, requested() if 0 < side <= SVD_MAX_SIDE else "reference"


def _shapes(x: Tensor, rank: int | None) -> tuple[tuple[int, ...], ...]:
    """Of U, S and Vh. Without a `rank` there are all values and no vectors."""
    *batch, m, n = x.shape
    return (*batch, m, rank or 0), (*batch, rank or min(m, n)), (*batch, rank or 0, n)


def _empty_whole(x: Tensor, keep: bool) -> list[Tensor]:
    """Room for the whole of U, S and Vh in float32, if the kernels' backward will need them."""
    shapes = _shapes(x, min(x.shape[-2:])) if keep else ((*x.shape[:-2], 0),) * 3
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _fake(x: Tensor, rank: int | None, keep: bool, backend: str | None) -> tuple[Tensor, ...]:
    return *map(x.new_empty, _shapes(x, rank)), *_empty_whole(x, keep and not takes_reference(backend, x.device))


def _reference(x: Tensor, rank: int | None, keep: bool) -> tuple[Tensor, ...]:
    if rank is not None:
        return *reference.svd_factors(x, rank, lift=keep), *_empty_whole(x, keep=False)
    u_shape, _, vh_shape = _shapes(x, None)
    return x.new_empty(u_shape), reference.svdvals(x), x.new_empty(vh_shape), *_empty_whole(x, keep=False)


def _svd(
    x: Tensor, rank: int | None, keep: bool, backend: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The leading factors; then, with `keep`, the whole ones. Only a call that autograd records has `keep`."""
    import mhc_res_ops.kernels.svd as kernels

    u, s, vh = map(x.new_empty, _shapes(x, rank))
    whole_u, whole_s, whole_vh = _empty_whole(x, keep)
    if not keep:
        kernels.decompose(x, u, s, vh)
        return u, s, vh, whole_u, whole_s, whole_vh
    kernels.decompose(x, whole_u, whole_s, whole_vh)
    if rank is None:
        s.copy_(whole_s)
    else:
        kernels.lift(whole_s, s)
        for result, whole in (u, whole_u), (vh, whole_vh):
            result.copy_(whole.as_strided(result.shape, whole.stride()))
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
