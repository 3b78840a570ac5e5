"""Float32 matrices as operands of the cube, which multiplies only values of one dtype.

Beside 16-bit streams a matrix becomes two parts of their dtype, by common/products.py. The parts lie side by side, so
that one product serves both: the compiler would send two products with one accumulator through the vector cores.
Float16 parts are in a unit for each mix. `joined` puts the products of the parts together again.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...common.floats import maximum
from ...common.products import LOW, half_unit, halves, parts_of
from ...common.ranges import Range, tile_range
from ...runtime import cdiv
from ...target import largest, widen
from .tiles import load_tile, store_tiles, zeros


@dataclass(frozen=True)
class Parts:
    """How an operand with a line for each mix is split."""

    MIXES: int
    LINES: int  # of a part: the mixes, and padding whose products nothing reads
    COUNT: int
    SCALED: bool  # the parts are float16, and have units

    @property
    def lines(self) -> int:
        """Of all parts."""
        return self.COUNT * self.LINES


def parts_beside(streams: torch.dtype, mixes: int, itemsize: int) -> Parts:
    """The mixes are padded to whole 32-byte blocks of values of `itemsize`, as the vector cores copy them."""
    block = 32 // itemsize
    return Parts(mixes, cdiv(mixes, block) * block, 1 if streams == torch.float32 else 2, streams == torch.float16)


@triton.jit
def _split(x: tl.tensor, unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The parts of float32 values. Only float16 parts have a unit."""
    return parts_of(x, DTYPE) if unit is None else halves(x * (1.0 / unit))


@triton.jit
def joined(parts: tl.tuple, unit: tl.tensor) -> tl.tensor:
    """A product, from those of an operand's parts."""
    if unit is not None:
        whole = (parts[0] + parts[1] * LOW) * unit
    elif len(parts) == 2:
        whole = parts[0] + parts[1]
    else:
        whole = parts[0]
    return whole


@triton.jit
def split_fn(
    fn: tl.tensor,
    fn_parts: tl.tensor,
    units: tl.tensor,
    fn_rows: tl.tensor,
    busy: tl.tensor,
    PARTS: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """fn [fn_rows, N * D] to fn_parts [parts, LINES, N * D] and, for float16, units [LINES].

    The first `busy` programs take no part. The others take a tile at a time, or a row where that has a unit.
    """
    TILES: tl.constexpr = CUT.TILES if PARTS.SCALED else 1  # of a piece of work
    PIECES: tl.constexpr = CUT.TILES // TILES  # of a row
    start = tl.program_id(0) - busy if tl.program_id(0) >= busy else fn_rows * PIECES
    for work in range(start, fn_rows * PIECES, tl.num_programs(0) - busy):
        mix, first, unit = work // PIECES, work % PIECES, None
        if PARTS.SCALED:
            peak = zeros(CUT.SIZE)
            for tile in range(TILES):
                peak = maximum(peak, tl.abs(widen(load_tile(fn, mix, tile, CUT))))
            unit = half_unit(largest(peak, 0))
            tl.store(units + mix + tl.arange(0, 1), unit)
        for tile in range(TILES):
            parts = _split(widen(load_tile(fn, mix, first + tile, CUT)), unit, fn_parts.dtype.element_ty)
            for k in tl.static_range(len(parts)):
                store_tiles(fn_parts, k * PARTS.LINES + mix, first + tile, (parts[k],), CUT)


@triton.jit(do_not_specialize=["fn_rows"])
def split_fn_kernel(
    fn: tl.tensor, fn_parts: tl.tensor, units: tl.tensor, fn_rows: tl.tensor, PARTS: tl.constexpr, CUT: tl.constexpr
) -> None:
    """`split_fn` as a launch of its own."""
    split_fn(fn, fn_parts, units, fn_rows, 0, PARTS, CUT)


@triton.jit
def _load_grad_mixes(
    factors: tl.tensor, rows: Range, SHAPE: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    first, count = rows
    token, mix = tl.arange(0, TOKENS)[:, None], tl.arange(0, PARTS.LINES)[None, :]
    mask = (token < count) & (mix < PARTS.MIXES) if PARTS.MIXES < PARTS.LINES else token < count
    return tl.load(factors + (first + token) * SHAPE.factors.length + mix, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def split_grad_mixes_kernel(
    factors: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    tokens: tl.tensor,
    SHAPE: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The gradient of the mixes, from factors [tokens, SHAPE.factors.length], to parts [tokens, parts, LINES].

    For float16 it also writes units [LINES]. Every program finds them for itself, which costs less than a launch.
    """
    token, mix, unit = tl.arange(0, TOKENS)[:, None], tl.arange(0, PARTS.LINES)[None, :], None
    if PARTS.SCALED:
        peak = zeros(TOKENS, PARTS.LINES)
        for tile in range(tl.cdiv(tokens, TOKENS)):
            peak = maximum(
                peak, tl.abs(_load_grad_mixes(factors, tile_range(tile, tokens, TOKENS), SHAPE, PARTS, TOKENS))
            )
        unit = half_unit(largest(peak, 0))
        if tl.program_id(0) == 0:
            tl.store(units + mix, unit)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TOKENS), tl.num_programs(0)):
        first, count = tile_range(tile, tokens, TOKENS)
        split = _split(
            _load_grad_mixes(factors, Range(first, count), SHAPE, PARTS, TOKENS), unit, parts.dtype.element_ty
        )
        for k in tl.static_range(len(split)):
            tl.store(parts + (first + token) * PARTS.lines + k * PARTS.LINES + mix, split[k], mask=token < count)
