"""The backward's pass over the streams: back through hc_pre, and on through hc_post if the call has it.

The gradient of the streams between the two steps never goes to memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ...common.products import dot_parts, parts_of, transposed
from ...common.ranges import Range, tile_range
from ...common.streams import added, weighted_sum
from ...common.tuples import filled
from ..arguments import Sources
from ..formulas import apply_post, norm_backward, pre_backward
from .inputs import GradientStrides, SourceStrides
from .operands import apart, load_fn_slice, side_by_side
from .post_gradients import post_backward
from .through_fn import load_grad_projection, multiply_by_fn, place_in_chunk
from .tiles import (
    load_grad_y,
    load_post_weights,
    load_pre,
    load_row,
    load_sources,
    load_tiles,
    load_weights,
    store_tiles,
    tile_place,
)


@dataclass(frozen=True)
class Job:
    """Which gradients a launch finds."""

    SOURCES: bool  # of x, and of f, post and comb
    WEIGHTS: bool  # of fn and norm_weight


EVERYTHING, SOURCES_ALONE, WEIGHTS_ALONE = Job(True, True), Job(True, False), Job(False, True)


@triton.jit
def _store_weight_gradients(
    share: tl.tensor,
    grad_fn: tl.tensor,
    grad_norm: tl.tensor,
    fn_rows: tl.tensor,
    first_column: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """A slice of the gradient of fn, which comes transposed, then of norm_weight's unless that is None."""
    tiles = apart(grad_fn.T, SHAPE.N)
    row, column = tl.arange(0, tiles[0].shape[0])[:, None], first_column + tl.arange(0, tiles[0].shape[1])
    for i in tl.static_range(len(tiles)):
        at = share + row * (SHAPE.N * SHAPE.D) + i * SHAPE.D + column[None, :]
        tl.store(at, tiles[i], mask=(row < fn_rows) & (column[None, :] < SHAPE.D))
    if grad_norm is not None:
        tl.store(share + fn_rows * (SHAPE.N * SHAPE.D) + column, tl.sum(grad_norm, 0), mask=column < SHAPE.D)


@triton.jit(do_not_specialize=["first_token", "tokens", "first_tile", "tiles", "groups", "fn_rows"])
def stream_gradients_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_out: tl.tensor,
    grad_y: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    through_fn: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    token_partials: tl.tensor,
    weight_partials: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    fn_rows: tl.tensor,
    strides: SourceStrides,
    grad_strides: GradientStrides,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The gradients that the JOB names, by the formula in ../factors.py, for the tokens `first_token` up to `tokens`.

    grad_x is [tokens, N, D], and `post_backward` describes grad_f and token_partials. weight_partials[group] gets that
    group's share of the gradient of fn, then of norm_weight. With both jobs a program also multiplies by its `prepared`
    slice of fn. With the sources alone it reads that product from `through_fn`.

    An input that the call does not have is None: f with post, comb, grad_out, or norm_weight.
    """
    N: tl.constexpr = SHAPE.N
    COLUMNS: tl.constexpr = SLICING.COLUMNS
    ROWS: tl.constexpr = SLICING.ROWS
    STREAMS: tl.constexpr = x.dtype.element_ty
    sources, run = Sources(x, f, post, comb), Range(first_token, tokens - first_token)
    for work in range(tl.program_id(0), groups * SLICING.SLICES, tl.num_programs(0)):
        piece, group = work % SLICING.SLICES, work // SLICING.SLICES
        grad_norm = tl.zeros((TOKENS, COLUMNS), tl.float32)
        if JOB.WEIGHTS:
            if JOB.SOURCES:
                fn_slice = load_fn_slice(fn, prepared, piece, STREAMS, SHAPE, SLICING)
            grad_fn = side_by_side(filled(tl.zeros((ROWS, COLUMNS), tl.float32), N)).T
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_range(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * COLUMNS, SHAPE, TOKENS, COLUMNS)
            if JOB.WEIGHTS:
                grad_projection = load_grad_projection(factors, rows, STREAMS, SHAPE, ROWS, TOKENS)
                if JOB.SOURCES:
                    grads = multiply_by_fn(grad_projection, fn_slice, x, place, tokens < 0, SHAPE)
            else:
                grads = load_tiles(
                    through_fn, N * SHAPE.D, SHAPE.D, place_in_chunk(place, first_tile, TOKENS), N, SHAPE
                )

            inputs = load_sources(sources, strides, place, SHAPE)
            if f is not None:
                weights = load_post_weights(sources, strides, rows, N, TOKENS)
            if grad_out is not None:
                given = load_tiles(grad_out, grad_strides.token, grad_strides.stream, place, N, SHAPE)
            streams = inputs if f is None else apply_post(inputs, weights)
            dy = load_grad_y(grad_y, grad_strides.y, place, SHAPE)
            pre = load_pre(stats, rows, SHAPE, TOKENS)
            of_dy, of_y, of_x = load_weights(factors + SHAPE.factors.of_dy, SHAPE.factors.length, rows, 3, TOKENS)

            if norm_weight is not None:
                y = weighted_sum(streams, pre)
                dy, norm_share = norm_backward(y, dy, load_row(norm_weight, place), of_dy, of_y)
            if JOB.SOURCES:
                grads = pre_backward(streams, pre, dy, grads, of_x)
                if grad_out is not None:
                    grads = added(grads, given)
            if JOB.WEIGHTS:
                grad_fn = dot_parts(transposed(parts_of(side_by_side(streams), STREAMS)), grad_projection, grad_fn)
                if norm_weight is not None:
                    grad_norm += norm_share
            if JOB.SOURCES:
                if f is not None:
                    grads = post_backward(
                        inputs, weights, grads, grad_f, token_partials, piece, run, rows, place, SHAPE
                    )
                store_tiles(grad_x, place, grads, SHAPE)
        if JOB.WEIGHTS:
            share = weight_partials + tl.cast(group, tl.int64) * (fn_rows * N + (norm_weight is not None)) * SHAPE.D
            _store_weight_gradients(
                share, grad_fn, None if norm_weight is None else grad_norm, fn_rows, piece * COLUMNS, SHAPE
            )
