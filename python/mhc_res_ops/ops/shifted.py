"""The shifted layer of DeepSeek-V4.1, where a sublayer collapses its streams with the `pre` of the one before it."""

from typing import Any

from torch import Tensor

from ..override import requested
from . import require
from . import shifted_definitions as registered
from .layer_checks import WITH_MATRIX, check_post, check_streams, check_weights, checked_options
from .library import passes_through


def hc_collapse(x: Tensor, pre: Tensor, *, norm_weight: Tensor | None = None, norm_eps: float = 1e-6) -> Tensor:
    """y = sum_i pre[i] * x[i], for the streams `x` [..., n, D] and `pre` [..., n].

    With `norm_weight` [D], `y` is RMS-normalised and multiplied by it.
    """
    _, width = check_streams(x)
    _check_pre(x, pre)
    if norm_weight is not None:
        require.shaped("norm_weight", norm_weight, (width,), x.device)
    return registered.collapse(x, pre, norm_weight, require.number("norm_eps", norm_eps), requested())


def hc_shifted_pre(
    x: Tensor,
    pre: Tensor,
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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`hc_collapse` with the given `pre`, and the weights that `hc_pre` finds from `x`. Returns (y, pre', post, comb).

    The next sublayer collapses with pre' [..., n], which is float32. A model starts with pre = (1, 0, ..., 0).
    """
    check_weights(x, check_streams(x), fn, scale, base, norm_weight, WITH_MATRIX)
    _check_pre(x, pre)
    options = checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, requested(), post_scale, post_eps, rms_eps_outside
    )
    y, pre, post, comb, _ = registered.pre(x, pre, fn, scale, base, norm_weight, *options)
    return y, pre, post, comb


def hc_shifted_pre_through(
    x: Tensor,
    pre: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int,
    eps: float,
    rms_eps: float,
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
) -> tuple[Any, ...]:
    """(x, *hc_shifted_pre(x, ...)), for patched models: see `hc_pre_through`."""
    check_weights(x, check_streams(x), fn, scale, base, norm_weight, WITH_MATRIX)
    _check_pre(x, pre)
    tensors, backend = (x, pre, fn, scale, base, norm_weight), requested()
    options = checked_options(sinkhorn_iters, eps, rms_eps, norm_eps, "deepseek", backend, 2.0, 0.0, False)
    if passes_through(tensors, backend):
        return registered.pre_through(*tensors, *options)[:-1]
    return x, *registered.pre(*tensors, *options)[:-1]


def hc_shifted_post_pre(
    f: Tensor,
    x: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor | None,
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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`hc_post`, then the next `hc_shifted_pre` on its rounded result. Returns (x', y, pre', post', comb')."""
    check_weights(x, check_post(f, x, post, comb), fn, scale, base, norm_weight, WITH_MATRIX)
    _check_pre(x, pre)
    options = checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, requested(), post_scale, post_eps, rms_eps_outside
    )
    x, y, pre, post, comb, _ = registered.post_pre(f, x, pre, post, comb, fn, scale, base, norm_weight, *options)
    return x, y, pre, post, comb


def _check_pre(x: Tensor, pre: Tensor) -> None:
    require.shaped("pre", pre, x.shape[:-1], x.device)
