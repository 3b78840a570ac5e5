"""Sinkhorn's panels on NVIDIA, where each thread holds a patch of a matrix, so that most sums stay within it."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..common.ranges import tile_range
from ..nvidia.threads import by_run, by_thread, run_length, thread_indices
from ..runtime import INTERPRETED, cdiv, ceil_pow2
from ..target import extent, read_block, store, store_block
from .layout import COLUMN_AXIS, ROW_AXIS, Group, Layout, along

WARP = 32
THREAD_COLUMNS = 8  # of a thread's patch
THREAD_VALUES = 64  # in it, at most: the backward holds three such patches in registers
MOST_THREADS = 256  # that can each have so many registers
WALKED_ROWS = 4  # of a thread's patch, for a matrix of several panels
INTERPRETER_VALUES = 16384  # in a group, since the interpreter pays for each program


@dataclass(frozen=True)
class ThreadLayout(Layout):
    """A matrix is dealt out to HEIGHT x WIDTH threads, in runs of RUN columns."""

    HEIGHT: int = 1
    WIDTH: int = 1
    RUN: int = 1
    # From these on every thread holds padding, and the compiler drops that work.
    USED_ROWS: int = 0
    USED_COLUMNS: int = 0

    @property
    def threads(self) -> int:
        """For one matrix."""
        return self.HEIGHT * self.WIDTH

    @property
    def runs(self) -> int:
        """Of a thread in one row."""
        return self.COLUMNS // (self.WIDTH * self.RUN)

    @property
    def warps(self) -> int:
        return cdiv(self.GROUP * self.threads, WARP)


def block_group(rows: int, columns: int) -> int:
    return 1024 if INTERPRETED else WARP


def panel_layout(rows: int, columns: int) -> Layout:
    tall, wide = ceil_pow2(rows), ceil_pow2(columns)
    width = max(wide // THREAD_COLUMNS, 1)
    height = min(max(tall * wide // (width * THREAD_VALUES), 1), MOST_THREADS // width)
    resident, run = tall * wide <= height * width * THREAD_VALUES, run_length(columns)
    panel = tall if resident else 64 if INTERPRETED else WALKED_ROWS * height
    return ThreadLayout(
        GROUP=max(cdiv(WARP, height * width), INTERPRETER_VALUES // (tall * wide) if INTERPRETED else 1),
        ROWS=panel,
        COLUMNS=wide,
        RESIDENT=resident,
        HEIGHT=height,
        WIDTH=width,
        RUN=run,
        USED_ROWS=cdiv(rows, height) * height if resident else panel,
        USED_COLUMNS=cdiv(columns, width * run) * width * run,
    )


@triton.jit
def without_unused(panel: tl.tensor, VALUE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    if panel.shape[ROW_AXIS] > LAYOUT.USED_ROWS:
        panel = tl.where(along(LAYOUT.ROWS, ROW_AXIS) < LAYOUT.USED_ROWS, panel, VALUE)
    if panel.shape[COLUMN_AXIS] > LAYOUT.USED_COLUMNS:
        panel = tl.where(along(LAYOUT.COLUMNS, COLUMN_AXIS) < LAYOUT.USED_COLUMNS, panel, VALUE)
    return panel


@triton.jit
def _indices(ROWS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """The matrix, the row, the first column of a run and the place in that run, for an access to ROWS rows."""
    THREADS: tl.constexpr = LAYOUT.threads
    thread, run, within = thread_indices(LAYOUT.GROUP * THREADS, ROWS * LAYOUT.COLUMNS // THREADS, LAYOUT.RUN)
    row = run // LAYOUT.runs * LAYOUT.HEIGHT + thread // LAYOUT.WIDTH % LAYOUT.HEIGHT
    return thread // THREADS, row, (run % LAYOUT.runs * LAYOUT.WIDTH + thread % LAYOUT.WIDTH) * LAYOUT.RUN, within


@triton.jit
def _as_panel(values: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """What was loaded at `_indices`. One row for each thread is repeated down the panel."""
    GROUP: tl.constexpr = LAYOUT.GROUP
    HEIGHT: tl.constexpr = LAYOUT.HEIGHT
    LOADED_ROWS: tl.constexpr = values.numel // (GROUP * HEIGHT * LAYOUT.COLUMNS)  # by each thread
    values = by_thread(values).reshape(GROUP, HEIGHT, LAYOUT.WIDTH, LOADED_ROWS, LAYOUT.runs, LAYOUT.RUN)
    values = values.broadcast_to(GROUP, HEIGHT, LAYOUT.WIDTH, LAYOUT.ROWS // HEIGHT, LAYOUT.runs, LAYOUT.RUN)
    return values.permute(0, 3, 1, 4, 2, 5).reshape(GROUP, LAYOUT.ROWS, LAYOUT.COLUMNS)


@triton.jit
def _access(x: tl.tensor, stride: tl.tensor, group: Group, panel: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Addresses and mask. Dividing by RUN and multiplying again tells the compiler that runs are aligned."""
    RUN: tl.constexpr = LAYOUT.RUN
    matrix, row, column, within = _indices(LAYOUT.ROWS, LAYOUT)
    row += panel * LAYOUT.ROWS
    at = x + (group.first + matrix) * (stride // RUN) * RUN + row * (group.columns // RUN) * RUN + column + within
    return at, (matrix < group.matrices) & (row < group.rows) & (column < group.columns)


@triton.jit
def read_panel(
    x: tl.tensor, stride: tl.tensor, group: Group, panel: tl.tensor, PADDING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    at, mask = _access(x, stride, group, panel, LAYOUT)
    return _as_panel(tl.load(at, mask=mask, other=PADDING).to(tl.float32), LAYOUT)


@triton.jit
def write_panel(x: tl.tensor, group: Group, panel: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> None:
    at, mask = _access(x, group.rows * group.columns, group, panel, LAYOUT)
    HEIGHT: tl.constexpr = LAYOUT.HEIGHT
    THREADS: tl.constexpr = LAYOUT.GROUP * LAYOUT.threads
    values = without_unused(values, 0.0, LAYOUT)
    values = values.reshape(LAYOUT.GROUP, LAYOUT.ROWS // HEIGHT, HEIGHT, LAYOUT.runs, LAYOUT.WIDTH, LAYOUT.RUN)
    store(at, by_run(values.permute(0, 2, 4, 1, 3, 5).reshape(THREADS, values.numel // THREADS), LAYOUT.RUN), mask)


@triton.jit
def _whole_panel(LAYOUT: tl.constexpr) -> Group:
    first, matrices = tile_range(0, LAYOUT.GROUP, LAYOUT.GROUP)
    return Group(first, matrices, tl.cast(LAYOUT.ROWS, tl.int32), tl.cast(LAYOUT.COLUMNS, tl.int32))


@triton.jit
def read_scratch(scratch: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return read_panel(scratch, LAYOUT.ROWS * LAYOUT.COLUMNS, _whole_panel(LAYOUT), 0, 0.0, LAYOUT)


@triton.jit
def write_scratch(scratch: tl.tensor, values: tl.tensor, LAYOUT: tl.constexpr) -> None:
    write_panel(scratch, _whole_panel(LAYOUT), 0, values, LAYOUT)


@triton.jit
def save_line(scratch: tl.tensor, line: tl.tensor, LAYOUT: tl.constexpr) -> None:
    if LAYOUT.BLOCK:
        store_block(scratch, line.shape[1], tile_range(0, LAYOUT.GROUP, LAYOUT.GROUP), line, 1, line.shape[1])
    else:
        tl.store(scratch + tl.arange(0, LAYOUT.line), line.reshape(LAYOUT.line))


@triton.jit
def restore_line(scratch: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.BLOCK:
        COLUMNS: tl.constexpr = extent(LAYOUT.COLUMNS)
        line = read_block(scratch, COLUMNS, tile_range(0, LAYOUT.GROUP, LAYOUT.GROUP), 1, COLUMNS, LAYOUT.GROUP)
    else:
        matrix, _row, column, within = _indices(LAYOUT.HEIGHT, LAYOUT)
        line = _as_panel(tl.load(scratch + matrix * LAYOUT.COLUMNS + column + within), LAYOUT)
    return line
