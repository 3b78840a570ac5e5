"""Schedules the layer's backward: token_gradients.py, then stream_gradients.py, then the sums of their partials."""

from typing import NamedTuple

import torch
from torch import Tensor

from .lanes import as_rows
from .layer_arguments import Gradients, Options, Sources, Weights
from .layer_forward import post_inputs
from .operands import Preparation, Slicing, plan_preparation, slicing_of
from .partials import sum_partials
from .runtime import Launch, cdiv, cores, empty, floor_pow2, per_chip, plan, programs, shrink
from .split_sinkhorn import BACKWARD_GROUP
from .stream_gradients import stream_gradients_kernel
from .streams import Shape, as_streams, shape_of
from .token_gradients import factors_kernel, inner_products_kernel


class Tiling(NamedTuple):
    tokens: int
    columns: int  # at most; fn's slice must fit `weights`
    weights: int  # values of fn on chip, over all streams and with padding
    warps: int = 4
    stages: int | None = None
    per_sm: int = 1


_INTERPRETER = Tiling(64, 512, 2**17)
WITH_PRE = per_chip(nvidia=Tiling(16, 64, 16384, 4, 3, 2), ascend=None, interpreter=_INTERPRETER)
# For a bare hc_pre, with no norm and no other gradient of the streams to add, taller tiles fit.
PRE_ALONE = per_chip(nvidia=Tiling(32, 64, 16384, 4, 3, 2), ascend=None, interpreter=_INTERPRETER)
# With hc_post, a thread holds the weights of each token that it has values of. With narrow accesses, more warps keep
# that to one token.
NARROW = per_chip(nvidia=Tiling(16, 64, 16384, 8, 3), ascend=None, interpreter=_INTERPRETER)
# On Ascend the two products get launches of their own, and so tiles of their own shapes, as its cube and vector cores
# need. So they do where a slice of fn that fits on chip is too narrow for hc_post's sums over its columns. The first
# hands over to the second a chunk of tokens at a time, on Ascend in L2.
THROUGH_FN = per_chip(nvidia=Tiling(64, 64, 16384, 4, 2, 2), ascend=Tiling(32, 128, 16384), interpreter=_INTERPRETER)
GRAD_X = per_chip(nvidia=Tiling(1, 128, 2**18, 1, 1, 64), ascend=Tiling(1, 1024, 2**17), interpreter=_INTERPRETER)
GRAD_FN = per_chip(nvidia=Tiling(32, 64, 16384, 8, 3), ascend=Tiling(16, 64, 8192), interpreter=_INTERPRETER)
THROUGH_FN_BYTES = per_chip(nvidia=2**28, ascend=2**25, interpreter=2**17)
POST_ALONE = per_chip(nvidia=Tiling(1, 512, 2**17, 1, 1, 64), ascend=Tiling(1, 1024, 2**17), interpreter=_INTERPRETER)
# (values of all streams in a tile, warps)
INNER_PRODUCTS = per_chip(nvidia=(4096, 4), ascend=(4096, 4))
# The matrix units round each addition towards zero, so a program adds up no more tokens than this.
MOST_TOKENS = 16384
# What it costs a program to load its slice of fn and to store that slice's gradient: the less of these two.
SETUP_TILES, SETUP_TOKENS = 4, 64
# Bytes of partial sums for post and comb that get memory of their own.
OWN_PARTIALS = per_chip(nvidia=2**25, ascend=2**25, interpreter=2**12)
# The others start at a multiple of this many values of the gradient, so that they are aligned as a new tensor is.
BORROWED_ALIGN = 8


def _whole_pass(shape: Shape, itemsize: int, with_post: bool, bare: bool) -> Tiling | None:
    """The tiles of the pass over the streams, if it is one launch."""
    if not shape.MIXES:
        return POST_ALONE
    if not with_post:
        return PRE_ALONE if shape.N <= 4 and shape.ALIGN == 8 and bare else WITH_PRE
    if shape.N > 4:
        return None
    return NARROW if itemsize == 2 and shape.ALIGN in (2, 4) else WITH_PRE


def _groups(slices: int, tiles: int, setup: float, least: int, slots: int) -> int:
    """How many programs share a slice: what fills the chip's `slots` once, or more often if that leaves fewer idle."""
    first = cdiv(least * slices, slots)
    counts = {waves: waves * slots // slices for waves in range(first, first + 3)}
    times = {count: waves * (tiles / count + setup) for waves, count in reversed(counts.items())}
    return min(min(count for count, time in times.items() if time <= 1.05 * min(times.values())), tiles)


class Part(NamedTuple):
    """The pass over the streams, for a run of tokens."""

    tokens: int
    chunks: list[tuple[Launch | None, Launch]]  # the product with fn if it runs by itself, then the gradient of x
    weights: Launch | None  # the gradient of fn if it runs by itself
    groups: int  # partial sums for the weights
    borrowed: slice | None  # the values of the gradient of x that hold the partial sums for post and comb


class StreamPlan(NamedTuple):
    prepare: Preparation
    parts: list[Part]
    through_fn: int  # values in the buffer between a chunk's launches
    slices: int  # partial sums for post and comb


@plan
def _plan_streams(
    device: torch.device,
    tokens: int,
    shape: Shape,
    dtype: torch.dtype,
    strides: tuple[int, ...],
    with_post: bool,
    bare: bool,
) -> StreamPlan:
    """Many partial sums for post and comb lie where later tokens will get their gradient, and are added up first."""

    def slicing(tiling: Tiling) -> Slicing:
        return slicing_of(device, shape, dtype, tiling.columns, tiling.weights, wide=True, paired=False)

    def groups(tiling: Tiling, count: int) -> int:
        least, setup = max(cdiv(count, MOST_TOKENS), 1), min(SETUP_TILES, SETUP_TOKENS / tiling.tokens)
        return _groups(slicing(tiling).SLICES, cdiv(count, tiling.tokens), setup, least, cores(device) * tiling.per_sm)

    def launch(tiling: Tiling, run: range, first: int, count: int) -> Launch:
        return Launch(
            stream_gradients_kernel,
            programs(groups(tiling, count) * slicing(tiling).SLICES, device, cube=tiling.tokens > 1),
            *(run.start, run.stop, first // tiling.tokens, cdiv(count, tiling.tokens), groups(tiling, count), *strides),
            warps=tiling.warps,
            S=shape,
            TOKENS=tiling.tokens,
            W=slicing(tiling),
            STAGES=tiling.stages,
        )

    def fitted(tiling: Tiling) -> Tiling:
        """Slices of more than four streams are too narrow to shrink, so with less shared memory the tiles must."""
        tight = shape.N > 4 and shrink(device) > 1
        return tiling._replace(tokens=min(tiling.tokens, 16), stages=1) if tight else tiling

    whole_pass = _whole_pass(shape, dtype.itemsize, with_post, bare)
    product, tiling, grad_fn = map(fitted, (whole_pass or THROUGH_FN, whole_pass or GRAD_X, GRAD_FN))
    apart = whole_pass is None
    values = shape.N * shape.D
    step = max(THROUGH_FN_BYTES // (4 * values * product.tokens), 1) * product.tokens

    def part(run: range, borrowed: slice | None) -> Part:
        whole, count = (run, run.start, len(run)), len(run)
        if not apart:
            return Part(count, [(None, launch(tiling, *whole))], None, groups(tiling, count), borrowed)
        chunks = [(run, first, min(step, run.stop - first)) for first in run[::step]]
        launches: list[tuple[Launch | None, Launch]] = [(launch(product, *c), launch(tiling, *c)) for c in chunks]
        return Part(count, launches, launch(grad_fn, *whole), groups(grad_fn, count), borrowed)

    slices, parts, first = slicing(tiling).SLICES, [], 0
    partial = slices * (shape.N + 1) * shape.N * 4 // dtype.itemsize * with_post  # of a token, in values of x
    while (tokens - first) * partial * dtype.itemsize > OWN_PARTIALS:
        room = (tokens - first) * values - BORROWED_ALIGN
        count = room // (values + partial) // product.tokens * product.tokens
        if count <= 0:
            break
        start = cdiv((first + count) * values, BORROWED_ALIGN) * BORROWED_ALIGN
        parts.append(part(range(first, first + count), slice(start, start + count * partial)))
        first += count
    parts.append(part(range(first, tokens), None))
    prepare = plan_preparation(device, dtype, shape, slicing(product))
    return StreamPlan(prepare, parts, min(step, tokens) * values * apart, slices)


@plan
def _plan_tokens(
    device: torch.device, tokens: int, shape: Shape, strides: tuple[int, ...], norm: bool, options: Options
) -> tuple[Launch, Launch, int]:
    """The two launches, and the tiles of the second."""
    values, warps = INNER_PRODUCTS
    columns, group = min(floor_pow2(values // shape.N), shape.tiled_width), BACKWARD_GROUP[shape.N]
    tiles = cdiv(tokens, group)
    first = Launch(
        inner_products_kernel, programs(tokens, device), tokens, *strides[:6], warps=warps, S=shape, COLUMNS=columns
    )
    scalars = tokens, *strides[6:], 2 * shape.N, options.sinkhorn_iters, float(options.eps), float(options.norm_eps)
    deepseek = options.convention == "deepseek"
    second = Launch(
        factors_kernel, programs(tiles, device), *scalars, warps=1, S=shape, GROUP=group, NORM=norm, DEEPSEEK=deepseek
    )
    return first, second, tiles


def backward(
    grads: Gradients, sources: Sources, weights: Weights, options: Options, stats: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Five gradients: of x; of f; of comb, then post; of fn, then norm_weight; of base, then scale.

    The last three are flat and float32, and what does not apply is empty.
    """
    x, f = sources.x, sources.f
    fn, scale, base, norm_weight = (None if weight is None else weight.contiguous() for weight in weights)
    tokens, n, width = x.shape[:-2].numel(), x.shape[-2], x.shape[-1]
    inputs, strides = post_inputs(*sources, n, width)
    grad_y = x.new_zeros(width).expand(tokens, width) if grads.y is None and fn is not None else grads.y
    (grad_out, out_strides), (grad_y, y_strides) = as_streams(grads.out, n, width), as_streams(grad_y, 1, width)
    strides += y_strides[:1]
    shape = shape_of(n, width, 0 if fn is None else fn.shape[0], (*strides[:3], y_strides[0], *out_strides))

    factors = None
    if fn is None or scale is None:
        grad_gates = empty(x, 0)
    else:
        (grad_post, post_stride), (grad_comb, comb_stride) = as_rows(grads.post, n), as_rows(grads.comb, n * n)
        first, second, tiles = _plan_tokens(
            x.device, tokens, shape, (*strides, post_stride, comb_stride), norm_weight is not None, options
        )
        products, factors = empty(x, tokens, 2 * n), empty(x, tokens, shape.factors)
        partials = empty(x, tiles, shape.MIXES + scale.shape[0])
        first(*inputs, grad_y, norm_weight, stats, products)
        second(stats, scale, base, products, grad_post, grad_comb, factors, partials)
        grad_gates = sum_partials(partials)

    bare = grad_out is None and norm_weight is None
    plan = _plan_streams(x.device, tokens, shape, x.dtype, strides + out_strides, f is not None, bare)
    prepared = None if fn is None else plan.prepare(x, fn)
    grad_x, grad_f = empty(x, *x.shape, dtype=x.dtype), empty(x, 0) if f is None else empty(x, *f.shape, dtype=f.dtype)
    through_fn = empty(x, plan.through_fn) if plan.through_fn else None
    given, saved = (*inputs, grad_out, grad_y, fn), (norm_weight, stats, factors)

    def run(part: Part) -> tuple[Tensor, Tensor]:
        if part.borrowed:
            of_tokens = grad_x.view(-1)[part.borrowed].view(torch.float32).view(plan.slices, -1)
        else:
            of_tokens = empty(x, plan.slices, 0 if f is None else part.tokens * (n * n + n))
        of_weights = empty(x, part.groups, sum(weight.numel() for weight in (fn, norm_weight) if weight is not None))
        for product, streams in part.chunks:
            if product:
                product(inputs[0], *[None] * 4, grad_y, fn, prepared, *saved, through_fn, None, grad_f, of_tokens, None)
                streams(*given, None, *saved, through_fn, grad_x, grad_f, of_tokens, None)
            else:
                streams(*given, prepared, *saved, None, grad_x, grad_f, of_tokens, None if fn is None else of_weights)
        if part.weights:
            part.weights(*given, None, *saved, None, None, grad_f, of_tokens, of_weights)
        return sum_partials(of_tokens), sum_partials(of_weights)

    of_tokens, of_weights = run(plan.parts[0])
    if len(plan.parts) > 1:
        totals = [of_tokens]
        for part in plan.parts[1:]:
            total, share = run(part)
            totals.append(total)
            of_weights += share
        of_comb, of_post = zip(*[total.tensor_split([len(total) // (n + 1) * n]) for total in totals], strict=True)
        of_tokens = torch.cat(of_comb + of_post)
    return grad_x, grad_f, of_tokens, of_weights, grad_gates
