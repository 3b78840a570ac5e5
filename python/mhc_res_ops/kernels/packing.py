"""Short streams on NVIDIA: a run of whole items moves as one flat, aligned tile, and is taken apart on chip.

Moved a stream at a time, a few values would fill only part of each 32-byte memory sector, and a partial write costs as
much as a whole one. A tile has BLOCK columns, one for each value of an item's first stream.
"""

import math

import triton
import triton.language as tl

from .primitives import narrow, padded, pinned, stack, unstack

VECTOR = tl.constexpr(8)  # values that a tile is a multiple of


def items_per_tile(n: int, length: int, block: int) -> int:
    """As many items as fit `block` columns and end on a whole vector, or on a sector or a line if that loses few."""
    steps = [values // math.gcd(values, n * length) for values in (64, 16, VECTOR.value)]
    counts = [block // length // step * step for step in steps]
    return next(count for count in counts if count >= 0.95 * counts[-1])


@triton.jit
def _place(x: tl.tensor, tile: tl.tensor, values: tl.tensor, FLAT: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The pointers and the mask of a tile, where each has this many `values`. A thread moves RUN at once."""
    flat, vectors = tl.max_contiguous(tl.arange(0, FLAT), RUN), values // VECTOR
    return x + tl.cast(tile, tl.int64) * vectors * VECTOR + flat, flat < vectors * VECTOR


@triton.jit
def _swizzled(column: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The lane of a column, and the reverse. This spreads the reads of `store_packed` over shared memory's banks."""
    return column ^ (column // (64 // padded(N)) % 8)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a // b for int32 values that are not negative, in fewer instructions."""
    return (a.to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def packed_layout(group: tl.tensor, length: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """For tiles of `group` items: how many values they have, and the indices that take them apart and pack them.

    Columns past the last item come from the tile's masked end.
    """
    FLAT: tl.constexpr = BLOCK * padded(N)
    # Triton keeps the layout of such a reshape, a column to a thread, in all that follows from it.
    lengths = pinned(tl.full((1, BLOCK), length, tl.int32)).reshape(BLOCK, can_reorder=True)
    column, sources = _swizzled(tl.arange(0, BLOCK), N), ()
    first = column + quotient(column, length) * (N - 1) * lengths
    for i in tl.static_range(N):
        sources += (tl.minimum(first + i * length, FLAT - 1),)
    flat = pinned(tl.arange(0, FLAT))  # or LLVM shares these sums with the gathers, whose writes then are not vectors
    line = quotient(flat, length)
    item = quotient(line, N)
    lane = _swizzled(flat + (item - line) * length, N)
    targets = tl.where(item < group, lane * padded(N) + line - item * N, 0)
    return group * N * length, stack(sources).reshape(FLAT), targets


@triton.jit
def load_packed(x: tl.tensor, tile: tl.tensor, layout: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """The N streams of a tile."""
    values, sources, _targets = layout
    at, mask = _place(x, tile, values, sources.numel, VECTOR)
    BLOCK: tl.constexpr = sources.numel // padded(N)
    streams = tl.gather(tl.load(at, mask=mask, other=0.0), sources, 0).reshape(BLOCK, padded(N))
    return [stream.reshape(BLOCK) for stream in unstack(streams, N)]


@triton.jit
def store_packed(x: tl.tensor, tile: tl.tensor, layout: tl.tuple, streams: tl.tuple) -> None:
    values, _sources, targets = layout
    at, mask = _place(x, tile, values, targets.numel, VECTOR // 2)  # longer runs meet in the same banks
    tl.store(at, tl.gather(narrow(stack(streams), x.dtype.element_ty).reshape(targets.numel), targets, 0), mask=mask)
