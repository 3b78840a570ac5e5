"""The whole mHC layer: the steps before and after a sublayer, the two fused, and the head."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import resolve, takes_reference
from ..kernels.layer_arguments import Gradients, Options, Sources, Weights, forward_outputs
from ..override import requested
from . import require
from .library import differentiable, is_plain_eager, operator
from .split_sinkhorn import MAX_STREAMS, check_options

MAX_WIDTH = 2**20


def hc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    convention: str = "deepseek",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Collapse the streams `x` [..., n, D] into a sublayer's input `y` [..., D]. Returns (y, post, comb).

    `fn` [(2+n)*n, n*D] projects each token's RMS-normalised streams to its mixes, which `hc_split_sinkhorn` turns
    into weights with `scale` [3] and `base` [(2+n)*n]. `post` [..., n] and `comb` [..., n, n] are float32, for
    `hc_post`. With `norm_weight` [D], `y` is RMS-normalised and multiplied by it.
    """
    options = sinkhorn_iters, eps, rms_eps, norm_eps, convention
    _check_pre(x, _check_streams(x), fn, scale, base, norm_weight, options)
    return _hc_pre(x, fn, scale, base, norm_weight, *options, requested())[:3]


def hc_pre_through(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int,
    eps: float,
    rms_eps: float,
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(x, *hc_pre(x, ...)), for patched models.

    The kernels add the gradient of that x to their own as they write it, which saves autograd a pass over the streams.
    A registered op cannot return its input, so traced calls leave the sum to autograd.
    """
    options, backend = (sinkhorn_iters, eps, rms_eps, norm_eps, "deepseek"), requested()
    _check_pre(x, _check_streams(x), fn, scale, base, norm_weight, options)
    weights = fn, scale, base, norm_weight
    if x.requires_grad and is_plain_eager((x, *weights)) and not takes_reference(backend, x.device):
        return _hc_post_pre(None, x, None, None, *weights, *options, backend)[:4]
    y, post, comb, _ = _hc_pre(x, *weights, *options, backend)
    return x, y, post, comb


def hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Mix the streams and add a sublayer's output `f` [..., D]: x'[j] = post[j] * f + sum_i comb[i, j] * x[i]."""
    _check_post(f, x, post, comb)
    return _hc_post(f, x, post, comb, requested())


def hc_post_pre(
    f: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    convention: str = "deepseek",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`hc_post`, then the next sublayer's `hc_pre` on its rounded result. Returns (x', y, post', comb')."""
    options = sinkhorn_iters, eps, rms_eps, norm_eps, convention
    _check_pre(x, _check_post(f, x, post, comb), fn, scale, base, norm_weight, options)
    return _hc_post_pre(f, x, post, comb, fn, scale, base, norm_weight, *options, requested())[:4]


def hc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, *, eps: float = 1e-6, rms_eps: float = 1e-6) -> Tensor:
    """The last collapse: `hc_pre` with the gate `pre` alone. `fn` is [n, n*D], `scale` [1], `base` [n]."""
    n, width = _check_streams(x)
    _check_weights(x, fn, scale, base, n * width, n, 1)
    require.number("eps", eps)
    require.number("rms_eps", rms_eps)
    return _hc_head(x, fn, scale, base, eps, rms_eps, requested())[0]


def _check_streams(x: Tensor) -> tuple[int, int]:
    """Returns n and D."""
    require.tensor("x", x)
    shape = x.shape
    n, width = (shape[-2], shape[-1]) if len(shape) > 1 else (0, 0)
    if not (0 < n <= MAX_STREAMS and 0 < width <= MAX_WIDTH):
        raise require.wrong_shape("x", x, f"[..., n, D] with n from 1 to {MAX_STREAMS} and D from 1 to 2**20")
    return n, width


def _check_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> tuple[int, int]:
    n, width = _check_streams(x)
    *batch, _, _ = x.shape
    require.shaped("f", f, (*batch, width), x)
    require.shaped("post", post, (*batch, n), x)
    require.shaped("comb", comb, (*batch, n, n), x)
    return n, width


def _check_weights(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, values: int, mixes: int, scales: int) -> None:
    require.shaped("fn", fn, (mixes, values), x)
    require.shaped("scale", scale, (scales,), x)
    require.shaped("base", base, (mixes,), x)


def _check_pre(
    x: Tensor,
    sizes: tuple[int, int],
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    options: tuple[int, float, float, float, str],
) -> None:
    (n, width), (iters, eps, rms_eps, norm_eps, convention) = sizes, options
    _check_weights(x, fn, scale, base, n * width, (2 + n) * n, 3)
    if norm_weight is not None:
        require.shaped("norm_weight", norm_weight, (width,), x)
    check_options(iters, eps, convention)
    require.number("rms_eps", rms_eps)
    require.number("norm_eps", norm_eps)


def _named(norm_weight: Tensor | None, *options: Any) -> dict[str, Any]:
    return {"norm_weight": norm_weight, **Options(*options)._asdict()}


def _reference_pre(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return reference.hc_pre(*arguments[:4], **_named(*arguments[4:]))


def _reference_post_pre(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return reference.hc_post_pre(*arguments[:7], **_named(*arguments[7:]))


def _reference_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, rms_eps: float) -> Tensor:
    return reference.hc_head(x, fn, scale, base, eps=eps, rms_eps=rms_eps)


def _no_stats(x: Tensor) -> Tensor:
    """The kernels keep statistics of each token for their backward. The reference needs none."""
    return x.new_empty(*x.shape[:-2], 0, dtype=torch.float32)


def _fake_forward(x: Tensor, fn: Tensor, *rest: Any, fused: bool = False) -> tuple[Tensor, ...]:
    """The backend comes last."""
    described = filter(None, forward_outputs(x.shape, x.dtype, fn.shape[0], fused))
    *outputs, stats = (x.new_empty(size, dtype=dtype) for size, dtype in described)
    return *outputs, _no_stats(x) if takes_reference(rest[-1], x.device) else stats


def _fake_post_pre(f: Tensor, x: Tensor, post: Tensor, comb: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _fake_forward(x, *rest, fused=True)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    f, x, post, comb, fn, scale, base, norm_weight = arguments[4:12]

    def flat(*tensors: Tensor | None) -> Tensor:
        return x.new_empty(sum(tensor.numel() for tensor in tensors if tensor is not None), dtype=torch.float32)

    grad_f = flat() if f is None else f.new_empty(f.shape)
    return x.new_empty(x.shape), grad_f, flat(comb, post), flat(fn, norm_weight), flat(base, scale)


@operator(fake=_fake_backward, tensors=13)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    import mhc_res_ops.kernels.layer_backward as kernels

    return kernels.backward(
        Gradients(grad_out, grad_y, grad_post, grad_comb),
        Sources(f, x, post, comb),
        Weights(fn, scale, base, norm_weight),
        Options(iters, eps, rms_eps, norm_eps, convention),
        stats,
    )


def _unpack(flat: Tensor, first: Tensor | None, second: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if first is None:
        return None, None
    if second is None:
        return flat.view_as(first), None
    head, tail = flat.split_with_sizes((first.numel(), second.numel()))
    return head.view_as(first) if first.dim() > 1 else head, tail.view_as(second) if second.dim() > 1 else tail


def _backward(
    grads: Gradients, sources: Sources, weights: Weights, options: Options, stats: Tensor | None
) -> tuple[Sources, Weights]:
    """The gradients of the sources and of the weights, for any of the four ops."""
    grad_x, grad_f, of_tokens, of_weights, of_gates = _hc_layer_backward(*grads, *sources, *weights, stats, *options)
    grad_comb, grad_post = _unpack(of_tokens, sources.comb, sources.post)
    grad_fn, grad_norm = _unpack(of_weights, weights.fn, weights.norm_weight)
    grad_base, grad_scale = _unpack(of_gates, weights.base, weights.scale)
    return (
        Sources(None if sources.f is None else grad_f, grad_x, grad_post, grad_comb),
        Weights(grad_fn, grad_scale, grad_base, grad_norm),
    )


def _pre_backward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    grad_y, grad_post, grad_comb, x, fn, scale, base, norm_weight, *options, stats = arguments
    grads, weights = Gradients(y=grad_y, post=grad_post, comb=grad_comb), Weights(fn, scale, base, norm_weight)
    of_sources, of_weights = _backward(grads, Sources(None, x), weights, Options(*options), stats)
    return of_sources.x, *of_weights


def _post_backward(ctx: Any, grad: Tensor, *sources: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(Gradients(out=grad), Sources(*sources), Weights(), Options(), None)[0]


def _post_pre_backward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    grads, sources, weights = Gradients(*arguments[:4]), Sources(*arguments[4:8]), Weights(*arguments[8:12])
    of_sources, of_weights = _backward(grads, sources, weights, Options(*arguments[12:-1]), arguments[-1])
    return *of_sources, *of_weights


def _head_backward(ctx: Any, grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    x, fn, scale, base, eps, rms_eps, stats = arguments
    weights, options = Weights(fn, scale, base), Options(eps=eps, rms_eps=rms_eps)
    of_sources, of_weights = _backward(Gradients(y=grad), Sources(None, x), weights, options, stats)
    return of_sources.x, of_weights.fn, of_weights.scale, of_weights.base


@differentiable(_fake_forward, _reference_pre, _pre_backward, tensors=5, extras=1)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = iters, eps, rms_eps, norm_eps, convention
    if resolve(backend, x.device) == "reference":
        return *_reference_pre(x, fn, scale, base, norm_weight, *options), _no_stats(x)
    import mhc_res_ops.kernels.layer_forward as kernels

    return kernels.pre(None, x, None, None, fn, scale, base, norm_weight, options)[1:]


@differentiable(lambda f, x, *_: x.new_empty(x.shape), reference.hc_post, _post_backward, tensors=4)
def _hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor, backend: str | None) -> Tensor:
    if resolve(backend, x.device) == "reference":
        return reference.hc_post(f, x, post, comb)
    import mhc_res_ops.kernels.layer_forward as kernels

    return kernels.post(f, x, post, comb)


@differentiable(_fake_post_pre, _reference_post_pre, _post_pre_backward, tensors=8, extras=1)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = iters, eps, rms_eps, norm_eps, convention
    if resolve(backend, x.device) == "reference":
        return *_reference_post_pre(f, x, post, comb, fn, scale, base, norm_weight, *options), _no_stats(x)
    import mhc_res_ops.kernels.layer_forward as kernels

    outputs = kernels.pre(f, x, post, comb, fn, scale, base, norm_weight, options)
    return (x, *outputs[1:]) if f is None else outputs  # None comes from hc_pre_through alone


@differentiable(_fake_forward, _reference_head, _head_backward, tensors=4, extras=1)
def _hc_head(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, rms_eps: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    if resolve(backend, x.device) == "reference":
        return _reference_head(x, fn, scale, base, eps, rms_eps), _no_stats(x)
    import mhc_res_ops.kernels.layer_forward as kernels

    _, y, _, _, stats = kernels.pre(None, x, None, None, fn, scale, base, None, Options(eps=eps, rms_eps=rms_eps))
    return y, stats
