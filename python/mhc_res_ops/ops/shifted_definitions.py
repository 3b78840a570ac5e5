"""The registered ops behind the functions of shifted.py. They run on the kernels of the layer."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..kernels.layer.arguments import Gradients, Sources, Weights
from .definition import Definition
from .layer_definitions import (
    ITEM_DIMS,
    fake,
    fake_backward,
    kept_stats,
    kernels,
    no_stats,
    options_of,
    unpacked,
    wants_streams,
)
from .library import backward_op, register, through_node


def _hc_collapse(x: Tensor, pre: Tensor, norm_weight: Tensor | None, norm_eps: float, backend: str | None) -> Tensor:
    return kernels().collapse(x, pre.contiguous(), None if norm_weight is None else norm_weight.contiguous(), norm_eps)


def _hc_shifted_pre(
    x: Tensor,
    pre: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    backend: str | None,
    post_scale: float,
    post_eps: float,
    rms_eps_outside: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside, shifted=True)
    return kernels().pre(Sources(x), Weights(fn, scale, base, norm_weight), options, pre.contiguous())[1:]


def _hc_shifted_post_pre(
    f: Tensor,
    x: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    backend: str | None,
    post_scale: float,
    post_eps: float,
    rms_eps_outside: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside, shifted=True)
    return kernels().pre(Sources(x, f, post, comb), Weights(fn, scale, base, norm_weight), options, pre.contiguous())


def _reference_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return *reference.hc_shifted_pre(x, sinkhorn_iters=iters, **rest), no_stats(x)


def _reference_post_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return *reference.hc_shifted_post_pre(x=x, sinkhorn_iters=iters, **rest), no_stats(x)


def _fake_grad_pre(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _fake_collapse_backward(x: Tensor, norm_weight: Tensor | None, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
    of_norm_weight = x.new_empty(0 if norm_weight is None else norm_weight.shape, dtype=torch.float32)
    return x.new_empty(x.shape), _fake_grad_pre(x), of_norm_weight


@backward_op(_fake_collapse_backward)
def _hc_collapse_backward(
    grad_y: Tensor, x: Tensor, pre: Tensor, norm_weight: Tensor | None, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    norm_weight = None if norm_weight is None else norm_weight.contiguous()
    return kernels().collapse_backward(grad_y, x, pre.contiguous(), norm_weight, norm_eps)


@backward_op(lambda x, **rest: (*fake_backward(x, **rest), _fake_grad_pre(x)))
def _hc_shifted_backward(
    grad_out: Tensor | None,
    grad_y: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    grad_pre: Tensor | None,
    f: Tensor | None,
    x: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    stats: Tensor,
    out: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    post_scale: float,
    post_eps: float,
    rms_eps_outside: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return kernels().backward(
        Gradients(grad_out, grad_y, grad_post, grad_comb, grad_pre),
        Sources(x, f, post, comb),
        Weights(fn, scale, base, norm_weight),
        options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside, shifted=True),
        kept_stats(stats),
        out,
    )


def _collapse_gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    grad_x, grad_pre, of_norm_weight = _hc_collapse_backward(named)
    return {"x": grad_x, "pre": grad_pre, "norm_weight": None if named["norm_weight"] is None else of_norm_weight}


def _gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    *others, grad_pre = _hc_shifted_backward(named)
    return unpacked(named, *others) | {"pre": grad_pre}


def _fake_collapse(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-2], x.shape[-1])


_ITEM_DIMS = ITEM_DIMS | {"pre": 1}
_shifted_op = functools.partial(Definition, fake=fake, gradients=_gradients, item_dims=_ITEM_DIMS, kept=("stats",))
_PRE = _shifted_op(_hc_shifted_pre, _reference_pre, outputs=("y", "pre", "post", "comb"))

collapse = register(
    Definition(_hc_collapse, reference.hc_collapse, _fake_collapse, _collapse_gradients, ("y",), _ITEM_DIMS)
)
pre = register(_PRE)
post_pre = register(
    _shifted_op(_hc_shifted_post_pre, _reference_post_pre, outputs=("out", *_PRE.outputs), wants_output=wants_streams)
)
pre_through = through_node(_PRE)
