"""flat(x) @ fn.T and each token's sum of squares, on the cube."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...ascend.blocks import lines
from ...common.ranges import Range, tile_range
from ...runtime import cdiv
from ...target import dot
from .operands import Parts, joined
from .tiles import BLOCK, Cut, load_operand, step_size, zeros

# Tokens of a tile. Each tile reads fn again, from L2, but its squares cost the cube a product of tokens x tokens.
TOKENS = 64
# For decoding they are the fewest that the cube takes, so that more cores have a tile.
DECODE_TOKENS = 16
# A token's values are summed in at most this many slices, so that few tokens still occupy several cores. The slices do
# not depend on the number of tokens, and so neither do a token's bits.
MOST_SLICES = 8
# Each slice writes sums that the collapse must read. With this many values they are a tenth of its own bytes.
SHORTEST_SLICE = 2048


@dataclass(frozen=True)
class Slicing:
    """A token's values as SLICES slices, each of STEPS tiles."""

    TOKENS: int  # of a tile
    SLICES: int
    STEPS: int

    @property
    def squares_stride(self) -> int:
        """The squares are the diagonal of x @ x.T. With this distance between tokens, each comes first in its row."""
        return self.TOKENS + 1


def slicing_of(length: int, dtype: torch.dtype, parts: Parts, decode: bool) -> tuple[Slicing, Cut]:
    """The slices, and the tiles of a token's `length` values. Those are padded to fill the last slice."""
    size = step_size(TOKENS + parts.lines, dtype.itemsize)
    steps = cdiv(max(cdiv(length, MOST_SLICES), min(length, SHORTEST_SLICE)), size)
    slices = cdiv(length, size * steps)
    tiles = Cut(length, size, slices * steps, size * slices * steps > length)
    return Slicing(DECODE_TOKENS if decode else TOKENS, slices, steps), tiles


@triton.jit(do_not_specialize=["tokens", "slice_rows"])
def project_kernel(
    x: tl.tensor,
    fn_parts: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    tokens: tl.tensor,
    slice_rows: tl.tensor,
    PARTS: tl.constexpr,
    SLICING: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """For each slice of the columns: products = x @ fn_parts.T, and squares = x @ x.T within each tile of tokens.

    x is [tokens, N * D], products is [slices, slice_rows, lines] and squares is [slices, slice_rows, squares_stride].
    A NaN reaches other tokens only off the diagonal, which nothing reads. The last tokens come first: L2 still holds
    them from the kernel that wrote x, and will hold the first ones for the collapse.
    """
    TOKENS: tl.constexpr = SLICING.TOKENS
    token, tiles = tl.arange(0, TOKENS)[:, None], tl.cdiv(tokens, TOKENS)
    for work in range(tl.program_id(0), tiles * SLICING.SLICES, tl.num_programs(0)):
        rows, piece = tile_range(tiles - 1 - work // SLICING.SLICES, tokens, TOKENS), work % SLICING.SLICES
        with_fn, with_x = zeros(TOKENS, PARTS.lines), zeros(TOKENS, TOKENS)
        for step in range(SLICING.STEPS):
            tile = load_operand(x, rows, piece * SLICING.STEPS + step, TOKENS, CUT)
            weights = load_operand(fn_parts, Range(0, None), piece * SLICING.STEPS + step, PARTS.lines, CUT)
            with_fn, with_x = dot(tile, weights.T, with_fn), dot(tile, tile.T, with_x)
        first = tl.cast(piece, tl.int64) * slice_rows + rows.first
        tl.store(products + (first + token) * PARTS.lines + tl.arange(0, PARTS.lines)[None, :], with_fn)
        tl.store(squares + first * SLICING.squares_stride + token * TOKENS + tl.arange(0, TOKENS)[None, :], with_x)


@triton.jit
def load_projection(
    products: tl.tensor,
    squares: tl.tensor,
    units: tl.tensor,
    first: tl.tensor,
    slice_rows: tl.tensor,
    PARTS: tl.constexpr,
    SLICING: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Blocks for GROUP tokens from `first` on: flat(x) @ fn.T [MIXES, 1, GROUP] and squares [1, 1, GROUP].

    A slice has GROUP rows to spare, so the loads need no mask. Lanes past the last token hold anything.
    """
    with_fn, with_x = zeros(GROUP, PARTS.lines), zeros(GROUP, BLOCK)
    AT_ONCE: tl.constexpr = SLICING.SLICES if GROUP <= BLOCK else 1  # a few tokens would wait for each copy in turn
    for start in range(0, SLICING.SLICES, AT_ONCE):
        of_fn, of_x = (), ()
        for piece in tl.static_range(AT_ONCE):
            row = tl.cast(start + piece, tl.int64) * slice_rows + first + tl.arange(0, GROUP)[:, None]
            of_fn += (tl.load(products + row * PARTS.lines + tl.arange(0, PARTS.lines)[None, :]),)
            of_x += (tl.load(squares + row * SLICING.squares_stride + tl.arange(0, BLOCK)[None, :]),)
        for piece in tl.static_range(AT_ONCE):
            with_fn, with_x = with_fn + of_fn[piece], with_x + of_x[piece]
    on_lanes, parts = with_fn.T.reshape(PARTS.lines, 1, GROUP), ()
    for k in tl.static_range(PARTS.COUNT + 0):
        parts += (lines(on_lanes, k * PARTS.LINES, PARTS.MIXES, 0),)
    unit = tl.load(units + tl.arange(0, PARTS.MIXES))[:, None, None] if PARTS.SCALED else None
    return joined(parts, unit), lines(with_x.T.reshape(BLOCK, 1, GROUP), 0, 1, 0)
