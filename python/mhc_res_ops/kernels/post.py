"""hc_post on its own: one pass over the streams, a token at a time."""

import torch
import triton
import triton.language as tl

from .lanes import tile_rows
from .runtime import Launch, cdiv, ceil_pow2, per_chip, plan, programs
from .streams import apply_post, load_post, load_sources, shape_of, store_tile, tile_place

# (values of all streams in a tile, most columns, warps)
TILE = per_chip(nvidia=(8192, 512, 2), ascend=(8192, 2048, 4))


@triton.jit(do_not_specialize=["tokens"])
def post_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    f_stride: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    S: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (S.D + COLUMNS - 1) // COLUMNS
    for tile in range(tl.program_id(0), tokens * PIECES, tl.num_programs(0)):
        rows = tile_rows(tile // PIECES, tokens, 1)
        place = tile_place(rows, tile % PIECES * COLUMNS, S, 1, COLUMNS)
        sources = load_sources(x, f, (token_stride, stream_stride, f_stride), place, S)
        store_tile(out, place, apply_post(sources, load_post(post, comb, (post_stride, comb_stride), rows, S.N, 1)), S)


@plan
def plan_post(device: torch.device, tokens: int, n: int, width: int, strides: tuple[int, ...]) -> Launch:
    shape = shape_of(n, width, 0, strides[:3])
    columns = min(TILE[0] // ceil_pow2(n), TILE[1], shape.tiled_width)
    grid = programs(tokens * cdiv(width, columns), device)
    return Launch(post_kernel, grid, tokens, *strides, warps=TILE[2], S=shape, COLUMNS=columns)
