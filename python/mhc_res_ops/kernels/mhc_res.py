"""Stream mixing and its gradients.

Streams are addressed as [items, N, rows, length]. Where S and D lie evenly in memory they form one row, so that tiles
do not stop at the end of each token. Where the streams are short and contiguous, NVIDIA takes all but the last few
items in packed tiles (packing.py).
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .packing import items_per_tile, load_packed, packed_layout, quotient, store_packed
from .partials import sum_partials
from .primitives import dot, load_scalar, stack, store
from .runtime import ASCEND, Launch, cdiv, ceil_pow2, cores, empty, floor_pow2, per_chip, plan, programs
from .streams import load_streams, weighted_sum


class Tiling(NamedTuple):
    values: int  # in one tile, over all streams
    longest: int  # of one stream in one tile
    warps: int = 4


class Packing(NamedTuple):
    values: int  # of 16 bits in one tile, padding included
    stages: int
    tiles: int  # of one program, at most; it works out the indices of its gathers once


MIX = per_chip(nvidia=Tiling(4096, 512, warps=2), ascend=Tiling(12288, 4096), interpreter=Tiling(16384, 2048))
GRADIENTS = per_chip(nvidia=Tiling(4096, 4096), ascend=Tiling(8192, 1024))
_INTERPRETER = Packing(16384, 1, 2)
PACKED_MIX = per_chip(nvidia=Packing(4096, 4, 40), ascend=None, interpreter=_INTERPRETER)
# Two or four streams need few registers and no padding, so many short programs do better.
PACKED_FEW = per_chip(nvidia=Packing(2048, 4, 8), ascend=None, interpreter=_INTERPRETER)
PACKED_GRADIENTS = per_chip(nvidia=Packing(4096, 3, 16), ascend=None, interpreter=_INTERPRETER)
PACKED_STREAMS = range(2, 9)  # whose weights fit the registers
PACKED_WARPS = 4
# From this length on, streams fill most sectors by themselves. Then only tiles that they nearly fill are worth packing.
LONG = 64
# Rows of the matrix product that sums the gradient of h. On NVIDIA, pieces of the streams fill the rows past N.
PRODUCT_ROWS = per_chip(nvidia=64, ascend=16)


@triton.jit
def _locate(
    tile: tl.tensor,
    first_item: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """The tile's first item and each lane's (further items, row, column), then which lanes exist.

    Unless SPAN is 0, a tile runs on across short rows, whose length SPAN divides.
    """
    lane = tl.arange(0, BLOCK)
    if SPAN:
        start = first_item * length + tl.cast(tile, tl.int64) * BLOCK
        line, column = start // length, (start % length).to(tl.int32) + lane
        row = line % rows + tl.max_constancy(quotient(column, length).to(tl.int64), SPAN)
        column = (column.to(tl.uint32) % tl.cast(length, tl.uint32)).to(tl.int64)
        place = (line // rows, row // rows, row % rows, tl.max_contiguous(tl.multiple_of(column, SPAN), SPAN))
        mask = lane < tl.minimum(tl.cast(items, tl.int64) * rows * length - start, BLOCK).to(tl.int32)
    else:
        per_row = tl.cdiv(length, BLOCK)
        line = tl.cast(tile // per_row, tl.int64)
        start = tl.cast(tile % per_row, tl.int64) * BLOCK
        place = (line // rows, 0, line % rows, start + lane)
        mask = lane < tl.minimum(length - start, BLOCK).to(tl.int32)
    return place, mask


@triton.jit
def _offset(place: tl.tuple, item_stride: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    item, further, row, column = place
    return item * item_stride + further * item_stride + row * row_stride + column * column_stride


@triton.jit
def _load_line(h: tl.tensor, stride: tl.tensor, N: tl.constexpr) -> tl.tuple:
    weights = ()
    for r in tl.static_range(N):
        weights += (load_scalar(h + r * tl.cast(stride, tl.int64)),)
    return weights


@triton.jit
def _load_lines(h: tl.tensor, h_stride_r: tl.tensor, h_stride_t: tl.tensor, N: tl.constexpr) -> tl.tuple:
    lines = ()
    for t in tl.static_range(N):
        lines += (_load_line(h + t * tl.cast(h_stride_t, tl.int64), h_stride_r, N),)
    return lines


@triton.jit
def _wide(streams: tl.tuple) -> tl.tuple:
    return [stream.to(tl.float32) for stream in streams]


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
    wide = _wide(streams)
    size = tl.cast(rows, tl.int64) * length
    out += _offset(place, N * size, length, 1)
    for t in range(N):  # unrolled, this loop would hold all N * N weights in registers
        line = _load_line(h + t * tl.cast(h_stride_t, tl.int64), h_stride_r, N)
        store(out + t * size, weighted_sum(wide, line), mask)


@triton.jit
def _add_products(xs: tl.tuple, grads: tl.tuple, products: tl.tensor) -> tl.tensor:
    left, right = stack(xs), stack(grads)
    SIDE: tl.constexpr = products.shape[0]
    return dot(left.reshape(left.numel // SIDE, SIDE).T, right.reshape(left.numel // SIDE, SIDE), products)


_VARYING = ["packed_tiles", "group", "tiles", "items", "h_stride_r", "h_stride_t"]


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
    item_stride: tl.tensor,
    stream_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    h_stride_r: tl.tensor,
    h_stride_t: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """out[t] = sum_r h[r, t] * x[r]. A tile holds BLOCK values of all N streams, so x is read once.

    With STAGES, the first items are `packed_tiles` tiles of `group` items each, and `tiles` cover the rest.
    """
    first_item = tl.cast(packed_tiles, tl.int64) * group if STAGES else 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place, mask = _locate(tile, first_item, items, rows, length, BLOCK, SPAN)
        streams = load_streams(x + _offset(place, item_stride, row_stride, column_stride), stream_stride, mask, N)
        _store_mixed(streams, h, h_stride_r, h_stride_t, out, place, mask, rows, length)
    if STAGES:
        lines, layout = _load_lines(h, h_stride_r, h_stride_t, N), packed_layout(group, length, N, BLOCK)
        for tile in tl.range(tl.program_id(0), packed_tiles, tl.num_programs(0), num_stages=STAGES):
            packed = load_packed(x, tile, layout, N)
            store_packed(out, tile, layout, [weighted_sum(_wide(packed), line) for line in lines])


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["rows"])
def gradients_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    h: tl.tensor,
    grad_x: tl.tensor,
    partial_h: tl.tensor,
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
    h_stride_r: tl.tensor,
    h_stride_t: tl.tensor,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """partial_h[program, r, t] = sum of x[r] * grad[t] over the program's tiles, and grad_x in the same pass.

    The N * N sums are one matrix product. Its rows are PIECES interleaved pieces of PADDED streams, and the blocks on
    its diagonal pair a piece of x with the same piece of grad.
    """
    SIDE: tl.constexpr = PIECES * PADDED
    row = tl.arange(0, SIDE)[:, None]
    products = tl.zeros((SIDE, SIDE), tl.float32)
    first_item = tl.cast(packed_tiles, tl.int64) * group if STAGES else 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place, mask = _locate(tile, first_item, items, rows, length, BLOCK, SPAN)
        at_x = x + _offset(place, x_item_stride, x_row_stride, x_column_stride)
        at_grad = grad + _offset(place, grad_item_stride, grad_row_stride, grad_column_stride)
        if ASCEND:  # whole tiles go from memory to the cube unit
            in_tile = (row < N) & mask[None, :]
            left = tl.load(at_x[None, :] + row.to(tl.int64) * x_stream_stride, mask=in_tile, other=0.0)
            right = tl.load(at_grad[None, :] + row.to(tl.int64) * grad_stream_stride, mask=in_tile, other=0.0).T
            products = dot(left, right, products)
        else:
            xs = load_streams(at_x, x_stream_stride, mask, N)
            grads = load_streams(at_grad, grad_stream_stride, mask, N)
            products = _add_products(xs, grads, products)
        if grad_x is not None:
            _store_mixed(grads, h, h_stride_t, h_stride_r, grad_x, place, mask, rows, length)
    if STAGES:
        lines, layout = _load_lines(h, h_stride_t, h_stride_r, N), packed_layout(group, length, N, BLOCK)
        for tile in tl.range(tl.program_id(0), packed_tiles, tl.num_programs(0), num_stages=STAGES):
            packed_grads = load_packed(grad, tile, layout, N)
            products = _add_products(load_packed(x, tile, layout, N), packed_grads, products)
            if grad_x is not None:
                store_packed(grad_x, tile, layout, [weighted_sum(_wide(packed_grads), line) for line in lines])
    if PIECES > 1:
        products = tl.where(row // PADDED == row.T // PADDED, products, 0.0)
        products = tl.sum(tl.sum(products.reshape(PIECES, PADDED, PIECES, PADDED), 2), 0)
    r, t = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    tl.store(
        partial_h + tl.program_id(0) * (N * N) + r * N + t, products, mask=(r < N) & (t < N) if N < PADDED else None
    )


class Walk(NamedTuple):
    tiles: int
    packed_programs: int
    scalars: tuple[int, ...]  # the kernels' arguments from `packed_tiles` to the streams' strides
    options: dict[str, Any]


def _group(n: int, length: int, block: int) -> int:
    """The items of a packed tile of `block` columns, or 0 if such contiguous streams move faster one by one."""
    if n not in PACKED_STREAMS or length == 0 or (length >= LONG and length % 16 == 0):
        return 0
    group = items_per_tile(n, length, block)
    return group if group * length >= (0.7 if length < LONG else 0.85) * block else 0


def _walk(
    device: torch.device,
    shape: torch.Size,
    layouts: list[tuple[int, ...]],
    itemsize: int,
    n: int,
    block: int,
    warps: int,
    packing: Packing | None,
) -> Walk:
    """How to cover tensors of one shape: in tiles of `block` columns, unless they suit `packing`."""
    lines, rows, length = shape
    if length == 1:
        layouts = [(line, 0, row if rows > 1 else 1) for line, row, _ in layouts]
        rows, length = 1, rows
    elif rows == 1 or all(row == length * column for _, row, column in layouts):
        rows, length = 1, rows * length
    strides = [s for line, row, column in layouts for s in (n * line, line, row if rows > 1 else 0, column)]
    items = rest = lines // n
    group = packed_tiles = packed_programs = stages = 0
    if packing and rows == 1 and all((line, column) == (length, 1) for line, _, column in layouts):
        columns = packing.values * 2 // itemsize // ceil_pow2(n)
        if group := _group(n, length, columns):
            block, warps, stages = columns, PACKED_WARPS, packing.stages
            packed_tiles, rest = divmod(items, group)
            wave = 2 * cores(device)  # with eight streams, the registers hold two programs
            packed_programs = min(cdiv(packed_tiles, packing.tiles * wave) * wave, packed_tiles)
    # Spanning needs a division in every lane, which Ascend would turn into scalar loads.
    span = 0 if ASCEND or length >= 16 * block else 1 if length % 16 else 16
    tiles = cdiv(rest * rows * length, block) if span else rest * rows * cdiv(length, block)
    options = {"warps": warps, "N": n, "BLOCK": block, "SPAN": span, "STAGES": stages}
    return Walk(tiles, packed_programs, (packed_tiles, group, tiles, items, rows, length, *strides), options)


def _readable(x: Tensor) -> Tensor:
    """Ascend's copy engine moves runs of adjacent values."""
    return x.contiguous() if ASCEND and (x.stride(2) != 1 or 0 in x.stride()) else x


@plan
def _plan_mix(
    device: torch.device, shape: torch.Size, layout: tuple[int, ...], itemsize: int, n: int, *h_strides: int
) -> Launch:
    block, packing = min(floor_pow2(MIX.values // n), MIX.longest), PACKED_FEW if n in (2, 4) else PACKED_MIX
    walk = _walk(device, shape, [layout], itemsize, n, block, MIX.warps, packing)
    grid = programs(max(walk.tiles, walk.packed_programs), device)
    return Launch(mix_kernel, grid, *walk.scalars, *h_strides, **walk.options)


def mix(x: Tensor, h: Tensor) -> Tensor:
    x = _readable(x)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _plan_mix(x.device, x.shape, x.stride(), x.itemsize, h.shape[0], *h.stride())(x, h, out)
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
    walk = _walk(device, shape, list(layouts), itemsize, n, block, GRADIENTS.warps, PACKED_GRADIENTS)
    # A program takes enough tiles that its partial sums are under 1% of them. On NVIDIA it takes at most 16, as the
    # matrix units round each addition towards zero.
    shares = max(walk.tiles // cdiv(400 * n, block * itemsize), min(walk.tiles, 1))
    grid = programs(shares, device, per_sm=max(16, cdiv(walk.tiles, 16 * cores(device))), cube=True)
    grid = max(grid, walk.packed_programs)
    pieces = PRODUCT_ROWS // padded
    return Launch(gradients_kernel, grid, *walk.scalars, *h_strides, PADDED=padded, PIECES=pieces, **walk.options)


def gradients(grad: Tensor, x: Tensor, h: Tensor, with_x: bool) -> tuple[Tensor, Tensor]:
    """The gradient of x (empty unless `with_x`), and that of h in float32."""
    grad, x, n = _readable(grad), _readable(x), h.shape[0]
    if ASCEND and with_x:  # the vector cores mix and the cube cores sum, each in a kernel of its own
        return mix(grad, h.T), gradients(grad, x, h, False)[1]
    launch = _plan_gradients(x.device, x.shape, (grad.stride(), x.stride()), x.itemsize, n, *h.stride())
    grad_x = empty(x, *x.shape if with_x else [0], dtype=x.dtype)
    partial_h = empty(x, launch.grid, n, n)
    launch(grad, x, h, grad_x if with_x else None, partial_h)
    return grad_x, sum_partials(partial_h)
