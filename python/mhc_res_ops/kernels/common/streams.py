"""Tiles of the residual streams, as a tuple with one tensor for each stream, and their weighted sums.

A tuple of weights holds scalars, or [tokens, 1] tensors beside tiles of several tokens.
"""

import triton
import triton.language as tl

from ..target import widen


@triton.constexpr_function
def eviction(last_use: bool) -> str:
    """Data that an op does not touch again should be the first to leave L2."""
    return "evict_first" if last_use else ""


@triton.jit
def load_streams(
    x: tl.tensor, stream_stride: tl.tensor, mask: tl.tensor, N: tl.constexpr, LAST_USE: tl.constexpr = False
) -> tl.tuple:
    """`x` holds the addresses of a tile of the first stream."""
    streams = ()
    for i in tl.static_range(N):
        at = x + i * tl.cast(stream_stride, tl.int64)
        streams += (tl.load(at, mask=mask, other=0.0, eviction_policy=eviction(LAST_USE)),)
    return streams


@triton.jit
def added(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """a[i] + b[i] for each i, in float32."""
    sums = ()
    for i in tl.static_range(len(a)):
        sums += (widen(a[i]) + widen(b[i]),)
    return sums


@triton.jit
def weighted_sum(streams: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """sum_i weights[i] * streams[i], in float32."""
    total = widen(streams[0]) * weights[0]
    for i in tl.static_range(1, len(streams)):
        total += widen(streams[i]) * weights[i]
    return total
