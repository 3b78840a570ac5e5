"""Schedules the layer's forward: project.py, then collapse.py while the streams are still in L2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import handover
from .collapse import Spanning, collapse_kernel
from .lanes import as_rows
from .layer_arguments import forward_outputs
from .operands import Preparation, plan_preparation, slicing_of
from .post import plan_post
from .project import project_kernel
from .runtime import ASCEND, Buffer, Launch, allocate, buffer, cdiv, ceil_pow2, cores, per_chip, plan, programs
from .streams import Shape, as_streams, shape_of


class Tiling(NamedTuple):
    tokens: int
    columns: int  # of each stream in a slice, at most; twice that for one or two streams
    weights: int  # values of fn on chip, at most
    weighed: int  # tokens whose weights one piece of work finds
    stages: int | None = None
    per_core: int = 1  # programs of the first pass
    batch: int = 0  # tiles that it hands over at a time, where it can (handover.py); with 0 the passes take turns
    collapsed: int = 4096  # 16-bit values in a tile of the second pass, over all streams
    held: int = 8  # such tiles that a piece of work loads at once
    span: int | None = 8  # such tiles that it collapses, at most; None or a norm makes it the whole token
    registers: int | None = None  # of the first pass's threads, at most, where a norm makes the second need more


def _tiling(nvidia: Tiling) -> Tiling:
    ascend = Tiling(32, 128, 16384, 32, held=1, span=None)
    return per_chip(nvidia=nvidia, ascend=ascend, interpreter=Tiling(64, 512, 2**17, 64, held=2, span=2))


# Larger batches are faster on an H200, but overflow the H100's L2.
PRE = _tiling(Tiling(16, 256, 32768, 8, stages=3, batch=1, registers=168))
POST_PRE = _tiling(Tiling(16, 128, 32768, 8, stages=4, batch=2))
FLOAT = _tiling(Tiling(16, 256, 32768, 8, stages=3, batch=1))  # for float32 streams, with hc_post or without
# More than four streams take more products per value. Taller tiles share their latency.
TALL_PRE = _tiling(Tiling(32, 128, 32768, 8, stages=3, batch=2))
# They also need more shared memory for each stage.
SHALLOW_POST_PRE = _tiling(Tiling(16, 128, 32768, 8, stages=3, batch=2))
# NVIDIA cannot prefetch less than four bytes at a time. Two programs then fill a core, to hide each other's latency.
UNALIGNED = _tiling(Tiling(16, 128, 32768, 16, stages=3, per_core=2))
DECODE = per_chip(
    nvidia=Tiling(16, 64, 32768, 2, stages=1, per_core=2, collapsed=8192, held=4, span=1),
    ascend=Tiling(16, 128, 16384, 16, held=1, span=1),
    interpreter=Tiling(16, 512, 2**17, 8, span=1),
)
DECODE_TOKENS = per_chip(nvidia=128, ascend=32, interpreter=4)
# The streams of one chunk, where the passes take turns. On Ascend it is a third of the least L2.
CHUNK_BYTES = per_chip(nvidia=2**28, ascend=2**25, interpreter=2**17)


class Plan(NamedTuple):
    buffers: list[Buffer | None]  # the outputs, the partial sums and the counters
    prepare: Preparation | None
    chunks: list[tuple[Launch, list[Launch]]]  # the first pass, then the second


def _spanning(shape: Shape, itemsize: int, tiling: Tiling, norm: bool, decode: bool) -> tuple[Spanning, int]:
    """The second pass's tiles and warps. Many short tokens get fewer warps each, so that more fit a core."""
    size = shape.N * (itemsize // 2 if shape.ALIGN > 1 or ASCEND else 2)  # a value loaded alone fills a register
    warps = 4 if decode or ASCEND else min(ceil_pow2(cdiv(size * shape.D, 5120)), 4)
    values = tiling.collapsed * warps // 4
    columns = min(ceil_pow2(values // size), shape.tiled_width)
    most = max(tiling.held * values // (size * columns), 1)
    tiles = cdiv(shape.D, columns)
    spans = 1 if norm or not tiling.span else cdiv(tiles, min(tiling.span, most))
    tiles = cdiv(tiles, spans)
    return Spanning(columns, tiles, spans, min(tiles, most), values, decode and not ASCEND), warps


@plan
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    x_shape: torch.Size,
    mixes: int,
    strides: tuple[int, ...],
    fused: bool,
    norm: bool,
    options: tuple[Any, ...],
) -> Plan:
    tokens, n, width, itemsize = x_shape[:-2].numel(), x_shape[-2], x_shape[-1], dtype.itemsize
    iters, *epsilons, convention = options
    shape, early = shape_of(n, width, mixes, strides[:3]), handover.available(device)
    decode = tokens <= DECODE_TOKENS
    if decode:
        tiling = DECODE
    elif shape.ALIGN * itemsize < 4:
        tiling = UNALIGNED
    elif n > 4:  # the head's few mixes leave its slices too wide for taller tiles
        tiling = SHALLOW_POST_PRE if fused or mixes == n else TALL_PRE
    else:
        tiling = FLOAT if itemsize == 4 else POST_PRE if fused else PRE
    columns = tiling.columns * (2 if n <= 2 else 1)
    wide = fused or (itemsize == 4 and n <= 4)  # for tiles that are computed, and not read straight from memory
    slicing = slicing_of(device, shape, dtype, columns, tiling.weights, wide, paired=True)
    slices, all_tiles = slicing.SLICES, cdiv(tokens, tiling.tokens)
    overlap = early and tiling.batch > 0
    step = max(all_tiles if overlap else min(all_tiles, CHUNK_BYTES // (tiling.tokens * n * width * itemsize)), 1)

    spanning, warps = _spanning(shape, itemsize, tiling, norm, decode)
    collapse_strides = (n * width, width) if fused else strides[:2]

    def groups(tiles: int) -> int:
        return min(max(cores(device) * tiling.per_core // slices, 1), tiles)

    def first_pass(first: int, tiles: int) -> Launch:
        return Launch(
            project_kernel,
            programs(groups(tiles) * slices, device, cube=True),
            *(tokens, first, tiles, groups(tiles), *strides),
            early=overlap,
            registers=tiling.registers if norm else None,
            S=shape,
            TOKENS=tiling.tokens,
            W=slicing,
            STAGES=tiling.stages,
            BATCH=tiling.batch,
            EARLY=early,
        )

    def second_pass(first: int, tiles: int, weights: int, spans: int) -> Launch:
        return Launch(
            collapse_kernel,
            programs(tiles * (weights + tiling.tokens * spans), device),
            *(tokens, first, tiles, groups(tiles), *collapse_strides, iters, *map(float, epsilons)),
            warps=warps,
            early=early,
            S=shape,
            TOKENS=tiling.tokens,
            SLICES=slices,
            C=spanning,
            BATCH=tiling.batch,
            WEIGHTS=weights,
            SPANS=spans,
            DEEPSEEK=convention == "deepseek",
            EARLY=early,
        )

    # Many short tokens keep a core busy even beside long pieces of work.
    weighed = max(tiling.weighed, 16) if warps == 1 and not fused else tiling.weighed
    # With fewer than 8 tokens, the rows of an 8 x 8 matrix lie on lanes that Triton 3.6 sums wrongly.
    weights = tiling.tokens // (max(weighed, 8) if n > 4 else weighed)
    roles = [(weights, 0), (0, spanning.SPANS)] if ASCEND else [(weights, spanning.SPANS)]
    ranges = [(first, min(step, all_tiles - first)) for first in range(0, all_tiles, step)]
    chunks = [(first_pass(*tiles), [second_pass(*tiles, *role) for role in roles]) for tiles in ranges]
    counters = all_tiles * overlap
    prepare = None if decode or not tokens else plan_preparation(device, dtype, shape, slicing, counters)
    partials = (step * slices * (mixes + 1) * tiling.tokens,), torch.float32
    described = (
        *forward_outputs(x_shape, dtype, mixes, fused),
        partials,
        ((counters,), torch.int32) if counters else None,
    )
    return Plan([each and buffer(*each) for each in described], prepare, chunks)


def post_inputs(
    f: Tensor | None, x: Tensor, post: Tensor | None, comb: Tensor | None, n: int, width: int
) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """x, f, post and comb as the kernels read them, and their five strides."""
    streams, strides = as_streams(x, n, width)
    if f is None:
        return (streams, None, None, None), strides + (0, 0, 0)
    (f, f_strides), (post, post_stride), (comb, comb_stride) = (
        as_streams(f, 1, width),
        as_rows(post, n),
        as_rows(comb, n * n),
    )
    return (streams, f, post, comb), strides + (f_strides[0], post_stride, comb_stride)


def post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    *_, n, width = x.shape
    inputs, strides = post_inputs(f, x, post, comb, n, width)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    plan_post(x.device, x.numel() // (n * width), n, width, strides)(*inputs, out)
    return out


def pre(
    f: Tensor | None,
    x: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    options: tuple[Any, ...],
) -> tuple[Any, Any, Any, Any, Any]:
    """The `forward_outputs`. `options` are in the order of `Options`; a plain tuple costs the host less."""
    shape = x.shape
    (x, f, post, comb), strides = post_inputs(f, x, post, comb, shape[-2], shape[-1])
    plan = _plan(x.device, x.dtype, shape, fn.shape[0], strides, f is not None, norm_weight is not None, options)
    fn, scale, base = fn.contiguous(), scale.contiguous(), base.contiguous()
    norm_weight = None if norm_weight is None else norm_weight.contiguous()
    out, y, next_post, next_comb, stats, partials, counters = allocate(x, plan.buffers)
    prepared = plan.prepare(x, fn, counters) if plan.prepare else None
    streams = x if out is None else out
    for first_pass, second_passes in plan.chunks:
        first_pass(x, f, post, comb, fn, prepared, out, partials, counters)
        for launch in second_passes:
            launch(streams, scale, base, norm_weight, partials, counters, stats, y, next_post, next_comb)
    return out, y, next_post, next_comb, stats
