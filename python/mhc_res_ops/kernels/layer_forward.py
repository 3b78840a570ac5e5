"""Schedules the layer's forward: project.py, then collapse.py while the streams are still in L2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import handover
from .collapse import collapse_kernel
from .lanes import as_rows
from .operands import Preparation, plan_preparation, slicing_of
from .platform import ASCEND, Launch, cdiv, ceil_pow2, cores, floor_pow2, per_chip, plan, programs
from .post import plan_post
from .project import project_kernel
from .streams import as_streams, shape_of


class Tiling(NamedTuple):
    tokens: int
    columns: int  # of each stream in a slice, at most
    weights: int  # values of fn on chip, at most
    weighed: int  # tokens whose weights one piece of work finds
    stages: int | None = None
    per_core: int = 1  # programs of the first pass
    span: int | None = None  # if given, a piece of work collapses one tile of at most these columns, or with a norm all
    whole: int = 16384  # 16-bit values of a token that one tile collapses; a longer token takes tiles of half that


_ASCEND = Tiling(32, 128, 16384, 32, whole=8192)
_INTERPRETER = Tiling(64, 128, 2**17, 64, whole=1024)
PRE = per_chip(nvidia=Tiling(16, 256, 32768, 16, stages=3), ascend=_ASCEND, interpreter=_INTERPRETER)
POST_PRE = per_chip(nvidia=Tiling(16, 128, 32768, 8, stages=3), ascend=_ASCEND, interpreter=_INTERPRETER)
DECODE = per_chip(
    nvidia=Tiling(16, 64, 32768, 2, stages=1, per_core=2, span=2048),
    ascend=Tiling(16, 128, 16384, 16, span=2048, whole=8192),
    interpreter=Tiling(16, 64, 2**17, 8, span=64),
)
DECODE_TOKENS = per_chip(nvidia=128, ascend=32, interpreter=4)
# The streams of one chunk, where the passes take turns. On Ascend it is a third of the least L2.
CHUNK_BYTES = per_chip(nvidia=2**28, ascend=2**25, interpreter=2**17)


class Plan(NamedTuple):
    partials: int
    counters: int
    prepare: Preparation | None
    chunks: list[tuple[Launch, ...]]  # the first pass, then the second


@plan
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    fused: bool,
    norm: bool,
    options: tuple[Any, ...],
) -> Plan:
    tokens, n, width, mixes = sizes
    itemsize = dtype.itemsize
    iters, *epsilons, deepseek = options
    shape, early = shape_of(n, width, mixes, strides[:3]), handover.available(device)
    decode = tokens <= DECODE_TOKENS
    tiling = DECODE if decode else POST_PRE if fused else PRE
    slicing = slicing_of(device, shape, itemsize, tiling.columns, tiling.weights, wide=fused, paired=True)
    slices, all_tiles = slicing.SLICES, cdiv(tokens, tiling.tokens)
    overlap = early and not decode
    step = max(all_tiles if overlap else min(all_tiles, CHUNK_BYTES // (tiling.tokens * n * width * itemsize)), 1)

    collapse_columns = ceil_pow2(width)
    if n * collapse_columns * itemsize > 2 * tiling.whole * (2 if norm and not (fused or ASCEND) else 1):
        collapse_columns = floor_pow2(tiling.whole // (n * itemsize))
    span = cdiv(width, collapse_columns) * collapse_columns
    if tiling.span and not norm:
        span = collapse_columns = min(collapse_columns, tiling.span)
    spans = cdiv(width, span)
    collapse_strides = (n * width, width) if fused else strides[:2]

    def first_pass(first: int, tiles: int) -> Launch:
        groups = min(max(cores(device) * tiling.per_core // slices, 1), tiles)
        return Launch(
            project_kernel,
            programs(groups * slices, device, cube=True),
            *(tokens, first, tiles, groups, *strides),
            early=early and not decode,
            S=shape,
            TOKENS=tiling.tokens,
            W=slicing,
            STAGES=tiling.stages,
            EARLY=early,
        )

    def second_pass(first: int, tiles: int, weights: int, spans: int) -> Launch:
        return Launch(
            collapse_kernel,
            programs(tiles * (weights + tiling.tokens * spans), device),
            *(tokens, first, tiles, *collapse_strides, iters, *map(float, epsilons)),
            early=early,
            S=shape,
            TOKENS=tiling.tokens,
            SLICES=slices,
            SPAN=span,
            COLUMNS=collapse_columns,
            WEIGHTS=weights,
            SPANS=spans,
            DEEPSEEK=deepseek,
            EARLY=early,
        )

    weights = tiling.tokens // tiling.weighed
    roles = [(weights, 0), (0, spans)] if ASCEND else [(weights, spans)]
    ranges = [(first, min(step, all_tiles - first)) for first in range(0, all_tiles, step)]
    chunks = [(first_pass(*tiles), *[second_pass(*tiles, *role) for role in roles]) for tiles in ranges]
    counters = all_tiles * overlap
    prepare = None if decode or not tokens else plan_preparation(device, dtype, shape, slicing, counters)
    return Plan(step * slices * (mixes + 1) * tiling.tokens, counters, prepare, chunks)


def post_inputs(
    f: Tensor | None, x: Tensor, post: Tensor | None, comb: Tensor | None
) -> tuple[tuple[Any, ...], tuple[int, ...], tuple[int, int, int]]:
    """x, f, post and comb as the kernels read them; their five strides; the numbers of tokens, streams and columns."""
    *_, n, width = x.shape
    sizes = x.numel() // (n * width), n, width
    streams, strides = as_streams(x, n, width)
    if f is None:
        return (streams, None, None, None), (*strides, 0, 0, 0), sizes
    (f, f_strides), (post, post_stride), (comb, comb_stride) = (
        as_streams(f, 1, width),
        as_rows(post, n),
        as_rows(comb, n * n),
    )
    return (streams, f, post, comb), (*strides, f_strides[0], post_stride, comb_stride), sizes


def post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    inputs, strides, sizes = post_inputs(f, x, post, comb)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    plan_post(x.device, *sizes, strides)(*inputs, out)
    return out


def pre(
    sources: tuple[Any, ...],
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    outputs: tuple[Any, ...],
    options: tuple[Any, ...],
) -> None:
    """Fill `outputs`: x', y, post', comb' and the statistics.

    `sources` are f, x, post and comb. Without f there is no x', and for the head no post' or comb'.
    `options` are iters, eps, rms_eps, norm_eps and whether the convention is DeepSeek's.
    """
    x, (out, y, post, comb, stats) = sources[1], outputs
    inputs, strides, sizes = post_inputs(*sources)
    plan = _plan(x.device, x.dtype, (*sizes, fn.shape[0]), strides, out is not None, norm_weight is not None, options)
    fn, scale, base = fn.contiguous(), scale.contiguous(), base.contiguous()
    norm_weight = None if norm_weight is None else norm_weight.contiguous()
    partials = stats.new_empty(plan.partials)
    counters = stats.new_empty(plan.counters, dtype=torch.int32) if plan.counters else None
    prepared = plan.prepare(x, fn, counters) if plan.prepare else None
    for first_pass, *second_passes in plan.chunks:
        first_pass(*inputs, fn, prepared, out, partials, counters)
        for launch in second_passes:
            launch(
                inputs[0] if out is None else out, scale, base, norm_weight, partials, counters, stats, y, post, comb
            )
