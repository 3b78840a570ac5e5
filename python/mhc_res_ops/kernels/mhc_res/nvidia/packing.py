"""Short streams: a run of whole items moves as one flat, aligned tile, and is taken apart on chip.

Moved a stream at a time, a few values would fill only part of each 32-byte memory sector, and a partial write costs as
much as a whole one. A tile has BLOCK columns, one for each value of an item's first stream.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.streams import weighted_sum
from ...common.tuples import padded, stack, unstack
from ...target import narrow, pinned
from ..tiles import Matrix, as_float32, load_weights, quotient
from ..walk import VECTOR
from .products import add_tile_products


class _Packing(NamedTuple):
    size: tl.tensor  # values in a tile
    sources: tl.tensor  # the indices that take it apart
    targets: tl.tensor  # and those that pack it again


@triton.jit
def _place(x: tl.tensor, tile: tl.tensor, count: tl.tensor, FLAT: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The addresses and the mask of a tile, where each has `count` values. A thread moves RUN at once."""
    flat, vectors = tl.max_contiguous(tl.arange(0, FLAT), RUN), count // VECTOR
    return x + tl.cast(tile, tl.int64) * vectors * VECTOR + flat, flat < vectors * VECTOR


@triton.jit
def _swizzled(column: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The lane of a column, and the reverse. This spreads the reads of `_store_mixed` over shared memory's banks."""
    return column ^ (column // (64 // padded(N)) % 8)


@triton.jit
def _packing(group: tl.tensor, length: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> _Packing:
    """For tiles of `group` items. Columns past the last item come from the tile's masked end."""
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
    return _Packing(group * N * length, stack(sources).reshape(FLAT), targets)


@triton.jit
def _load(x: tl.tensor, tile: tl.tensor, packing: _Packing, N: tl.constexpr) -> tl.tuple:
    """The N streams of a tile."""
    at, mask = _place(x, tile, packing.size, packing.sources.numel, VECTOR)
    BLOCK: tl.constexpr = packing.sources.numel // padded(N)
    streams = tl.gather(tl.load(at, mask=mask, other=0.0), packing.sources, 0).reshape(BLOCK, padded(N))
    return [stream.reshape(BLOCK) for stream in unstack(streams, N)]


@triton.jit
def _store_mixed(out: tl.tensor, tile: tl.tensor, packing: _Packing, streams: tl.tuple, weights: tl.tuple) -> None:
    mixed = [weighted_sum(as_float32(streams), of_target) for of_target in weights]
    FLAT: tl.constexpr = packing.targets.numel
    at, mask = _place(out, tile, packing.size, FLAT, VECTOR // 2)  # longer runs meet in the same banks
    tl.store(at, tl.gather(narrow(stack(mixed), out.dtype.element_ty).reshape(FLAT), packing.targets, 0), mask=mask)


@triton.jit
def _all_weights(matrix: Matrix, N: tl.constexpr) -> tl.tuple:
    weights = ()
    for target in tl.static_range(N):
        weights += (load_weights(matrix, target, N),)
    return weights


@triton.jit
def mix_packed(
    x: tl.tensor,
    matrix: Matrix,
    out: tl.tensor,
    tiles: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    weights, packing = _all_weights(matrix, N), _packing(group, length, N, BLOCK)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        _store_mixed(out, tile, packing, _load(x, tile, packing, N), weights)


@triton.jit
def gradients_packed(
    grad: tl.tensor,
    x: tl.tensor,
    transposed: Matrix,
    grad_x: tl.tensor,
    products: tl.tensor,
    tiles: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    weights, packing = _all_weights(transposed, N), _packing(group, length, N, BLOCK)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        grads = _load(grad, tile, packing, N)
        products = add_tile_products(_load(x, tile, packing, N), grads, products)
        if grad_x is not None:
            _store_mixed(grad_x, tile, packing, grads, weights)
    return products
