"""Schedules the layer's forward: project.py, then collapse.py while the streams are still in L2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import handover
from .collapse import collapse_kernel
from .lanes import as_rows
from .platform import ASCEND, INTERPRETED, Launch, cdiv, ceil_pow2, cores, floor_pow2, per_chip, plan, programs
from .post import plan_post
from .project import project_kernel
from .streams import Shape, as_streams, shape_of


class Tiling(NamedTuple):
    tokens: int
    columns: int  # at most; fn's slice must fit `weights`
    weights: int  # values of fn on chip, over all streams and with padding
    warps: int = 4
    stages: int | None = None
    per_sm: int = 1
    span: int = 2**30  # columns that one piece of work collapses
    collapse_values: int = 16384  # of all streams, at a time
    collapse_warps: int = 4


PRE = per_chip(nvidia=Tiling(32, 128, 32768, 4, 3, 1), ascend=Tiling(32, 128, 16384, collapse_values=8192), interpreter=Tiling(64, 128, 2**17))
POST_PRE = per_chip(nvidia=Tiling(16, 128, 32768, 4, 3, 1), ascend=Tiling(16, 128, 16384, collapse_values=8192), interpreter=PRE)
DECODE = per_chip(nvidia=Tiling(16, 128, 32768, 4, 1, 2, 1024), ascend=None)
DECODE_TOKENS = 128
# The streams of one chunk where the passes take turns: about a third of the least L2.
CHUNK_BYTES = per_chip(nvidia=2**28, ascend=2**25, interpreter=2**17)
OVERLAP = True


class Plan(NamedTuple):
    shape: Shape
    partials: int
    counters: int
    chunks: list[tuple[Launch, ...]]  # the first pass, then the second


def slice_columns(tiling: Any, shape: Shape, rows: int, itemsize: int) -> int:
    """The columns of each stream in a program's slice. float32 streams take twice the room."""
    room = floor_pow2(tiling.weights // (shape.N * rows * itemsize // 2))
    return max(min(room, tiling.columns * 2 // itemsize, ceil_pow2(shape.D)), 16)


def operand_rows(shape: Shape) -> int:
    return max(ceil_pow2(shape.MIXES), per_chip(nvidia=32, ascend=16))


@plan
def _plan(
    device: torch.device, sizes: tuple[int, ...], strides: tuple[int, ...], fused: bool, norm: bool, options: tuple[Any, ...]
) -> Plan:
    tokens, n, width, mixes, itemsize = sizes
    iters, *epsilons, deepseek = options
    shape, early = shape_of(n, width, mixes, strides[:3]), handover.available(device)
    decode = DECODE is not None and tokens <= DECODE_TOKENS and not INTERPRETED
    tiling = DECODE if decode else POST_PRE if fused else PRE
    rows = operand_rows(shape)
    columns = slice_columns(tiling, shape, rows, itemsize)
    slices, all_tiles = cdiv(width, columns), cdiv(tokens, tiling.tokens)
    overlap = early and not decode and OVERLAP
    step = max(all_tiles if overlap else min(all_tiles, CHUNK_BYTES // (tiling.tokens * n * width * itemsize)), 1)

    collapse_columns = min(floor_pow2(tiling.collapse_values * 2 // (n * itemsize)), ceil_pow2(width))
    if not norm:
        collapse_columns = min(collapse_columns, tiling.span, max(width & -width, 1024))
    span = min(cdiv(width, collapse_columns) * collapse_columns, 2**30 if norm else tiling.span)
    spans = cdiv(width, span)
    collapse_strides = (n * width, width) if fused else strides[:2]

    def first_pass(first: int, tiles: int) -> Launch:
        groups = min(max(cores(device) * tiling.per_sm // slices, 1), tiles)
        return Launch(
            project_kernel,
            programs(groups * slices, device, cube=True),
            *(tokens, first, tiles, groups, *strides),
            warps=tiling.warps,
            S=shape,
            TOKENS=tiling.tokens,
            COLUMNS=columns,
            ROWS=rows,
            STAGES=tiling.stages,
            EARLY=early,
        )

    def second_pass(first: int, tiles: int, weights: int, spans: int) -> Launch:
        return Launch(
            collapse_kernel,
            programs(tiles * (weights + tiling.tokens * spans), device),
            *(tokens, first, tiles, *collapse_strides, iters, *map(float, epsilons)),
            warps=tiling.collapse_warps,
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

    roles = [(1, 0), (0, spans)] if ASCEND else [(1, spans)]
    ranges = [(first, min(step, all_tiles - first)) for first in range(0, all_tiles, step)]
    chunks = [(first_pass(*tiles), *[second_pass(*tiles, *role) for role in roles]) for tiles in ranges]
    return Plan(shape, step * slices * (mixes + 1) * tiling.tokens, all_tiles * overlap, chunks)


def post_inputs(
    f: Tensor | None, x: Tensor, post: Tensor | None, comb: Tensor | None
) -> tuple[tuple[Any, ...], tuple[int, ...], int]:
    """x, f, post and comb as the kernels read them; their five strides; the number of tokens."""
    n, width = x.shape[-2:]
    (streams, strides), (f, f_strides) = as_streams(x, n, width), as_streams(f, 1, width)
    (post, post_stride), (comb, comb_stride) = as_rows(post, n), as_rows(comb, n * n)
    return (streams, f, post, comb), (*strides, f_strides[0], post_stride, comb_stride), x.numel() // (n * width)


def post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    inputs, strides, tokens = post_inputs(f, x, post, comb)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    plan_post(x.device, tokens, *x.shape[-2:], strides)(*inputs, out)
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
    inputs, strides, tokens = post_inputs(*sources)
    sizes = tokens, *x.shape[-2:], fn.shape[0], x.itemsize
    plan = _plan(x.device, sizes, strides, out is not None, norm_weight is not None, options)
    fn, scale, base = fn.contiguous(), scale.contiguous(), base.contiguous()
    norm_weight = None if norm_weight is None else norm_weight.contiguous()
    partials = stats.new_empty(plan.partials)
    counters = stats.new_zeros(plan.counters, dtype=torch.int32) if plan.counters else None
    for first_pass, *second_passes in plan.chunks:
        first_pass(*inputs, fn, out, partials, counters)
        for launch in second_passes:
            launch(inputs[0] if out is None else out, scale, base, norm_weight, partials, counters, stats, y, post, comb)
