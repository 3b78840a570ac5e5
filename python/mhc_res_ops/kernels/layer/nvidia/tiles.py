"""Loads and stores of tiles [tokens, columns] of the streams, and of the weights of their tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.floats import load_scalar
from ...common.ranges import Range
from ...common.streams import eviction, load_streams
from ...common.tuples import padded, stack, unstack
from ...runtime import INTERPRETED, ceil_pow2
from ...target import narrow, widen
from ..arguments import Sources
from ..shape import Shape
from .inputs import SourceStrides

# A narrower token is tiled as if it had this width. Few models are narrower, and each tile is one more plan to check.
NARROWEST = 1 if INTERPRETED else 1024


def most_columns(shape: Shape) -> int:
    """That a tile can need."""
    return max(ceil_pow2(shape.D), NARROWEST)


class Place(NamedTuple):
    """Where a tile lies in a stream."""

    token: tl.tensor  # [tokens, 1]
    column: tl.tensor  # [1, columns]
    mask: tl.tensor
    column_mask: tl.tensor


@triton.jit
def tile_place(
    rows: Range,
    first_column: tl.tensor,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    END: tl.constexpr = None,
) -> Place:
    """END is the furthest column that this tile can reach; by default, the end of a token's last tile.

    Columns get a mask only if that is past the token. The compiler drops a constant one.
    """
    lane, column = tl.arange(0, TOKENS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    inside = tl.full((1, COLUMNS), True, tl.int1)
    if (SHAPE.D % COLUMNS > 0) if END is None else (END > SHAPE.D):
        inside = column < SHAPE.D
    return Place(rows.first + lane, column, inside & (lane < rows.length) if TOKENS > 1 else inside, inside)


@triton.jit
def _aligned(stride: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The same value, in a form from which the compiler sees that ALIGN divides it."""
    return tl.cast(stride // SHAPE.ALIGN, tl.int64) * SHAPE.ALIGN


@triton.jit
def load_tiles(
    x: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    place: Place,
    N: tl.constexpr,
    SHAPE: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tuple:
    """A tile of each of N streams, in their own dtype."""
    at = x + place.token * _aligned(token_stride, SHAPE) + place.column
    return load_streams(at, _aligned(stream_stride, SHAPE), place.mask, N, LAST_USE)


@triton.jit
def load_grad_y(grad_y: tl.tensor, stride: tl.tensor, place: Place, SHAPE: tl.constexpr) -> tl.tensor:
    return widen(load_tiles(grad_y, stride, 0, place, 1, SHAPE)[0])


@triton.jit
def load_row(x: tl.tensor, place: Place) -> tl.tensor:
    """The tile's columns of a vector that all tokens share, as float32."""
    return widen(load_streams(x + place.column, 0, place.column_mask, 1)[0])


@triton.jit
def store_tiles(
    x: tl.tensor, place: Place, streams: tl.tuple, SHAPE: tl.constexpr, LAST_USE: tl.constexpr = False
) -> None:
    """Write to contiguous [tokens, len(streams), D]."""
    for i in tl.static_range(len(streams)):
        at = x + place.token * (len(streams) * SHAPE.D) + i * SHAPE.D + place.column
        tl.store(at, narrow(streams[i], x.dtype.element_ty), mask=place.mask, eviction_policy=eviction(LAST_USE))


@triton.jit
def load_weights(x: tl.tensor, stride: tl.tensor, rows: Range, COUNT: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The first COUNT values of each token's row: as [tokens, 1] tensors, or as scalars for a tile of one token."""
    weights = ()
    if TOKENS == 1:
        for k in tl.static_range(COUNT):
            weights += (load_scalar(x + rows.first * stride + k),)
    else:
        lane, k = tl.arange(0, TOKENS)[:, None], tl.arange(0, padded(COUNT))[None, :]
        tile = tl.load(x + (rows.first + lane) * stride + k, mask=(lane < rows.length) & (k < COUNT), other=0.0)
        weights = unstack(tile.to(tl.float32), COUNT)
    return weights


@triton.jit
def store_weights(x: tl.tensor, stride: tl.tensor, rows: Range, weights: tl.tuple) -> None:
    """Write [tokens] vectors as the first values of each token's row."""
    COUNT: tl.constexpr = len(weights)
    lane, k = tl.arange(0, weights[0].numel)[:, None], tl.arange(0, padded(COUNT))[None, :]
    tl.store(x + (rows.first + lane) * stride + k, stack(weights), mask=(lane < rows.length) & (k < COUNT))


@triton.jit
def load_pre(stats: tl.tensor, rows: Range, SHAPE: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    return load_weights(stats + SHAPE.stats.pre, SHAPE.stats.length, rows, SHAPE.N, TOKENS)


@triton.jit
def load_post_weights(
    sources: Sources, strides: SourceStrides, rows: Range, N: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """The `weights` of `apply_post`."""
    comb = () if sources.comb is None else load_weights(sources.comb, strides.comb, rows, N * N, TOKENS)
    return comb + load_weights(sources.post, strides.post, rows, N, TOKENS)


@triton.jit
def load_sources(
    sources: Sources, strides: SourceStrides, place: Place, SHAPE: tl.constexpr, LAST_USE: tl.constexpr = False
) -> tl.tuple:
    """A tile of each stream, then one of f if there is an f."""
    tiles = load_tiles(sources.x, strides.token, strides.stream, place, SHAPE.N, SHAPE, LAST_USE)
    if sources.f is not None:
        tiles += load_tiles(sources.f, strides.f, 0, place, 1, SHAPE, LAST_USE)
    return tiles
