"""From the projection to each token's weights, and y = sum_i pre[i] * x[i], on the vector cores."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ...ascend.blocks import lines, split_mixes
from ...common.blocks import load_block
from ...common.floats import load_scalar
from ...common.functions import rms_factor
from ...common.mixing_weights import comb_matrix, head_logits, load_parameters, logits_of, pre_gate
from ...common.ranges import Range
from ...common.streams import weighted_sum
from ...runtime import cdiv
from ...target import fresh, store_block, widen
from ..gating import Gating, Results, inverse_rms_of, post_of
from .project import load_projection
from .tiles import BLOCK, Cut, cut, load_streams, load_tile, rows_of, share_range, store_tiles, vector_cut, zeros

# With a norm, a token of up to this many columns is one tile. More would overflow the Unified Buffer.
WHOLE_TOKEN = 5120
# The same for four 16-bit streams that need no mask, as models have them. The compiler just finds room for those.
WHOLE_USUAL_TOKEN = 7168
# Bytes of a tile of all streams that can be loaded and widened at once.
STREAMS_ROOM = tl.constexpr(20 * 1024)


def collapse_cut(n: int, width: int, itemsize: int, norm: bool) -> Cut:
    """With a norm, a whole token if that fits, as BLOCK rows of whole blocks for `_norm_factor`."""
    whole = cut(width, cdiv(width, BLOCK.value**2) * BLOCK.value**2)
    if norm and width <= (WHOLE_USUAL_TOKEN if (n, itemsize) == (4, 2) and not whole.RAGGED else WHOLE_TOKEN):
        return whole
    return vector_cut(width, STREAMS_ROOM.value // (max(n, 2) * itemsize))


@triton.jit
def _write_gates(
    mixes: tl.tensor,
    inverse_rms: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    given_pre: tl.tensor,
    results: Results,
    rows: Range,
    gating: Gating,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Write the `results` of `rows` but for comb. Returns the pre [N, GROUP] to collapse with."""
    N: tl.constexpr = SHAPE.N
    GROUP: tl.constexpr = inverse_rms.numel
    MIXES: tl.constexpr = SHAPE.MIXES if SHAPE.is_head or results.comb is not None else 2 * N  # that fn has
    PRE: tl.constexpr = SHAPE.stats.pre
    LENGTH: tl.constexpr = SHAPE.stats.length
    if SHAPE.is_head:
        pre = pre_gate(head_logits(mixes, load_scalar(scale), base, N), gating.eps)
    else:
        logits = logits_of(split_mixes(mixes, N), load_parameters(scale, base, N, GROUP, MATRIX=False))
        pre = pre_gate(logits.pre, gating.eps)
        store_block(results.post, N, rows, post_of(logits.post, gating), 1, N)
        if results.comb is None:
            mixes = lines(mixes, 0, 2, 0)
    if given_pre is not None:
        store_block(results.next_pre, N, rows, pre, 1, N)
        pre = load_block(given_pre, N, rows, 1, N, GROUP)
    # A StatsRow: inverse_rms wherever the mixes and pre are not.
    row = inverse_rms.reshape(1, GROUP).broadcast_to(LENGTH, GROUP)
    row = extension.insert_slice(row, mixes.reshape(MIXES, GROUP), [0, 0], [MIXES, GROUP], [1, 1])
    row = extension.insert_slice(row, pre.reshape(N, GROUP), [PRE, 0], [N, GROUP], [1, 1])
    store_block(results.stats, LENGTH, rows, row.reshape(1, LENGTH, GROUP), 1, LENGTH)
    return pre.reshape(N, GROUP)


@triton.jit
def _write_comb(
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    comb: tl.tensor,
    rows: Range,
    iters: tl.tensor,
    eps: tl.tensor,
    DEEPSEEK: tl.constexpr,
) -> None:
    N: tl.constexpr = mixes.shape[1]
    logits = logits_of(split_mixes(mixes, N), load_parameters(scale, base, N, mixes.shape[2]))
    store_block(comb, N * N, rows, comb_matrix(logits.comb, iters, eps, N, DEEPSEEK), N, N)


@triton.jit
def _collapsed(
    x: tl.tensor,
    token: tl.tensor,
    tile: tl.tensor,
    pre: tl.tensor,
    lane: tl.tensor,
    CUT: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    """A tile of y before the norm. Streams that take more than ROOM bytes come one by one, so tiles stay long."""
    N: tl.constexpr = pre.shape[0]
    BYTES: tl.constexpr = N * CUT.SIZE * x.dtype.element_ty.primitive_bitwidth // 8
    if BYTES <= ROOM:
        weights = ()
        for i in tl.static_range(N):
            weights += (extension.get_element(pre, (i, lane)),)
        streams = load_streams(x, token, tile, N, CUT)
        total = weighted_sum(rows_of(widen(streams) if BYTES <= STREAMS_ROOM else streams), weights)
    else:
        total = widen(load_tile(x, token * N, tile, CUT)) * extension.get_element(pre, (0, lane))
        for i in range(1, N):
            total += widen(load_tile(x, token * N + i, tile, CUT)) * extension.get_element(pre, (i, lane))
    return total


@triton.jit
def _norm_factor(squares: tl.tensor, norm_eps: tl.tensor, CUT: tl.constexpr) -> tl.tensor:
    """The norm's factor from a tile of a token's squares, repeated as a column [BLOCK, 1].

    For a scalar, the scalar unit would wait until the vector unit has caught up, and so put off the next token's loads.
    """
    shares = tl.sum(squares.reshape(BLOCK, CUT.SIZE // BLOCK), 1)
    return rms_factor(tl.sum(shares[None, :].broadcast_to(BLOCK, BLOCK), 1, keep_dims=True), CUT.LENGTH, norm_eps)


@triton.jit
def _scaled(weighted: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return (weighted.reshape(BLOCK, weighted.numel // BLOCK) * factor).reshape(weighted.numel)


@triton.jit
def collapse_tokens(
    x: tl.tensor,
    norm_weight: tl.tensor,
    y: tl.tensor,
    pre: tl.tensor,
    rows: Range,
    norm_eps: tl.tensor,
    CUT: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """Write y for `rows`. With a norm, a token of several tiles is collapsed twice: first for its squares."""
    first, count = rows
    if norm_weight is None:
        for work in range(count * CUT.TILES):
            lane, tile = work // CUT.TILES, work % CUT.TILES
            total = _collapsed(x, first + lane, tile, pre, lane, CUT, ROOM)
            store_tiles(y, first + lane, tile, (fresh(total) if y.dtype.element_ty == tl.float32 else total,), CUT)
    elif CUT.TILES == 1:
        weight = widen(load_tile(norm_weight, 0, 0, CUT))
        for lane in range(count):
            total = _collapsed(x, first + lane, 0, pre, lane, CUT, ROOM)
            store_tiles(y, first + lane, 0, (_scaled(total * weight, _norm_factor(total * total, norm_eps, CUT)),), CUT)
    else:
        for lane in range(count):
            squares = zeros(CUT.SIZE)
            for tile in range(CUT.TILES):
                total = _collapsed(x, first + lane, tile, pre, lane, CUT, ROOM)
                squares += total * total
            factor = _norm_factor(squares, norm_eps, CUT)
            for tile in range(CUT.TILES):
                total, weight = (
                    _collapsed(x, first + lane, tile, pre, lane, CUT, ROOM),
                    load_tile(norm_weight, 0, tile, CUT),
                )
                store_tiles(y, first + lane, tile, (_scaled(total * widen(weight), factor),), CUT)


@triton.jit(do_not_specialize=["tokens", "share", "slice_rows", "iters"])
def collapse_kernel(
    x: tl.tensor,
    given_pre: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    units: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    y: tl.tensor,
    next_pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    slice_rows: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    inner_eps: tl.tensor,
    outer_eps: tl.tensor,
    post_scale: tl.tensor,
    post_eps: tl.tensor,
    norm_eps: tl.tensor,
    SHAPE: tl.constexpr,
    PARTS: tl.constexpr,
    SLICING: tl.constexpr,
    CUT: tl.constexpr,
    GROUP: tl.constexpr,
    APART: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> None:
    """The rest of hc_pre or hc_head after `project_kernel`: stats, post, comb, and y [tokens, D] from x [tokens, N, D].

    A program takes `share` tokens at a time, at most GROUP. It finds their weights with one token on each lane, then
    collapses them one by one. So `pre` never leaves the chip, and decoding needs no further launch. In the shifted
    layer it goes to next_pre [tokens, N], and given_pre takes its place. There y is None if it has been found already.

    Sinkhorn takes as long for one token as for GROUP. So with few tokens it runs APART, on programs of its own.
    """
    gating = Gating(eps, inner_eps, outer_eps, post_scale, post_eps)
    results = Results(stats, next_pre, post, comb)
    helpers = tl.cdiv(tokens, GROUP) if APART else 0
    for work in range(tl.program_id(0), helpers + tl.cdiv(tokens, share), tl.num_programs(0)):
        helps = APART and work < helpers
        rows = share_range(work if helps else work - helpers, tokens, GROUP if helps else share)
        with_fn, with_x = load_projection(products, squares, units, rows.first, slice_rows, PARTS, SLICING, GROUP)
        inverse_rms = inverse_rms_of(with_x, SHAPE, gating)
        mixes = (with_fn * inverse_rms).reshape(SHAPE.MIXES // SHAPE.N, SHAPE.N, GROUP)
        if comb is not None and (not APART or helps):
            _write_comb(mixes, scale, base, comb, rows, iters, eps, DEEPSEEK)
        if not helps:
            pre = _write_gates(mixes, inverse_rms, scale, base, given_pre, results, rows, gating, SHAPE)
            if y is not None:
                collapse_tokens(x, norm_weight, y, pre, rows, norm_eps, CUT, STREAMS_ROOM)
