"""hc_post, and the gradients of its streams and of f, on the vector cores."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...common.ranges import Range
from ...runtime import cdiv, cores
from ...target import widen
from ..formulas import apply_post, source_gradients
from .operands import split_fn
from .tiles import (
    load_streams,
    load_table,
    load_tile,
    rows_of,
    scalars_of,
    share_range,
    store_tiles,
    vector_cut,
)

# Bytes of the 192 KiB Unified Buffer for the tiles. The rest is for the weights, and for the compiler.
ROOM = 176 * 1024
# A program takes at most this many tiles at a time, and fetches the weights of their tokens together.
SHARE = tl.constexpr(32)


def post_arguments(device: torch.device, tokens: int, n: int, width: int, itemsize: int) -> dict[str, Any]:
    """Of either kernel. `itemsize` is the larger of x's and f's."""
    # A column has each source and result twice, so that copies run ahead. As float32 it has each source, sum and term.
    tiles = vector_cut(width, ROOM // ((2 * n + 1) * 2 * itemsize + (3 * n + 1) * 4))
    count, programs = tokens * tiles.TILES, cores(device)
    # The share that leaves the busiest core least to do. Fetching its weights takes about a quarter of a tile's time.
    share = min(range(1, SHARE.value + 1), key=lambda share: cdiv(count, share * programs) * (share + 0.25))
    return {"tokens": tokens, "share": share, "pieces": cdiv(count, share), "N": n, "CUT": tiles}


@triton.jit
def load_post(post: tl.tensor, comb: tl.tensor, rows: Range, N: tl.constexpr, MOST: tl.constexpr) -> tl.tuple:
    """The tables of at most MOST tokens, for `post_weights`."""
    tables = (load_table(post, rows, N, MOST),)
    return tables if comb is None else tables + (load_table(comb, rows, N * N, MOST),)


@triton.jit
def post_weights(tables: tl.tuple, row: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """One token's weights, in the order of `apply_post`."""
    comb = scalars_of(tables[1], row * (N * N), N * N) if len(tables) > 1 else ()
    return comb + scalars_of(tables[0], row * N, N)


@triton.jit
def post_backward(grads: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The gradients of the streams, then of f, from the `grads` of x' and the `weights` of `apply_post`."""
    found = source_gradients(grads, weights)
    return found if len(found) > 1 else grads + found


@triton.jit
def _take(piece: tl.tensor, tokens: tl.tensor, share: tl.tensor, CUT: tl.constexpr) -> tl.tuple:
    """A piece's first token and how many it touches, then the start and the end of its tiles, counted from there."""
    first, count = share_range(piece, tl.cast(tokens, tl.int64) * CUT.TILES, share)
    start = (first % CUT.TILES).to(tl.int32)
    return first // CUT.TILES, tl.cdiv(start + count, CUT.TILES), start, start + count


@triton.jit(do_not_specialize=["tokens", "share", "pieces", "fn_rows"])
def post_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    fn: tl.tensor,
    fn_parts: tl.tensor,
    units: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    pieces: tl.tensor,
    fn_rows: tl.tensor,
    N: tl.constexpr,
    CUT: tl.constexpr,
    PARTS: tl.constexpr,
    FN_CUT: tl.constexpr,
) -> None:
    """out[j] = sum_i comb[i, j] * x[i] + post[j] * f, for x and out [tokens, N, D] and f [tokens, D].

    The tiles of all tokens form `pieces` runs of `share`, so that a few long tokens still reach many cores.
    Where hc_pre follows, fn_rows, PARTS and FN_CUT are for `split_fn`, which runs here to save decoding a launch.
    """
    if PARTS is not None:  # first, or the compiler would find no room for the copies below to run ahead
        # If a quarter of the programs or more get no tile, they do it alone.
        split_fn(fn, fn_parts, units, fn_rows, pieces if pieces <= tl.num_programs(0) * 3 // 4 else 0, PARTS, FN_CUT)
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        first, count, start, end = _take(piece, tokens, share, CUT)
        tables = load_post(post, comb, Range(first, count), N, SHARE)
        for work in range(start, end):
            row, tile = work // CUT.TILES, work % CUT.TILES
            # Widened at once, the sources take fewer waits. `store_tiles` rounds the results.
            of_x, of_f = widen(load_streams(x, first + row, tile, N, CUT)), widen(load_tile(f, first + row, tile, CUT))
            sources = rows_of(of_x) + (of_f,)
            store_tiles(out, first + row, tile, apply_post(sources, post_weights(tables, row, N)), CUT)


@triton.jit(do_not_specialize=["tokens", "share", "pieces"])
def post_backward_kernel(
    grad_out: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    pieces: tl.tensor,
    N: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """grad_x[i] = sum_j comb[i, j] * grad_out[j] and grad_f = sum_j post[j] * grad_out[j], tiled as `post_kernel`.

    Without comb, the gradient of x is grad_out itself, and grad_x is None.
    """
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        first, count, start, end = _take(piece, tokens, share, CUT)
        tables = load_post(post, comb, Range(first, count), N, SHARE)
        for work in range(start, end):
            row, tile = work // CUT.TILES, work % CUT.TILES
            given = rows_of(widen(load_streams(grad_out, first + row, tile, N, CUT)))
            grads = post_backward(given, post_weights(tables, row, N))
            if grad_x is not None:
                store_tiles(grad_x, first + row, tile, grads[:N], CUT)
            store_tiles(grad_f, first + row, tile, grads[N:], CUT)
