"""hc_collapse: y from a given pre, and its backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.partials import sum_partials
from ...common.ranges import tile_range
from ...common.streams import weighted_sum
from ...runtime import Launch, cdiv, cores, empty, plan, programs
from ..factors import find_collapse_factors
from ..formulas import norm_backward
from ..shape import Shape
from .collapse import collapse_span, load_held, span_of
from .forward import ForwardTiling, spanning_of
from .inner_products import plan_inner_products
from .inputs import SourceStrides, StreamStrides, as_streams
from .tiles import load_grad_y, load_pre, load_row, load_tiles, load_weights, most_columns, store_tiles, tile_place

# The backward's tiles, as in post.py. With a norm, so many programs on a multiprocessor each leave a partial sum.
COLUMNS, WARPS, PER_SM = 512, 2, 16


@triton.jit(do_not_specialize=["tokens"])
def collapse_alone_kernel(
    x: tl.tensor,
    given_pre: tl.tensor,
    norm_weight: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    strides: StreamStrides,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    SPANNING: tl.constexpr,
) -> None:
    """y [tokens, D] from x [tokens, N, D] and given_pre [tokens, N]. A program takes one span of one token."""
    for index in range(tl.program_id(0), tokens * SPANNING.SPANS, tl.num_programs(0)):
        span = span_of(0, index, tokens, SPANNING)
        held, pre = (
            load_held(x, strides, span, SHAPE, SPANNING),
            load_weights(given_pre, SHAPE.N, span.token, SHAPE.N, 1),
        )
        collapse_span(x, strides, held, pre, norm_weight, norm_eps, y, span, SHAPE, SPANNING)


@triton.jit(do_not_specialize=["tokens", "groups"])
def collapse_gradients_kernel(
    x: tl.tensor,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    grad_x: tl.tensor,
    norm_shares: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    strides: StreamStrides,
    grad_y_stride: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad_x[i] = pre[i] * (gradient of y before the norm). The rows of norm_shares add up to that of norm_weight.

    A program keeps to one slice of the columns, and takes its group's tokens one by one.
    """
    SLICES: tl.constexpr = (SHAPE.D + COLUMNS - 1) // COLUMNS
    for work in range(tl.program_id(0), groups * SLICES, tl.num_programs(0)):
        first_column, group, share = work % SLICES * COLUMNS, work // SLICES, tl.zeros((1, COLUMNS), tl.float32)
        for token in range(group, tokens, groups):
            rows = tile_range(token, tokens, 1)
            place, pre = tile_place(rows, first_column, SHAPE, 1, COLUMNS), load_pre(stats, rows, SHAPE, 1)
            dy = load_grad_y(grad_y, grad_y_stride, place, SHAPE)
            if norm_weight is not None:
                y = weighted_sum(load_tiles(x, strides.token, strides.stream, place, SHAPE.N, SHAPE), pre)
                of_dy, of_y = load_weights(factors + SHAPE.factors.of_dy, SHAPE.factors.length, rows, 2, 1)
                dy, of_token = norm_backward(y, dy, load_row(norm_weight, place), of_dy, of_y)
                share += of_token
            store_tiles(grad_x, place, [weight * dy for weight in pre], SHAPE)
        if norm_weight is not None:
            store_tiles(
                norm_shares, tile_place(tile_range(group, groups, 1), first_column, SHAPE, 1, COLUMNS), (share,), SHAPE
            )


@plan
def _plan(
    device: torch.device, tokens: int, shape: Shape, itemsize: int, strides: StreamStrides, norm: bool, norm_eps: float
) -> Launch:
    spanning, warps = spanning_of(shape, itemsize, ForwardTiling(), norm, decode=False)
    return Launch(
        collapse_alone_kernel,
        programs(tokens * spanning.SPANS, device),
        warps=warps,
        tokens=tokens,
        strides=strides,
        norm_eps=float(norm_eps),
        SHAPE=shape,
        SPANNING=spanning,
    )


@plan
def _plan_gradients(
    device: torch.device, tokens: int, shape: Shape, strides: StreamStrides, grad_y_stride: int, norm: bool
) -> tuple[Launch, int]:
    """The launch, and its groups."""
    columns = min(COLUMNS, most_columns(shape))
    slices = cdiv(shape.D, columns)
    groups = min(cdiv(cores(device) * PER_SM, slices), tokens) if norm else tokens
    scalars: dict = {"tokens": tokens, "groups": groups, "strides": strides, "grad_y_stride": grad_y_stride}
    grid = programs(groups * slices, device)
    return Launch(collapse_gradients_kernel, grid, warps=WARPS, **scalars, SHAPE=shape, COLUMNS=columns), groups


def collapse(x: Tensor, given_pre: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    *batch, n, width = x.shape
    y, (streams, token, stream) = empty(x, *batch, width, dtype=x.dtype), as_streams(x, n, width)
    shape, norm = SourceStrides(token, stream).shape(n, width, fn_rows=0), norm_weight is not None
    launch = _plan(x.device, y.numel() // width, shape, x.element_size(), StreamStrides(token, stream), norm, norm_eps)
    launch.run(x=streams, given_pre=given_pre, norm_weight=norm_weight, y=y)
    return y


def collapse_backward(
    grad_y: Tensor, x: Tensor, given_pre: Tensor, norm_weight: Tensor | None, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    (*_, n, width), tokens, norm = x.shape, x.shape[:-2].numel(), norm_weight is not None
    (streams, token, stream), (dy, y_stride, _) = as_streams(x, n, width), as_streams(grad_y, 1, width)
    shape, products = SourceStrides(token, stream).shape(n, width, 0, y_stride), empty(x, tokens, 2 * n)
    inputs = {"x": streams, "grad_y": dy, "norm_weight": norm_weight, "stats": given_pre}
    plan_inner_products(x.device, tokens, shape, SourceStrides(token, stream), y_stride).run(
        products=products, **inputs
    )
    factors, grad_pre = find_collapse_factors(products, 2 * n, given_pre, norm_eps if norm else None, shape)
    launch, groups = _plan_gradients(x.device, tokens, shape, StreamStrides(token, stream), y_stride, norm)
    grad_x, norm_shares = empty(x, *x.shape, dtype=x.dtype), empty(x, groups, width if norm else 0)
    launch.run(factors=factors, grad_x=grad_x, norm_shares=norm_shares, **inputs)
    return grad_x, grad_pre, sum_partials(norm_shares)
