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
from .platform import ASCEND, Launch, cdiv, ceil_pow2, floor_pow2, per_chip, programs, shrink
from .products import parts_of, side_by_side
from .streams import Shape, load_streams


@dataclass(frozen=True)
class Slicing:
    COLUMNS: int  # of each stream
    SLICES: int
    ROWS: int  # mixes, with padding
    WIDE: bool  # the streams lie side by side in one operand
    PAIRED: bool  # two parts share an operand, to fill the 64 rows of NVIDIA's matrix units


def slicing_of(
    device: torch.device, shape: Shape, itemsize: int, most_columns: int, room: int, wide: bool, paired: bool
) -> Slicing:
    """Slices with at most `room` values of fn, padding included. Beside float32 streams, both limits are halved."""
    rows = max(ceil_pow2(shape.MIXES), per_chip(nvidia=32, ascend=16))
    columns = min(floor_pow2(room // (shape.N * rows)), most_columns) * 2 // itemsize // shrink(device)
    columns = max(min(columns, ceil_pow2(shape.D)), 16)
    return Slicing(columns, cdiv(shape.D, columns), rows, wide, paired and not ASCEND)


@triton.jit
def _split(
    fn: tl.tensor, piece: tl.tensor, STREAMS: tl.constexpr, S: tl.constexpr, W: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """For each of COUNT streams from `fn` on, or for all side by side, a tuple of parts [rows, columns]."""
    column = piece * W.COLUMNS + tl.arange(0, W.COLUMNS)[None, :]
    row = tl.arange(0, W.ROWS * (2 if W.PAIRED else 1))[:, None]
    # Eight rows of each part in turn: a thread of the product then holds both parts of its mixes.
    mix = row // 16 * 8 + row % 8 if W.PAIRED else row
    mask = (mix < S.MIXES) & (column < S.D // S.ALIGN * S.ALIGN)
    tiles = [tile.to(tl.float32) for tile in load_streams(fn + mix * (S.N * S.D) + column, S.D, mask, COUNT)]
    if W.WIDE:
        tiles = side_by_side(tiles)
    operands = ()
    for i in tl.static_range(len(tiles)):
        parts = parts_of(tiles[i], STREAMS)
        if W.PAIRED:
            pairs = (tl.where(row % 16 < 8, parts[0], parts[1]),)
            if len(parts) > 2:
                pairs += (tl.where(row % 16 < 8, parts[2], tl.zeros_like(parts[2])),)
            parts = pairs
        operands += (parts,)
    return operands


@triton.jit
def _place(prepared: tl.tensor, piece: tl.tensor, operands: tl.tuple, i: tl.constexpr, k: tl.constexpr) -> tl.tensor:
    """Where part k of operand i lies, if the buffer is a run of pieces like `operands`."""
    ROWS: tl.constexpr = operands[0][0].shape[0]
    COLUMNS: tl.constexpr = operands[0][0].shape[1]
    first = ((piece * len(operands) + i) * len(operands[0]) + k) * ROWS
    return prepared + (first + tl.arange(0, ROWS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_operands(
    fn: tl.tensor, prepared: tl.tensor, piece: tl.tensor, STREAMS: tl.constexpr, S: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The operands of a slice, from `prepared` unless that is None."""
    operands = _split(fn, piece, STREAMS, S, W, S.N)
    if prepared is not None:  # only their shapes are used
        loaded = ()
        for i in tl.static_range(len(operands)):
            parts = ()
            for k in tl.static_range(len(operands[0])):
                parts += (tl.load(_place(prepared, piece, operands, i, k)),)
            loaded += (parts,)
        operands = loaded
    return operands


@triton.jit(do_not_specialize=["count"])
def prepare_kernel(
    x: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Write the operands beside streams of x's dtype, and clear `count` counters."""
    if counters is not None:
        admit()
    STEPS: tl.constexpr = S.N if ASCEND else 1  # the Unified Buffer takes one stream at a time
    for work in range(tl.program_id(0), W.SLICES * STEPS, tl.num_programs(0)):
        operands = _split(fn + work % STEPS * S.D, work // STEPS, x.dtype.element_ty, S, W, S.N // STEPS)
        for i in tl.static_range(len(operands)):
            for k in tl.static_range(len(operands[0])):
                tl.store(_place(prepared, work, operands, i, k), operands[i][k])
    if counters is not None:
        for first in range(tl.program_id(0) * 512, count, tl.num_programs(0) * 512):
            tl.store(counters + first + tl.arange(0, 512), 0, mask=first + tl.arange(0, 512) < count)


@dataclass(frozen=True)
class Preparation:
    launch: Launch
    size: int
    dtype: torch.dtype

    def __call__(self, x: torch.Tensor, fn: torch.Tensor, counters: torch.Tensor | None = None) -> torch.Tensor:
        prepared = x.new_empty(self.size, dtype=self.dtype)
        self.launch(x, fn, prepared, counters)
        return prepared


def plan_preparation(
    device: torch.device, streams: torch.dtype, shape: Shape, slicing: Slicing, counters: int = 0
) -> Preparation:
    launch = Launch(prepare_kernel, programs(slicing.SLICES, device), counters, warps=16, S=shape, W=slicing)
    whole = ASCEND and streams != torch.bfloat16  # see parts_of
    parts = 1 if whole else 2 if streams != torch.float32 else 4 if slicing.PAIRED else 3
    size = parts * slicing.SLICES * shape.N * slicing.ROWS * slicing.COLUMNS
    return Preparation(launch, size, torch.float32 if whole else torch.bfloat16)
