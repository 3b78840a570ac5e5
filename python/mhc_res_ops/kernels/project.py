"""The first pass of the layer: flat(x) @ fn.T and the sum of squares, on the streams that hc_post gives if it is fused.

A program owns a slice of the columns, keeps that slice of fn on chip and walks through the tokens. So fn is read once,
few tokens still fill the chip, and the tokens are finished in order, ready for the second pass while they are in L2.
Each (tile, slice) leaves partial sums [MIXES + 1, TOKENS], the squares last.
"""

import triton
import triton.language as tl

from .handover import admit, announce
from .lanes import tile_rows
from .platform import ASCEND
from .products import dot_parts, parts_of, transposed
from .streams import apply_post, load_post, load_sources, store_tile, tile_place


@triton.jit
def load_fn(fn: tl.tensor, row: tl.tensor, stream: tl.constexpr, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    at = fn + row * (S.N * S.D) + stream * S.D + column
    return tl.load(at, mask=(row < S.MIXES) & (column < S.D // S.ALIGN * S.ALIGN), other=0.0).to(tl.float32)


@triton.jit
def _load_operand(
    fn: tl.tensor, stream: tl.constexpr, column: tl.tensor, STREAMS: tl.constexpr, S: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """One stream's slice of fn in parts. NVIDIA's matrix units take 64 rows, so two parts share an operand there."""
    if ASCEND:
        operand = parts_of(load_fn(fn, tl.arange(0, ROWS)[:, None], stream, column, S), STREAMS)
    else:  # eight rows of each in turn: a thread of the product then holds both parts of its mixes
        row = tl.arange(0, 2 * ROWS)[:, None]
        parts = parts_of(load_fn(fn, row // 16 * 8 + row % 8, stream, column, S), STREAMS)
        operand = (tl.where(row % 16 < 8, parts[0], parts[1]),)
        if len(parts) > 2:
            operand += (tl.where(row % 16 < 8, parts[2], tl.zeros_like(parts[2])),)
    return operand


@triton.jit
def _project(operands: tl.tuple, streams: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    TOKENS: tl.constexpr = streams[0].shape[0]
    SHARED: tl.constexpr = operands[0][0].shape[0] // ROWS
    products = tl.zeros((SHARED * ROWS, TOKENS), tl.float32)
    for i in tl.static_range(len(streams)):
        products = dot_parts(operands[i], transposed(parts_of(streams[i], streams[i].dtype)), products, SHARED)
    if SHARED > 1:
        products = tl.sum(products.reshape(ROWS // 8, 2, 8, TOKENS), 1).reshape(ROWS, TOKENS)
    return products


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "groups"])
def project_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    fn: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    token_stride: tl.tensor,
    stream_stride: tl.tensor,
    f_stride: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Works on `tiles` tiles from `first_tile` on, which `groups` programs per slice take in turn."""
    SLICES: tl.constexpr = (S.D + COLUMNS - 1) // COLUMNS
    if EARLY:
        admit()
    row, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, TOKENS)
    for work in range(tl.program_id(0), groups * SLICES, tl.num_programs(0)):
        piece = work % SLICES
        operands = ()
        for i in tl.static_range(S.N + 0):
            column = piece * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            operands += (_load_operand(fn, i, column, x.dtype.element_ty, S, ROWS),)
        for tile in tl.range(work // SLICES, tiles, groups, num_stages=STAGES):
            rows = tile_rows(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * COLUMNS, S, TOKENS, COLUMNS)
            strides = (token_stride, stream_stride, f_stride)
            streams = load_sources(x, f, strides, place, S, f is not None)
            if f is not None:
                streams = apply_post(streams, load_post(post, comb, (post_stride, comb_stride), rows, S.N, TOKENS))
                store_tile(out, place, streams, S)
            squares = streams[0].to(tl.float32) * streams[0].to(tl.float32)
            for i in tl.static_range(1, len(streams)):
                squares += streams[i].to(tl.float32) * streams[i].to(tl.float32)
            partial = partials + (tl.cast(tile, tl.int64) * SLICES + piece) * ((S.MIXES + 1) * TOKENS)
            tl.store(partial + S.MIXES * TOKENS + lane, tl.sum(squares, 1))
            tl.store(partial + row * TOKENS + lane[None, :], _project(operands, streams, ROWS), mask=row < S.MIXES)
            if counters is not None:
                announce(counters + tile)
