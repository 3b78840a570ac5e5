"""The gradient of the streams that hc_pre read, and on through hc_post where the two are fused.

This is the one kernel in which the cube and the vector cores work together. What passes between them has twice the
bytes of 16-bit streams, since nothing may be rounded on the way. Separate launches would write that to memory and read
it back. Here it stays in L2, in two small buffers for each direction, so that one side fills a buffer while the other
empties the second. The compiler puts flags between the stores and the loads of a buffer. It tells buffers apart by the
kernel's arguments, which is why each is an argument of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cann import extension

from ...common.products import parts_of
from ...common.ranges import Range, tile_range
from ...runtime import INTERPRETED, Buffer, Launch, allocate, buffer, cdiv, empty, plan, programs
from ...target import dot, fresh, widen
from ..arguments import Sources
from ..formulas import norm_backward, pre_backward
from ..shape import Shape
from .inner_products import Pairing, gather_products, load_rows, source_pairings, store_products
from .post import load_post, post_backward, post_weights
from .tiles import (
    VECTOR_CORES,
    Cut,
    collapsed,
    load_operand,
    load_streams,
    load_table,
    load_tile,
    rows_of,
    scalar_at,
    scalars_of,
    store_tiles,
    vector_cut,
    zeros,
)

# A block is this many tokens, and one tile of each stream. More would read fn less often, but the buffers of all cores
# must stay well inside the 96 MB of the smallest L2: they take 50 MB.
TOKENS = tl.constexpr(32)
# The cube takes a tile in this many steps, so that two results fit its accumulator.
STEPS = tl.constexpr(4)
# Bytes of the 192 KiB Unified Buffer for the tiles. The rest is for the tokens' weights.
ROOM = 176 * 1024


@dataclass(frozen=True)
class Fusion:
    """How x and f are paired with the parts of the gradient, for the gradients of comb and post."""

    OF_X: Pairing
    OF_F: Pairing


class _Block(NamedTuple):
    tokens: Range  # there may be none
    tile: tl.tensor


class _VectorTensors(NamedTuple):
    """What the vector cores read and write, beside the buffers."""

    streams: tl.tensor
    grad_out: tl.tensor
    grad_y: tl.tensor
    norm_weight: tl.tensor
    stats: tl.tensor
    factors: tl.tensor
    post: tl.tensor
    comb: tl.tensor
    grad_x: tl.tensor
    grad_f: tl.tensor
    norm_shares: tl.tensor


@triton.constexpr_function
def _buffered(tiles: Cut, steps: int) -> Cut:
    """A row of a buffer, which is one of `tiles`, in so many steps."""
    return Cut(tiles.SIZE, tiles.SIZE // steps, steps, False)


@triton.constexpr_function
def _in_steps(tiles: Cut, steps: int) -> Cut:
    return Cut(tiles.LENGTH, tiles.SIZE // steps, tiles.TILES * steps, tiles.RAGGED)


@triton.jit
def _block(pair: tl.tensor, HALF: tl.constexpr, tokens: tl.tensor, CUT: tl.constexpr) -> _Block:
    """One of a pair's two blocks, which have the same tile and adjacent tokens."""
    first, count = tile_range(pair // CUT.TILES * 2 + HALF, tokens, TOKENS)
    return _Block(Range(first, tl.maximum(count, 0)), pair % CUT.TILES)


@triton.jit
def _multiply_by_fn(
    factors: tl.tensor, fn: tl.tensor, through_fn: tl.tensor, block: _Block, SHAPE: tl.constexpr, CUT: tl.constexpr
) -> None:
    """On the cube, in float32: through_fn [TOKENS, N, CUT.SIZE] = (gradient of the mixes) @ fn."""
    WIDTH: tl.constexpr = CUT.SIZE // STEPS
    first, count, tile = block.tokens.first, block.tokens.length, block.tile
    token, mix, place = tl.arange(0, TOKENS)[:, None], tl.arange(0, SHAPE.MIXES), tl.arange(0, WIDTH)[None, :]
    grad_mixes = tl.load(factors + (first + token) * SHAPE.factors.length + mix[None, :], mask=token < count, other=0.0)
    for stream in range(SHAPE.N):
        for step in range(STEPS):
            column = tile * CUT.SIZE + step * WIDTH + place
            at = fn + (mix[:, None] * SHAPE.N + stream) * SHAPE.D + column
            weights = tl.load(at, mask=column < SHAPE.D, other=0.0) if CUT.RAGGED else tl.load(at)
            product = dot(grad_mixes, weights, zeros(TOKENS, WIDTH))
            tl.store(through_fn + (token * SHAPE.N + stream) * CUT.SIZE + step * WIDTH + place, product)


@triton.jit
def _write_gradients(
    tensors: _VectorTensors,
    through_fn: tl.tensor,
    grad_parts: tl.tensor,
    block: _Block,
    SHAPE: tl.constexpr,
    CUT: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """On the vector cores, which take the tokens in turn: a block's gradients, a token at a time.

    If FUSED, the gradient of `streams` also goes to grad_parts [TOKENS, parts, N, CUT.SIZE], for the cube.
    """
    N: tl.constexpr = SHAPE.N
    BUFFERED: tl.constexpr = _buffered(CUT, 1)
    FACTORS: tl.constexpr = SHAPE.factors
    norm_weight = tensors.norm_weight
    first, count, tile = block.tokens.first, block.tokens.length, block.tile
    of_stats = load_table(tensors.stats, block.tokens, SHAPE.stats.length, TOKENS)
    of_factors = load_table(tensors.factors, block.tokens, SHAPE.factors.length, TOKENS)
    if FUSED is not None:
        tables = load_post(tensors.post, tensors.comb, block.tokens, N, TOKENS)
    if norm_weight is not None:
        weight = widen(load_tile(norm_weight, 0, tile, CUT))
    # Each vector core makes its own trip of this loop. Whatever runs a program as one thread must make both.
    for core in range(0 if INTERPRETED else extension.sub_vec_id(), VECTOR_CORES, 1 if INTERPRETED else VECTOR_CORES):
        norm_share = zeros(CUT.SIZE)
        for row in range(tl.cast(core, tl.int32), count, VECTOR_CORES):
            token, pre = first + row, scalars_of(of_stats, row * SHAPE.stats.length + SHAPE.stats.pre, N)
            factors = row * FACTORS.length
            x = rows_of(widen(load_streams(tensors.streams, token, tile, N, CUT)))
            grad = widen(load_tile(tensors.grad_y, token, tile, CUT))
            rest = load_streams(through_fn, row, 0, N, BUFFERED)
            if tensors.grad_out is not None:
                rest += widen(load_streams(tensors.grad_out, token, tile, N, CUT))
            if norm_weight is not None:
                of_dy, of_y = (
                    scalar_at(of_factors, factors + FACTORS.of_dy),
                    scalar_at(of_factors, factors + FACTORS.of_y),
                )
                grad, share = norm_backward(collapsed(x, pre), grad, weight, of_dy, of_y)
                norm_share += share
            grads = pre_backward(x, pre, grad, rows_of(rest), scalar_at(of_factors, factors + FACTORS.of_x))
            if FUSED is None:
                store_tiles(tensors.grad_x, token, tile, grads, CUT)
            else:
                of_sources = post_backward(grads, post_weights(tables, row, N))
                store_tiles(tensors.grad_f, token, tile, of_sources[N:], CUT)
                store_tiles(tensors.grad_x, token, tile, of_sources[:N], CUT)
                # The parts come last: they need few buffers, so the next token's loads may start meanwhile.
                for j in tl.static_range(N):
                    parts = parts_of(grads[j], grad_parts.dtype.element_ty)
                    for k in tl.static_range(len(parts)):
                        store_tiles(grad_parts, (row * len(parts) + k) * N + j, 0, (parts[k],), BUFFERED)
        if norm_weight is not None:
            store_tiles(tensors.norm_shares, first // TOKENS * VECTOR_CORES + core, tile, (fresh(norm_share),), CUT)


@triton.jit
def _multiply_by_sources(
    tensors: tl.tuple,
    grad_parts: tl.tensor,
    block: _Block,
    slice_tokens: tl.tensor,
    CUT: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """On the cube: the inner products of x, unless it is None, and f with the gradient's parts, over a block."""
    OF_X: tl.constexpr = FUSED.OF_X
    OF_F: tl.constexpr = FUSED.OF_F
    BUFFERED: tl.constexpr = _buffered(CUT, STEPS)
    STEPPED: tl.constexpr = _in_steps(CUT, STEPS)
    x, f, of_x, of_f = tensors
    first, count, tile = block.tokens.first, block.tokens.length, block.tile
    for row in range(0, TOKENS, OF_X.TOKENS):
        rows = Range(first + row, tl.maximum(count - row, 0))
        with_x, with_f = zeros(OF_X.TOKENS * OF_X.LEFT, OF_X.pitch), zeros(OF_X.TOKENS, OF_X.pitch)
        for step in range(STEPS):
            grads = load_operand(grad_parts, Range(row * OF_X.RIGHT, None), step, OF_X.pitch, BUFFERED).T
            if x is not None:
                with_x = dot(load_rows(x, rows, tile * STEPS + step, OF_X.TOKENS, OF_X.LEFT, STEPPED), grads, with_x)
            with_f = dot(load_rows(f, rows, tile * STEPS + step, OF_X.TOKENS, 1, STEPPED), grads, with_f)
        place = tl.cast(tile, tl.int64) * slice_tokens + first + row
        if x is not None:
            store_products(of_x, place, with_x, OF_X)
        store_products(of_f, place, with_f, OF_F)


@triton.jit(do_not_specialize=["tokens", "slice_tokens", "pairs"])
def stream_gradients_kernel(
    streams: tl.tensor,
    grad_out: tl.tensor,
    grad_y: tl.tensor,
    fn: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    through_fn_a: tl.tensor,
    through_fn_b: tl.tensor,
    grad_parts_a: tl.tensor,
    grad_parts_b: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    norm_shares: tl.tensor,
    of_x: tl.tensor,
    of_f: tl.tensor,
    tokens: tl.tensor,
    slice_tokens: tl.tensor,
    pairs: tl.tensor,
    SHAPE: tl.constexpr,
    CUT: tl.constexpr,
    FUSED: tl.constexpr,
) -> None:
    """g = grad_out + the gradient of `streams` [tokens, N, D] by the formula in ../factors.py.

    If FUSED is None, grad_x is g. Otherwise `streams` came from hc_post: grad_x and grad_f are the gradients of its x
    and f, and of_x and of_f get the inner products of those two with g, for each tile, `slice_tokens` apart. With a
    norm, the rows of norm_shares [rows, D] add up to the gradient of norm_weight.

    A program takes `pairs` of blocks in turn, a block for each set of buffers. The cube stays one block ahead.
    """
    own = tl.program_id(0) * (TOKENS * CUT.SIZE)
    through_fn_a += own * SHAPE.N
    through_fn_b += own * SHAPE.N
    if FUSED is not None:
        grad_parts_a += own * FUSED.OF_X.RIGHT
        grad_parts_b += own * FUSED.OF_X.RIGHT
    tensors = _VectorTensors(
        streams, grad_out, grad_y, norm_weight, stats, factors, post, comb, grad_x, grad_f, norm_shares
    )
    _multiply_by_fn(factors, fn, through_fn_a, _block(tl.program_id(0), 0, tokens, CUT), SHAPE, CUT)
    for pair in range(tl.program_id(0), pairs, tl.num_programs(0)):
        a, b = _block(pair, 0, tokens, CUT), _block(pair, 1, tokens, CUT)
        _multiply_by_fn(factors, fn, through_fn_b, b, SHAPE, CUT)
        _write_gradients(tensors, through_fn_a, grad_parts_a, a, SHAPE, CUT, FUSED)
        if FUSED is not None:
            _multiply_by_sources((x, f, of_x, of_f), grad_parts_a, a, slice_tokens, CUT, FUSED)
        _multiply_by_fn(factors, fn, through_fn_a, _block(pair + tl.num_programs(0), 0, tokens, CUT), SHAPE, CUT)
        _write_gradients(tensors, through_fn_b, grad_parts_b, b, SHAPE, CUT, FUSED)
        if FUSED is not None:
            _multiply_by_sources((x, f, of_x, of_f), grad_parts_b, b, slice_tokens, CUT, FUSED)


class _Plan(NamedTuple):
    launch: Launch
    buffers: dict[str, Buffer]  # by the kernel's names
    fusion: Fusion | None
    slices: int
    slice_tokens: int


@plan
def _plan(
    device: torch.device,
    tokens: int,
    shape: Shape,
    itemsize: int,
    operands: torch.dtype | None,
    given: bool,
    norm: bool,
    with_comb: bool,
) -> _Plan:
    """`operands` is the dtype in which the cube gets x and f, or None without hc_post. `given` is for grad_out."""
    n, fusion = shape.N, None
    # Bytes of a column. For each stream: its value as stored and as float32, the cube's product, a term and the result.
    column = n * ((2 + given) * itemsize + 12) + 8 + norm * 16
    if operands is not None:
        fusion = Fusion(*source_pairings(n, n * 4 // operands.itemsize))
        column += n * 8 + 8
    tiles = vector_cut(shape.D, ROOM // column)
    slice_tokens = cdiv(tokens, 2 * TOKENS.value) * 2 * TOKENS.value
    pairs = slice_tokens // (2 * TOKENS.value) * tiles.TILES
    grid = programs(pairs, device, cube=True)
    sizes = dict.fromkeys(("through_fn_a", "through_fn_b"), ((grid, TOKENS.value, n, tiles.SIZE), torch.float32))
    if fusion and operands:
        parts = (grid, TOKENS.value, fusion.OF_X.RIGHT, tiles.SIZE), operands
        sizes |= {"grad_parts_a": parts, "grad_parts_b": parts}
        if with_comb:
            sizes["of_x"] = (tiles.TILES, slice_tokens, fusion.OF_X.stride), torch.float32
        sizes["of_f"] = (tiles.TILES, slice_tokens, fusion.OF_F.stride), torch.float32
    if norm:
        sizes["norm_shares"] = (slice_tokens // TOKENS.value * VECTOR_CORES.value, shape.D), torch.float32
    scalars = {"tokens": tokens, "slice_tokens": slice_tokens, "pairs": pairs}
    launch = Launch(stream_gradients_kernel, grid, **scalars, SHAPE=shape, CUT=tiles, FUSED=fusion)
    return _Plan(launch, {name: buffer(*size) for name, size in sizes.items()}, fusion, tiles.TILES, slice_tokens)


def write_stream_gradients(sources: Sources, shape: Shape, **tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Fills grad_x and grad_f. `tensors` are those and the inputs of hc_pre's backward, by the kernel's names.

    Returns the gradients of comb and post as `gather_products` does, empty without hc_post, and the norm's shares.
    """
    x, f, post, comb = sources
    operands, itemsize = None, x.element_size()
    if f is not None:
        # The gradient may have any size, so it cannot be float16 parts. The cube then multiplies float32.
        operands = torch.bfloat16 if x.dtype == f.dtype == torch.bfloat16 else torch.float32
        tensors |= {"x": None if comb is None else x.to(operands), "f": f.to(operands), "post": post, "comb": comb}
    given, norm = tensors["grad_out"] is not None, tensors["norm_weight"] is not None
    chosen = _plan(x.device, len(x), shape, itemsize, operands, given, norm, comb is not None)
    buffers = dict(zip(chosen.buffers, allocate(x, list(chosen.buffers.values())), strict=True))
    chosen.launch.run(**tensors, **buffers)
    if chosen.fusion is None:
        return empty(x, 0), buffers.get("norm_shares")
    pairings = chosen.fusion.OF_X, chosen.fusion.OF_F
    of_tokens = gather_products(
        buffers.get("of_x"), buffers["of_f"], pairings, len(x), chosen.slices, chosen.slice_tokens
    )
    return of_tokens, buffers.get("norm_shares")
