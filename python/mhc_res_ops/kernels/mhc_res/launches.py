"""Plans and launches stream mixing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.partials import sum_partials
from ..runtime import Launch, cdiv, ceil_pow2, cores, empty, floor_pow2, per_chip, plan, programs
from .kernels import gradients_kernel, mix_kernel
from .target import JOINS_ITEMS, ONE_PASS, SPANS_ROWS, product_side, readable
from .walk import Packing, Strides, walk


class TileSize(NamedTuple):
    values: int  # over all streams
    longest: int  # of one stream
    warps: int = 4


MIX = per_chip(nvidia=TileSize(4096, 512, warps=2), ascend=TileSize(12288, 4096), interpreter=TileSize(16384, 2048))
GRADIENTS = per_chip(nvidia=TileSize(4096, 4096), ascend=TileSize(8192, 1024))
_INTERPRETER = Packing(16384, 1, 2)
PACKED_MIX = per_chip(nvidia=Packing(4096, 4, 40), ascend=None, interpreter=_INTERPRETER)
# Two or four streams need few registers and no padding, so many short programs do better.
PACKED_FEW = per_chip(nvidia=Packing(2048, 4, 8), ascend=None, interpreter=_INTERPRETER)
PACKED_GRADIENTS = per_chip(nvidia=Packing(4096, 3, 16), ascend=None, interpreter=_INTERPRETER)
PRODUCT_ROWS = per_chip(nvidia=64, ascend=1)  # the least that the matrix units take
# NVIDIA's matrix units round each addition towards zero, so a program there adds up no more tiles than this.
MOST_SUMMED_TILES = 16
SHORT_STREAM = 128  # values, which fill an eighth of a tile at eight streams
MANY_ITEMS = 512  # whose tiles take about as long as it takes to launch two copies


def _is_worth_joining(x: Tensor, n: int) -> bool:
    streams, rows, length = x.shape
    return 0 < rows * length <= SHORT_STREAM and streams // n >= MANY_ITEMS


def _joined(x: Tensor, n: int) -> Tensor:
    """A single item, each of whose streams holds that stream of all items."""
    return x.unflatten(0, (-1, n)).transpose(0, 1).reshape(n, 1, -1)


@plan
def _plan_mix(
    device: torch.device, shape: torch.Size, strides: tuple[int, ...], itemsize: int, n: int, h_strides: tuple[int, ...]
) -> Launch:
    tiles = walk(
        device,
        shape,
        {"x": Strides(*strides)},
        itemsize,
        n,
        block=min(floor_pow2(MIX.values // n), MIX.longest),
        warps=MIX.warps,
        packing=PACKED_FEW if n in (2, 4) else PACKED_MIX,
        spans_rows=SPANS_ROWS,
    )
    grid = programs(max(tiles.tiles, tiles.packed_programs), device)
    return Launch(mix_kernel, grid, h_row_stride=h_strides[0], h_column_stride=h_strides[1], **tiles.arguments)


def mix(x: Tensor, h: Tensor) -> Tensor:
    n, out = h.shape[0], empty(x, *x.shape, dtype=x.dtype)
    if JOINS_ITEMS and _is_worth_joining(x, n):
        by_stream = out.unflatten(0, (-1, n)).transpose(0, 1)
        by_stream.copy_(mix(_joined(x, n), h).view(by_stream.shape))
    else:
        x = readable(x)
        _plan_mix(x.device, x.shape, x.stride(), x.itemsize, n, h.stride()).run(x=x, h=h, out=out)
    return out


@plan
def _plan_gradients(
    device: torch.device,
    shape: torch.Size,
    grad_strides: tuple[int, ...],
    x_strides: tuple[int, ...],
    itemsize: int,
    n: int,
    h_strides: tuple[int, ...],
) -> Launch:
    block = min(GRADIENTS.values * 2 // itemsize // ceil_pow2(n), GRADIENTS.longest)
    tiles = walk(
        device,
        shape,
        {"grad": Strides(*grad_strides), "x": Strides(*x_strides)},
        itemsize,
        n,
        block=block,
        warps=GRADIENTS.warps,
        packing=PACKED_GRADIENTS,
        spans_rows=SPANS_ROWS,
    )
    # A program takes enough tiles that its n * n partial sums are under 1% of their bytes.
    least_tiles = cdiv(100 * n * torch.float32.itemsize, block * itemsize)
    per_sm = max(MOST_SUMMED_TILES, cdiv(tiles.tiles, MOST_SUMMED_TILES * cores(device)))
    grid = programs(max(tiles.tiles // least_tiles, min(tiles.tiles, 1)), device, per_sm=per_sm, cube=True)
    return Launch(
        gradients_kernel,
        max(grid, tiles.packed_programs),
        h_row_stride=h_strides[0],
        h_column_stride=h_strides[1],
        PADDED=product_side(n),
        PIECES=cdiv(PRODUCT_ROWS, product_side(n)),
        **tiles.arguments,
    )


def gradients(grad: Tensor, x: Tensor, h: Tensor, with_x: bool) -> tuple[Tensor, Tensor]:
    """The gradient of x (empty unless `with_x`), and that of h in float32."""
    grad, x, n = readable(grad), readable(x), h.shape[0]
    if with_x and not ONE_PASS:
        return mix(grad, h.T), gradients(grad, x, h, with_x=False)[1]
    if JOINS_ITEMS and not with_x and _is_worth_joining(x, n):
        return gradients(_joined(grad, n), _joined(x, n), h, with_x=False)
    launch = _plan_gradients(x.device, x.shape, grad.stride(), x.stride(), x.itemsize, n, h.stride())
    grad_x, partials = empty(x, *x.shape if with_x else [0], dtype=x.dtype), empty(x, launch.grid, n, n)
    launch.run(grad=grad, x=x, h=h, grad_x=grad_x if with_x else None, partials=partials)
    return grad_x, sum_partials(partials)
