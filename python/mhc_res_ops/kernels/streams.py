"""Tiles of the residual streams, as a tuple with one [tokens, columns] tensor per stream, and the maths on them.

Per-token weights are tuples of [tokens, 1] tensors, or of scalars where a tile is one token.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .lanes import extension, lines, load_block, store_block
from .layer_arguments import stats_length
from .primitives import load_scalar, narrow, narrow_once, padded, stack, unstack, widen
from .runtime import ASCEND, ceil_pow2, per_chip, plan

# A narrower token is tiled as if it had this width. No model is so narrow, and each tile size is one more plan to check.
NARROWEST = per_chip(nvidia=1024, ascend=1024, interpreter=1)


@dataclass(frozen=True)
class Shape:
    """What a layer's kernels are compiled for."""

    N: int
    D: int
    MIXES: int  # per token: (2 + N) * N, or N for the head
    ALIGN: int  # divides D and every stride of a stream, so that NVIDIA can move that many values at once

    @property
    def tiled_width(self) -> int:
        """The most columns that a tile needs."""
        return max(ceil_pow2(self.D), NARROWEST)

    @property
    def stats(self) -> int:
        return stats_length(self.N, self.MIXES)

    @property
    def factors(self) -> int:
        """Length of a token's row in the backward: see token_gradients.py."""
        return (self.MIXES + 6) // 4 * 4


@plan
def shape_of(n: int, width: int, mixes: int, strides: tuple[int, ...]) -> Shape:
    return Shape(n, width, mixes, math.gcd(8, width, *strides))


def as_streams(x: Tensor | None, n: int, width: int) -> tuple[Tensor | None, tuple[int, int]]:
    """`x` as [tokens, n, width] with adjacent columns, copied only if need be, and its first two strides."""
    if x is None or x.is_contiguous():
        return x, (n * width, width)
    x = x.reshape(-1, n, width)
    token, stream, column = x.stride()
    if column == 1 and (token >= width or not ASCEND):
        return x, (token, stream if n > 1 else width)
    return x.clone(memory_format=torch.contiguous_format), (n * width, width)


@triton.constexpr_function
def _eviction(once: bool) -> str:
    """Data that this layer does not touch again should be the first to leave L2."""
    return "evict_first" if once else ""


@triton.jit
def filled(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def aligned(stride: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.cast(stride // S.ALIGN, tl.int64) * S.ALIGN


@triton.jit
def tile_place(
    rows: tl.tuple,
    first_column: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    END: tl.constexpr = None,
) -> tl.tuple:
    """A tile's tokens, columns and mask, and the mask of the columns alone.

    `rows` comes from `tile_rows`. No such tile reaches past column END, by default the end of a token's last tile.
    """
    lane, column = tl.arange(0, TOKENS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    inside = tl.full((1, COLUMNS), True, tl.int1)  # the compiler drops a constant mask
    if (S.D // COLUMNS * COLUMNS < S.D) if END is None else (END > S.D):
        inside = column < S.D // S.ALIGN * S.ALIGN
    return rows[0] + lane, column, inside & (lane < rows[1]) if TOKENS > 1 else inside, inside


@triton.jit
def load_streams(
    x: tl.tensor, stream_stride: tl.tensor, mask: tl.tensor, N: tl.constexpr, ONCE: tl.constexpr = False
) -> tl.tuple:
    """`x` points into the first stream."""
    streams = ()
    for i in tl.static_range(N):
        at = x + i * tl.cast(stream_stride, tl.int64)
        streams += (tl.load(at, mask=mask, other=0.0, eviction_policy=_eviction(ONCE)),)
    return streams


@triton.jit
def load_tile(
    x: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    place: tl.tuple,
    N: tl.constexpr,
    S: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tuple:
    token, column, mask, _inside = place
    return load_streams(x + token * aligned(token_stride, S) + column, aligned(stream_stride, S), mask, N, ONCE)


@triton.jit
def load_row(x: tl.tensor, place: tl.tuple) -> tl.tensor:
    """The tile's columns of a vector that all tokens share, as float32."""
    return widen(load_streams(x + place[1], 0, place[3], 1)[0])


@triton.jit
def store_tile(x: tl.tensor, place: tl.tuple, streams: tl.tuple, S: tl.constexpr, ONCE: tl.constexpr = False) -> None:
    """Write to contiguous [tokens, len(streams), D]."""
    token, column, mask, _inside = place
    for i in tl.static_range(len(streams)):
        at = x + token * (len(streams) * S.D) + i * S.D + column
        tl.store(at, narrow(streams[i], x.dtype.element_ty), mask=mask, eviction_policy=_eviction(ONCE))


@triton.jit
def load_weights(
    x: tl.tensor, stride: tl.tensor, rows: tl.tuple, COUNT: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """The first COUNT values of each token's row."""
    weights = ()
    if TOKENS == 1:
        for k in tl.static_range(COUNT):
            weights += (load_scalar(x + rows[0] * stride + k),)
    elif ASCEND:
        block = load_block(x, stride, rows, COUNT, 1, TOKENS)
        for k in tl.static_range(COUNT):
            weights += (lines(block, k, 1, 0).reshape(TOKENS)[:, None],)
    else:
        lane, k = tl.arange(0, TOKENS)[:, None], tl.arange(0, padded(COUNT))[None, :]
        tile = tl.load(x + (rows[0] + lane) * stride + k, mask=(lane < rows[1]) & (k < COUNT), other=0.0)
        weights = unstack(tile.to(tl.float32), COUNT)
    return weights


@triton.jit
def store_weights(x: tl.tensor, stride: tl.tensor, rows: tl.tuple, weights: tl.tuple) -> None:
    """Write [tokens] vectors as the first values of each token's row."""
    COUNT: tl.constexpr = len(weights)
    TOKENS: tl.constexpr = weights[0].numel
    if ASCEND and TOKENS == 1:
        for k in tl.static_range(COUNT):
            tl.store(x + rows[0] * stride + k + tl.arange(0, 1), weights[k])
    elif ASCEND:
        tile = tl.zeros((COUNT, TOKENS), tl.float32)
        for k in tl.static_range(COUNT):
            tile = extension.insert_slice(tile, weights[k][None, :], [k, 0], [1, TOKENS], [1, 1])
        store_block(x, stride, rows, tile.reshape(COUNT, 1, TOKENS), COUNT, 1)
    else:
        lane, k = tl.arange(0, TOKENS)[:, None], tl.arange(0, padded(COUNT))[None, :]
        tl.store(x + (rows[0] + lane) * stride + k, stack(weights), mask=(lane < rows[1]) & (k < COUNT))


@triton.jit
def weighted_sum(streams: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """sum_i weights[i] * streams[i], in float32."""
    total = widen(streams[0]) * weights[0]
    for i in tl.static_range(1, len(streams)):
        total += widen(streams[i]) * weights[i]
    return total


@triton.jit
def added(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """a[i] + b[i] for each i, in float32."""
    sums = ()
    for i in tl.static_range(len(a)):
        sums += (widen(a[i]) + widen(b[i]),)
    return sums


@triton.jit
def weighted_sums(
    streams: tl.tuple, weights: tl.tuple, COUNT: tl.constexpr, STREAM_STEP: tl.constexpr, SUM_STEP: tl.constexpr
) -> tl.tuple:
    """sum_i weights[i * STREAM_STEP + j * SUM_STEP] * streams[i] for each j below COUNT, in float32.

    The sums advance together, a stream at a time. Ascend waits between dependent instructions, and so waits once for
    COUNT of them.
    """
    for i in tl.static_range(len(streams)):
        stream, terms = widen(streams[i]), ()
        for j in tl.static_range(COUNT):
            terms += (stream * weights[i * STREAM_STEP + j * SUM_STEP],)
        sums = terms if i == 0 else added(sums, terms)  # noqa: F821, the first trip sets it
    return sums


@triton.jit
def load_post(
    post: tl.tensor, comb: tl.tensor, strides: tl.tuple, rows: tl.tuple, N: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """comb with post as one more row: the weights of the streams, then of f."""
    return load_weights(comb, strides[1], rows, N * N, TOKENS) + load_weights(post, strides[0], rows, N, TOKENS)


@triton.jit
def load_sources(
    x: tl.tensor, f: tl.tensor, strides: tl.tuple, place: tl.tuple, S: tl.constexpr, ONCE: tl.constexpr = False
) -> tl.tuple:
    """The streams, then f if there is one. `strides` are x's for tokens and streams, and f's."""
    sources = load_tile(x, strides[0], strides[1], place, S.N, S, ONCE)
    if f is not None:
        sources += load_tile(f, strides[2], 0, place, 1, S, ONCE)
    return sources


@triton.jit
def apply_post(sources: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """x'[j] = sum_i comb[i, j] * x[i] + post[j] * f, rounded to the streams' dtype."""
    N: tl.constexpr = len(sources) - 1
    return [narrow_once(stream, sources[0].dtype) for stream in weighted_sums(sources, weights, N, N, 1)]


@triton.jit
def source_gradients(grads: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The gradients of `apply_post`'s sources, given those of its streams, in float32."""
    return weighted_sums(grads, weights, len(grads) + 1, 1, len(grads))
