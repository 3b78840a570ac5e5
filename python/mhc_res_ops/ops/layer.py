"""The whole mHC layer: the steps before and after a sublayer, the two fused, and the head."""

from torch import Tensor

from ..backends import takes_reference
from ..override import requested
from . import layer_definitions as registered
from . import require
from .library import is_plain_eager
from .split_sinkhorn import MAX_STREAMS, SCALES, check_sinkhorn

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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Collapse the streams `x` [..., n, D] into a sublayer's input `y` [..., D]. Returns (y, post, comb).

    `fn` [(2+n)*n, n*D] projects each token's RMS-normalised streams to its mixes, which `hc_split_sinkhorn` turns
    into weights with `scale` [3] and `base` [(2+n)*n]. `post` [..., n] and `comb` [..., n, n] are float32, for
    `hc_post`. With `norm_weight` [D], `y` is RMS-normalised and multiplied by it.

    `post` is `post_scale` times a sigmoid, plus `post_eps`. With `rms_eps_outside`, the streams are divided by
    rms + `rms_eps`, and not by sqrt(rms^2 + `rms_eps`).
    """
    _check_weights(x, _check_streams(x), fn, scale, base, norm_weight)
    options = _checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside
    )
    y, post, comb, _ = registered.pre(x, fn, scale, base, norm_weight, *options)
    return y, post, comb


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(x, *hc_pre(x, ...)), for patched models.

    The kernels add the gradient of that x to their own as they write it, which saves autograd a pass over the streams.
    A registered op cannot return its input, so traced calls leave the sum to autograd.
    """
    _check_weights(x, _check_streams(x), fn, scale, base, norm_weight)
    options = _checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, "deepseek", post_scale, post_eps, rms_eps_outside
    )
    if (
        x.requires_grad
        and is_plain_eager((x, fn, scale, base, norm_weight))
        and not takes_reference(requested(), x.device)
    ):
        x, y, post, comb, _ = registered.pre_through(x, fn, scale, base, norm_weight, *options)
    else:
        y, post, comb, _ = registered.pre(x, fn, scale, base, norm_weight, *options)
    return x, y, post, comb


def hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Mix the streams and add a sublayer's output `f` [..., D]: x'[j] = post[j] * f + sum_i comb[i, j] * x[i]."""
    _check_post(f, x, post, comb)
    return registered.post(f, x, post, comb, requested())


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
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`hc_post`, then the next sublayer's `hc_pre` on its rounded result. Returns (x', y, post', comb')."""
    _check_weights(x, _check_post(f, x, post, comb), fn, scale, base, norm_weight)
    options = _checked_options(
        sinkhorn_iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside
    )
    x, y, post, comb, _ = registered.post_pre(f, x, post, comb, fn, scale, base, norm_weight, *options)
    return x, y, post, comb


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
    _check_weights(x, _check_streams(x), fn, scale, base, None, head=True)
    require.flag("rms_eps_outside", rms_eps_outside)
    eps, rms_eps = require.numbers(("eps", "rms_eps"), (eps, rms_eps))
    y, _ = registered.head(x, fn, scale, base, eps, rms_eps, requested(), rms_eps_outside)
    return y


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
    (*batch, _, _), device = x.shape, x.device
    require.shaped("f", f, (*batch, width), device)
    require.shaped("post", post, (*batch, n), device)
    require.shaped("comb", comb, (*batch, n, n), device)
    return n, width


def _check_weights(
    x: Tensor,
    sizes: tuple[int, int],
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    head: bool = False,
) -> None:
    """`sizes` are n and D. The head has the mixes and the scale of `pre` alone."""
    (n, width), device = sizes, x.device
    mixes = n if head else (2 + n) * n
    require.shaped("fn", fn, (mixes, n * width), device)
    require.shaped("scale", scale, (1 if head else SCALES,), device)
    require.shaped("base", base, (mixes,), device)
    if norm_weight is not None:
        require.shaped("norm_weight", norm_weight, (width,), device)


def _checked_options(
    sinkhorn_iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    post_scale: float,
    post_eps: float,
    rms_eps_outside: bool,
) -> tuple[int | float | str | None, ...]:
    """With the backend, in the order of the schemas."""
    check_sinkhorn(sinkhorn_iters, convention)
    require.flag("rms_eps_outside", rms_eps_outside)
    eps, rms_eps, norm_eps, post_scale, post_eps = require.numbers(
        ("eps", "rms_eps", "norm_eps", "post_scale", "post_eps"), (eps, rms_eps, norm_eps, post_scale, post_eps)
    )
    return sinkhorn_iters, eps, rms_eps, norm_eps, convention, requested(), post_scale, post_eps, rms_eps_outside
