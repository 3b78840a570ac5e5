"""Stream mixing and its gradients.

Streams are addressed as [items, N, rows, length]. Where S and D lie evenly in memory they form one row, so that tiles
do not stop at the end of each token.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .partials import sum_partials
from .platform import ASCEND, Launch, cdiv, ceil_pow2, cores, floor_pow2, per_chip, plan, programs
from .primitives import dot, load_scalar, stack, store
from .streams import load_streams


class Tiling(NamedTuple):
    values: int  # in one tile, over all streams
    longest: int  # of one stream in one tile
    warps: int = 4


MIX = per_chip(nvidia=Tiling(4096, 512, warps=2), ascend=Tiling(12288, 4096), interpreter=Tiling(16384, 2048))
GRADIENTS = per_chip(nvidia=Tiling(4096, 4096), ascend=Tiling(8192, 1024))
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
    wide = [stream.to(tl.float32) for stream in streams]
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
        streams = load_streams(x + _offset(place, item_stride, row_stride, column_stride), stream_stride, mask, N)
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
            xs = load_streams(at_x, x_stream_stride, mask, N)
            grads = load_streams(at_grad, grad_stream_stride, mask, N)
            left = stack(xs).reshape(BLOCK // PIECES, SIDE).T
            right = stack(grads).reshape(BLOCK // PIECES, SIDE)
        products = dot(left, right, products)
        if grad_x is not None:
            _store_mixed(grads, h, h_stride_t, h_stride_r, grad_x, place, mask, rows, length)
    if PIECES > 1:
        products = tl.where(row // PADDED == row.T // PADDED, products, 0.0)
        products = tl.sum(tl.sum(products.reshape(PIECES, PADDED, PIECES, PADDED), 2), 0)
    r, t = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    tl.store(
        partial_h + tl.program_id(0) * (N * N) + r * N + t, products, mask=(r < N) & (t < N) if N < PADDED else None
    )


def _walk(
    shape: torch.Size, layouts: list[tuple[int, ...]], n: int, block: int
) -> tuple[tuple[int, ...], list[int], bool]:
    """(tiles, items, rows, length) for tensors of one shape, their four strides each, and whether tiles span rows."""
    lines, rows, length = shape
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


@plan
def _plan_mix(device: torch.device, shape: torch.Size, layout: tuple[int, ...], n: int, *h_strides: int) -> Launch:
    block = min(floor_pow2(MIX.values // n), MIX.longest)
    sizes, strides, span = _walk(shape, [layout], n, block)
    grid = programs(sizes[0], device)
    return Launch(mix_kernel, grid, *sizes, *strides, *h_strides, warps=MIX.warps, N=n, BLOCK=block, SPAN=span)


def mix(x: Tensor, h: Tensor) -> Tensor:
    x = _readable(x)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _plan_mix(x.device, x.shape, x.stride(), h.shape[0], *h.stride())(x, h, out)
    return out


@plan
def _plan_gradients(
    device: torch.device,
    shape: torch.Size,
    layouts: tuple[tuple[int, ...], ...],
    itemsize: int,
    n: int,
    *h_strides: int,
) -> Launch:
    padded = PRODUCT_ROWS if ASCEND else ceil_pow2(n)
    block = min(GRADIENTS.values * 2 // itemsize // ceil_pow2(n), GRADIENTS.longest)
    sizes, strides, span = _walk(shape, list(layouts), n, block)
    # A program takes enough tiles that its partial sums are under 1% of them. On NVIDIA it takes at most 16, as the
    # matrix units round each addition towards zero.
    shares = max(sizes[0] // cdiv(400 * n, block * itemsize), min(sizes[0], 1))
    grid = programs(shares, device, per_sm=max(16, cdiv(sizes[0], 16 * cores(device))), cube=True)
    constants: dict[str, Any] = {
        "N": n,
        "PADDED": padded,
        "PIECES": PRODUCT_ROWS // padded,
        "BLOCK": block,
        "SPAN": span,
    }
    return Launch(gradients_kernel, grid, *sizes, *strides, *h_strides, warps=GRADIENTS.warps, **constants)


def gradients(grad: Tensor, x: Tensor, h: Tensor, with_x: bool) -> tuple[Tensor, Tensor]:
    """The gradient of x (empty unless `with_x`), and that of h in float32."""
    grad, x, n = _readable(grad), _readable(x), h.shape[0]
    if ASCEND and with_x:  # the vector cores mix and the cube cores sum, each in a kernel of its own
        return mix(grad, h.T), gradients(grad, x, h, False)[1]
    launch = _plan_gradients(x.device, x.shape, (grad.stride(), x.stride()), x.itemsize, n, *h.stride())
    grad_x = x.new_empty(x.shape if with_x else 0)
    partial_h = x.new_empty((launch.grid, n, n), dtype=torch.float32)
    launch(grad, x, h, grad_x if with_x else None, partial_h)
    return grad_x, sum_partials(partial_h)
