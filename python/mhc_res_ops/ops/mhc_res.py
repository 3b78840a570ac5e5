"""Stream mixing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import resolve, triton_serves
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register

MAX_STREAMS = 16
# Values that PyTorch widens at a time where it finds the gradient of h_res: two float32 copies of 16 MiB.
PIECE = 2**22


def mhc_res(x: Tensor, h_res: Tensor) -> Tensor:
    """Mix the N residual streams of each batch item: out[b*N + t] = sum_r h_res[r, t] * x[b*N + r].

    `x` is [B*N, S, D]. `h_res` is [N, N], in float32 or x's dtype, with N from 1 to 16.
    The result is contiguous, with x's shape and dtype.
    """
    _check(x, h_res)
    return _call(x, h_res, requested())


def mhc_res_einsum(x: Tensor, h_res: Tensor) -> Tensor:
    """`mhc_res` as one float32 einsum, to check it against."""
    _check(x, h_res)
    with torch.autocast(x.device.type, enabled=False):
        out = torch.einsum("rt,brsd->btsd", h_res.float(), x.float().unflatten(0, (-1, len(h_res))))
    return out.reshape(x.shape).to(x.dtype)


def _check(x: Tensor, h_res: Tensor) -> None:
    require.tensor("x", x)
    # Autocast hands out half-precision matrices beside float32 streams.
    narrower = (dtype := x.dtype) == torch.float32 and getattr(h_res, "dtype", None) != torch.float32
    autocast = narrower and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    require.tensor("h_res", h_res, require.FLOATS if autocast else (torch.float32, dtype), x.device)
    square = h_res.shape
    if len(square) != 2 or square[0] != square[1] or not 1 <= square[0] <= MAX_STREAMS:
        raise require.wrong_shape("h_res", h_res, f"[N, N] with N from 1 to {MAX_STREAMS}")
    if x.dim() != 3 or x.shape[0] % square[0]:
        raise require.wrong_shape("x", x, f"[B*N, S, D] with N = {square[0]}")


def _takes_ascendc(backend: str | None, x: Tensor) -> bool:
    return resolve(backend, x.device, True) == "ascendc"


def _mhc_res(x: Tensor, h_res: Tensor, backend: str | None) -> Tensor:
    if _takes_ascendc(backend, x):
        import mhc_res_ops._ascendc as extension

        return extension.mhc_res(x.contiguous(), h_res if h_res.dtype == x.dtype else h_res.float())
    import mhc_res_ops.kernels.mhc_res as kernels

    return kernels.mix(x, h_res)


def _pieces(streams: Tensor) -> Iterator[Tensor]:
    """Views that cover `streams` [B, N, S, D], each with all N streams and at most PIECE values."""
    if streams.numel() <= PIECE:
        yield streams
        return
    dim = next(dim for dim in (0, 2, 3) if streams.shape[dim] > 1)
    for part in streams.split(max(PIECE * streams.shape[dim] // streams.numel(), 1), dim):
        yield from _pieces(part)


def _grad_h_in_pytorch(grad_out: Tensor, x: Tensor, n: int) -> Tensor:
    """grad_h[r, t] = the sum of x[b*N + r] * grad_out[b*N + t] over b, S and D, in float32."""
    total = x.new_zeros(n, n, dtype=torch.float32)
    pieces = (_pieces(each.unflatten(0, (-1, n))) for each in (x, grad_out))
    with torch.autocast(x.device.type, enabled=False):
        for streams, grads in zip(*pieces, strict=True):
            total += (streams.float().flatten(2) @ grads.float().flatten(2).mT).sum(0)
    return total


def _fake_backward(x: Tensor, h_res: Tensor, with_x: bool, with_h: bool, **_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape if with_x else 0), x.new_empty(h_res.shape if with_h else 0, dtype=torch.float32)


@backward_op(_fake_backward)
def _mhc_res_backward(
    grad_out: Tensor, x: Tensor, h_res: Tensor, with_x: bool, backend: str | None, with_h: bool = True
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of h_res. One that is not asked for is empty.

    Graphs in torch.compile's disk cache outlive an upgrade, so a new argument comes last and has a default.
    """
    if not with_h:
        return _mhc_res(grad_out, h_res.T, backend), x.new_empty(0, dtype=torch.float32)
    if not _takes_ascendc(backend, x):
        import mhc_res_ops.kernels.mhc_res as kernels

        return kernels.gradients(grad_out, x, h_res, with_x)
    # The AscendC kernel only mixes, which gives the gradient of x.
    grad_out = grad_out.contiguous() if with_x else grad_out
    grad_x = _mhc_res(grad_out, h_res.T, backend) if with_x else x.new_empty(0)
    if not triton_serves(x.device):
        return grad_x, _grad_h_in_pytorch(grad_out, x, len(h_res))
    import mhc_res_ops.kernels.mhc_res as kernels

    _, grad_h = kernels.gradients(grad_out, x, h_res, with_x=False)
    return grad_x, grad_h


def _gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    with_x, with_h = "x" in named["wanted"], "h_res" in named["wanted"]
    grad_x, grad_h = _mhc_res_backward(named | {"with_x": with_x, "with_h": with_h})
    return {"x": grad_x if with_x else None, "h_res": grad_h if with_h else None}


_call = register(
    Definition(
        kernel=_mhc_res,
        reference=reference.mhc_res,
        fake=lambda x, **_: x.new_empty(x.shape),
        gradients=_gradients,
        outputs=("out",),
        item_dims={"x": 0},
        fixed_dims=True,
        grouped_by="h_res",
        has_ascendc=True,
    )
)
