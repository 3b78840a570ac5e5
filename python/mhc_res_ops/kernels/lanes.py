"""Tokens on the lanes: one small matrix per token, held as a float32 block [rows, columns, tokens].

Sums within a token are then additions of whole vectors, which suits both chips and avoids the reductions that Ascend's
compiler is known to get wrong. Ascend moves whole tiles and takes them apart with its slice operations. On NVIDIA each
thread owns a token; rows and columns are padded to powers of two, and the compiler drops the work on the padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from .primitives import load_scalar, maximum, padded, store
from .runtime import ASCEND
from .threads import by_run, by_thread, thread_indices

if ASCEND:
    from triton.language.extra.cann import extension
else:
    extension = None


@triton.constexpr_function
def extent(size: int) -> int:
    """The length of a block's axis that holds `size` rows or columns."""
    return size if ASCEND else padded(size)


@triton.constexpr_function
def _run(columns: int) -> int:
    """How many adjacent values an NVIDIA thread moves at once."""
    return min(columns & -columns, 4)


@triton.constexpr_function
def _pitch(entries: int, dtype: tl.dtype) -> int:
    """The room that a token takes in Ascend's buffer. Unless that is whole 32-byte blocks, values move one by one."""
    per_block = 256 // dtype.primitive_bitwidth if entries > 1 else 1
    return -(-entries // per_block) * per_block


def as_rows(x: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    """`x` as rows of `width` adjacent values, and their stride. It is copied only if `load_block` cannot read it."""
    if x is None or x.is_contiguous():
        return x, width
    x = x.reshape(-1, width)
    stride = x.stride(0)
    readable = x.stride(1) == 1 and (stride >= width if ASCEND else stride % _run(width) == 0)
    return (x, stride) if readable else (x.contiguous(), width)


@triton.jit
def tile_rows(tile: tl.tensor, total: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """The first of a tile's GROUP rows, and how many of them lie below `total`."""
    first = tl.cast(tile, tl.int64) * GROUP
    return first, tl.minimum(total - first, GROUP).to(tl.int32)


@triton.jit
def _access(
    x: tl.tensor, stride: tl.tensor, tokens: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    first, count = tokens
    if ASCEND:
        PITCH: tl.constexpr = _pitch(ROWS * COLUMNS, x.dtype.element_ty)
        lane, entry = tl.arange(0, GROUP)[:, None], tl.arange(0, PITCH)[None, :]
        at, mask = x + (first + lane) * stride + entry, lane < count
        if PITCH > ROWS * COLUMNS:
            mask &= entry < ROWS * COLUMNS
    else:
        RUN: tl.constexpr = _run(COLUMNS)
        lane, run, within = thread_indices(GROUP, extent(ROWS) * extent(COLUMNS), RUN)
        row, column = run * RUN // extent(COLUMNS), run % (extent(COLUMNS) // RUN) * RUN
        at = x + (first + lane) * (stride // RUN) * RUN + row * COLUMNS + column + within
        mask = (lane < count) & (row < ROWS) & (column < COLUMNS)
    return at, mask


@triton.jit
def load_block(
    x: tl.tensor, stride: tl.tensor, tokens: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The matrices of `tokens`, from `tile_rows`. Missing tokens, and all if `x` is None, read as zeros."""
    if x is None:
        block = tl.zeros((extent(ROWS), extent(COLUMNS), GROUP), tl.float32)
    else:
        at, mask = _access(x, stride, tokens, ROWS, COLUMNS, GROUP)
        values = tl.load(at, mask=mask, other=0.0).to(tl.float32)
        values = (values if ASCEND else by_thread(values)).T
        if ASCEND and values.shape[0] > ROWS * COLUMNS:
            values = extension.extract_slice(values.reshape(values.numel), [0], [ROWS * COLUMNS * GROUP], [1])
        block = values.reshape(extent(ROWS), extent(COLUMNS), GROUP)
    return block


@triton.jit
def _real(block: tl.tensor, PADDING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if block.shape[0] > ROWS:
        block = tl.where(tl.arange(0, block.shape[0])[:, None, None] < ROWS, block, PADDING)
    if block.shape[1] > COLUMNS:
        block = tl.where(tl.arange(0, block.shape[1])[None, :, None] < COLUMNS, block, PADDING)
    return block


@triton.jit
def store_block(
    x: tl.tensor, stride: tl.tensor, tokens: tl.tuple, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    GROUP: tl.constexpr = block.shape[2]
    ENTRIES: tl.constexpr = block.numel // GROUP
    values = _real(block, 0.0, ROWS, COLUMNS).reshape(ENTRIES, GROUP)
    if ASCEND and _pitch(ENTRIES, x.dtype.element_ty) > ENTRIES:
        room = tl.zeros((_pitch(ENTRIES, x.dtype.element_ty), GROUP), tl.float32)
        values = extension.insert_slice(room, values, [0, 0], [ENTRIES, GROUP], [1, 1])
    values = values.T
    if ASCEND or (ROWS == 1 and _run(COLUMNS) == COLUMNS):
        at, mask = _access(x, stride, tokens, ROWS, COLUMNS, GROUP)
        store(at, values if ASCEND else by_run(values, COLUMNS), mask)
    else:  # neighbouring threads write neighbouring values: each partial write of a sector costs as much as a whole one
        flat = tl.arange(0, GROUP * ENTRIES)
        lane, row, column = flat // ENTRIES, flat // block.shape[1] % block.shape[0], flat % block.shape[1]
        RUN: tl.constexpr = _run(COLUMNS)
        at = x + (tokens[0] + lane) * (stride // RUN) * RUN + row * COLUMNS + column
        store(at, values.reshape(GROUP * ENTRIES), (lane < tokens[1]) & (row < ROWS) & (column < COLUMNS))


@triton.jit
def _split(tile: tl.tensor, N: tl.constexpr) -> tl.tuple:
    return lines(tile, 0, 1, 0), lines(tile, 1, 1, 0), lines(tile, 2, N, 0)


@triton.jit
def load_parts(x: tl.tensor, stride: tl.tensor, tokens: tl.tuple, N: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Rows of (2 + N) * N values as the blocks of pre [1, N], post [1, N] and comb [N, N]."""
    if ASCEND:
        parts = _split(load_block(x, stride, tokens, 2 + N, N, GROUP), N)
    else:
        gates = load_block(x, stride, tokens, 1, N, GROUP), load_block(x + N, stride, tokens, 1, N, GROUP)
        parts = gates + (load_block(x + 2 * N, stride, tokens, N, N, GROUP),)
    return parts


@triton.jit
def broadcast_block(x: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """One matrix, for every lane."""
    if ASCEND and ROWS * COLUMNS == 1:
        block = tl.zeros((1, 1, GROUP), tl.float32) + load_scalar(x)
    elif ASCEND:
        row = tl.load(x + tl.arange(0, ROWS * COLUMNS)).to(tl.float32)
        block = row[:, None].broadcast_to(ROWS * COLUMNS, GROUP).reshape(ROWS, COLUMNS, GROUP)
    else:
        block = load_block(x, 0, (0, GROUP), ROWS, COLUMNS, GROUP)
    return block


@triton.jit
def broadcast_parts(x: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    gates = broadcast_block(x, 1, N, GROUP), broadcast_block(x + N, 1, N, GROUP)
    return gates + (broadcast_block(x + 2 * N, N, N, GROUP),)


@triton.jit
def store_parts(x: tl.tensor, stride: tl.tensor, tokens: tl.tuple, parts: tl.tuple, N: tl.constexpr) -> None:
    """The inverse of `load_parts`."""
    if ASCEND:
        tile = tl.zeros((2 + N, N, parts[0].shape[2]), tl.float32)
        for k in tl.static_range(3):
            tile = extension.insert_slice(tile, parts[k], [k, 0, 0], parts[k].shape, [1, 1, 1])
        store_block(x, stride, tokens, tile, 2 + N, N)
    else:
        for k in tl.static_range(3):
            store_block(x + k * N, stride, tokens, parts[k], N if k == 2 else 1, N)


@triton.jit
def store_lane_sums(
    x: tl.tensor, tokens: tl.tuple, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Write the sum of a block over its tokens, as a contiguous matrix. Lanes without a token may hold NaN."""
    lane = tl.arange(0, block.shape[2]).to(tl.float32)[None, None, :]
    block = tl.where(lane < tl.cast(tokens[1], tl.float32), block, 0.0)
    if ASCEND:
        tl.store(x + tl.arange(0, ROWS * COLUMNS), tl.sum(block.reshape(ROWS * COLUMNS, block.shape[2]), 1))
    else:
        row, column = tl.arange(0, block.shape[0])[:, None], tl.arange(0, block.shape[1])[None, :]
        sums = tl.sum(_real(block, 0.0, ROWS, COLUMNS), 2)
        tl.store(x + row * COLUMNS + column, sums, mask=(row < ROWS) & (column < COLUMNS))


@triton.jit
def lines(block: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """COUNT rows (AXIS 0) or columns (AXIS 1). The reshape keeps the compiler from computing `block` anew per slice."""
    ROWS: tl.constexpr = COUNT if AXIS == 0 else block.shape[0]
    COLUMNS: tl.constexpr = COUNT if AXIS == 1 else block.shape[1]
    GROUP: tl.constexpr = block.shape[2]
    flat = block.reshape(block.shape[0], block.shape[1] * GROUP)
    part = extension.extract_slice(flat, [FIRST * (1 - AXIS), FIRST * AXIS * GROUP], [ROWS, COLUMNS * GROUP], [1, 1])
    return part.reshape(ROWS, COLUMNS, GROUP)


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    return maximum(a, b) if MAX else a + b


@triton.jit
def fold(
    block: tl.tensor, AXIS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MAX: tl.constexpr = False
) -> tl.tensor:
    """The sum or the maximum of each column (AXIS 0) or row (AXIS 1), keeping that axis."""
    if block.shape[AXIS] == 1:
        total = block
    elif ASCEND:
        HALF: tl.constexpr = block.shape[AXIS] // 2
        halves = _combine(lines(block, 0, HALF, AXIS), lines(block, HALF, HALF, AXIS), MAX)
        total = fold(halves, AXIS, ROWS, COLUMNS, MAX)
        if block.shape[AXIS] % 2 == 1:
            total = _combine(total, lines(block, 2 * HALF, 1, AXIS), MAX)
    elif MAX:
        total = tl.max(_real(block, -float("inf"), ROWS, COLUMNS), AXIS, keep_dims=True)
    else:
        total = tl.sum(_real(block, 0.0, ROWS, COLUMNS), AXIS, keep_dims=True)
    return total
