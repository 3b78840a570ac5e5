"""Sums of per-program partial results, in a fixed order: what float atomics would do, with the same bits every run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .runtime import Launch, cdiv, empty, per_chip, plan, programs

# (rows, columns, warps) of a tile. A few columns are spread thinly, so that more cores share the rows' latency.
NARROW = per_chip(nvidia=(1024, 1, 8), ascend=(512, 8, 4), interpreter=(64, 64, 4))
WIDE = per_chip(nvidia=(8, 256, 4), ascend=(8, 1024, 4), interpreter=(8, 4096, 4))
NARROW_MOST = 1024
WIDE_UNROLL = per_chip(nvidia=4, ascend=None)  # tiles whose loads are in flight at once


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
    row = tl.arange(0, ROWS)[:, None]
    for tile in range(tl.program_id(0), tl.cdiv(columns, COLUMNS), tl.num_programs(0)):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.range(0, rows, ROWS, loop_unroll_factor=UNROLL):
            at = partials + (tl.cast(first, tl.int64) + row) * columns + column[None, :]
            total += tl.load(at, mask=(row < rows - first) & (column[None, :] < columns), other=0.0)
        tl.store(out + column, tl.sum(total, 0), mask=column < columns)


@plan
def _plan(device: torch.device, rows: int, columns: int) -> Launch:
    (height, width, warps), unroll = (NARROW, None) if columns <= NARROW_MOST else (WIDE, WIDE_UNROLL)
    grid = programs(cdiv(columns, width), device)
    return Launch(sum_partials_kernel, grid, rows, columns, warps=warps, ROWS=height, COLUMNS=width, UNROLL=unroll)


def sum_partials(partials: Tensor) -> Tensor:
    """The sum of a contiguous float32 tensor over its first dimension."""
    rows, *size = partials.shape
    out = empty(partials, *size)
    _plan(out.device, rows, out.numel())(partials, out)
    return out
