"""The whole mHC layer: the steps before and after a sublayer, the two fused, and the head."""

from torch import Tensor

from ..override import requested
from . import layer_definitions as registered
from . import require
from .layer_checks import HEAD, check_post, check_streams, check_weights, checked_options
from .library import passes_through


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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Collapse the streams `x` [..., n, D] into a sublayer's input `y` [..., D]. Returns (y, post, comb).

    `fn` [(2+n)*n, n*D] projects each token's RMS-normalised streams to its mixes, which `hc_split_sinkhorn` turns
    into weights with `scale` [3] and `base` [(2+n)*n]. `post` [..., n] and `comb` [..., n, n] are float32, for
    `hc_post`. With `norm_weight` [D], `y` is RMS-normalised and multiplied by it.

    `post` is `post_scale` times a sigmoid, plus `post_eps`. With `rms_eps_outside`, the streams are divided by
    rms + `rms_eps`, and not by sqrt(rms^2 + `rms_eps`).

    With `fn` [2n, n*D], `scale` [2] and `base` [2n], the layer has no matrix: no Sinkhorn runs, and `comb` is None.
    """
    matrix = check_weights(x, check_streams(x), fn, scale, base, norm_weight)
    options = checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, requested(), post_scale, post_eps, rms_eps_outside
    )
    y, post, comb, _ = registered.pre(x, fn, scale, base, norm_weight, *options)
    return y, post, comb if matrix else None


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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """(x, *hc_pre(x, ...)), for patched models.

    The kernels add the gradient of that x to their own as they write it, which saves autograd a pass over the streams.
    A registered op cannot return its input, so traced calls leave the sum to autograd.
    """
    matrix = check_weights(x, check_streams(x), fn, scale, base, norm_weight)
    backend = requested()
    options = checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, "deepseek", backend, post_scale, post_eps, rms_eps_outside
    )
    if passes_through((x, fn, scale, base, norm_weight), backend):
        x, y, post, comb, _ = registered.pre_through(x, fn, scale, base, norm_weight, *options)
    else:
        y, post, comb, _ = registered.pre(x, fn, scale, base, norm_weight, *options)
    return x, y, post, comb if matrix else None


def hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """Mix the streams and add a sublayer's output `f` [..., D]: x'[j] = post[j] * f + sum_i comb[i, j] * x[i].

    A `comb` of None is the identity.
    """
    check_post(f, x, post, comb)
    return registered.post(f, x, post, comb, requested())


def hc_post_pre(
    f: Tensor,
    x: Tensor,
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
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`hc_post`, then the next sublayer's `hc_pre` on its rounded result. Returns (x', y, post', comb')."""
    matrix = check_weights(x, check_post(f, x, post, comb), fn, scale, base, norm_weight)
    options = checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, requested(), post_scale, post_eps, rms_eps_outside
    )
    x, y, post, comb, _ = registered.post_pre(f, x, post, comb, fn, scale, base, norm_weight, *options)
    return x, y, post, comb if matrix else None


def hc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    rms_eps_outside: bool = False,
) -> Tensor:
    """The last collapse: `hc_pre` with the gate `pre` alone. `fn` is [n, n*D], `scale` [1], `base` [n]."""
    check_weights(x, check_streams(x), fn, scale, base, None, HEAD)
    require.flag("rms_eps_outside", rms_eps_outside)
    eps, rms_eps = require.numbers(("eps", "rms_eps"), (eps, rms_eps))
    y, _ = registered.head(x, fn, scale, base, eps, rms_eps, requested(), rms_eps_outside)
    return y
