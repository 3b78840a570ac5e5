"""The backward's first pass: the sums over a whole token that its factors need."""

import torch
import triton
import triton.language as tl

from ...common.ranges import tile_range
from ...common.streams import added, weighted_sum
from ...common.tuples import filled
from ...runtime import Launch, floor_pow2, plan, programs
from ...target import widen
from ..arguments import Sources
from ..formulas import apply_post
from ..shape import Shape
from .inputs import SourceStrides
from .tiles import (
    load_grad_y,
    load_post_weights,
    load_pre,
    load_row,
    load_sources,
    most_columns,
    store_weights,
    tile_place,
)

TILE_VALUES = 4096  # over all streams: with four, a thread of the four warps moves 16 bytes of each


@triton.jit
def _add_products(totals: tl.tuple, streams: tl.tuple, other: tl.tensor) -> tl.tuple:
    return added(totals, [widen(stream) * other for stream in streams])


@triton.jit(do_not_specialize=["tokens"])
def inner_products_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    products: tl.tensor,
    tokens: tl.tensor,
    strides: SourceStrides,
    grad_y_stride: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """products [tokens, 2 * N] = each stream's inner product with norm_weight * dy; then, with a norm, that with y.

    A program takes one token. With an f, the streams are x', computed again so that they need not be saved as well.
    """
    N: tl.constexpr = SHAPE.N
    sources = Sources(x, f, post, comb)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        rows = tile_range(token, tokens, 1)
        if f is not None:
            weights = load_post_weights(sources, strides, rows, N, 1)
        if norm_weight is not None:
            pre = load_pre(stats, rows, SHAPE, 1)
        with_grad = filled(tl.zeros((1, COLUMNS), tl.float32), N)
        with_y = with_grad
        for first in range(0, SHAPE.D, COLUMNS):
            place = tile_place(rows, first, SHAPE, 1, COLUMNS)
            streams = load_sources(sources, strides, place, SHAPE)
            grad = load_grad_y(grad_y, grad_y_stride, place, SHAPE)
            if f is not None:
                streams = apply_post(streams, weights)
            if norm_weight is not None:
                grad *= load_row(norm_weight, place)
                with_y = _add_products(with_y, streams, weighted_sum(streams, pre))
            with_grad = _add_products(with_grad, streams, grad)
        store_weights(products, 2 * N, rows, [tl.sum(total, 1) for total in with_grad])
        if norm_weight is not None:
            store_weights(products + N, 2 * N, rows, [tl.sum(total, 1) for total in with_y])


@plan
def plan_inner_products(
    device: torch.device, tokens: int, shape: Shape, strides: SourceStrides, grad_y_stride: int
) -> Launch:
    return Launch(
        inner_products_kernel,
        programs(tokens, device),
        tokens=tokens,
        strides=strides,
        grad_y_stride=grad_y_stride,
        SHAPE=shape,
        COLUMNS=min(floor_pow2(TILE_VALUES // shape.N), most_columns(shape)),
    )
