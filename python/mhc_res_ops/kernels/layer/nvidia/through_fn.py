"""The gradient that comes back through fn: (gradient of the projection) @ fn, on the matrix units."""

import triton
import triton.language as tl

from ...common.products import dot_parts, parts_of
from ...common.ranges import Range, tile_range
from ...target import pinned
from .operands import FnSlice, apart, load_fn_slice
from .tiles import Place, store_tiles, tile_place


@triton.jit
def load_grad_projection(
    factors: tl.tensor,
    rows: Range,
    STREAMS: tl.constexpr,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """The parts [TOKENS, ROWS] of the gradient of the projection, beside streams of the dtype STREAMS."""
    lane, mix = tl.arange(0, TOKENS)[:, None], tl.arange(0, ROWS)[None, :]
    at = factors + (rows.first + lane) * SHAPE.factors.length + mix
    return parts_of(pinned(tl.load(at, mask=(lane < rows.length) & (mix < SHAPE.MIXES), other=0.0)), STREAMS)


@triton.jit
def multiply_by_fn(
    grad_projection: tl.tuple, fn: FnSlice, x: tl.tensor, place: Place, never: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """A tile for each stream, spread over the threads as a tile of `x` is.

    Triton would hand the layout of the matrix units on to all later arithmetic, and every sum over a token's columns
    would then cross warps. But it keeps the layout of a load that it does not prefetch, even one that never runs. So
    `never` is a condition that is false, but that the compiler cannot see to be.
    """
    parts = fn.operands[0]
    zeros = tl.zeros((grad_projection[0].shape[0], parts[0].shape[1]), tl.float32)
    tiles = apart(dot_parts(grad_projection, parts, zeros), SHAPE.N)
    at = x + place.token * SHAPE.D + place.column
    if never:
        loaded = tl.load(at).to(tl.float32)
        tiles = [loaded + tile for tile in tiles]
    return tiles


@triton.jit
def place_in_chunk(place: Place, first_tile: tl.tensor, TOKENS: tl.constexpr) -> Place:
    """Where a tile lies in a buffer that starts at `first_tile`."""
    return Place(place.token - tl.cast(first_tile, tl.int64) * TOKENS, place.column, place.mask, place.column_mask)


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "groups"])
def through_fn_kernel(
    x: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    factors: tl.tensor,
    through_fn: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """through_fn [tokens of a chunk, N, D] = `multiply_by_fn`, as float32. Only the dtype and layout of x are used."""
    for work in range(tl.program_id(0), groups * SLICING.SLICES, tl.num_programs(0)):
        piece, group = work % SLICING.SLICES, work // SLICING.SLICES
        fn_slice = load_fn_slice(fn, prepared, piece, x.dtype.element_ty, SHAPE, SLICING)
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_range(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * SLICING.COLUMNS, SHAPE, TOKENS, SLICING.COLUMNS)
            grad_projection = load_grad_projection(factors, rows, x.dtype.element_ty, SHAPE, SLICING.ROWS, TOKENS)
            grads = multiply_by_fn(grad_projection, fn_slice, x, place, tokens < 0, SHAPE)
            store_tiles(through_fn, place_in_chunk(place, first_tile, TOKENS), grads, SHAPE)
