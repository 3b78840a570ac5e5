"""The copies around block Jacobi: from the input to its scaled working columns, and from those to sorted factors."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .. import SVD_MAX_SIDE
from ..common.floats import maximum, unit_of
from ..runtime import Launch, cdiv, ceil_pow2, per_chip, programs
from ..target import largest, store
from . import jacobi
from .block_pair import Steps, aligned_rows
from .blocks import unfinished
from .layout import View

VALUES = per_chip(nvidia=2048, ascend=2048, interpreter=2**15)  # of a tile
SPAN = 32  # tiles of U that one piece of work writes, so that several programs share a long matrix
LEAST_COLUMNS, MOST_COLUMNS = 8, 32  # of a tile: its rows take from 32 to 128 bytes
MAX_SIDE = tl.constexpr(SVD_MAX_SIDE)
_TWO_ULPS = tl.constexpr(2.0**-22)  # times `scatter`, which is at most 1/2, it moves a value by about its last bit


class _Factor(NamedTuple):
    """One matrix's U or V, [rows, rank] or its transpose, and the first of its columns that are to be written."""

    start: tl.tensor
    rank: tl.tensor
    first: tl.tensor


@triton.jit
def _up_to(total: tl.tensor, first: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """How many of MOST items from `first` on lie below `total`."""
    return tl.minimum(tl.maximum(total - first, 0), MOST).to(tl.int32)


@triton.jit
def _peak(peaks: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return tl.load(peaks + matrix + tl.arange(0, 1)).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["count", "m", "n"])
def svd_start_kernel(
    x: tl.tensor,
    peaks: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """columns [count, n, length] = each column of x [count, m, n] / unit, then that of the identity if there is room.

    The unit is a power of two near `peaks` [count], each matrix's largest magnitude.

    Every entry gets noise, at most its own last bit or far below the last bit of the largest. Equal, zero or tiny rows
    would otherwise take several times the sweeps, as the spare columns shrink to nothing one after the other.
    """
    across, down = tl.cdiv(n, COLUMNS), tl.cdiv(length, ROWS)
    slot, lane = tl.arange(0, COLUMNS)[:, None], tl.arange(0, ROWS)[None, :]
    for tile in range(tl.program_id(0), count * across * down, tl.num_programs(0)):
        matrix = tl.cast(tile // (across * down), tl.int64)
        column, row = tl.cast(tile % across, tl.int64) * COLUMNS, tl.cast(tile // across % down, tl.int64) * ROWS
        inside, rows, peak = slot < _up_to(n, column, COLUMNS), _up_to(m, row, ROWS), _peak(peaks, matrix)
        at = x + matrix * matrix_stride + (column + slot) * column_stride + (row + lane) * row_stride
        values = tl.load(at, mask=inside & (lane < rows), other=0.0).to(tl.float32)
        values = tl.where(peak < float("inf"), values * (1.0 / unit_of(peak)), 0.0)
        down_by, across_by = lane.to(tl.float32), slot.to(tl.float32)
        scattered = jacobi.scatter(down_by + row.to(tl.float32), across_by + column.to(tl.float32))
        size = jacobi.noise_size(m) * tl.where(down_by < rows.to(tl.float32), 1.0, 0.0)
        values += scattered * (size + tl.abs(values) * _TWO_ULPS)
        diagonal = (row - column - aligned_rows(m)).to(tl.float32)
        values += tl.where(across_by - down_by == diagonal, 1.0, 0.0)
        at = columns + (matrix * n + column + slot) * length + row + lane
        tl.store(at, values, mask=inside & (lane < _up_to(length, row, ROWS)))


@triton.jit
def _load(starts: tl.tensor, first: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, ROWS)[None, :]
    return tl.load(starts + first + lane, mask=lane < _up_to(rows, first, ROWS), other=0.0)


@triton.jit
def _write(
    factor: _Factor, starts: tl.tensor, scales: tl.tensor, steps: Steps, ROWS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    """Scale the columns at `starts`, and write a range of their rows to the factor."""
    out, rank, first, rows = factor.start, factor.rank, factor.first, steps.rows
    COLUMNS: tl.constexpr = scales.numel
    slot, lane, count = tl.arange(0, COLUMNS), tl.arange(0, ROWS), _up_to(rank, first, COLUMNS)
    for step in range(steps.first, steps.end):
        row = tl.cast(step, tl.int64) * ROWS
        tile, inside = _load(starts, row, rows, ROWS) * scales, _up_to(rows, row, ROWS)
        if TRANSPOSED:
            at = out + (first + slot[:, None]) * rows + row + lane[None, :]
            store(at, tile, (slot[:, None] < count) & (lane[None, :] < inside))
        else:
            at = out + (row + lane[:, None]) * rank + first + slot[None, :]
            store(at, tile.T, (lane[:, None] < inside) & (slot[None, :] < count))


@triton.jit(do_not_specialize=["count", "m", "n", "rank", "pairs", "turns", "spans"])
def svd_finish_kernel(
    columns: tl.tensor,
    peaks: tl.tensor,
    norms: tl.tensor,
    stamps: tl.tensor,
    sorted_norms: tl.tensor,
    order: tl.tensor,
    u: tl.tensor,
    s: tl.tensor,
    v: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    rank: tl.tensor,
    pairs: tl.tensor,
    turns: tl.tensor,
    spans: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """s [count, rank] = the lengths of the longest columns of X V, which `order` and `sorted_norms` [count, n] list.

    With VECTORS, u [count, m, rank] = those columns / s, and v [count, n, rank] = those of V. If WIDE, u is stored
    transposed, and otherwise v is. A matrix that is not finite, or not finished after `turns` rounds, gives NaN.
    """
    across, slot, every = tl.cdiv(rank, COLUMNS), tl.arange(0, COLUMNS), tl.arange(0, MAX_SIDE)[None, :]
    for work in range(tl.program_id(0), count * across * spans, tl.num_programs(0)):
        matrix = tl.cast(work // (across * spans), tl.int64)
        first, span = tl.cast(work % across, tl.int64) * COLUMNS, work // across % spans
        inside, peak = slot < _up_to(rank, first, COLUMNS), _peak(peaks, matrix)
        valid = tl.where(unfinished(stamps + matrix * pairs, pairs, turns), float("nan"), 1.0)
        valid *= tl.where(peak < float("inf"), 1.0, float("nan"))
        lengths = tl.load(sorted_norms + matrix * n + first + slot, mask=inside, other=1.0)[:, None]
        if span == 0:
            # Rotations keep the sum of squares. This undoes what their rounding has done to it.
            before = tl.load(norms + matrix * n + every, mask=every < n, other=0.0)
            after = tl.load(norms + (count + matrix) * n + every, mask=every < n, other=0.0)
            drift = tl.sqrt(tl.sum(before * before, 1, keep_dims=True) / tl.sum(after * after, 1, keep_dims=True))
            values = jacobi.singular_values(lengths * drift, peak) * valid
            store(s + matrix * rank + first + slot, values.reshape(COLUMNS), inside)
        if VECTORS:
            source = tl.load(order + matrix * n + first + slot, mask=inside, other=0)
            starts = columns + matrix * n * length + source[:, None] * length
            of_v = starts + aligned_rows(m)
            zeros = tl.zeros((COLUMNS, ROWS), tl.float32)
            total, most, least = zeros, zeros, zeros
            for row in range(0, n, ROWS):
                tile = _load(of_v, row, n, ROWS)
                total, most, least = total + tile * tile, maximum(most, tile), maximum(least, -tile)
            signs = tl.where(largest(most, 1) < largest(least, 1), -valid, valid)
            steps = Steps(span * SPAN, tl.minimum(span * SPAN + SPAN, tl.cdiv(m, ROWS)), m)
            _write(_Factor(u + matrix * m * rank, rank, first), starts, signs / lengths, steps, ROWS, WIDE)
            if span == 0:
                scales = signs / tl.sqrt(tl.sum(total, 1, keep_dims=True))
                factor = _Factor(v + matrix * n * rank, rank, first)
                _write(factor, of_v, scales, Steps(0, tl.cdiv(n, ROWS), n), ROWS, not WIDE)


def _tile(n: int) -> tuple[int, int]:
    columns = min(max(ceil_pow2(n), LEAST_COLUMNS), MOST_COLUMNS)
    return columns, VALUES // columns


def plan_start(device: torch.device, view: View, length: int) -> Launch:
    columns, rows = _tile(view.n)
    grid = programs(view.matrices * cdiv(view.n, columns) * cdiv(length, rows), device)
    return Launch(svd_start_kernel, grid, **view.sizes, **view.named_strides, length=length, COLUMNS=columns, ROWS=rows)


def plan_finish(
    device: torch.device, view: View, length: int, rank: int, pairs: int, turns: int, vectors: bool
) -> Launch:
    columns, rows = _tile(view.n)
    spans = cdiv(view.m, rows * SPAN)
    return Launch(
        svd_finish_kernel,
        programs(view.matrices * cdiv(rank, columns) * spans, device),
        **view.sizes,
        length=length,
        rank=rank,
        pairs=pairs,
        turns=turns,
        spans=spans,
        COLUMNS=columns,
        ROWS=rows,
        SPAN=SPAN,
        VECTORS=vectors,
        WIDE=view.wide,
    )
