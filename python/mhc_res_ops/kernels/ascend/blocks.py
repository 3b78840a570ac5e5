"""Blocks, which move as whole tiles and are taken apart on chip with the vendor's slice operations."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ..common.floats import load_scalar, maximum
from ..common.mixes import Mixes
from ..common.ranges import Range
from ..runtime import cdiv
from .primitives import store

_COPY_BITS = 256  # the copy engine's unit in the Unified Buffer


@triton.constexpr_function
def extent(size: int) -> int:
    return size


def can_read_rows(stride: int, width: int) -> bool:
    """The copy engine takes no rows that overlap."""
    return stride >= width


_units = triton.constexpr_function(cdiv)


@triton.constexpr_function
def _pitch(entries: int, dtype: tl.dtype) -> int:
    """The room that a token takes in the Unified Buffer. Unless that is whole units, values are copied one by one."""
    per_unit = _COPY_BITS // dtype.primitive_bitwidth if entries > 1 else 1
    return _units(entries, per_unit) * per_unit


@triton.jit
def _access(x: tl.tensor, stride: tl.tensor, tokens: Range, ENTRIES: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Addresses and mask, as [GROUP, pitch]."""
    PITCH: tl.constexpr = _pitch(ENTRIES, x.dtype.element_ty)
    lane, entry = tl.arange(0, GROUP)[:, None], tl.arange(0, PITCH)[None, :]
    at, mask = x + (tokens.first + lane) * stride + entry, lane < tokens.length
    if PITCH > ENTRIES:
        mask &= entry < ENTRIES
    return at, mask


@triton.jit
def read_block(
    x: tl.tensor, stride: tl.tensor, tokens: Range, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    at, mask = _access(x, stride, tokens, ROWS * COLUMNS, GROUP)
    values = tl.load(at, mask=mask, other=0.0).to(tl.float32).T
    if values.shape[0] > ROWS * COLUMNS:  # sliced as a matrix, it would be given a whole unit for each value
        values = extension.extract_slice(values.reshape(values.numel), [0], [ROWS * COLUMNS * GROUP], [1])
    return values.reshape(ROWS, COLUMNS, GROUP)


@triton.jit
def store_block(
    x: tl.tensor, stride: tl.tensor, tokens: Range, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    GROUP: tl.constexpr = block.shape[2]
    ENTRIES: tl.constexpr = ROWS * COLUMNS
    PITCH: tl.constexpr = _pitch(ENTRIES, x.dtype.element_ty)
    values = block.reshape(ENTRIES, GROUP)
    if PITCH > ENTRIES:
        values = extension.insert_slice(tl.zeros((PITCH, GROUP), tl.float32), values, [0, 0], [ENTRIES, GROUP], [1, 1])
    values = values.T
    at, mask = _access(x, stride, tokens, ENTRIES, GROUP)
    store(at, values, mask)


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
def split_mixes(block: tl.tensor, N: tl.constexpr) -> Mixes:
    """From a block of 2 + N rows."""
    return Mixes(lines(block, 0, 1, 0), lines(block, 1, 1, 0), lines(block, 2, N, 0))


@triton.jit
def load_mixes(x: tl.tensor, stride: tl.tensor, tokens: Range, N: tl.constexpr, GROUP: tl.constexpr) -> Mixes:
    return split_mixes(read_block(x, stride, tokens, 2 + N, N, GROUP), N)


@triton.jit
def store_mixes(x: tl.tensor, stride: tl.tensor, tokens: Range, mixes: Mixes, N: tl.constexpr) -> None:
    """The parts are joined flat. As a block they would be transposed in two steps, with each row padded to a unit."""
    GROUP: tl.constexpr = mixes.pre.shape[2]
    flat = tl.zeros(((2 + N) * N * GROUP,), tl.float32)
    for row in tl.static_range(3):
        part = mixes[row].reshape(mixes[row].numel)
        flat = extension.insert_slice(flat, part, [row * N * GROUP], part.shape, [1])
    store_block(x, stride, tokens, flat.reshape(2 + N, N, GROUP), 2 + N, N)


@triton.jit
def broadcast_block(x: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    if ROWS * COLUMNS == 1:
        block = tl.zeros((1, 1, GROUP), tl.float32) + load_scalar(x)
    else:
        row = tl.load(x + tl.arange(0, ROWS * COLUMNS)).to(tl.float32)
        block = row[:, None].broadcast_to(ROWS * COLUMNS, GROUP).reshape(ROWS, COLUMNS, GROUP)
    return block


@triton.jit
def write_lane_sums(x: tl.tensor, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    tl.store(x + tl.arange(0, ROWS * COLUMNS), tl.sum(block.reshape(ROWS * COLUMNS, block.shape[2]), 1))


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    return maximum(a, b) if MAX else a + b


@triton.jit
def fold(
    block: tl.tensor, AXIS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MAX: tl.constexpr = False
) -> tl.tensor:
    """It combines the two halves of the axis until one line is left."""
    if block.shape[AXIS] == 1:
        total = block
    else:
        HALF: tl.constexpr = block.shape[AXIS] // 2
        halves = _combine(lines(block, 0, HALF, AXIS), lines(block, HALF, HALF, AXIS), MAX)
        total = fold(halves, AXIS, ROWS, COLUMNS, MAX)
        if block.shape[AXIS] % 2 == 1:
            total = _combine(total, lines(block, 2 * HALF, 1, AXIS), MAX)
    return total
