"""Operations on a panel, whether it is a block or not (layout.py)."""

import triton
import triton.language as tl

from ..common.floats import maximum, minimum
from ..common.ranges import Range
from ..target import extent, fold, largest, read_block, store_block
from .layout import ROW_AXIS, Group, along
from .target import read_panel, read_scratch, without_unused, write_panel, write_scratch


@triton.jit
def zero_panel(LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.BLOCK:
        zeros = tl.full((extent(LAYOUT.ROWS), extent(LAYOUT.COLUMNS), LAYOUT.GROUP), 0.0, tl.float32)
    else:
        zeros = tl.full((LAYOUT.GROUP, LAYOUT.ROWS, LAYOUT.COLUMNS), 0.0, tl.float32)
    return zeros


@triton.jit
def sum_over(x: tl.tensor, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Over the ROW_AXIS, which sums each column, or over the COLUMN_AXIS. The axis is kept."""
    if LAYOUT.BLOCK:
        total = fold(x, AXIS - 1, LAYOUT.ROWS, LAYOUT.COLUMNS)
    else:
        total = tl.sum(without_unused(x, 0.0, LAYOUT), AXIS, keep_dims=True)
    return total


@triton.jit
def max_over(x: tl.tensor, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.BLOCK:
        top = fold(x, AXIS - 1, LAYOUT.ROWS, LAYOUT.COLUMNS, MAX=True)
    else:
        top = largest(without_unused(x, -float("inf"), LAYOUT), AXIS)
    return top


@triton.jit
def present(group: Group, panel: tl.tensor, AXIS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """1.0 for the panel's rows or columns that exist, and 0.0 for padding. Ascend compares only floats in vectors."""
    if LAYOUT.BLOCK:  # missing matrices read as zeros, which is harmless
        weight = 1.0
    else:
        if AXIS == ROW_AXIS:
            left = group.rows - panel * LAYOUT.ROWS - along(LAYOUT.ROWS, AXIS)
        else:
            left = group.columns - along(LAYOUT.COLUMNS, AXIS)
        left = minimum(left.to(tl.float32), (group.matrices - along(LAYOUT.GROUP, 0)).to(tl.float32))
        weight = minimum(maximum(left, 0.0), 1.0)
    return weight


@triton.jit
def load_panel(
    x: tl.tensor, stride: tl.tensor, group: Group, panel: tl.tensor, PADDING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    if LAYOUT.BLOCK:
        values = read_block(x, stride, Range(group.first, group.matrices), LAYOUT.ROWS, LAYOUT.COLUMNS, LAYOUT.GROUP)
    else:
        values = read_panel(x, stride, group, panel, PADDING, LAYOUT)
    return values


@triton.jit
def store_panel(x: tl.tensor, group: Group, panel: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Write to contiguous matrices."""
    if LAYOUT.BLOCK:
        matrices = Range(group.first, group.matrices)
        store_block(x, LAYOUT.ROWS * LAYOUT.COLUMNS, matrices, values, LAYOUT.ROWS, LAYOUT.COLUMNS)
    else:
        write_panel(x, group, panel, values, LAYOUT)


@triton.jit
def keep(scratch: tl.tensor, panel: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Put a panel where `fetch` finds it, given the result. With scratch memory, a barrier must come between them."""
    if not LAYOUT.RESIDENT:
        write_scratch(scratch + panel * values.numel, values, LAYOUT)
    return values


@triton.jit
def fetch(scratch: tl.tensor, panel: tl.tensor, kept: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if not LAYOUT.RESIDENT:
        kept = read_scratch(scratch + panel * kept.numel, LAYOUT)
    return kept
