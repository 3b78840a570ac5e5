"""How work is cut into tiles, and the loads and stores of those tiles. Every tensor is contiguous."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ...common.ranges import Range
from ...runtime import cdiv, floor_pow2
from ...target import narrow

# Of the vector cores' tiles, longest first: powers of two, and the sevens and fives of widths such as 7168 and 2560.
SIZES = [power * eighths // 8 for power in (4096, 2048, 1024, 512, 256) for eighths in (8, 7, 5)]
# A kernel takes one of so many sizes, from the longest that fits down to half of that.
CHOICES = 4
# The waits after a tile's instructions take about as long as this many more values would.
WAIT = 512
# For the kernels that pass over fn, which take little time whatever their tiles.
FN_TILE = 2048
# Float32 values in a 32-byte block. The vector cores copy a matrix value by value unless its rows start on blocks.
BLOCK = tl.constexpr(8)
# Beside each cube core.
VECTOR_CORES = tl.constexpr(2)
# Bytes of the cube's 512 KiB L1 buffer for the operands of one step. It holds two steps, so that copies run ahead.
CUBE_ROOM = 192 * 1024
# Columns of such a step, at most. Longer copies are no faster, and the first would keep the cube waiting longer.
LONGEST_STEP = 512


@dataclass(frozen=True)
class Cut:
    """A row of LENGTH values as TILES tiles of SIZE."""

    LENGTH: int
    SIZE: int
    TILES: int
    RAGGED: bool  # the last tile reaches past the row's end


def cut(length: int, size: int) -> Cut:
    return Cut(length, size, cdiv(length, size), length % size > 0)


def vector_cut(length: int, most: int) -> Cut:
    """Long tiles for the vector cores, of at most `most` values, and if possible without a rest.

    A load with a mask waits for the vector unit to clear its buffer, so it cannot run ahead of the arithmetic.
    """
    sizes = [size for size in SIZES if size <= most][:CHOICES]
    whole = [size for size in sizes if length % size == 0]
    return cut(length, whole[0] if whole else min(sizes, key=lambda size: cdiv(length, size) * (size + WAIT)))


def step_size(rows: int, itemsize: int) -> int:
    """Columns that the cube takes at a time, for operands with so many rows together."""
    return min(floor_pow2(CUBE_ROOM // (rows * itemsize)), LONGEST_STEP)


def share_of(count: int, programs: int, most: int) -> int:
    """How many of `count` items a program takes at a time, at most `most`, so that all programs get about as many."""
    each = max(cdiv(count, programs), 1)
    return cdiv(each, cdiv(each, most))


@triton.jit
def share_range(piece: tl.tensor, total: tl.tensor, share: tl.tensor) -> Range:
    """Those of a piece's `share` items that lie below `total`."""
    first = tl.cast(piece, tl.int64) * share
    return Range(first, tl.minimum(total - first, share).to(tl.int32))


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr = None) -> tl.tensor:
    """A float32 vector or matrix. Unlike `tl.zeros`, it takes the fields of a dataclass as sizes."""
    return tl.zeros((ROWS,) if COLUMNS is None else (ROWS, COLUMNS), tl.float32)


@triton.jit
def load_tile(x: tl.tensor, row: tl.tensor, tile: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    """A tile of one row of x [rows, CUT.LENGTH], with zeros past the row's end."""
    column = tile * CUT.SIZE + tl.arange(0, CUT.SIZE)
    at = x + tl.cast(row, tl.int64) * CUT.LENGTH + column
    return tl.load(at, mask=column < CUT.LENGTH, other=0.0) if CUT.RAGGED else tl.load(at)


@triton.jit
def load_streams(x: tl.tensor, token: tl.tensor, tile: tl.tensor, N: tl.constexpr, CUT: tl.constexpr) -> tl.tensor:
    """A tile of each of a token's streams in x [tokens, N, CUT.LENGTH], as a matrix and in one copy."""
    stream, column = tl.arange(0, N)[:, None], tile * CUT.SIZE + tl.arange(0, CUT.SIZE)[None, :]
    at = x + (tl.cast(token, tl.int64) * N + stream) * CUT.LENGTH + column
    return tl.load(at, mask=column < CUT.LENGTH, other=0.0) if CUT.RAGGED else tl.load(at)


@triton.jit
def rows_of(matrix: tl.tensor) -> tl.tuple:
    """Views of a matrix's rows. The reshape keeps the compiler from computing the matrix anew for each."""
    SIZE: tl.constexpr = matrix.shape[1]
    flat, rows = matrix.reshape(matrix.numel), ()
    for row in tl.static_range(matrix.shape[0]):
        rows += (extension.extract_slice(flat, [row * SIZE], [SIZE], [1]),)
    return rows


@triton.jit
def collapsed(streams: tl.tuple, pre: tl.tuple) -> tl.tensor:
    """`weighted_sum` of float32 tiles with all products first, which takes more buffers and fewer waits."""
    terms = ()
    for i in tl.static_range(len(streams)):
        terms += (streams[i] * pre[i],)
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    return total


@triton.jit
def store_tiles(x: tl.tensor, token: tl.tensor, tile: tl.tensor, tiles: tl.tuple, CUT: tl.constexpr) -> None:
    """Write a tile of each of a token's rows in x [tokens, len(tiles), CUT.LENGTH], rounded to x's dtype."""
    column, rounded = tile * CUT.SIZE + tl.arange(0, CUT.SIZE), [narrow(each, x.dtype.element_ty) for each in tiles]
    for row in tl.static_range(len(tiles)):
        at = x + (tl.cast(token, tl.int64) * len(tiles) + row) * CUT.LENGTH + column
        tl.store(at, rounded[row], mask=column < CUT.LENGTH if CUT.RAGGED else None)


@triton.jit
def load_table(x: tl.tensor, rows: Range, LENGTH: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """`rows`, at most MOST, of x [tokens, LENGTH] as one float32 vector, for `scalars_of`.

    The scalar unit issues no instruction while it waits for memory, so it gets the weights of many tokens at once.
    """
    first, count = rows
    place = tl.arange(0, MOST * LENGTH)
    return tl.load(x + first * LENGTH + place, mask=place < count * LENGTH).to(tl.float32)


@triton.jit
def scalar_at(table: tl.tensor, place: tl.tensor) -> tl.tensor:
    return extension.get_element(table, (place,))


@triton.jit
def scalars_of(table: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    scalars = ()
    for k in tl.static_range(COUNT):
        scalars += (scalar_at(table, first + k),)
    return scalars


@triton.jit
def load_operand(x: tl.tensor, rows: Range, tile: tl.tensor, HEIGHT: tl.constexpr, CUT: tl.constexpr) -> tl.tensor:
    """A tile of `rows` of x [rows, CUT.LENGTH] for the cube, padded with zeros to [HEIGHT, CUT.SIZE].

    The length of `rows` is None if it is always HEIGHT.
    """
    first, count = rows
    row, column = tl.arange(0, HEIGHT)[:, None], tile * CUT.SIZE + tl.arange(0, CUT.SIZE)[None, :]
    at = x + (tl.cast(first, tl.int64) + row) * CUT.LENGTH + column
    if count is None:
        operand = tl.load(at, mask=column < CUT.LENGTH, other=0.0) if CUT.RAGGED else tl.load(at)
    else:
        operand = tl.load(at, mask=(row < count) & (column < CUT.LENGTH) if CUT.RAGGED else row < count, other=0.0)
    return operand
