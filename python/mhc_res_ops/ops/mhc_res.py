"""Stream mixing."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import resolve
from ..override import requested
from . import require
from .library import differentiable, operator

MAX_STREAMS = 16


def mhc_res(x: Tensor, h_res: Tensor) -> Tensor:
    """Mix the N residual streams of each batch item: out[b*N + t] = sum_r h_res[r, t] * x[b*N + r].

    `x` is [B*N, S, D]. `h_res` is [N, N], in float32 or x's dtype, with N from 1 to 16.
    The result is contiguous, with x's shape and dtype.
    """
    _check(x, h_res)
    return _mhc_res(x, h_res, requested())


def mhc_res_einsum(x: Tensor, h_res: Tensor) -> Tensor:
    """`mhc_res` as one float32 einsum, to check it against."""
    _check(x, h_res)
    with torch.autocast(x.device.type, enabled=False):
        out = torch.einsum("rt,brsd->btsd", h_res.float(), x.float().unflatten(0, (-1, len(h_res))))
    return out.reshape(x.shape).to(x.dtype)


def _check(x: Tensor, h_res: Tensor) -> None:
    require.tensor("x", x)
    # Autocast hands out half-precision matrices beside float32 streams.
    autocast = x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    require.tensor("h_res", h_res, require.FLOATS if autocast else (torch.float32, x.dtype), beside=x)
    square = h_res.shape
    if len(square) != 2 or square[0] != square[1] or not 1 <= square[0] <= MAX_STREAMS:
        raise require.wrong_shape("h_res", h_res, f"[N, N] with N from 1 to {MAX_STREAMS}")
    if x.dim() != 3 or x.shape[0] % square[0]:
        raise require.wrong_shape("x", x, f"[B*N, S, D] with N = {square[0]}")


def _mix_ascendc(x: Tensor, h_res: Tensor) -> Tensor:
    import mhc_res_ops._ascendc as extension

    return extension.mhc_res(x.contiguous(), h_res if h_res.dtype == x.dtype else h_res.float())


def _fake_backward(grad: Tensor, x: Tensor, h_res: Tensor, with_x: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if with_x else 0), h_res.new_empty(h_res.shape, dtype=torch.float32)


@operator(fake=_fake_backward, tensors=3)
def _mhc_res_backward(
    grad: Tensor, x: Tensor, h_res: Tensor, with_x: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The gradients of x (empty unless `with_x`) and of h_res."""
    resolve(backend, x.device)
    import mhc_res_ops.kernels.mhc_res as kernels

    if with_x and resolve(backend, x.device, True) == "ascendc":
        grad = grad.contiguous()
        return _mix_ascendc(grad, h_res.T), kernels.gradients(grad, x, h_res, False)[1]
    return kernels.gradients(grad, x, h_res, with_x)


def _backward(ctx: Any, grad: Tensor, x: Tensor, h_res: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    with_x, with_h = ctx.needs_input_grad[:2]
    if with_h:
        return _mhc_res_backward(grad, x, h_res, with_x, ctx.backend)
    return torch.ops.mhc_res_ops.mhc_res(grad, h_res.T, ctx.backend)


@differentiable(lambda x, h_res, backend: x.new_empty(x.shape), reference.mhc_res, _backward, tensors=2)
def _mhc_res(x: Tensor, h_res: Tensor, backend: str | None) -> Tensor:
    backend = resolve(backend, x.device, True)
    if backend == "reference":
        return reference.mhc_res(x, h_res).detach()  # no view, so that it can be changed in place
    if backend == "ascendc":
        return _mix_ascendc(x, h_res)
    import mhc_res_ops.kernels.mhc_res as kernels

    return kernels.mix(x, h_res)
