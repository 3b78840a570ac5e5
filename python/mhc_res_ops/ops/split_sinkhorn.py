"""Split Sinkhorn."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register

MAX_STREAMS = 8
MAX_ITERS = 100
CONVENTIONS = ("deepseek", "mindspeed")
SCALES = 3  # one each for pre, post and comb


def hc_split_sinkhorn(
    mixes: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    *,
    convention: str = "deepseek",
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn each token's mixes into the gates `pre` and `post` and the doubly stochastic matrix `comb`.

    With n = `hc_mult`, `mixes` is [..., (2+n)*n], `hc_scale` is [3] and `hc_base` is [(2+n)*n]. The results are
    [..., n], [..., n] and [..., n, n], contiguous, in the dtype of `mixes`. `convention` says where the first `eps`
    goes; a model needs the one that it was trained with.
    """
    require.tensor("mixes", mixes)
    require.integer("hc_mult", hc_mult, 1, MAX_STREAMS)
    check_sinkhorn(sinkhorn_iters, convention)
    eps = require.number("eps", eps)
    width = (2 + hc_mult) * hc_mult
    if mixes.shape[-1:] != (width,):
        raise require.wrong_shape("mixes", mixes, f"[..., {width}] with hc_mult = {hc_mult}")
    require.shaped("hc_scale", hc_scale, (SCALES,), mixes.device)
    require.shaped("hc_base", hc_base, (width,), mixes.device)
    return _call(mixes, hc_scale, hc_base, hc_mult, sinkhorn_iters, eps, convention, requested())


def check_sinkhorn(sinkhorn_iters: int, convention: str) -> None:
    if not (type(sinkhorn_iters) is int and 0 < sinkhorn_iters <= MAX_ITERS and convention in CONVENTIONS):
        require.integer("sinkhorn_iters", sinkhorn_iters, 1, MAX_ITERS)
        require.choice("convention", convention, CONVENTIONS)


def _reference(
    mixes: Tensor, scale: Tensor, base: Tensor, n: int, iters: int, eps: float, convention: str
) -> tuple[Tensor, Tensor, Tensor]:
    return reference.hc_split_sinkhorn(mixes, scale, base, n, iters, eps, convention=convention)


def _fake(mixes: Tensor, n: int, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    gate = (*mixes.shape[:-1], n)
    return mixes.new_empty(gate), mixes.new_empty(gate), mixes.new_empty((*gate, n))


def _hc_split_sinkhorn(
    mixes: Tensor, scale: Tensor, base: Tensor, n: int, iters: int, eps: float, convention: str, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    import mhc_res_ops.kernels.split_sinkhorn as kernels

    return kernels.forward(mixes, scale, base, kernels.Options(n, iters, eps, convention))


def _fake_backward(mixes: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return mixes.new_empty(mixes.shape), mixes.new_empty(mixes.shape[-1] + SCALES, dtype=torch.float32)


@backward_op(_fake_backward)
def _hc_split_sinkhorn_backward(
    grad_pre: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    n: int,
    iters: int,
    eps: float,
    convention: str,
) -> tuple[Tensor, Tensor]:
    """The gradient of `mixes`; and those of `base`, then `scale`, in one tensor."""
    import mhc_res_ops.kernels.split_sinkhorn as kernels

    options = kernels.Options(n, iters, eps, convention)
    return kernels.backward(mixes, scale, base, grad_pre, grad_post, grad_comb, options)


def _gradients(named: dict[str, Any]) -> dict[str, Tensor]:
    grad_mixes, of_parameters = _hc_split_sinkhorn_backward(named)
    grad_base, grad_scale = of_parameters.split_with_sizes((of_parameters.shape[0] - SCALES, SCALES))
    return {"mixes": grad_mixes, "scale": grad_scale, "base": grad_base}


_call = register(
    Definition(
        kernel=_hc_split_sinkhorn,
        reference=_reference,
        fake=_fake,
        gradients=_gradients,
        outputs=("pre", "post", "comb"),
        item_dims={"mixes": 1},
        public_names={"scale": "hc_scale", "base": "hc_base"},
    )
)
