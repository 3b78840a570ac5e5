"""The backward of hc_post: as a step of stream_gradients.py, and as a kernel for hc_post alone."""

import triton
import triton.language as tl

from ...common.ranges import Range, tile_range
from ...target import widen
from ..arguments import Sources
from ..formulas import source_gradients
from .inputs import GradientStrides, SourceStrides
from .tiles import Place, load_post_weights, load_sources, load_tiles, store_tiles, store_weights, tile_place


@triton.jit
def post_backward(
    tiles: tl.tuple,
    weights: tl.tuple,
    grads: tl.tuple,
    grad_f: tl.tensor,
    token_partials: tl.tensor,
    piece: tl.tensor,
    run: Range,
    rows: Range,
    place: Place,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Returns the gradient of x and writes that of f, from the `tiles` of the sources and the `grads` of x'.

    token_partials[piece] gets this slice's share in the gradients of comb, then post, for a `run` of tokens.
    """
    N: tl.constexpr = len(grads)
    COMB: tl.constexpr = len(weights) - N  # its values, or none for the identity
    in_run = Range(rows.first - run.first, rows.length)
    partial = token_partials + piece * tl.cast(run.length, tl.int64) * (COMB + N)
    grad_x, grad_comb = () if COMB else grads, ()
    for i in tl.static_range(COMB // N):  # a source at a time, which takes the fewest registers
        grad_x += source_gradients(grads, weights[i * N : (i + 1) * N])
        for j in tl.static_range(N):
            grad_comb += (tl.sum(widen(tiles[i]) * grads[j], 1),)
    store_tiles(grad_f, place, source_gradients(grads, weights[COMB:]), SHAPE)
    if COMB:
        store_weights(partial, COMB, in_run, grad_comb)
    grad_post = [tl.sum(widen(tiles[N]) * grad, 1) for grad in grads]
    store_weights(partial + tl.cast(run.length, tl.int64) * COMB, N, in_run, grad_post)
    return grad_x


@triton.jit(do_not_specialize=["first_token", "tokens", "first_tile", "tiles", "groups"])
def post_gradients_kernel(
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    token_partials: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    first_tile: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    strides: SourceStrides,
    grad_strides: GradientStrides,
    SHAPE: tl.constexpr,
    SLICING: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`post_backward` for the tokens from `first_token` up to `tokens`, with grad_out [tokens, N, D].

    A tile is one token's slice for one warp, so that its sums need no shared memory. Without comb, the gradient of x
    is grad_out itself, and grad_x is None.
    """
    sources, run = Sources(x, f, post, comb), Range(first_token, tokens - first_token)
    for work in range(tl.program_id(0), groups * SLICING.SLICES, tl.num_programs(0)):
        piece, group = work % SLICING.SLICES, work // SLICING.SLICES
        for tile in tl.range(group, tiles, groups, num_stages=STAGES):
            rows = tile_range(first_tile + tile, tokens, TOKENS)
            place = tile_place(rows, piece * SLICING.COLUMNS, SHAPE, TOKENS, SLICING.COLUMNS)
            inputs = load_sources(sources, strides, place, SHAPE)
            weights = load_post_weights(sources, strides, rows, SHAPE.N, TOKENS)
            given = load_tiles(grad_out, grad_strides.token, grad_strides.stream, place, SHAPE.N, SHAPE)
            grads = [grad.to(tl.float32) for grad in given]
            grads = post_backward(inputs, weights, grads, grad_f, token_partials, piece, run, rows, place, SHAPE)
            if grad_x is not None:
                store_tiles(grad_x, place, grads, SHAPE)
