"""A slice of fn's columns as operands of the matrix units.

A program can split fn into parts itself, which saves a launch when there are few tokens. Otherwise a small kernel
prepares the parts in memory: the matrix units read what was loaded straight from on-chip memory, whereas what was
computed passes through registers, or Ascend's vector cores, for every tile.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from .handover import admit
from .products import LOW, half_unit, halves, parts_of, side_by_side
from .runtime import ASCEND, Launch, cdiv, ceil_pow2, empty, floor_pow2, per_chip, programs, shrink
from .streams import Shape, load_streams

# Values of fn that one program prepares. The first pass waits for all of them, so NVIDIA spreads them over the chip.
PREPARED_VALUES = per_chip(nvidia=2048, ascend=2**20, interpreter=8192)


@dataclass(frozen=True)
class Slicing:
    COLUMNS: int  # of each stream
    SLICES: int
    ROWS: int  # mixes, with padding
    LENGTH: int  # of a row of the slice, over all streams and with padding
    WIDE: bool  # the streams lie side by side in one operand
    PAIRED: bool  # two parts share an operand, to fill the 64 rows of NVIDIA's matrix units
    SCALED: bool  # those two are float16, in a unit for each row

    @property
    def height(self) -> int:
        """Of an operand."""
        return self.ROWS * (2 if self.PAIRED else 1)


def slicing_of(
    device: torch.device, shape: Shape, dtype: torch.dtype, most_columns: int, room: int, wide: bool, paired: bool
) -> Slicing:
    """Slices with at most `room` values of fn, padding included. Beside float32 streams, both limits are halved."""
    rows = max(ceil_pow2(shape.MIXES), per_chip(nvidia=32, ascend=16))
    columns = min(floor_pow2(room // (shape.N * rows)), most_columns) * 2 // dtype.itemsize // shrink(device)
    columns = max(min(columns, shape.tiled_width), 16)
    wide, paired = wide and not ASCEND, paired and not ASCEND
    length = (ceil_pow2(shape.N) if wide else shape.N) * columns
    return Slicing(columns, cdiv(shape.D, columns), rows, length, wide, paired, paired and dtype != torch.bfloat16)


@triton.jit
def _split(
    fn: tl.tensor,
    piece: tl.tensor,
    row: tl.tensor,
    STREAMS: tl.constexpr,
    S: tl.constexpr,
    W: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """For each of COUNT streams from `fn` on, or for all side by side, a tuple of parts [rows, columns].

    `row` [rows, 1] says which of an operand's rows. The second result is each one's unit.
    """
    column = piece * W.COLUMNS + tl.arange(0, W.COLUMNS)[None, :]
    # Eight rows of each part in turn: a thread of the product then holds both parts of its mixes.
    mix = row // 16 * 8 + row % 8 if W.PAIRED else row
    mask = (mix < S.MIXES) & (column < S.D // S.ALIGN * S.ALIGN)
    tiles = [tile.to(tl.float32) for tile in load_streams(fn + mix * (S.N * S.D) + column, S.D, mask, COUNT)]
    if W.WIDE:
        tiles = side_by_side(tiles)
    units = tl.full((row.numel, 1), 1.0, tl.float32)
    if W.SCALED:
        size = tl.abs(tiles[0])
        for i in tl.static_range(1, len(tiles)):
            size = tl.maximum(size, tl.abs(tiles[i]))
        units = half_unit(tl.max(size, 1, keep_dims=True))
    operands = ()
    for i in tl.static_range(len(tiles)):
        parts = halves(tiles[i] * (1.0 / units)) if W.SCALED else parts_of(tiles[i], STREAMS)
        if W.PAIRED:
            parts = (tl.where(row % 16 < 8, parts[0], parts[1]),)
        operands += (parts,)
    return operands, tl.where(row % 16 < 8, units, units * LOW)


@triton.jit
def _units_place(prepared: tl.tensor, piece: tl.tensor, row: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The rows' units lie behind all operands."""
    units = (prepared + W.SLICES * W.height * W.LENGTH).to(tl.pointer_type(tl.float32))
    return units + piece * W.height + row


@triton.jit
def _place(
    prepared: tl.tensor,
    piece: tl.tensor,
    row: tl.tensor,
    operands: tl.tuple,
    i: tl.constexpr,
    k: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """Where part k of operand i lies, if the buffer is a run of pieces like `operands`."""
    COLUMNS: tl.constexpr = operands[0][0].shape[1]
    first = ((piece * len(operands) + i) * len(operands[0]) + k) * W.height
    return prepared + (first + row) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_operands(
    fn: tl.tensor, prepared: tl.tensor, piece: tl.tensor, STREAMS: tl.constexpr, S: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The operands of a slice and their units, from `prepared` unless that is None."""
    row = tl.arange(0, W.height)[:, None]
    operands, units = _split(fn, piece, row, STREAMS, S, W, S.N)
    if prepared is not None:  # only their shapes are used
        loaded = ()
        for i in tl.static_range(len(operands)):
            parts = ()
            for k in tl.static_range(len(operands[0])):
                parts += (tl.load(_place(prepared, piece, row, operands, i, k, W)),)
            loaded += (parts,)
        operands = loaded
        if W.SCALED:
            units = tl.load(_units_place(prepared, piece, row, W))
    return operands, units


@triton.jit(do_not_specialize=["count"])
def prepare_kernel(
    x: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    W: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Write the operands beside streams of x's dtype, BAND rows at a time, and clear `count` counters."""
    if counters is not None:
        admit()
    STEPS: tl.constexpr = S.N if ASCEND else 1  # the Unified Buffer takes one stream at a time
    BANDS: tl.constexpr = W.height // BAND
    for work in range(tl.program_id(0), W.SLICES * STEPS * BANDS, tl.num_programs(0)):
        step, row = work // BANDS, work % BANDS * BAND + tl.arange(0, BAND)[:, None]
        operands, units = _split(fn + step % STEPS * S.D, step // STEPS, row, x.dtype.element_ty, S, W, S.N // STEPS)
        if W.SCALED:
            tl.store(_units_place(prepared, step, row, W), units)
        for i in tl.static_range(len(operands)):
            for k in tl.static_range(len(operands[0])):
                tl.store(_place(prepared, step, row, operands, i, k, W), operands[i][k])
    if counters is not None:
        for first in range(tl.program_id(0) * 512, count, tl.num_programs(0) * 512):
            tl.store(counters + first + tl.arange(0, 512), 0, mask=first + tl.arange(0, 512) < count)


@dataclass(frozen=True)
class Preparation:
    launch: Launch
    size: int
    dtype: torch.dtype

    def __call__(self, x: torch.Tensor, fn: torch.Tensor, counters: torch.Tensor | None = None) -> torch.Tensor:
        prepared = empty(x, self.size, dtype=self.dtype)
        self.launch(x, fn, prepared, counters)
        return prepared


def plan_preparation(
    device: torch.device, streams: torch.dtype, shape: Shape, slicing: Slicing, counters: int = 0
) -> Preparation:
    band = min(floor_pow2(PREPARED_VALUES // slicing.LENGTH), slicing.height)
    grid = programs(slicing.SLICES * slicing.height // band, device)
    launch = Launch(prepare_kernel, grid, counters, S=shape, W=slicing, BAND=band)
    whole = ASCEND and streams != torch.bfloat16  # see parts_of
    parts = 1 if whole else 3 if streams == torch.float32 and not slicing.SCALED else 2
    row = slicing.LENGTH + 2 * slicing.SCALED  # a unit takes the room of two values
    dtype = torch.float32 if whole else torch.float16 if slicing.SCALED else torch.bfloat16
    return Preparation(launch, slicing.SLICES * parts * slicing.ROWS * row, dtype)
