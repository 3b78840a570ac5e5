"""Split Sinkhorn."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import resolve
from ..override import requested
from . import require
from .library import differentiable, operator

MAX_STREAMS = 8
MAX_ITERS = 100
CONVENTIONS = ("deepseek", "mindspeed")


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
    check_options(sinkhorn_iters, eps, convention)
    width = (2 + hc_mult) * hc_mult
    if mixes.shape[-1:] != (width,):
        raise require.wrong_shape("mixes", mixes, f"[..., {width}] with hc_mult = {hc_mult}")
    require.shaped("hc_scale", hc_scale, (3,), mixes)
    require.shaped("hc_base", hc_base, (width,), mixes)
    return _hc_split_sinkhorn(mixes, hc_scale, hc_base, hc_mult, sinkhorn_iters, eps, convention, requested())


def check_options(sinkhorn_iters: int, eps: float, convention: str) -> None:
    require.integer("sinkhorn_iters", sinkhorn_iters, 1, MAX_ITERS)
    require.number("eps", eps)
    require.choice("convention", convention, CONVENTIONS)


def _reference(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return reference.hc_split_sinkhorn(*arguments[:-1], convention=arguments[-1])


def _empty_outputs(mixes: Tensor, scale: Tensor, base: Tensor, n: int, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    gate = (*mixes.shape[:-1], n)
    return mixes.new_empty(gate), mixes.new_empty(gate), mixes.new_empty((*gate, n))


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    mixes = arguments[3]
    return mixes.new_empty(mixes.shape), mixes.new_empty(mixes.shape[-1] + 3, dtype=torch.float32)


@operator(fake=_fake_backward, tensors=6)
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
    import mhc_res_ops.kernels.split_sinkhorn as kernels

    grads = grad_pre, grad_post, grad_comb
    return kernels.backward(mixes, scale, base, grads, (n, iters, eps, convention == "deepseek"))


def _backward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
    grad_mixes, parameters = _hc_split_sinkhorn_backward(*arguments)
    grad_base, grad_scale = parameters.split_with_sizes((parameters.shape[0] - 3, 3))
    return grad_mixes, grad_scale, grad_base


@differentiable(_empty_outputs, _reference, _backward, tensors=3)
def _hc_split_sinkhorn(
    mixes: Tensor, scale: Tensor, base: Tensor, n: int, iters: int, eps: float, convention: str, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    if resolve(backend, mixes.device) == "reference":
        return _reference(mixes, scale, base, n, iters, eps, convention)
    import mhc_res_ops.kernels.split_sinkhorn as kernels

    outputs = _empty_outputs(mixes, scale, base, n)
    kernels.forward(mixes, scale, base, outputs, (n, iters, eps, convention == "deepseek"))
    return outputs
