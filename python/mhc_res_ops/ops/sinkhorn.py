"""Log-domain Sinkhorn."""

from typing import Any

from torch import Tensor

from .. import reference
from ..backends import resolve
from ..override import requested
from . import require
from .library import differentiable, operator

MAX_ITERS = 1000
MAX_KERNEL_SIDE = 256


def sinkhorn(log_alpha: Tensor, iters: int = 20) -> Tensor:
    """`iters` times, log-softmax over dim -2 and then dim -1 of [..., M, N]; then exp. -inf masks an entry.

    The gradient is that of all iterations. A matrix with a side over 256 takes the PyTorch reference.
    """
    require.tensor("log_alpha", log_alpha)
    require.integer("iters", iters, 1, MAX_ITERS)
    if log_alpha.dim() < 2:
        raise require.wrong_shape("log_alpha", log_alpha, "[..., M, N]")
    rows, columns = log_alpha.shape[-2:]
    fits = 0 < rows <= MAX_KERNEL_SIDE and 0 < columns <= MAX_KERNEL_SIDE
    return _sinkhorn(log_alpha, iters, requested() if fits else "reference")


def _empty_like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator(fake=_empty_like, tensors=2)
def _sinkhorn_backward(grad: Tensor, log_alpha: Tensor, iters: int) -> Tensor:
    import mhc_res_ops.kernels.sinkhorn as kernels

    return kernels.backward(grad, log_alpha, iters)


@differentiable(_empty_like, reference.sinkhorn, lambda ctx, *arguments: _sinkhorn_backward(*arguments), tensors=1)
def _sinkhorn(log_alpha: Tensor, iters: int, backend: str | None) -> Tensor:
    if resolve(backend, log_alpha.device) == "reference":
        return reference.sinkhorn(log_alpha, iters)
    import mhc_res_ops.kernels.sinkhorn as kernels

    return kernels.forward(log_alpha, iters)
