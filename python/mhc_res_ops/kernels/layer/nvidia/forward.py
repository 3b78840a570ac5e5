"""Schedules the forward: project.py, then collapse.py while the streams are still in L2.

On Hopper the two run at the same time (nvidia/handover.py). Where they cannot, they take turns on chunks of tokens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...nvidia import handover
from ...runtime import INTERPRETED, Buffer, Launch, allocate, buffer, cdiv, ceil_pow2, cores, empty, plan, programs
from ..arguments import Options, Sources, Weights, describe_outputs, has_matrix
from ..gating import gating_arguments
from ..shape import Shape
from .collapse import Spanning, collapse_kernel
from .inputs import SourceStrides, StreamStrides, readable
from .operands import Preparation, plan_preparation, slicing_of
from .post import plan_post
from .project import project_kernel
from .tiles import most_columns


class ForwardTiling(NamedTuple):
    """Each table entry below is the fastest that was measured on an H100."""

    # The first pass.
    tokens: int = 16  # in a tile
    columns: int = 128  # of each stream in a slice, at most; twice that for one or two streams
    fn_values: int = 32768  # in a slice, at most
    stages: int | None = 3  # tiles that are being loaded
    per_sm: int = 1  # programs on a multiprocessor
    batch: int = 0  # tiles that it hands over at a time, where it can; with 0 the passes take turns
    registers: int | None = None  # of a thread, at most, where a norm makes the second pass need more
    # The second pass.
    group: int = 8  # tokens whose weights one program finds
    tile_values: int = 4096  # 16-bit values in a tile of four warps, over all streams
    held: int = 8  # tiles that a program loads at once
    span: int = 8  # tiles that it collapses, at most; a norm makes it take the whole token


# Larger batches are faster on an H200, but overflow the H100's L2.
PRE = ForwardTiling(columns=256, batch=1, registers=168)
POST_PRE = ForwardTiling(stages=4, batch=2)
FLOAT32 = ForwardTiling(columns=256, batch=1)
# More than four streams take more products per value, and taller tiles share their latency.
MANY_PRE = ForwardTiling(tokens=32, batch=2)
# With hc_post they need more shared memory for each stage. The head's few mixes leave its slices as wide.
MANY_POST_PRE = ForwardTiling(batch=2)
# Less than four bytes at a time cannot be prefetched. Two programs then hide each other's latency.
UNALIGNED = ForwardTiling(per_sm=2, group=16)
# Few tokens need many short programs to fill the chip.
DECODE = ForwardTiling(columns=64, stages=1, per_sm=2, group=2, tile_values=8192, held=4, span=1)
# The interpreter pays for each program, and its tests are small.
INTERPRETER = ForwardTiling(tokens=64, columns=512, fn_values=2**17, stages=None, group=64, held=2, span=2)
INTERPRETER_DECODE = INTERPRETER._replace(tokens=16, group=8, span=1)

MOST_DECODED = 4 if INTERPRETED else 128  # tokens for which preparing fn would cost more than it saves
CHUNK_BYTES = 2**17 if INTERPRETED else 2**28  # of the streams in a chunk, which bounds the memory for partial sums
VALUES_PER_WARP = 5120  # 16-bit values of a token that the second pass gives one warp before it takes more


class Chunk(NamedTuple):
    project: Launch
    collapse: Launch


class ForwardPlan(NamedTuple):
    buffers: list[Buffer | None]  # the Outputs, the partial sums and the counters
    prepare: Preparation | None
    chunks: list[Chunk]
    has_matrix: bool


def _tiling(shape: Shape, itemsize: int, with_post: bool, decode: bool) -> ForwardTiling:
    if INTERPRETED:
        return INTERPRETER_DECODE if decode else INTERPRETER
    if decode:
        # With fewer tokens in a group, the rows of an 8 x 8 block lie on lanes that Triton 3.6 sums wrongly.
        return DECODE._replace(group=8) if shape.N > 4 else DECODE
    if shape.ALIGN * itemsize < 4:
        return UNALIGNED
    if shape.N > 4:
        return MANY_POST_PRE if with_post or shape.is_head else MANY_PRE
    return FLOAT32 if itemsize == 4 else POST_PRE if with_post else PRE


def spanning_of(shape: Shape, itemsize: int, tiling: ForwardTiling, norm: bool, decode: bool) -> tuple[Spanning, int]:
    """The second pass's tiles and warps. Many short tokens get fewer warps each, so that more fit a multiprocessor."""
    # A column's room in the registers, in 16-bit values. A value that is loaded alone fills a register.
    size = shape.N * (itemsize // 2 if shape.ALIGN > 1 else 2)
    warps = 4 if decode else min(ceil_pow2(cdiv(size * shape.D, VALUES_PER_WARP)), 4)
    values = tiling.tile_values * warps // 4
    columns = min(ceil_pow2(values // size), most_columns(shape))
    most_held = max(tiling.held * values // (size * columns), 1)
    spans = 1 if norm else cdiv(cdiv(shape.D, columns), min(tiling.span, most_held))
    tiles = cdiv(cdiv(shape.D, columns), spans)
    return Spanning(columns, tiles, spans, HELD=min(tiles, most_held), SUMMED=values, LOADS_FIRST=decode), warps


@plan
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    x_shape: torch.Size,
    fn_rows: int,
    strides: SourceStrides,
    with_post: bool,
    norm: bool,
    options: Options,
) -> ForwardPlan:
    tokens, n, width = x_shape[:-2].numel(), x_shape[-2], x_shape[-1]
    shape, decode = strides.shape(n, width, fn_rows), tokens <= MOST_DECODED
    tiling, early = _tiling(shape, dtype.itemsize, with_post, decode), handover.available(device)
    slicing = slicing_of(
        device,
        shape,
        dtype,
        columns=tiling.columns * (2 if n <= 2 else 1),
        room=tiling.fn_values,
        side_by_side=with_post or (dtype == torch.float32 and n <= 4),  # where tiles are computed, not just loaded
        paired=True,
    )
    spanning, warps = spanning_of(shape, dtype.itemsize, tiling, norm, decode)
    # Many short tokens keep a multiprocessor busy even beside programs that take long.
    group = max(tiling.group, 16) if warps == 1 and not with_post else tiling.group
    batch, all_tiles = tiling.batch if early else 0, cdiv(tokens, tiling.tokens)
    chunk_tiles = all_tiles if batch else min(all_tiles, CHUNK_BYTES // (tiling.tokens * n * width * dtype.itemsize))
    chunk_tiles = max(chunk_tiles, 1)
    # The second pass reads x', which is contiguous, or else x.
    collapsed_strides = StreamStrides(n * width, width) if with_post else StreamStrides(strides.token, strides.stream)

    def chunk(first_tile: int) -> Chunk:
        tiles = min(chunk_tiles, all_tiles - first_tile)
        groups = min(max(cores(device) * tiling.per_sm // slicing.SLICES, 1), tiles)
        work = {"tokens": tokens, "first_tile": first_tile, "tiles": tiles, "groups": groups}
        both: dict = work | {"SHAPE": shape, "TOKENS": tiling.tokens, "EARLY": early, "BATCH": batch}
        project = Launch(
            project_kernel,
            groups * slicing.SLICES,
            early=batch > 0,
            registers=tiling.registers if norm else None,
            fn_rows=fn_rows,
            strides=strides,
            SLICING=slicing,
            STAGES=tiling.stages,
            WITH_POST=with_post,
            **both,
        )
        collapse = Launch(
            collapse_kernel,
            programs(tiles * (tiling.tokens // group + tiling.tokens * spanning.SPANS), device),
            warps=warps,
            early=early,
            strides=collapsed_strides,
            iters=options.sinkhorn_iters,
            **gating_arguments(options),
            norm_eps=float(options.norm_eps),
            SPANNING=spanning,
            SLICES=slicing.SLICES,
            GROUP=group,
            DEEPSEEK=options.convention == "deepseek",
            **both,
        )
        return Chunk(project, collapse)

    batches = all_tiles if batch else 0  # at most
    described = (
        *describe_outputs(x_shape, dtype, fn_rows, with_post, options.shifted),
        ((chunk_tiles * slicing.SLICES * (shape.MIXES + 1) * tiling.tokens,), torch.float32),
        ((batches,), torch.int32) if batches else None,
    )
    return ForwardPlan(
        buffers=[each and buffer(*each) for each in described],
        prepare=None if decode else plan_preparation(device, dtype, shape, slicing, fn_rows, batches),
        chunks=[chunk(first_tile) for first_tile in range(0, all_tiles, chunk_tiles)],
        has_matrix=has_matrix(n, fn_rows),
    )


def post(sources: Sources) -> Tensor:
    *_, n, width = shape = sources.x.shape
    (x, f, post, comb), strides = readable(sources, n, width)
    out = empty(x, *shape, dtype=x.dtype)
    plan_post(x.device, x.numel() // (n * width), n, width, strides).run(x=x, f=f, post=post, comb=comb, out=out)
    return out


def pre(sources: Sources, weights: Weights, options: Options, given_pre: Tensor | None = None) -> tuple[Any, ...]:
    shape = sources.x.shape
    (x, f, post, comb), strides = readable(sources, shape[-2], shape[-1])
    fn, scale, base, norm_weight = weights.contiguous()
    assert base is not None  # it has a value for each mix
    with_post, norm = f is not None, norm_weight is not None
    buffers, prepare, chunks, has_matrix = _plan(
        x.device, x.dtype, shape, base.numel(), strides, with_post, norm, options
    )
    out, y, next_pre, next_post, next_comb, stats, partials, counters = allocate(x, buffers)
    prepared = prepare.run(x, fn, counters) if prepare else None
    for project, collapse in chunks:
        project.run(
            x=x, f=f, post=post, comb=comb, fn=fn, prepared=prepared, out=out, partials=partials, counters=counters
        )
        collapse.run(
            x=out if with_post else x,
            given_pre=given_pre,
            scale=scale,
            base=base,
            norm_weight=norm_weight,
            partials=partials,
            counters=counters,
            stats=stats,
            y=y,
            next_pre=next_pre,
            post=next_post,
            comb=next_comb if has_matrix else None,
        )
    return out, y, next_pre, next_post, next_comb, stats
