"""Blocks, where each thread owns a token.

Rows and columns are padded to powers of two, and the compiler drops the work on the padding.
"""

import triton
import triton.language as tl

from ..common.mixes import Mixes
from ..common.ranges import Range
from ..common.tuples import padded
from .primitives import store
from .threads import by_run, by_thread, run_length, thread_indices

extent = padded


def can_read_rows(stride: int, width: int) -> bool:
    """Every run must be aligned."""
    return stride % run_length(width) == 0


@triton.jit
def _access(
    x: tl.tensor, stride: tl.tensor, tokens: Range, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Addresses and mask. Dividing the stride by RUN and multiplying again tells the compiler that runs are aligned."""
    RUN: tl.constexpr = run_length(COLUMNS)
    lane, run, within = thread_indices(GROUP, extent(ROWS) * extent(COLUMNS), RUN)
    row, column = run * RUN // extent(COLUMNS), run % (extent(COLUMNS) // RUN) * RUN
    at = x + (tokens.first + lane) * (stride // RUN) * RUN + row * COLUMNS + column + within
    return at, (lane < tokens.length) & (row < ROWS) & (column < COLUMNS)


@triton.jit
def read_block(
    x: tl.tensor, stride: tl.tensor, tokens: Range, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    at, mask = _access(x, stride, tokens, ROWS, COLUMNS, GROUP)
    return by_thread(tl.load(at, mask=mask, other=0.0).to(tl.float32)).T.reshape(extent(ROWS), extent(COLUMNS), GROUP)


@triton.jit
def _with_padding(block: tl.tensor, VALUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The block with VALUE in the rows and columns that only pad it."""
    if block.shape[0] > ROWS:
        block = tl.where(tl.arange(0, block.shape[0])[:, None, None] < ROWS, block, VALUE)
    if block.shape[1] > COLUMNS:
        block = tl.where(tl.arange(0, block.shape[1])[None, :, None] < COLUMNS, block, VALUE)
    return block


@triton.jit
def store_block(
    x: tl.tensor, stride: tl.tensor, tokens: Range, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    GROUP: tl.constexpr = block.shape[2]
    ENTRIES: tl.constexpr = block.numel // GROUP
    RUN: tl.constexpr = run_length(COLUMNS)
    values = _with_padding(block, 0.0, ROWS, COLUMNS).reshape(ENTRIES, GROUP).T
    if ROWS == 1 and RUN == COLUMNS:
        at, mask = _access(x, stride, tokens, ROWS, COLUMNS, GROUP)
        store(at, by_run(values, COLUMNS), mask)
    else:  # neighbouring threads write neighbouring values: each partial write of a sector costs as much as a whole one
        flat = tl.arange(0, GROUP * ENTRIES)
        lane, row, column = flat // ENTRIES, flat // block.shape[1] % block.shape[0], flat % block.shape[1]
        at = x + (tokens.first + lane) * (stride // RUN) * RUN + row * COLUMNS + column
        store(at, values.reshape(GROUP * ENTRIES), (lane < tokens.length) & (row < ROWS) & (column < COLUMNS))


@triton.jit
def load_mixes(x: tl.tensor, stride: tl.tensor, tokens: Range, N: tl.constexpr, GROUP: tl.constexpr) -> Mixes:
    pre, post = read_block(x, stride, tokens, 1, N, GROUP), read_block(x + N, stride, tokens, 1, N, GROUP)
    return Mixes(pre, post, read_block(x + 2 * N, stride, tokens, N, N, GROUP))


@triton.jit
def store_mixes(x: tl.tensor, stride: tl.tensor, tokens: Range, mixes: Mixes, N: tl.constexpr) -> None:
    store_block(x, stride, tokens, mixes.pre, 1, N)
    store_block(x + N, stride, tokens, mixes.post, 1, N)
    store_block(x + 2 * N, stride, tokens, mixes.comb, N, N)


@triton.jit
def broadcast_block(x: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    return read_block(x, 0, Range(0, GROUP), ROWS, COLUMNS, GROUP)


@triton.jit
def write_lane_sums(x: tl.tensor, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.arange(0, block.shape[0])[:, None], tl.arange(0, block.shape[1])[None, :]
    sums = tl.sum(_with_padding(block, 0.0, ROWS, COLUMNS), 2)
    tl.store(x + row * COLUMNS + column, sums, mask=(row < ROWS) & (column < COLUMNS))


@triton.jit
def fold(
    block: tl.tensor, AXIS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MAX: tl.constexpr = False
) -> tl.tensor:
    if block.shape[AXIS] == 1:
        total = block
    elif MAX:
        total = tl.max(_with_padding(block, -float("inf"), ROWS, COLUMNS), AXIS, keep_dims=True)
    else:
        total = tl.sum(_with_padding(block, 0.0, ROWS, COLUMNS), AXIS, keep_dims=True)
    return total
