"""The checks of the layer's arguments."""

from torch import Tensor

from . import require
from .split_sinkhorn import MAX_STREAMS, check_sinkhorn

MAX_WIDTH = 2**20
# Of the groups of mixes for pre, post and comb, each form of the layer has so many, with a scale for each.
HEAD, WITHOUT_MATRIX, WITH_MATRIX = 1, 2, 3


def check_streams(x: Tensor) -> tuple[int, int]:
    """Returns n and D."""
    require.tensor("x", x)
    shape = x.shape
    n, width = (shape[-2], shape[-1]) if len(shape) > 1 else (0, 0)
    if not (0 < n <= MAX_STREAMS and 0 < width <= MAX_WIDTH):
        raise require.wrong_shape("x", x, f"[..., n, D] with n from 1 to {MAX_STREAMS} and D from 1 to 2**20")
    return n, width


def check_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> tuple[int, int]:
    n, width = check_streams(x)
    (*batch, _, _), device = x.shape, x.device
    require.shaped("f", f, (*batch, width), device)
    require.shaped("post", post, (*batch, n), device)
    if comb is not None:
        require.shaped("comb", comb, (*batch, n, n), device)
    return n, width


def check_weights(
    x: Tensor,
    sizes: tuple[int, int],
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    groups: int | None = None,
) -> bool:
    """Returns whether the layer has a matrix. `sizes` are n and D. Unless `groups` is given, the rows of `fn` say."""
    (n, width), device = sizes, x.device
    require.tensor("fn", fn, require.FLOATS, device)
    shape = fn.shape
    if groups is None:
        groups = WITHOUT_MATRIX if shape and shape[0] == 2 * n else WITH_MATRIX
    mixes = (2 + n) * n if groups == WITH_MATRIX else groups * n
    if shape != (mixes, n * width):
        raise require.wrong_shape("fn", fn, str([mixes, n * width]))
    require.shaped("scale", scale, (groups,), device)
    require.shaped("base", base, (mixes,), device)
    if norm_weight is not None:
        require.shaped("norm_weight", norm_weight, (width,), device)
    return groups == WITH_MATRIX


def checked_options(
    sinkhorn_iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    backend: str | None,
    post_scale: float,
    post_eps: float,
    rms_eps_outside: bool,
) -> tuple[int | float | str | None, ...]:
    """In the order of the schemas."""
    check_sinkhorn(sinkhorn_iters, convention)
    require.flag("rms_eps_outside", rms_eps_outside)
    eps, rms_eps, norm_eps, post_scale, post_eps = require.numbers(
        ("eps", "rms_eps", "norm_eps", "post_scale", "post_eps"), (eps, rms_eps, norm_eps, post_scale, post_eps)
    )
    return sinkhorn_iters, eps, rms_eps, norm_eps, convention, backend, post_scale, post_eps, rms_eps_outside
