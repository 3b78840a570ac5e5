"""The kernels of stream mixing.

With PACKED_STAGES, the first items are `packed_tiles` packed tiles of `group` items each, and `tiles` cover the rest.
"""

import triton
import triton.language as tl

from ..common.streams import load_streams, weighted_sum
from ..target import store
from .target import add_products, gradients_packed, mix_packed
from .tiles import Matrix, Place, Sizes, as_float32, load_weights, locate, offset

_VARYING = ["packed_tiles", "group", "tiles", "items", "h_row_stride", "h_column_stride"]


@triton.jit
def _store_mixed(streams: tl.tuple, matrix: Matrix, out: tl.tensor, place: Place, sizes: Sizes) -> None:
    """Mix a tile, and write it to its place in the contiguous `out`."""
    N: tl.constexpr = len(streams)
    wide = as_float32(streams)
    size = tl.cast(sizes.rows, tl.int64) * sizes.length
    out += offset(place, N * size, sizes.length, 1)
    for target in range(N):  # unrolled, this loop would hold all N * N weights in registers
        weights = load_weights(matrix, target, N)
        store(out + target * size, weighted_sum(wide, weights), place.mask)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["rows"])
def mix_kernel(
    x: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    packed_tiles: tl.tensor,
    group: tl.tensor,
    tiles: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    x_item_stride: tl.tensor,
    x_stream_stride: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    h_row_stride: tl.tensor,
    h_column_stride: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED_STAGES: tl.constexpr,
) -> None:
    """out[t] = sum_r h[r, t] * x[r] for each item. A tile holds BLOCK values of all N streams, so x is read once."""
    sizes, matrix = Sizes(items, rows, length), Matrix(h, h_row_stride, h_column_stride)
    first_item = tl.cast(packed_tiles, tl.int64) * group if PACKED_STAGES else 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place = locate(tile, first_item, sizes, BLOCK, SPAN)
        at = x + offset(place, x_item_stride, x_row_stride, x_column_stride)
        _store_mixed(load_streams(at, x_stream_stride, place.mask, N), matrix, out, place, sizes)
    if PACKED_STAGES:
        mix_packed(x, matrix, out, packed_tiles, group, length, N, BLOCK, PACKED_STAGES)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["rows"])
def gradients_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    h: tl.tensor,
    grad_x: tl.tensor,
    partials: tl.tensor,
    packed_tiles: tl.tensor,
    group: tl.tensor,
    tiles: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    grad_item_stride: tl.tensor,
    grad_stream_stride: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_column_stride: tl.tensor,
    x_item_stride: tl.tensor,
    x_stream_stride: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    h_row_stride: tl.tensor,
    h_column_stride: tl.tensor,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PACKED_STAGES: tl.constexpr,
) -> None:
    """partials[program, r, t] = sum of x[r] * grad[t] over the program's tiles, and unless it is None, grad_x too.

    The N * N sums are one matrix product. Its rows are PIECES interleaved pieces of PADDED streams, and the blocks on
    its diagonal pair a piece of x with the same piece of grad.
    """
    SIDE: tl.constexpr = PIECES * PADDED
    sizes, transposed = Sizes(items, rows, length), Matrix(h, h_column_stride, h_row_stride)
    row = tl.arange(0, SIDE)[:, None]
    products = tl.zeros((SIDE, SIDE), tl.float32)
    first_item = tl.cast(packed_tiles, tl.int64) * group if PACKED_STAGES else 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place = locate(tile, first_item, sizes, BLOCK, SPAN)
        at_x = x + offset(place, x_item_stride, x_row_stride, x_column_stride)
        at_grad = grad + offset(place, grad_item_stride, grad_row_stride, grad_column_stride)
        products = add_products(at_x, x_stream_stride, at_grad, grad_stream_stride, place.mask, products, N)
        if grad_x is not None:  # the compiler merges these loads with those for the product
            _store_mixed(load_streams(at_grad, grad_stream_stride, place.mask, N), transposed, grad_x, place, sizes)
    if PACKED_STAGES:
        products = gradients_packed(
            grad, x, transposed, grad_x, products, packed_tiles, group, length, N, BLOCK, PACKED_STAGES
        )
    if PIECES > 1:
        products = tl.where(row // PADDED == row.T // PADDED, products, 0.0)
        products = tl.sum(tl.sum(products.reshape(PIECES, PADDED, PIECES, PADDED), 2), 0)
    r, t = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    at = partials + tl.program_id(0) * (N * N) + r * N + t
    tl.store(at, products, mask=(r < N) & (t < N) if N < PADDED else None)
