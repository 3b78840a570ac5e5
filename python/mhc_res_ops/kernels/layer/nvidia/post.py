"""hc_post on its own: one pass over the streams, a token at a time."""

import torch
import triton
import triton.language as tl

from ...common.ranges import tile_range
from ...runtime import Launch, cdiv, plan, programs
from ..arguments import Sources
from ..formulas import apply_post
from .inputs import SourceStrides
from .tiles import load_post_weights, load_sources, most_columns, store_tiles, tile_place

# A thread of the two warps moves 16 bytes of each 16-bit stream. Many short programs keep the most loads in flight.
COLUMNS, WARPS = 512, 2


@triton.jit(do_not_specialize=["tokens"])
def post_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    strides: SourceStrides,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out [tokens, N, D] = `apply_post`. A tile is COLUMNS of one token, whose weights are thus scalars."""
    TILES: tl.constexpr = (SHAPE.D + COLUMNS - 1) // COLUMNS
    sources = Sources(x, f, post, comb)
    for tile in range(tl.program_id(0), tokens * TILES, tl.num_programs(0)):
        rows = tile_range(tile // TILES, tokens, 1)
        place = tile_place(rows, tile % TILES * COLUMNS, SHAPE, 1, COLUMNS)
        tiles = load_sources(sources, strides, place, SHAPE)
        store_tiles(out, place, apply_post(tiles, load_post_weights(sources, strides, rows, SHAPE.N, 1)), SHAPE)


@plan
def plan_post(device: torch.device, tokens: int, n: int, width: int, strides: SourceStrides) -> Launch:
    shape = strides.shape(n, width, fn_rows=0)
    columns = min(COLUMNS, most_columns(shape))
    grid = programs(tokens * cdiv(width, columns), device)
    return Launch(post_kernel, grid, warps=WARPS, tokens=tokens, strides=strides, SHAPE=shape, COLUMNS=columns)
