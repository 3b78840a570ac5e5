"""Sums of the programs' partial results in a fixed order: what float atomics would do, with the same bits every run."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import Launch, cdiv, empty, per_chip, plan, programs


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    unroll: int | None = None  # tiles whose loads are in flight at once


# A few columns are spread thinly, so that more cores share the latency of the rows.
NARROW = per_chip(nvidia=Tile(1024, 1, warps=8), ascend=Tile(512, 8), interpreter=Tile(64, 64))
WIDE = per_chip(nvidia=Tile(8, 256, unroll=4), ascend=Tile(32, 256), interpreter=Tile(8, 4096))
MOST_NARROW = 1024  # columns; from here on, wide tiles keep several cores busy


@triton.jit(do_not_specialize=["rows"])
def sum_partials_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """out [columns] = sum over the rows of partials [rows, columns]. One program adds up all rows of its columns."""
    row = tl.arange(0, ROWS)[:, None]
    for tile in range(tl.program_id(0), tl.cdiv(columns, COLUMNS), tl.num_programs(0)):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.range(0, rows, ROWS, loop_unroll_factor=UNROLL):
            at = partials + (tl.cast(first, tl.int64) + row) * columns + column[None, :]
            total += tl.load(at, mask=(row < rows - first) & (column[None, :] < columns), other=0.0)
        tl.store(out + column, tl.sum(total, 0), mask=column < columns)


@plan
def plan_sum(device: torch.device, rows: int, columns: int, tile: Tile | None = None) -> Launch:
    """The tile fixes the order of the sum. Unless it is given, it depends on the number of columns."""
    tile = tile or (NARROW if columns <= MOST_NARROW else WIDE)
    return Launch(
        sum_partials_kernel,
        programs(cdiv(columns, tile.columns), device),
        warps=tile.warps,
        rows=rows,
        columns=columns,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        UNROLL=tile.unroll,
    )


def sum_partials(partials: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of a contiguous float32 tensor over its first dimension."""
    rows, *size = partials.shape
    out = empty(partials, *size) if out is None else out
    plan_sum(out.device, rows, out.numel()).run(partials=partials, out=out)
    return out
