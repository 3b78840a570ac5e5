"""Works out on the host how tiles cover the streams."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..runtime import cdiv, ceil_pow2, cores

VECTOR = tl.constexpr(8)  # 16-bit values in the widest access, of which a packed tile is a multiple
SECTOR, CACHE_LINE = 16, 64  # in such values
PACKED_STREAMS = range(2, 9)  # whose weights fit the registers
PACKED_WARPS = 4
# From this length on, streams fill most sectors by themselves. Then only tiles that they nearly fill are worth packing.
LONG = 64
LEAST_FILL, LEAST_FILL_IF_LONG = 0.7, 0.85
SPANNED_TILES = 16  # a row of at least so many tiles wastes too little in its last one to be worth spanning


class Packing(NamedTuple):
    values: int  # of 16 bits in one tile, padding included
    stages: int  # tiles that are being loaded
    tiles: int  # of one program, at most; it works out the indices of its gathers once


class Strides(NamedTuple):
    stream: int
    row: int
    column: int


class Walk(NamedTuple):
    tiles: int
    packed_programs: int
    arguments: dict[str, Any]  # for the Launch of either kernel


def _packed_items(n: int, length: int, block: int) -> int:
    """The items of a packed tile of `block` columns, or 0 if such contiguous streams move faster one by one.

    The tile ends on a whole vector, or on a sector or a cache line if that loses under 5% of its items.
    """
    if n not in PACKED_STREAMS or length == 0 or (length >= LONG and length % SECTOR == 0):
        return 0
    steps = [values // math.gcd(values, n * length) for values in (CACHE_LINE, SECTOR, VECTOR.value)]
    counts = [block // length // step * step for step in steps]
    items = next(count for count in counts if count >= 0.95 * counts[-1])
    return items if items * length >= (LEAST_FILL if length < LONG else LEAST_FILL_IF_LONG) * block else 0


def walk(
    device: torch.device,
    shape: torch.Size,
    strides: dict[str, Strides],
    itemsize: int,
    n: int,
    *,
    block: int,
    warps: int,
    packing: Packing | None,
    spans_rows: bool,
) -> Walk:
    """How to cover the tensors of one shape that `strides` names: in tiles of `block` columns, or with `packing`."""
    streams, rows, length = shape
    if length == 1:  # S takes the place of D
        strides = {name: Strides(each.stream, 0, each.row if rows > 1 else 1) for name, each in strides.items()}
        rows, length = 1, rows
    elif rows == 1 or all(each.row == length * each.column for each in strides.values()):
        rows, length = 1, rows * length
    items = unpacked = streams // n
    group = packed_tiles = packed_programs = stages = 0
    if packing and rows == 1 and all((each.stream, each.column) == (length, 1) for each in strides.values()):
        columns = packing.values * 2 // itemsize // ceil_pow2(n)
        if group := _packed_items(n, length, columns):
            block, warps, stages = columns, PACKED_WARPS, packing.stages
            packed_tiles, unpacked = divmod(items, group)
            wave = 2 * cores(device)  # with eight streams, the registers hold two programs
            packed_programs = min(cdiv(packed_tiles, packing.tiles * wave) * wave, packed_tiles)
    span = 0 if not spans_rows or length >= SPANNED_TILES * block else 1 if length % SECTOR else SECTOR
    tiles = cdiv(unpacked * rows * length, block) if span else unpacked * rows * cdiv(length, block)
    arguments = {"warps": warps, "N": n, "BLOCK": block, "SPAN": span, "PACKED_STAGES": stages}
    arguments |= {"packed_tiles": packed_tiles, "group": group, "tiles": tiles}
    arguments |= {"items": items, "rows": rows, "length": length}
    for name, each in strides.items():
        arguments |= {f"{name}_item_stride": n * each.stream, f"{name}_stream_stride": each.stream}
        arguments |= {f"{name}_row_stride": each.row if rows > 1 else 0, f"{name}_column_stride": each.column}
    return Walk(tiles, packed_programs, arguments)
