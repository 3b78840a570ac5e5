"""Log-domain Sinkhorn."""

from typing import Any

from torch import Tensor

from .. import reference
from ..kernels import SINKHORN_PROGRAM_SIDE
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register

MAX_ITERS = 1000


def sinkhorn(log_alpha: Tensor, iters: int = 20) -> Tensor:
    """`iters` times, log-softmax over dim -2 and then dim -1 of [..., M, N]; then exp. -inf masks an entry.

    The gradient is that of all iterations. On NVIDIA, a matrix with a side over 256 takes the PyTorch reference.
    """
    require.tensor("log_alpha", log_alpha)
    require.integer("iters", iters, 1, MAX_ITERS)
    if log_alpha.dim() < 2:
        raise require.wrong_shape("log_alpha", log_alpha, "[..., M, N]")
    rows, columns = log_alpha.shape[-2:]
    # The kernels that spread a matrix over many programs have not been checked on a GPU.
    unchecked = log_alpha.device.type == "cuda" and (rows > SINKHORN_PROGRAM_SIDE or columns > SINKHORN_PROGRAM_SIDE)
    return _call(log_alpha, iters, "reference" if unchecked or rows == 0 or columns == 0 else requested())


def _fake(log_alpha: Tensor, **_: Any) -> Tensor:
    return log_alpha.new_empty(log_alpha.shape)


def _sinkhorn(log_alpha: Tensor, iters: int, backend: str | None) -> Tensor:
    import mhc_res_ops.kernels.sinkhorn as kernels

    return kernels.forward(log_alpha, iters)


@backward_op(_fake)
def _sinkhorn_backward(grad_alpha: Tensor, log_alpha: Tensor, iters: int) -> Tensor:
    import mhc_res_ops.kernels.sinkhorn as kernels

    return kernels.backward(grad_alpha, log_alpha, iters)


_call = register(
    Definition(
        kernel=_sinkhorn,
        reference=reference.sinkhorn,
        fake=_fake,
        gradients=lambda named: {"log_alpha": _sinkhorn_backward(named)},
        outputs=("alpha",),
        item_dims={"log_alpha": 2},
    )
)
