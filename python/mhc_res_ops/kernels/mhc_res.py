"""Stream mixing and its gradients.

Streams are addressed as [items, N, rows, length]. Where S and D lie evenly in memory they form one row, so that tiles
do not stop at the end of each token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .platform import ASCEND, cdiv, ceil_pow2, floor_pow2, launch, per_chip, programs
from .primitives import dot, load_scalar, stack, store


class Tiling(NamedTuple):
    values: int  # in one tile, over all streams
    longest: int  # of one stream in one tile
    warps: int = 4
    stages: int = 1
    per_sm: int | None = None


MIX = per_chip(nvidia=Tiling(8192, 1024), ascend=Tiling(12288, 4096))
GRADIENTS = per_chip(nvidia=Tiling(4096, 4096, per_sm=4), ascend=Tiling(8192, 1024))
# Rows of the matrix product that sums the gradient of h. On NVIDIA, pieces of the streams fill the rows past N.
PRODUCT_ROWS = per_chip(nvidia=64, ascend=16)


@triton.jit
def _locate(
    tile: tl.tensor,
    lane: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """(item, row, column) of the tile's lanes, and which lanes exist. With SPAN a tile runs on across short rows."""
    if SPAN:
        start = tl.cast(tile, tl.int64) * BLOCK
        column = (start % length).to(tl.int32) + lane
        line = start // length + column // length
        column %= length
        mask = line < tl.cast(items, tl.int64) * rows
    else:
        per_row = tl.cdiv(length, BLOCK)
        line = tl.cast(tile // per_row, tl.int64)
        start = tl.cast(tile % per_row, tl.int64) * BLOCK
        column = start + lane
        mask = lane < tl.minimum(length - start, BLOCK).to(tl.int32)
    return (line // rows, line % rows, column.to(tl.int64)), mask


@triton.jit
def _offset(place: tl.tuple, item_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    return place[0] * item_stride + place[1] * row_stride + place[2] * column_stride


@triton.jit
def _load_streams(x: tl.tensor, stream_stride: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    streams = ()
    for r in tl.static_range(N):
        streams += (tl.load(x + r * tl.cast(stream_stride, tl.int64), mask=mask, other=0.0),)
    return streams


@triton.jit
def _store_mixed(
    streams: tl.tuple,
    h: tl.tensor,
    h_stride_r: tl.tensor,
    h_stride_t: tl.tensor,
    out: tl.tensor,
    place: tl.tuple,
    mask: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
) -> None:
    """out[t] = sum_r h[r, t] * streams[r], at `place` of the contiguous `out`."""
    N: tl.constexpr = len(streams)
    wide = ()
    for r in tl.static_range(N):
        wide += (streams[r].to(tl.float32),)
    size = tl.cast(rows, tl.int64) * length
    out += _offset(place, N * size, length, 1)
    for t in range(N):  # unrolled, this loop would hold all N * N weights in registers
        weights = h + t * tl.cast(h_stride_t, tl.int64)
        total = wide[0] * load_scalar(weights)
        for r in tl.static_range(1, N):
            total += wide[r] * load_scalar(weights + r * tl.cast(h_stride_r, tl.int64))
        store(out + t * size, total, mask)


@triton.jit(do_not_specialize=["tiles", "items", "h_stride_r", "h_stride_t"], do_not_specialize_on_alignment=["rows"])
def mix_kernel(
    x: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    item_stride: tl.tensor,
    stream_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    h_stride_r: tl.tensor,
    h_stride_t: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """out[t] = sum_r h[r, t] * x[r]. A tile holds BLOCK values of all N streams, so x is read once."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place, mask = _locate(tile, tl.arange(0, BLOCK), items, rows, length, BLOCK, SPAN)
        streams = _load_streams(x + _offset(place, item_stride, row_stride, column_stride), stream_stride, mask, N)
        _store_mixed(streams, h, h_stride_r, h_stride_t, out, place, mask, rows, length)


@triton.jit(do_not_specialize=["tiles", "items", "h_stride_r", "h_stride_t"], do_not_specialize_on_alignment=["rows"])
def gradients_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    h: tl.tensor,
    grad_x: tl.tensor,
    partial_h: tl.tensor,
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
    h_stride_r: tl.tensor,
    h_stride_t: tl.tensor,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """partial_h[program, r, t] = sum of x[r] * grad[t] over the program's tiles, and grad_x in the same pass.

    The N * N sums are one matrix product. Its rows are PIECES interleaved pieces of PADDED streams, and the blocks on
    its diagonal pair a piece of x with the same piece of grad.
    """
    SIDE: tl.constexpr = PIECES * PADDED
    row = tl.arange(0, SIDE)[:, None]
    products = tl.zeros((SIDE, SIDE), tl.float32)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place, mask = _locate(tile, tl.arange(0, BLOCK), items, rows, length, BLOCK, SPAN)
        at_x = x + _offset(place, x_item_stride, x_row_stride, x_column_stride)
        at_grad = grad + _offset(place, grad_item_stride, grad_row_stride, grad_column_stride)
        if ASCEND:  # whole tiles go from memory to the cube unit
            in_tile = (row < N) & mask[None, :]
            left = tl.load(at_x[None, :] + row.to(tl.int64) * x_stream_stride, mask=in_tile, other=0.0)
            right = tl.load(at_grad[None, :] + row.to(tl.int64) * grad_stream_stride, mask=in_tile, other=0.0).T
        else:
            xs = _load_streams(at_x, x_stream_stride, mask, N)
            grads = _load_streams(at_grad, grad_stream_stride, mask, N)
            left = stack(xs).reshape(BLOCK // PIECES, SIDE).T
            right = stack(grads).reshape(BLOCK // PIECES, SIDE)
        products = dot(left, right, products)
        if grad_x is not None:
            _store_mixed(grads, h, h_stride_t, h_stride_r, grad_x, place, mask, rows, length)
    if PIECES > 1:
        products = tl.where(row // PADDED == row.T // PADDED, products, 0.0)
        products = tl.sum(tl.sum(products.reshape(PIECES, PADDED, PIECES, PADDED), 2), 0)
    r, t = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    tl.store(partial_h + tl.program_id(0) * (N * N) + r * N + t, products, mask=(r < N) & (t < N))


def _walk(tensors: tuple[Tensor, ...], n: int, block: int) -> tuple[tuple[int, ...], list[int], bool]:
    """(tiles, items, rows, length) for tensors of one shape, their four strides each, and whether tiles span rows."""
    lines, rows, length = tensors[0].shape
    layouts = [x.stride() for x in tensors]
    if length == 1:
        layouts = [(line, 0, row if rows > 1 else 1) for line, row, _ in layouts]
        rows, length = 1, rows
    elif rows == 1 or all(row == length * column for _, row, column in layouts):
        rows, length = 1, rows * length
    strides = [s for line, row, column in layouts for s in (n * line, line, row if rows > 1 else 0, column)]
    items = lines // n
    # Spanning needs a division in every lane, which Ascend would turn into scalar loads.
    span = not ASCEND and length < 16 * block
    tiles = cdiv(items * rows * length, block) if span else items * rows * cdiv(length, block)
    return (tiles, items, rows, length), strides, span


def _readable(x: Tensor) -> Tensor:
    """Ascend's copy engine moves runs of adjacent values."""
    return x.contiguous() if ASCEND and (x.stride(2) != 1 or 0 in x.stride()) else x


def mix(x: Tensor, h: Tensor) -> Tensor:
    x, n = _readable(x), h.shape[0]
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    block = min(floor_pow2(MIX.values // n), MIX.longest)
    sizes, strides, span = _walk((x,), n, block)
    grid = programs(sizes[0], x.device)
    launch(mix_kernel, grid, x, h, out, *sizes, *strides, *h.stride(), warps=MIX.warps, N=n, BLOCK=block, SPAN=span)
    return out


def gradients(grad: Tensor, x: Tensor, h: Tensor, with_x: bool) -> tuple[Tensor, Tensor]:
    """The gradient of x (empty unless `with_x`), and that of h in float32."""
    grad, x, n = _readable(grad), _readable(x), h.shape[0]
    if ASCEND and with_x:  # the vector cores mix and the cube cores sum, each in a kernel of its own
        return mix(grad, h.T), gradients(grad, x, h, False)[1]
    padded = PRODUCT_ROWS if ASCEND else ceil_pow2(n)
    block = min(GRADIENTS.values * 2 // x.element_size() // ceil_pow2(n), GRADIENTS.longest)
    sizes, strides, span = _walk((grad, x), n, block)
    grid = programs(sizes[0], x.device, per_sm=GRADIENTS.per_sm, cube=True)
    grad_x = x.new_empty(x.shape if with_x else 0)
    partial_h = x.new_empty((grid, n, n), dtype=torch.float32)
    launch(
        gradients_kernel,
        grid,
        *(grad, x, h, grad_x if with_x else None, partial_h, *sizes, *strides, *h.stride()),
        warps=GRADIENTS.warps,
        stages=GRADIENTS.stages,
        N=n,
        PADDED=padded,
        PIECES=PRODUCT_ROWS // padded,
        BLOCK=block,
        SPAN=span,
    )
    return grad_x, partial_h.sum(0)
