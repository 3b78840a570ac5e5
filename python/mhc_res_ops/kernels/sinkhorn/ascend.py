"""Sinkhorn's panels on Ascend, where they move as whole tiles."""

import triton
import triton.language as tl

from ..runtime import ceil_pow2
from ..target import store
from .layout import COLUMN_AXIS, ROW_AXIS, Group, Layout, along

PANEL_VALUES = 2048  # the backward keeps about twenty tiles of this size in the Unified Buffer
LEAST_SIDE = 8  # rows are then whole 32-byte units, and the 950 gets sums over 2 or 4 values wrong
MOST_LANES = 256  # of a block; more would leave cores idle at a few thousand matrices


def block_group(rows: int, columns: int) -> int:
    return min(MOST_LANES, PANEL_VALUES // ceil_pow2(rows * columns))


def panel_layout(rows: int, columns: int) -> Layout:
    wide = max(ceil_pow2(columns), LEAST_SIDE)
    tall = min(max(ceil_pow2(rows), LEAST_SIDE), PANEL_VALUES // wide)
    group = PANEL_VALUES // (tall * wide)
    # Two axes of one length share their indices. The compiler then gives every value a unit of its own, which
    # overflows the Unified Buffer.
    return Layout(group // 2 if group == wide else group, tall, wide, RESIDENT=tall >= rows)


@triton.jit
def without_unused(panel: tl.tensor, VALUE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return panel


@triton.jit
def _access(x: tl.tensor, stride: tl.tensor, group: Group, panel: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    matrix, row, column = along(LAYOUT.GROUP, 0), along(LAYOUT.ROWS, ROW_AXIS), along(LAYOUT.COLUMNS, COLUMN_AXIS)
    row += panel * LAYOUT.ROWS
    at = x + (group.first + matrix) * stride + row * group.columns + column
    return at, (matrix < group.matrices) & (row < group.rows) & (column < group.columns)


@triton.jit
def read_panel(
    x: tl.tensor, stride: tl.tensor, group: Group, panel: tl.tensor, PADDING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    at, mask = _access(x, stride, group, panel, LAYOUT)
    return tl.load(at, mask=mask, other=PADDING).to(tl.float32)


@triton.jit
def write_panel(x: tl.tensor, group: Group, panel: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> None:
    at, mask = _access(x, group.rows * group.columns, group, panel, LAYOUT)
    store(at, values, mask)


@triton.jit
def read_scratch(scratch: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.load(scratch + tl.arange(0, LAYOUT.ROWS * LAYOUT.line)).reshape(LAYOUT.GROUP, LAYOUT.ROWS, LAYOUT.COLUMNS)


@triton.jit
def write_scratch(scratch: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> None:
    tl.store(scratch + tl.arange(0, values.numel), values.reshape(values.numel))


save_line = write_scratch


@triton.jit
def restore_line(scratch: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    line = tl.load(scratch + tl.arange(0, LAYOUT.line))
    return (
        line.reshape(1, LAYOUT.COLUMNS, LAYOUT.GROUP) if LAYOUT.BLOCK else line.reshape(LAYOUT.GROUP, 1, LAYOUT.COLUMNS)
    )
