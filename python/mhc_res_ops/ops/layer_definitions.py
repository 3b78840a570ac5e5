"""The registered ops behind the functions of layer.py. All of them share one backward."""

import dataclasses
import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import takes_reference
from ..kernels.layer.arguments import Gradients, Options, Sources, Weights, describe_outputs
from . import require
from .definition import Definition
from .derivatives import eager_node
from .library import backward_op, on_backend, register

# The trailing dims of one token's item, in each of the `Sources`. DTensors are sharded as the first is.
_ITEM_DIMS = {"x": 2, "f": 1, "post": 1, "comb": 2}
_options = functools.lru_cache(maxsize=64)(Options)  # a look-up takes less time than making the tuple


@functools.cache
def _kernels() -> ModuleType:
    """Imported on first use, since it imports Triton."""
    return importlib.import_module("mhc_res_ops.kernels.layer.target")


def _hc_pre(
    x: Tensor,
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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = _options(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside)
    _, y, post, comb, stats = _kernels().pre(Sources(x), Weights(fn, scale, base, norm_weight), options)
    return y, post, comb, stats


def _hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor, backend: str | None) -> Tensor:
    return _kernels().post(Sources(x, f, post, comb))


def _hc_post_pre(
    f: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor,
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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = _options(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside)
    return _kernels().pre(Sources(x, f, post, comb), Weights(fn, scale, base, norm_weight), options)


def _hc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    eps: float,
    rms_eps: float,
    backend: str | None,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor]:
    options = _options(eps=eps, rms_eps=rms_eps, rms_eps_outside=rms_eps_outside)
    _, y, _, _, stats = _kernels().pre(Sources(x), Weights(fn, scale, base), options)
    return y, stats


def _no_stats(x: Tensor) -> Tensor:
    """The kernels keep statistics of each token for their backward. The reference needs none."""
    return x.new_empty(*x.shape[:-2], 0, dtype=torch.float32)


def _reference_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return *reference.hc_pre(x, sinkhorn_iters=iters, **rest), _no_stats(x)


def _reference_post_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return *reference.hc_post_pre(x=x, sinkhorn_iters=iters, **rest), _no_stats(x)


def _reference_head(x: Tensor, **rest: Any) -> tuple[Tensor, ...]:
    return reference.hc_head(x, **rest), _no_stats(x)


def _fake(x: Tensor, fn: Tensor, backend: str | None, f: Tensor | None = None, **_: Any) -> tuple[Tensor, ...]:
    described = filter(None, describe_outputs(x.shape, x.dtype, fn.shape[0], f is not None))
    *outputs, stats = (x.new_empty(size, dtype=dtype) for size, dtype in described)
    return *outputs, _no_stats(x) if takes_reference(backend, x.device) else stats


# After the gradients of x and f, the backward returns a flat float32 tensor for each of these pairs of inputs.
_PACKED = ("comb", "post"), ("fn", "norm_weight"), ("base", "scale")


def _fake_backward(x: Tensor, f: Tensor | None, **named: Any) -> tuple[Tensor, ...]:
    def flat(*names: str) -> Tensor:
        return x.new_empty(sum(named[name].numel() for name in names if named[name] is not None), dtype=torch.float32)

    return x.new_empty(x.shape), flat() if f is None else f.new_empty(f.shape), *(flat(*pair) for pair in _PACKED)


@backward_op(_fake_backward)
def _hc_layer_backward(
    grad_out: Tensor | None,
    grad_y: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    f: Tensor | None,
    x: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
    fn: Tensor | None,
    scale: Tensor | None,
    base: Tensor | None,
    norm_weight: Tensor | None,
    stats: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if stats is not None:
        require.kept_by_kernels(stats)
        stats = stats.contiguous()  # `vmap` may have expanded it
    return _kernels().backward(
        Gradients(grad_out, grad_y, grad_post, grad_comb),
        Sources(x, f, post, comb),
        Weights(fn, scale, base, norm_weight),
        _options(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside),
        stats,
    )


# For the options that an op does not have. The schemas call one of them by a shorter name.
_UNUSED_OPTIONS = {**Options()._asdict(), "iters": Options().sinkhorn_iters}


def _gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    grad_x, grad_f, *packed = _hc_layer_backward(_UNUSED_OPTIONS | named)
    found = {"x": grad_x, "f": grad_f}
    for flat, (first, second) in zip(packed, _PACKED, strict=True):
        one, other = named.get(first), named.get(second)
        if other is not None and one is not None:
            flat, rest = flat.split_with_sizes((one.numel(), other.numel()))
            found[second] = rest.view_as(other) if other.dim() > 1 else rest
        if one is not None:
            found[first] = flat.view_as(one) if one.dim() > 1 else flat
    return found


_layer_op = functools.partial(Definition, gradients=_gradients, item_dims=_ITEM_DIMS)
_PRE = _layer_op(_hc_pre, _reference_pre, _fake, outputs=("y", "post", "comb"), kept=("stats",))

pre = register(_PRE)
post = register(_layer_op(_hc_post, reference.hc_post, lambda x, **_: x.new_empty(x.shape), outputs=("out",)))
post_pre = register(_layer_op(_hc_post_pre, _reference_post_pre, _fake, outputs=("out", *_PRE.outputs), kept=_PRE.kept))
head = register(_layer_op(_hc_head, _reference_head, _fake, outputs=("y",), kept=_PRE.kept))

_run_pre = on_backend(_PRE)
# `pre` with x itself as a further output, for plain eager calls on the kernels. It is a node, and no registered op.
pre_through = eager_node(
    dataclasses.replace(_PRE, outputs=("out", *_PRE.outputs)), lambda x, *rest: (x, *_run_pre(x, *rest))
).apply
