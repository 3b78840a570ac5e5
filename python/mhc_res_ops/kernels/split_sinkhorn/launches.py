"""Plans and launches hc_split_sinkhorn."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.blocks import as_rows
from ..common.mixing_weights import BACKWARD_GROUP, FORWARD_GROUP
from ..common.partials import sum_partials
from ..runtime import Launch, allocate, buffer, cdiv, empty, plan, programs
from .kernels import split_sinkhorn_backward_kernel, split_sinkhorn_kernel


class Options(NamedTuple):
    n: int
    iters: int
    eps: float
    convention: str


@plan
def _plan(device: torch.device, tokens: int, options: Options, backward: bool, **strides: Any) -> Launch:
    group = (BACKWARD_GROUP if backward else FORWARD_GROUP)[options.n]
    return Launch(
        split_sinkhorn_backward_kernel if backward else split_sinkhorn_kernel,
        programs(cdiv(tokens, group), device),
        warps=1,
        tokens=tokens,
        iters=options.iters,
        eps=float(options.eps),
        N=options.n,
        DEEPSEEK=options.convention == "deepseek",
        GROUP=group,
        **strides,
    )


def forward(mixes: Tensor, scale: Tensor, base: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """pre, post and comb."""
    (*batch, width), n, dtype = mixes.shape, options.n, mixes.dtype
    gate = buffer((*batch, n), dtype)
    pre, post, comb = allocate(mixes, (gate, gate, buffer((*batch, n, n), dtype)))
    rows, stride = as_rows(mixes, width)
    launch = _plan(mixes.device, mixes.numel() // width, options, backward=False, mixes_stride=stride)
    launch.run(mixes=rows, scale=scale.contiguous(), base=base.contiguous(), pre=pre, post=post, comb=comb)
    return pre, post, comb


def backward(
    mixes: Tensor,
    scale: Tensor,
    base: Tensor,
    grad_pre: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """The gradient of the mixes; and those of base, then scale, in one float32 vector."""
    n, width = options.n, mixes.shape[-1]
    group, tokens = BACKWARD_GROUP[n], mixes.numel() // width
    (rows, mixes_stride), (grad_comb, comb_stride) = as_rows(mixes, width), as_rows(grad_comb, n * n)
    (grad_pre, pre_stride), (grad_post, post_stride) = as_rows(grad_pre, n), as_rows(grad_post, n)
    grad_mixes, partials = empty(mixes, *mixes.shape, dtype=mixes.dtype), empty(mixes, cdiv(tokens, group), width + 3)
    strides = {"pre_stride": pre_stride, "post_stride": post_stride, "comb_stride": comb_stride}
    _plan(mixes.device, tokens, options, backward=True, mixes_stride=mixes_stride, **strides).run(
        mixes=rows,
        scale=scale.contiguous(),
        base=base.contiguous(),
        grad_pre=grad_pre,
        grad_post=grad_post,
        grad_comb=grad_comb,
        grad_mixes=grad_mixes,
        partials=partials,
    )
    return grad_mixes, sum_partials(partials)
