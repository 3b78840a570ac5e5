"""The part of the layer's backward that needs whole tokens: from the gradients of y, post and comb to the *factors*.

A token's factors are the gradient of its projection flat(x) @ fn.T, and three numbers. With them, the gradient of the
streams can be found one tile at a time:

    dx[i] = pre[i] * (of_dy * norm_weight * dy + of_y * y) + of_x * x[i] + (gradient of the projection) @ fn[:, i]

Here y is sum_i pre[i] * x[i], before any norm. Without a norm, the bracket is dy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.blocks import as_rows, load_block, store_lane_sums, token_sums
from ..common.floats import load_scalar
from ..common.functions import rms_factor
from ..common.mixes import Mixes
from ..common.mixing_weights import BACKWARD_GROUP, gate_backward, head_logits, load_parameters, weights_backward
from ..common.partials import sum_partials
from ..common.ranges import Range, tile_range
from ..runtime import Buffer, Launch, allocate, buffer, cdiv, empty, plan, programs
from ..target import load_mixes, store_block, store_mixes
from .arguments import Gradients, Options, Weights, has_matrix
from .gating import Gating, gating_arguments, inverse_rms_backward
from .shape import Shape


@triton.constexpr_function
def _parameter_count(shape: Shape, matrix: bool) -> int:
    """The values of base and scale together."""
    return shape.N + 1 if shape.is_head else shape.MIXES + 3 if matrix else 2 * shape.N + 2


@triton.jit
def _store_factor(factors: tl.tensor, rows: Range, block: tl.tensor, SHAPE: tl.constexpr) -> None:
    store_block(factors, SHAPE.factors.length, rows, block, 1, 1)


@triton.jit
def _through_collapse(
    stats: tl.tensor,
    products: tl.tensor,
    products_stride: tl.tensor,
    factors: tl.tensor,
    rows: Range,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """The gradient of the pre that y was collapsed with. With a NORM, it writes the factors of_dy and of_y.

    A row of `products` holds each stream's inner product with norm_weight * dy; then, with a NORM, that with y.
    """
    N: tl.constexpr = SHAPE.N
    grad_pre = load_block(products, products_stride, rows, 1, N, GROUP)
    if NORM:
        pre = load_block(stats + SHAPE.stats.pre, SHAPE.stats.length, rows, 1, N, GROUP)
        with_y = load_block(products + N, products_stride, rows, 1, N, GROUP)
        of_dy = rms_factor(token_sums(pre * with_y, N), SHAPE.D, norm_eps)
        # In this order, since the cube of of_dy may leave float32's range.
        of_y = -(of_dy * token_sums(pre * grad_pre, N)) * of_dy * of_dy * (1.0 / SHAPE.D)
        grad_pre = of_dy * grad_pre + of_y * with_y
        _store_factor(factors + SHAPE.factors.of_dy, rows, of_dy, SHAPE)
        _store_factor(factors + SHAPE.factors.of_y, rows, of_y, SHAPE)
    return grad_pre


@triton.jit(do_not_specialize=["tokens"])
def collapse_factors_kernel(
    stats: tl.tensor,
    products: tl.tensor,
    factors: tl.tensor,
    grad_given_pre: tl.tensor,
    tokens: tl.tensor,
    products_stride: tl.tensor,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """For hc_collapse, which has no gates: grad_given_pre [tokens, N] and the factors of `_through_collapse`."""
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, GROUP)
        grad_pre = _through_collapse(stats, products, products_stride, factors, rows, norm_eps, SHAPE, GROUP, NORM)
        store_block(grad_given_pre, SHAPE.N, rows, grad_pre, 1, SHAPE.N)


@triton.jit(do_not_specialize=["tokens", "iters"])
def factors_kernel(
    stats: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    products: tl.tensor,
    grad_post: tl.tensor,
    grad_comb: tl.tensor,
    grad_next_pre: tl.tensor,
    grad_given_pre: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    products_stride: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    inner_eps: tl.tensor,
    outer_eps: tl.tensor,
    post_scale: tl.tensor,
    post_eps: tl.tensor,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    MATRIX: tl.constexpr,
) -> None:
    """factors [tokens, FactorsRow], and in partials[tile] the tile's share of the gradients of base, then scale.

    A tile is a block of GROUP tokens, one on each lane. In the shifted layer, what comes back through y goes to
    grad_given_pre [tokens, N], and the gates get grad_next_pre in its place.
    """
    N: tl.constexpr = SHAPE.N
    STATS: tl.constexpr = SHAPE.stats
    ROW: tl.constexpr = SHAPE.factors
    gating = Gating(eps, inner_eps, outer_eps, post_scale, post_eps)
    if SHAPE.is_head:
        head_scale = load_scalar(scale)
    else:
        parameters = load_parameters(scale, base, N, GROUP, MATRIX)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, GROUP)
        grad_pre = _through_collapse(stats, products, products_stride, factors, rows, norm_eps, SHAPE, GROUP, NORM)
        if grad_given_pre is not None:
            store_block(grad_given_pre, N, rows, grad_pre, 1, N)
            grad_pre = load_block(grad_next_pre, N, rows, 1, N, GROUP)
        inverse_rms = load_block(stats + STATS.inverse_rms, STATS.length, rows, 1, 1, GROUP)
        partial = partials + tl.cast(tile, tl.int64) * _parameter_count(SHAPE, MATRIX)
        if SHAPE.is_head:
            gate = load_block(stats, STATS.length, rows, 1, N, GROUP)
            grad = gate_backward(head_logits(gate, head_scale, base, N), grad_pre)
            store_lane_sums(partial, rows, grad, 1, N)
            store_lane_sums(partial + N, rows, token_sums(grad * gate, N), 1, 1)
            store_block(factors, ROW.length, rows, grad * head_scale * inverse_rms, 1, N)
            along_mixes = token_sums(grad * gate, N) * head_scale
        else:
            mixes = load_mixes(stats, STATS.length, rows, N, GROUP)
            of_post = load_block(grad_post, post_stride, rows, 1, N, GROUP)
            given = Mixes(grad_pre, of_post, load_block(grad_comb, comb_stride, rows, N, N, GROUP))
            grads = weights_backward(
                mixes, parameters, given, partial, rows, iters, gating.eps, gating.post_scale, N, DEEPSEEK, MATRIX
            )
            of_projection = Mixes(grads.pre * inverse_rms, grads.post * inverse_rms, grads.comb * inverse_rms)
            store_mixes(factors, ROW.length, rows, of_projection, N)
            along_gates = token_sums(grads.pre * mixes.pre + grads.post * mixes.post, N)
            along_mixes = along_gates + token_sums(grads.comb * mixes.comb, N)
        of_x = inverse_rms_backward(along_mixes, inverse_rms, SHAPE, gating)
        _store_factor(factors + ROW.of_x, rows, of_x, SHAPE)


@plan
def _plan(
    device: torch.device,
    stats_shape: torch.Size,
    shape: Shape,
    norm: bool,
    matrix: bool,
    options: Options,
    post_stride: int,
    comb_stride: int,
    products_stride: int,
) -> tuple[Launch, list[Buffer | None]]:
    """With the buffers factors, partials and grad_given_pre."""
    batch, group = stats_shape[:-1], BACKWARD_GROUP[shape.N]
    tokens = batch.numel()
    launch = Launch(
        factors_kernel,
        programs(cdiv(tokens, group), device),
        warps=1,
        tokens=tokens,
        post_stride=post_stride,
        comb_stride=comb_stride,
        products_stride=products_stride,
        iters=options.sinkhorn_iters,
        **gating_arguments(options),
        norm_eps=float(options.norm_eps),
        SHAPE=shape,
        GROUP=group,
        NORM=norm,
        DEEPSEEK=options.convention == "deepseek",
        MATRIX=matrix,
    )
    return launch, [
        buffer((tokens, shape.factors.length), torch.float32),
        buffer((cdiv(tokens, group), _parameter_count(shape, matrix)), torch.float32),
        buffer((*batch, shape.N), torch.float32) if options.shifted else None,
    ]


def find_factors(
    products: Tensor,
    products_stride: int,
    stats: Tensor,
    grads: Gradients,
    weights: Weights,
    options: Options,
    shape: Shape,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's factors; the gradients of base, then scale; and that of a given pre. `weights` are contiguous."""
    _, scale, base, norm_weight = weights
    assert base is not None
    n = shape.N
    norm, matrix = norm_weight is not None, has_matrix(n, base.numel())
    grad_post, post_stride = as_rows(grads.post, n)
    grad_comb, comb_stride = as_rows(grads.comb if matrix else None, n * n)
    launch, buffers = _plan(
        stats.device, stats.shape, shape, norm, matrix, options, post_stride, comb_stride, products_stride
    )
    factors, partials, grad_given_pre = allocate(stats, buffers)
    launch.run(
        stats=stats,
        scale=scale,
        base=base,
        products=products,
        grad_post=grad_post,
        grad_comb=grad_comb,
        grad_next_pre=None if grads.pre is None else grads.pre.contiguous(),
        grad_given_pre=grad_given_pre,
        factors=factors,
        partials=partials,
    )
    return factors, sum_partials(partials), grad_given_pre


@plan
def _plan_collapse(device: torch.device, tokens: int, shape: Shape, stride: int, norm_eps: float | None) -> Launch:
    group = BACKWARD_GROUP[shape.N]
    return Launch(
        collapse_factors_kernel,
        programs(cdiv(tokens, group), device),
        warps=1,
        tokens=tokens,
        products_stride=stride,
        norm_eps=float(norm_eps or 0),
        SHAPE=shape,
        GROUP=group,
        NORM=norm_eps is not None,
    )


def find_collapse_factors(
    products: Tensor, products_stride: int, stats: Tensor, norm_eps: float | None, shape: Shape
) -> tuple[Tensor, Tensor]:
    """Each token's factors, and the gradient of its pre. `norm_eps` is None without a norm."""
    batch = stats.shape[:-1]
    factors, grad_given_pre = empty(stats, *batch, shape.factors.length), empty(stats, *batch, shape.N)
    launch = _plan_collapse(stats.device, batch.numel(), shape, products_stride, norm_eps)
    launch.run(stats=stats, products=products, factors=factors, grad_given_pre=grad_given_pre)
    return factors, grad_given_pre
