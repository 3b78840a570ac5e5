"""A slice of fn as operands of the matrix units.

A program can split fn into parts itself, which saves a launch when there are few tokens. Otherwise a small kernel
prepares the parts in memory. The matrix units read what was loaded straight from shared memory, whereas what was
computed passes through registers for every tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...common.products import LOW, half_unit, halves, parts_of
from ...common.streams import load_streams
from ...common.tuples import padded, stack, unstack
from ...nvidia.handover import admit
from ...runtime import INTERPRETED, Launch, cdiv, ceil_pow2, empty, floor_pow2, programs, shrink
from ..shape import Shape
from .tiles import most_columns

# Values of fn that one program prepares. The first pass waits for all of them, so they are spread over the chip.
PREPARED_VALUES = 8192 if INTERPRETED else 2048
LEAST_ROWS = 32  # two parts of so many fill the 64 rows that the matrix units take
LEAST_COLUMNS = 16  # that they sum over
CLEARED = tl.constexpr(512)  # counters that a program clears at a time


@dataclass(frozen=True)
class Slicing:
    COLUMNS: int  # of each stream
    SLICES: int
    ROWS: int  # mixes, with padding
    LENGTH: int  # of a row of the slice, over all streams and with padding
    SIDE_BY_SIDE: bool  # all streams are in one operand
    PAIRED: bool  # two parts share an operand, eight rows of each in turn
    SCALED: bool  # those two are float16 halves, in a unit for each row

    @property
    def height(self) -> int:
        """Of an operand."""
        return self.ROWS * (2 if self.PAIRED else 1)


class FnSlice(NamedTuple):
    operands: tl.tuple  # for each stream, or for all side by side, a tuple of parts [rows, columns]
    units: tl.tensor  # [rows, 1], in which SCALED rows count


def slicing_of(
    device: torch.device, shape: Shape, dtype: torch.dtype, *, columns: int, room: int, side_by_side: bool, paired: bool
) -> Slicing:
    """Slices of at most so many `columns` and `room` values of fn, padding included. Float32 streams halve both."""
    rows = max(ceil_pow2(shape.MIXES), LEAST_ROWS)
    columns = min(floor_pow2(room // (shape.N * rows)), columns) * 2 // dtype.itemsize // shrink(device)
    columns = max(min(columns, most_columns(shape)), LEAST_COLUMNS)
    length = (ceil_pow2(shape.N) if side_by_side else shape.N) * columns
    scaled = paired and dtype != torch.bfloat16
    return Slicing(columns, cdiv(shape.D, columns), rows, length, side_by_side, paired, scaled)


@triton.jit
def side_by_side(tiles: tl.tuple) -> tl.tensor:
    """The tiles as one wide tile, padded with zeros. Each product starts with a wait, so few large ones are best."""
    ROWS: tl.constexpr = tiles[0].shape[0]
    wide = stack(tiles).reshape(ROWS, tiles[0].shape[1], padded(len(tiles))).permute(0, 2, 1)
    return wide.reshape(ROWS, wide.numel // ROWS)


@triton.jit
def apart(wide: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The inverse of `side_by_side`."""
    if COUNT == 1:
        tiles = (wide,)
    else:
        ROWS: tl.constexpr = wide.shape[0]
        COLUMNS: tl.constexpr = wide.shape[1] // padded(COUNT)
        tall = wide.reshape(ROWS, padded(COUNT), COLUMNS).permute(0, 2, 1).reshape(ROWS * COLUMNS, padded(COUNT))
        tiles = [tile.reshape(ROWS, COLUMNS) for tile in unstack(tall, COUNT)]
    return tiles


@triton.jit
def _split(
    fn: tl.tensor,
    fn_rows: tl.tensor,
    piece: tl.tensor,
    row: tl.tensor,
    STREAMS: tl.constexpr,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
) -> FnSlice:
    """The rows `row` [rows, 1] of the operands of slice number `piece`, beside streams of the dtype STREAMS."""
    column = piece * SLICING.COLUMNS + tl.arange(0, SLICING.COLUMNS)[None, :]
    # With eight rows of each part in turn, a thread of the product holds both parts of its mixes.
    mix, is_high = row // 16 * 8 + row % 8 if SLICING.PAIRED else row, row % 16 < 8
    # Mixes that fn has no row for repeat its last one: nothing reads them, and their gradients are zeros. A mask that
    # is known only at run time would keep the assembler from merging the loads of both parts.
    at = fn + tl.minimum(mix, fn_rows - 1) * (SHAPE.N * SHAPE.D) + column
    mask = (mix < SHAPE.MIXES) & (column < SHAPE.D)
    tiles = [tile.to(tl.float32) for tile in load_streams(at, SHAPE.D, mask, SHAPE.N)]
    if SLICING.SIDE_BY_SIDE:
        tiles = (side_by_side(tiles),)
    units = tl.full((row.numel, 1), 1.0, tl.float32)
    if SLICING.SCALED:
        size = tl.abs(tiles[0])
        for i in tl.static_range(1, len(tiles)):
            size = tl.maximum(size, tl.abs(tiles[i]))
        units = half_unit(tl.max(size, 1, keep_dims=True))
    operands = ()
    for i in tl.static_range(len(tiles)):
        parts = halves(tiles[i] * (1.0 / units)) if SLICING.SCALED else parts_of(tiles[i], STREAMS)
        if SLICING.PAIRED:
            parts = (tl.where(is_high, parts[0], parts[1]),)
        operands += (parts,)
    return FnSlice(operands, tl.where(is_high, units, units * LOW))


@triton.jit
def _units_place(prepared: tl.tensor, piece: tl.tensor, row: tl.tensor, SLICING: tl.constexpr) -> tl.tensor:
    """The rows' units lie behind all operands."""
    units = (prepared + SLICING.SLICES * SLICING.height * SLICING.LENGTH).to(tl.pointer_type(tl.float32))
    return units + piece * SLICING.height + row


@triton.jit
def _part_place(
    prepared: tl.tensor,
    piece: tl.tensor,
    row: tl.tensor,
    like: tl.tuple,
    OPERAND: tl.constexpr,
    PART: tl.constexpr,
    SLICING: tl.constexpr,
) -> tl.tensor:
    """`prepared` is [slices, operands, parts, rows, columns], where `like` has the operands of one slice."""
    COLUMNS: tl.constexpr = like[0][0].shape[1]
    first = ((piece * len(like) + OPERAND) * len(like[0]) + PART) * SLICING.height
    return prepared + (first + row) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_fn_slice(
    fn: tl.tensor,
    prepared: tl.tensor,
    piece: tl.tensor,
    STREAMS: tl.constexpr,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    fn_rows: tl.tensor = 1,
) -> FnSlice:
    """From `prepared`; or, if that is None, from the `fn_rows` of fn."""
    row = tl.arange(0, SLICING.height)[:, None]
    operands, units = _split(fn, fn_rows, piece, row, STREAMS, SHAPE, SLICING)
    if prepared is not None:  # only their shapes are used, so the compiler drops the splitting
        loaded = ()
        for i in tl.static_range(len(operands)):
            parts = ()
            for k in tl.static_range(len(operands[0])):
                parts += (tl.load(_part_place(prepared, piece, row, operands, i, k, SLICING)),)
            loaded += (parts,)
        operands = loaded
        if SLICING.SCALED:
            units = tl.load(_units_place(prepared, piece, row, SLICING))
    return FnSlice(operands, units)


@triton.jit(do_not_specialize=["fn_rows", "batches"])
def prepare_kernel(
    x: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    counters: tl.tensor,
    fn_rows: tl.tensor,
    batches: tl.tensor,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """prepared = the operands of every slice of fn [fn_rows, N * D], beside streams of x's dtype, BAND rows at once.

    Before a handover it also clears the `counters` [batches], which saves a launch.
    """
    if counters is not None:
        admit()
    BANDS: tl.constexpr = SLICING.height // BAND
    for work in range(tl.program_id(0), SLICING.SLICES * BANDS, tl.num_programs(0)):
        piece, row = work // BANDS, work % BANDS * BAND + tl.arange(0, BAND)[:, None]
        operands, units = _split(fn, fn_rows, piece, row, x.dtype.element_ty, SHAPE, SLICING)
        if SLICING.SCALED:
            tl.store(_units_place(prepared, piece, row, SLICING), units)
        for i in tl.static_range(len(operands)):
            for k in tl.static_range(len(operands[0])):
                tl.store(_part_place(prepared, piece, row, operands, i, k, SLICING), operands[i][k])
    if counters is not None:
        for first in range(tl.program_id(0) * CLEARED, batches, tl.num_programs(0) * CLEARED):
            tl.store(counters + first + tl.arange(0, CLEARED), 0, mask=first + tl.arange(0, CLEARED) < batches)


@dataclass(frozen=True)
class Preparation:
    launch: Launch
    size: int
    dtype: torch.dtype

    def run(self, x: torch.Tensor, fn: torch.Tensor | None, counters: torch.Tensor | None = None) -> torch.Tensor:
        prepared = empty(x, self.size, dtype=self.dtype)
        self.launch.run(x=x, fn=fn, prepared=prepared, counters=counters)
        return prepared


def plan_preparation(
    device: torch.device, streams: torch.dtype, shape: Shape, slicing: Slicing, fn_rows: int, batches: int = 0
) -> Preparation:
    band = min(floor_pow2(PREPARED_VALUES // slicing.LENGTH), slicing.height)
    grid = programs(slicing.SLICES * slicing.height // band, device)
    launch = Launch(prepare_kernel, grid, fn_rows=fn_rows, batches=batches, SHAPE=shape, SLICING=slicing, BAND=band)
    parts = 3 if streams == torch.float32 and not slicing.SCALED else 2
    row = slicing.LENGTH + 2 * slicing.SCALED  # a unit takes the room of two values
    dtype = torch.float16 if slicing.SCALED else torch.bfloat16
    return Preparation(launch, slicing.SLICES * parts * slicing.ROWS * row, dtype)
