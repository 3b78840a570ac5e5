"""The gradient of fn: (gradient of the mixes).T @ flat(x) on the cube, then the sum of its shares."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.floats import load_scalar
from ...common.ranges import Range, tile_range
from ...runtime import Buffer, Launch, allocate, buffer, cdiv, cores, floor_pow2, plan, programs
from ...target import dot, fresh
from ..shape import Shape
from .operands import joined, parts_beside, split_grad_mixes_kernel
from .tiles import FN_TILE, cut, load_operand, load_tile, store_tiles, zeros

# Float32 values in the cube's 128 KiB accumulator.
ACCUMULATED = 32768
# Columns of a tile, at most: wider tiles would be fewer than the cores.
MOST_COLUMNS = 256
# Bytes of a column that the cube takes at a time. Two such tiles of each operand fill most of its L1 buffer.
COLUMN_BYTES = 512
# Tokens whose gradients of the mixes are split at a time.
SPLIT_TOKENS = 64


@triton.jit(do_not_specialize=["tokens", "groups", "steps"])
def fn_gradient_kernel(
    x: tl.tensor,
    parts: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    ROW: tl.constexpr,
    CUT: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """shares [groups, lines, N * D] = parts.T @ flat(x), where a group is `steps` tiles of TOKENS.

    parts is [tokens, lines], and ROW makes its row one tile. A program keeps a tile of the result in the accumulator
    and walks through a group's tokens, so x is read once. It walks backwards, as L2 holds the last tokens.
    """
    line, column = tl.arange(0, ROW.SIZE)[:, None], tl.arange(0, CUT.SIZE)[None, :]
    for work in range(tl.program_id(0), groups * CUT.TILES, tl.num_programs(0)):
        group, tile, total = work // CUT.TILES, work % CUT.TILES, zeros(ROW.SIZE, CUT.SIZE)
        for step in range(steps):
            first, count = tile_range((group + 1) * steps - 1 - step, tokens, TOKENS)
            rows = Range(first, tl.maximum(count, 0))
            total = dot(load_operand(parts, rows, 0, TOKENS, ROW).T, load_operand(x, rows, tile, TOKENS, CUT), total)
        at = shares + (tl.cast(group, tl.int64) * ROW.SIZE + line) * CUT.LENGTH + tile * CUT.SIZE + column
        tl.store(at, total, mask=tile * CUT.SIZE + column < CUT.LENGTH if CUT.RAGGED else None)


@triton.jit(do_not_specialize=["groups", "fn_rows"])
def join_shares_kernel(
    shares: tl.tensor,
    units: tl.tensor,
    grad_fn: tl.tensor,
    groups: tl.tensor,
    fn_rows: tl.tensor,
    PARTS: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """grad_fn [fn_rows, N * D] from the shares, on the vector cores: parts joined, and groups summed in order."""
    for work in range(tl.program_id(0), fn_rows * CUT.TILES, tl.num_programs(0)):
        mix, tile = work // CUT.TILES, work % CUT.TILES
        total, unit = zeros(CUT.SIZE), load_scalar(units + mix) if PARTS.SCALED else None
        for group in range(groups):
            parts = ()
            for k in tl.static_range(PARTS.COUNT + 0):
                parts += (load_tile(shares, group * PARTS.lines + k * PARTS.LINES + mix, tile, CUT),)
            total += joined(parts, unit)
        store_tiles(grad_fn, mix, tile, (fresh(total),), CUT)


class _Plan(NamedTuple):
    buffers: list[Buffer | None]  # parts, units and shares
    split: Launch
    multiply: Launch
    join: Launch


def _groups(tiles: int, cubes: int) -> int:
    """The fewest groups of tokens that keep four fifths of the cube cores at work. Each adds a share to be summed."""
    return next(groups for groups in range(1, cubes + 1) if groups * tiles >= 0.8 * cdiv(groups * tiles, cubes) * cubes)


@plan
def _plan(device: torch.device, tokens: int, shape: Shape, fn_rows: int, dtype: torch.dtype) -> _Plan:
    length, parts = shape.N * shape.D, parts_beside(dtype, shape.MIXES, dtype.itemsize)
    grid = programs(cdiv(tokens, SPLIT_TOKENS), device)
    split = Launch(split_grad_mixes_kernel, grid, tokens=tokens, SHAPE=shape, PARTS=parts, TOKENS=SPLIT_TOKENS)

    tiles, height = (
        cut(length, min(floor_pow2(ACCUMULATED // parts.lines), MOST_COLUMNS)),
        COLUMN_BYTES // dtype.itemsize,
    )
    steps = max(cdiv(tokens, height * _groups(tiles.TILES, cores(device) // 2)), 1)
    groups = cdiv(tokens, height * steps)
    multiply = Launch(
        fn_gradient_kernel,
        programs(groups * tiles.TILES, device, cube=True),
        tokens=tokens,
        groups=groups,
        steps=steps,
        ROW=cut(parts.lines, parts.lines),
        CUT=tiles,
        TOKENS=height,
    )

    row = cut(length, FN_TILE)
    grid = programs(fn_rows * row.TILES, device)
    join = Launch(join_shares_kernel, grid, groups=groups, fn_rows=fn_rows, PARTS=parts, CUT=row)
    buffers = [
        buffer((tokens, parts.lines), dtype),
        buffer((parts.LINES,), torch.float32) if parts.SCALED else None,
        buffer((groups, parts.lines, length), torch.float32),
    ]
    return _Plan(buffers, split, multiply, join)


def write_fn_gradient(grad_fn: Tensor, streams: Tensor, factors: Tensor, shape: Shape, fn_rows: int) -> None:
    launches = _plan(streams.device, len(streams), shape, fn_rows, streams.dtype)
    parts, units, shares = allocate(streams, launches.buffers)
    launches.split.run(factors=factors, parts=parts, units=units)
    launches.multiply.run(x=streams, parts=parts, shares=shares)
    launches.join.run(shares=shares, units=units, grad_fn=grad_fn)
