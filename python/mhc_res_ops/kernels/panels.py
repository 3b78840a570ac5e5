"""A group of matrices, cut into panels of whole rows.

A panel is a float32 tensor with the rows on axis 1 and the columns on axis 2. A matrix of one panel stays on chip;
larger ones wait in a scratch buffer that belongs to the program. `place` is the group's first matrix, how many
matrices it has, and their rows and columns.
"""

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from .lanes import extent, fold, load_block, store_block, tile_rows
from .primitives import largest, maximum, minimum, store
from .runtime import ASCEND, INTERPRETED, cdiv, ceil_pow2, per_chip
from .threads import by_run, by_thread, thread_indices

ASCEND_PANEL = 2048  # values
LANES_MOST = 8  # rows and columns of a matrix that gets one lane
THREAD_VALUES = 64
MOST_THREADS = 256


@dataclass(frozen=True)
class Layout:
    GROUP: int  # matrices
    ROWS: int  # of a panel, with padding
    COLUMNS: int
    RESIDENT: bool  # one panel holds the matrix
    LANES: bool = False  # the panel is a block of lanes.py: [rows, columns, matrices]
    # Otherwise on NVIDIA, a matrix is dealt out to HEIGHT x WIDTH threads in runs of RUN columns.
    # From USED_ROWS and USED_COLUMNS on, every thread holds padding, and the compiler drops that work.
    HEIGHT: int = 1
    WIDTH: int = 1
    RUN: int = 1
    USED_ROWS: int = 2**30
    USED_COLUMNS: int = 2**30

    @property
    def line(self) -> int:
        """Values in one row of every matrix."""
        return self.GROUP * extent(self.COLUMNS)

    @property
    def warps(self) -> int:
        return cdiv(self.GROUP * self.HEIGHT * self.WIDTH, 32)


@functools.cache
def layout_for(rows: int, columns: int) -> Layout:
    tall, wide = ceil_pow2(rows), ceil_pow2(columns)
    if max(rows, columns) <= LANES_MOST:
        group = per_chip(nvidia=32, ascend=min(256, ASCEND_PANEL // ceil_pow2(rows * columns)), interpreter=1024)
        return Layout(group, rows, columns, True, LANES=True)
    if ASCEND:
        wide = max(wide, 8)  # rows of whole 32-byte blocks; the 950 gets sums over 2 or 4 wrong
        panel = min(max(tall, 8), ASCEND_PANEL // wide)
        group = ASCEND_PANEL // (panel * wide)
        # Two axes of one length share their indices. The compiler then gives every value a block of its own, which
        # overflows the Unified Buffer.
        return Layout(group // 2 if group == wide else group, panel, wide, panel >= rows)
    width = max(wide // 8, 1)
    height = min(max(tall * wide // (width * THREAD_VALUES), 1), MOST_THREADS // width)
    resident = tall * wide <= height * width * THREAD_VALUES
    panel = tall if resident else 64 if INTERPRETED else 4 * height
    run = min(columns & -columns, 4)
    group = cdiv(32, height * width)
    if INTERPRETED:  # it pays per program
        group = max(group, 16384 // (tall * wide))
    used = cdiv(rows, height) * height if resident else panel, cdiv(columns, width * run) * width * run
    return Layout(group, panel, wide, resident, False, height, width, run, *used)


@triton.jit
def _arange(SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, SIZE)  # Ascend's address analysis follows new axes, but not a reshape
    return index[:, None, None] if AXIS == 0 else index[None, :, None] if AXIS == 1 else index[None, None, :]


@triton.jit
def panel_of(value: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    shape: tl.constexpr = (extent(L.ROWS), extent(L.COLUMNS), L.GROUP) if L.LANES else (L.GROUP, L.ROWS, L.COLUMNS)
    return tl.full(shape, value, tl.float32)


@triton.jit
def _without_unused(x: tl.tensor, value: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    if x.shape[1] > L.USED_ROWS:
        x = tl.where(_arange(L.ROWS, 1) < L.USED_ROWS, x, value)
    if x.shape[2] > L.USED_COLUMNS:
        x = tl.where(_arange(L.COLUMNS, 2) < L.USED_COLUMNS, x, value)
    return x


@triton.jit
def total(x: tl.tensor, AXIS: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """The sum of each column (AXIS 1) or row (AXIS 2)."""
    return fold(x, AXIS - 1, L.ROWS, L.COLUMNS) if L.LANES else tl.sum(_without_unused(x, 0.0, L), AXIS, keep_dims=True)


@triton.jit
def peak(x: tl.tensor, AXIS: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    if L.LANES:
        top = fold(x, AXIS - 1, L.ROWS, L.COLUMNS, True)
    else:
        top = largest(_without_unused(x, -float("inf"), L), AXIS)
    return top


@triton.jit
def present(place: tl.tuple, panel: tl.tensor, AXIS: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """1.0 for the panel's rows (AXIS 1) or columns (AXIS 2) that exist, and 0.0 for padding."""
    if L.LANES:  # missing matrices read as zeros, which is harmless
        weight = 1.0
    else:
        left = place[1 + AXIS] - panel * L.ROWS - _arange(L.ROWS if AXIS == 1 else L.COLUMNS, AXIS)
        left = minimum(left.to(tl.float32), (place[1] - _arange(L.GROUP, 0)).to(tl.float32))
        weight = minimum(maximum(left, 0.0), 1.0)
    return weight


@triton.jit
def _indices(ROWS: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """The matrix, the row, the first column of a run and the place in that run, for an access to ROWS rows."""
    if ASCEND:
        indices = _arange(L.GROUP, 0), _arange(ROWS, 1), _arange(L.COLUMNS, 2), 0
    else:
        THREADS: tl.constexpr = L.HEIGHT * L.WIDTH
        RUNS: tl.constexpr = L.COLUMNS // (L.WIDTH * L.RUN)  # of a thread in one row
        thread, run, within = thread_indices(L.GROUP * THREADS, ROWS * L.COLUMNS // THREADS, L.RUN)
        row = run // RUNS * L.HEIGHT + thread // L.WIDTH % L.HEIGHT
        indices = thread // THREADS, row, (run % RUNS * L.WIDTH + thread % L.WIDTH) * L.RUN, within
    return indices


@triton.jit
def _arrange(values: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """What was loaded at `_indices`, as a panel. One row for each thread is repeated down the panel."""
    if not ASCEND:
        RUNS: tl.constexpr = L.COLUMNS // (L.WIDTH * L.RUN)
        DOWN: tl.constexpr = values.numel // (L.GROUP * L.HEIGHT * L.COLUMNS)
        values = by_thread(values).reshape(L.GROUP, L.HEIGHT, L.WIDTH, DOWN, RUNS, L.RUN)
        values = values.broadcast_to(L.GROUP, L.HEIGHT, L.WIDTH, L.ROWS // L.HEIGHT, RUNS, L.RUN)
        values = values.permute(0, 3, 1, 4, 2, 5).reshape(L.GROUP, L.ROWS, L.COLUMNS)
    return values


@triton.jit
def _access(x: tl.tensor, stride: tl.tensor, place: tl.tuple, panel: tl.tensor, L: tl.constexpr) -> tl.tuple:
    first, count, rows, columns = place
    matrix, row, column, within = _indices(L.ROWS, L)
    row += panel * L.ROWS
    at = x + (first + matrix) * (stride // L.RUN) * L.RUN + row * (columns // L.RUN) * L.RUN + column + within
    return at, (matrix < count) & (row < rows) & (column < columns)


@triton.jit
def load_panel(
    x: tl.tensor, stride: tl.tensor, place: tl.tuple, panel: tl.tensor, PADDING: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    if L.LANES:
        values = load_block(x, stride, (place[0], place[1]), L.ROWS, L.COLUMNS, L.GROUP)
    else:
        at, mask = _access(x, stride, place, panel, L)
        values = _arrange(tl.load(at, mask=mask, other=PADDING).to(tl.float32), L)
    return values


@triton.jit
def store_panel(x: tl.tensor, place: tl.tuple, panel: tl.tensor, values: tl.tensor, L: tl.constexpr) -> None:
    if L.LANES:
        store_block(x, L.ROWS * L.COLUMNS, (place[0], place[1]), values, L.ROWS, L.COLUMNS)
    else:
        at, mask = _access(x, place[2] * place[3], place, panel, L)
        if not ASCEND:
            RUNS: tl.constexpr = L.COLUMNS // (L.WIDTH * L.RUN)
            THREADS: tl.constexpr = L.GROUP * L.HEIGHT * L.WIDTH
            values = _without_unused(values, 0.0, L)
            values = values.reshape(L.GROUP, L.ROWS // L.HEIGHT, L.HEIGHT, RUNS, L.WIDTH, L.RUN)
            values = by_run(values.permute(0, 2, 4, 1, 3, 5).reshape(THREADS, values.numel // THREADS), L.RUN)
        store(at, values, mask)


@triton.jit
def _scratch_place(L: tl.constexpr) -> tl.tuple:
    return tile_rows(0, L.GROUP, L.GROUP) + (tl.cast(L.ROWS, tl.int32), tl.cast(L.COLUMNS, tl.int32))


@triton.jit
def keep(scratch: tl.tensor, panel: tl.tensor, values: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Put a panel where `fetch` finds it, given the result. With scratch memory, a barrier must come between them."""
    if ASCEND and not L.RESIDENT:
        tl.store(scratch + panel * values.numel + tl.arange(0, values.numel), values.reshape(values.numel))
    elif not L.RESIDENT:
        store_panel(scratch + panel * values.numel, _scratch_place(L), 0, values, L)
    return values


@triton.jit
def fetch(scratch: tl.tensor, panel: tl.tensor, kept: tl.tensor, L: tl.constexpr) -> tl.tensor:
    if ASCEND and not L.RESIDENT:
        kept = tl.load(scratch + panel * kept.numel + tl.arange(0, kept.numel)).reshape(kept.shape)
    elif not L.RESIDENT:
        kept = load_panel(scratch + panel * kept.numel, L.ROWS * L.COLUMNS, _scratch_place(L), 0, 0.0, L)
    return kept


@triton.jit
def save_line(scratch: tl.tensor, index: tl.tensor, line: tl.tensor, L: tl.constexpr) -> None:
    """Write one value per column as the index-th line of a scratch buffer."""
    if L.LANES and not ASCEND:
        store_block(scratch + index * L.line, line.shape[1], tile_rows(0, L.GROUP, L.GROUP), line, 1, line.shape[1])
    else:
        tl.store(scratch + index * L.line + tl.arange(0, L.line), line.reshape(L.line))


@triton.jit
def restore_line(scratch: tl.tensor, index: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The index-th line, or a panel with that line in every row."""
    scratch += index * L.line
    if ASCEND:
        line = tl.load(scratch + tl.arange(0, L.line))
        line = line.reshape(1, L.COLUMNS, L.GROUP) if L.LANES else line.reshape(L.GROUP, 1, L.COLUMNS)
    elif L.LANES:
        line = load_block(scratch, extent(L.COLUMNS), tile_rows(0, L.GROUP, L.GROUP), 1, extent(L.COLUMNS), L.GROUP)
    else:
        matrix, _row, column, within = _indices(L.HEIGHT, L)
        line = _arrange(tl.load(scratch + matrix * L.COLUMNS + column + within), L)
    return line
