"""The whole mHC layer: the steps before and after a sublayer, the two fused, and the head."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import requested, resolve, takes_reference
from . import require
from .library import differentiable, operator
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
    _check_pre(x, _check_streams(x), fn, scale, base, norm_weight, *options)
    return _hc_pre(x, fn, scale, base, norm_weight, *options, requested())[:3]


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
    _check_pre(x, _check_post(f, x, post, comb), fn, scale, base, norm_weight, *options)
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
    *options: Any,
) -> None:
    (n, width), (iters, eps, rms_eps, norm_eps, convention) = sizes, options
    _check_weights(x, fn, scale, base, n * width, (2 + n) * n, 3)
    if norm_weight is not None:
        require.shaped("norm_weight", norm_weight, (width,), x)
    check_options(iters, eps, convention)
    require.number("rms_eps", rms_eps)
    require.number("norm_eps", norm_eps)


def _named(options: tuple[Any, ...]) -> dict[str, Any]:
    return dict(
        zip(("norm_weight", "sinkhorn_iters", "eps", "rms_eps", "norm_eps", "convention"), options, strict=True)
    )


def _reference_pre(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return reference.hc_pre(*arguments[:4], **_named(arguments[4:]))


def _reference_post_pre(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return reference.hc_post_pre(*arguments[:7], **_named(arguments[7:]))


def _reference_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, rms_eps: float) -> Tensor:
    return reference.hc_head(x, fn, scale, base, eps=eps, rms_eps=rms_eps)


def _empty_head(x: Tensor, fn: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """y, and the statistics that the kernels keep for the backward (see Shape.stats). The backend comes last."""
    *batch, n, width = x.shape
    stats = 0 if takes_reference(rest[-1], x.device) else (fn.shape[0] + n + 4) // 4 * 4
    return x.new_empty(*batch, width), x.new_empty(*batch, stats, dtype=torch.float32)


def _empty_pre(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    y, stats = _empty_head(x, *rest)
    *gate, _ = x.shape
    return y, stats.new_empty(*gate), stats.new_empty(*gate, gate[-1]), stats


def _empty_post_pre(
    f: Tensor, x: Tensor, post: Tensor, comb: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return torch.empty_like(x, memory_format=torch.contiguous_format), *_empty_pre(x, *rest)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    f, x, post, comb, fn, scale, base, norm_weight = arguments[4:12]

    def flat(*tensors: Tensor | None) -> Tensor:
        return x.new_empty(sum(tensor.numel() for tensor in tensors if tensor is not None), dtype=torch.float32)

    grad_f = flat() if f is None else f.new_empty(f.shape)
    return x.new_empty(x.shape), grad_f, flat(comb, post), flat(fn, norm_weight), flat(base, scale)


@operator(fake=_fake_backward)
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
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    stats: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    import mhc_res_ops.kernels.layer_backward as kernels

    grads, options = (grad_out, grad_y, grad_post, grad_comb), (iters, eps, rms_eps, norm_eps, convention == "deepseek")
    return kernels.backward(grads, (f, x, post, comb), (fn, scale, base, norm_weight), stats, options)


def _unpack(flat: Tensor, first: Tensor | None, second: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if first is None:
        return None, None
    size = first.numel()
    return flat[:size].view(first.shape), None if second is None else flat[size:].view(second.shape)


def _post_pre_backward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    """The other three are this one with some arguments None."""
    f, _, post, comb, fn, scale, base, norm_weight = arguments[4:12]
    grad_x, grad_f, of_tokens, of_weights, of_gates = _hc_layer_backward(*arguments)
    grad_comb, grad_post = _unpack(of_tokens, comb, post)
    grad_fn, grad_norm = _unpack(of_weights, fn, norm_weight)
    grad_base, grad_scale = _unpack(of_gates, base, scale)
    return None if f is None else grad_f, grad_x, grad_post, grad_comb, grad_fn, grad_scale, grad_base, grad_norm


def _pre_backward(
    ctx: Any, grad_y: Any, grad_post: Any, grad_comb: Any, x: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    grads = _post_pre_backward(ctx, None, grad_y, grad_post, grad_comb, None, x, None, None, *rest)
    return grads[1], *grads[4:]


def _post_backward(ctx: Any, grad: Tensor, *sources: Tensor) -> tuple[Tensor | None, ...]:
    return _post_pre_backward(ctx, grad, *[None] * 3, *sources, *[None] * 4, 1, 0.0, 0.0, 0.0, "", None)[:4]


def _head_backward(ctx: Any, grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, eps, rms_eps, stats = arguments
    return _pre_backward(ctx, grad, None, None, *tensors, None, 1, eps, rms_eps, 0.0, "", stats)[:4]


@differentiable(_empty_pre, _reference_pre, _pre_backward, tensors=5, extras=1)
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
    outputs = _empty_pre(x, fn, backend)
    if resolve(backend, x.device) == "reference":
        return *_reference_pre(x, fn, scale, base, norm_weight, iters, eps, rms_eps, norm_eps, convention), outputs[-1]
    import mhc_res_ops.kernels.layer_forward as kernels

    options = iters, eps, rms_eps, norm_eps, convention == "deepseek"
    kernels.pre((None, x, None, None), fn, scale, base, norm_weight, (None, *outputs), options)
    return outputs


@differentiable(lambda f, x, *_: x.new_empty(x.shape), reference.hc_post, _post_backward, tensors=4)
def _hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor, backend: str | None) -> Tensor:
    if resolve(backend, x.device) == "reference":
        return reference.hc_post(f, x, post, comb)
    import mhc_res_ops.kernels.layer_forward as kernels

    return kernels.post(f, x, post, comb)


@differentiable(_empty_post_pre, _reference_post_pre, _post_pre_backward, tensors=8, extras=1)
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
    sources, weights, options = (f, x, post, comb), (fn, scale, base, norm_weight), (iters, eps, rms_eps, norm_eps)
    outputs = _empty_post_pre(*sources, fn, backend)
    if resolve(backend, x.device) == "reference":
        return *_reference_post_pre(*sources, *weights, *options, convention), outputs[-1]
    import mhc_res_ops.kernels.layer_forward as kernels

    kernels.pre(sources, *weights, outputs, (*options, convention == "deepseek"))
    return outputs


@differentiable(_empty_head, _reference_head, _head_backward, tensors=4, extras=1)
def _hc_head(
    x: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float, rms_eps: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    y, stats = _empty_head(x, fn, backend)
    if resolve(backend, x.device) == "reference":
        return _reference_head(x, fn, scale, base, eps, rms_eps), stats
    import mhc_res_ops.kernels.layer_forward as kernels

    kernels.pre(
        (None, x, None, None), fn, scale, base, None, (None, y, None, None, stats), (1, eps, rms_eps, 0.0, True)
    )
    return y, stats
