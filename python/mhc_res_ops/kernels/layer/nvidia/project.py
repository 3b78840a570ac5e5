"""The forward's first pass: the projection flat(x) @ fn.T and the sum of squares, after hc_post if the call has it."""

import triton
import triton.language as tl

from ...common.products import LOW, dot_parts, half_unit, halves, parts_of, transposed
from ...common.ranges import tile_range
from ...common.streams import weighted_sum
from ...nvidia.handover import PATIENCE, admit, announce, wait_for_all
from ...target import dot, reciprocal, widen
from ..arguments import Sources
from ..formulas import apply_post
from .inputs import SourceStrides
from .operands import FnSlice, load_fn_slice, side_by_side
from .tiles import load_post_weights, load_sources, store_tiles, tile_place

_LEAST_SQUARES = tl.constexpr(2.0**-124)  # a value whose square underflows is below the root of this


@triton.jit
def _project(fn: FnSlice, streams: tl.tuple, squares: tl.tensor, SLICING: tl.constexpr) -> tl.tensor:
    """The slice's share of the projection, as [mixes, tokens]. `squares` is its share of each token's squares."""
    TOKENS: tl.constexpr = streams[0].shape[0]
    HEIGHT: tl.constexpr = SLICING.height
    HALVED: tl.constexpr = SLICING.SCALED and streams[0].dtype == tl.float32
    if HALVED:
        units = half_unit(tl.sqrt(squares + _LEAST_SQUARES))  # no value is larger than this root
        streams = [stream * reciprocal(units)[:, None] for stream in streams]
    if SLICING.SIDE_BY_SIDE:
        streams = (side_by_side(streams),)
    products = tl.zeros((HEIGHT, TOKENS), tl.float32)
    of_low = products
    for i in tl.static_range(len(streams)):
        if HALVED:
            high, low = halves(streams[i])
            products, of_low = dot(fn.operands[i][0], high.T, products), dot(fn.operands[i][0], low.T, of_low)
        else:
            parts = (streams[i],) if SLICING.SCALED else parts_of(streams[i], streams[i].dtype)
            products = dot_parts(fn.operands[i], transposed(parts), products)
    if HALVED:
        products = (products + of_low * LOW) * units[None, :]
    if SLICING.SCALED:
        products *= fn.units
    # The two parts of fn lie eight rows apart.
    return tl.sum(products.reshape(SLICING.ROWS // 8, 2, 8, TOKENS), 1).reshape(SLICING.ROWS, TOKENS)


@triton.jit(do_not_specialize=["tokens", "first_tile", "tiles", "groups", "fn_rows"])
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
    fn_rows: tl.tensor,
    strides: SourceStrides,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    WITH_POST: tl.constexpr,
    EARLY: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """partials [tiles, SLICES, MIXES + 1, TOKENS] = each slice's share of the projection, then of the squares.

    WITH_POST, these are of x' = `apply_post`, which goes to out [tokens, N, D]. The launch takes `tiles` tiles from
    `first_tile` on. Its programs finish them in order, so the second pass finds them in L2. With EARLY that pass may
    start at once, and with a BATCH it is told of finished tiles through `counters` (nvidia/handover.py).
    """
    SLICES: tl.constexpr = SLICING.SLICES
    if EARLY:
        if prepared is not None:
            wait_for_all()
        admit()
    sources = Sources(x, f, post, comb)
    row, lane = tl.arange(0, SLICING.ROWS)[:, None], tl.arange(0, TOKENS)
    for work in range(tl.program_id(0), groups * SLICES, tl.num_programs(0)):
        piece = work % SLICES
        fn_slice = load_fn_slice(fn, prepared, piece, x.dtype.element_ty, SHAPE, SLICING, fn_rows)
        patience, group = tl.cast(PATIENCE, tl.int32), work // SLICES
        step = 0
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_range(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * SLICING.COLUMNS, SHAPE, TOKENS, SLICING.COLUMNS)
            streams = load_sources(sources, strides, place, SHAPE, LAST_USE=WITH_POST)
            if WITH_POST:
                streams = apply_post(streams, load_post_weights(sources, strides, rows, SHAPE.N, TOKENS))
                if SHAPE.ALIGN == 1:  # such values take a register each until they are stored
                    store_tiles(out, place, streams, SHAPE)
            squares = tl.sum(weighted_sum(streams, [widen(stream) for stream in streams]), 1)
            products = _project(fn_slice, streams, squares, SLICING)
            if WITH_POST and SHAPE.ALIGN > 1:  # stored before the product, they would hold up its fence
                store_tiles(out, place, streams, SHAPE)
            partial = partials + (tl.cast(tile, tl.int64) * SLICES + piece) * ((SHAPE.MIXES + 1) * TOKENS)
            tl.store(partial + SHAPE.MIXES * TOKENS + lane, squares)
            tl.store(partial + row * TOKENS + lane[None, :], products, mask=row < SHAPE.MIXES)
            if BATCH:
                patience = announce(counters, group, groups, step, tile + groups >= tiles, patience, SLICES, BATCH)
                step += 1
