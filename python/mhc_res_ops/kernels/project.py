"""The first pass of the layer: flat(x) @ fn.T and the sum of squares, on the streams that hc_post gives if it is fused.

A program owns a slice of the columns, keeps that slice of fn on chip and walks through the tokens. So fn is read once,
few tokens still fill the chip, and the tokens are finished in order, ready for the second pass while they are in L2.
Each (tile, slice) leaves partial sums [MIXES + 1, TOKENS], the squares last.
"""

import triton
import triton.language as tl

from .handover import PATIENCE, admit, announce, wait_for_all
from .lanes import tile_rows
from .operands import load_operands
from .primitives import dot, reciprocal, widen
from .products import LOW, dot_parts, half_unit, halves, parts_of, side_by_side, transposed
from .streams import apply_post, load_post, load_sources, store_tile, tile_place, weighted_sum


@triton.jit
def _project(fn: tl.tuple, streams: tl.tuple, squares: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """[mixes, tokens]. `fn` comes from `load_operands`."""
    operands, fn_units = fn
    TOKENS: tl.constexpr = streams[0].shape[0]
    HEIGHT: tl.constexpr = W.height
    HALVED: tl.constexpr = W.SCALED and streams[0].dtype == tl.float32
    if HALVED:
        # The root of the squares bounds every value, unless they are so small that their squares underflow.
        units = half_unit(tl.sqrt(squares + 2.0**-124))
        streams = [stream * reciprocal(units)[:, None] for stream in streams]
    if W.WIDE:
        streams = side_by_side(streams)
    products = tl.zeros((HEIGHT, TOKENS), tl.float32)
    of_low = products
    for i in tl.static_range(len(streams)):
        if HALVED:
            high, low = halves(streams[i])
            products, of_low = dot(operands[i][0], high.T, products), dot(operands[i][0], low.T, of_low)
        else:
            parts = (streams[i],) if W.SCALED else parts_of(streams[i], streams[i].dtype)
            products = dot_parts(operands[i], transposed(parts), products)
    if HALVED:
        products = (products + of_low * LOW) * units[None, :]
    if W.SCALED:
        products *= fn_units
    if W.PAIRED:
        products = tl.sum(products.reshape(W.ROWS // 8, 2, 8, TOKENS), 1).reshape(W.ROWS, TOKENS)
    return products


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "groups"])
def project_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    fn: tl.tensor,
    prepared: tl.tensor,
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
    W: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Works on `tiles` tiles from `first_tile` on, which `groups` programs per slice take in turn."""
    SLICES: tl.constexpr = W.SLICES
    if EARLY:
        if prepared is not None:
            wait_for_all()
        admit()
    row, lane = tl.arange(0, W.ROWS)[:, None], tl.arange(0, TOKENS)
    for work in range(tl.program_id(0), groups * SLICES, tl.num_programs(0)):
        piece = work % SLICES
        operands = load_operands(fn, prepared, piece, x.dtype.element_ty, S, W)
        patience, group = tl.cast(PATIENCE, tl.int32), work // SLICES
        step = 0
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_rows(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * W.COLUMNS, S, TOKENS, W.COLUMNS)
            strides = (token_stride, stream_stride, f_stride)
            streams = load_sources(x, f, strides, place, S, f is not None)
            if f is not None:
                streams = apply_post(streams, load_post(post, comb, (post_stride, comb_stride), rows, S.N, TOKENS))
                if S.ALIGN == 1:  # such values take a register each until they are stored
                    store_tile(out, place, streams, S)
            squares = tl.sum(weighted_sum(streams, [widen(stream) for stream in streams]), 1)
            products = _project(operands, streams, squares, W)
            if f is not None and S.ALIGN > 1:  # stored before the product, they would hold up its fence
                store_tile(out, place, streams, S)
            partial = partials + (tl.cast(tile, tl.int64) * SLICES + piece) * ((S.MIXES + 1) * TOKENS)
            tl.store(partial + S.MIXES * TOKENS + lane, squares)
            tl.store(partial + row * TOKENS + lane[None, :], products, mask=row < S.MIXES)
            if counters is not None:
                patience = announce(counters, (group, groups), step, tile + groups >= tiles, SLICES, BATCH, patience)
                step += 1
