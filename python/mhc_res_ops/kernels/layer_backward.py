"""Schedules the layer's backward: token_gradients.py, then stream_gradients.py, then the sums of their partials."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lanes import as_rows
from .layer_forward import CHUNK_BYTES, post_inputs
from .operands import Preparation, Slicing, plan_preparation, slicing_of
from .partials import sum_partials
from .platform import ASCEND, Launch, cdiv, ceil_pow2, cores, floor_pow2, per_chip, plan, programs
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


_INTERPRETER = Tiling(64, 128, 2**17)
WITH_PRE = per_chip(nvidia=Tiling(16, 64, 16384, 4, 3, 2), ascend=Tiling(1, 1024, 2**17), interpreter=_INTERPRETER)
# Ascend's cube and vector cores want tiles of different shapes, so the two products get launches of their own. The
# first hands over to the vector cores in L2, a chunk of tokens at a time.
ASCEND_THROUGH_FN = Tiling(32, 128, 16384)
ASCEND_GRAD_FN = Tiling(16, 64, 8192)
POST_ALONE = per_chip(nvidia=Tiling(1, 512, 2**17, 1, 1, 64), ascend=Tiling(1, 1024, 2**17), interpreter=_INTERPRETER)
# (values of all streams in a tile, warps)
INNER_PRODUCTS = per_chip(nvidia=(4096, 4), ascend=(4096, 4))
# The matrix units round each addition towards zero, so a program adds up no more tokens than this.
MOST_TOKENS = 16384


def _groups(slices: int, tiles: int, least: int, slots: int) -> int:
    """How many programs share a slice: what fills the chip's `slots` once, or more often if that leaves fewer idle."""
    first = cdiv(least * slices, slots)
    counts = {waves: waves * slots // slices for waves in range(first, first + 3)}
    best = max(count / waves for waves, count in counts.items())
    return min(next(count for waves, count in counts.items() if count / waves >= 0.95 * best), tiles)


class StreamPlan(NamedTuple):
    prepare: Preparation
    chunks: list[tuple[Launch | None, Launch]]  # the product with fn if it runs by itself, then the gradient of x
    weights: Launch | None  # the gradient of fn if it runs by itself
    through_fn: int  # values in the buffer between a chunk's launches
    slices: int  # partial sums for post and comb
    groups: int  # partial sums for the weights


@plan
def _plan_streams(
    device: torch.device, tokens: int, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...]
) -> StreamPlan:
    def slicing(tiling: Tiling) -> Slicing:
        return slicing_of(device, shape, dtype.itemsize, tiling.columns, tiling.weights, wide=True, paired=False)

    def groups(tiling: Tiling, count: int) -> int:
        least = max(cdiv(count, MOST_TOKENS), 1)
        return _groups(slicing(tiling).SLICES, cdiv(count, tiling.tokens), least, cores(device) * tiling.per_sm)

    def launch(tiling: Tiling, first: int, count: int) -> Launch:
        return Launch(
            stream_gradients_kernel,
            programs(groups(tiling, count) * slicing(tiling).SLICES, device, cube=tiling.tokens > 1),
            *(tokens, first // tiling.tokens, cdiv(count, tiling.tokens), groups(tiling, count), *strides),
            warps=tiling.warps,
            S=shape,
            TOKENS=tiling.tokens,
            W=slicing(tiling),
            STAGES=tiling.stages,
        )

    tiling = WITH_PRE if shape.MIXES else POST_ALONE
    slices = slicing(tiling).SLICES
    if not (ASCEND and shape.MIXES):
        prepare = plan_preparation(device, dtype, shape, slicing(tiling))
        return StreamPlan(prepare, [(None, launch(tiling, 0, tokens))], None, 0, slices, groups(tiling, tokens))
    product, values = ASCEND_THROUGH_FN, shape.N * shape.D
    step = max(CHUNK_BYTES // (4 * values * product.tokens), 1) * product.tokens
    ranges = [(first, min(step, tokens - first)) for first in range(0, tokens, step)]
    return StreamPlan(
        plan_preparation(device, dtype, shape, slicing(product)),
        [(launch(product, *chunk), launch(tiling, *chunk)) for chunk in ranges],
        launch(ASCEND_GRAD_FN, 0, tokens),
        min(step, tokens) * values,
        slices,
        groups(ASCEND_GRAD_FN, tokens),
    )


@plan
def _plan_tokens(
    device: torch.device, tokens: int, shape: Shape, strides: tuple[int, ...], norm: bool, options: tuple[Any, ...]
) -> tuple[Launch, Launch, int]:
    """The two launches, and the tiles of the second."""
    iters, eps, _, norm_eps, deepseek = options
    values, warps = INNER_PRODUCTS
    columns, group = min(floor_pow2(values // shape.N), ceil_pow2(shape.D)), BACKWARD_GROUP[shape.N]
    tiles = cdiv(tokens, group)
    first = Launch(
        inner_products_kernel, programs(tokens, device), tokens, *strides[:6], warps=warps, S=shape, COLUMNS=columns
    )
    scalars = tokens, *strides[6:], iters, float(eps), float(norm_eps)
    second = Launch(
        factors_kernel, programs(tiles, device), *scalars, warps=1, S=shape, GROUP=group, NORM=norm, DEEPSEEK=deepseek
    )
    return first, second, tiles


def backward(
    grads: tuple[Any, ...],
    sources: tuple[Any, ...],
    weights: tuple[Any, ...],
    stats: Tensor | None,
    options: tuple[Any, ...],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Five gradients: of x; of f; of comb, then post; of fn, then norm_weight; of base, then scale.

    The last three are flat and float32, and what does not apply is empty. `grads` are those of x', y, post' and comb';
    `sources` are f, x, post and comb; `weights` are fn, scale, base and norm_weight. Any may be None but x.
    """
    x = sources[1]
    fn, scale, base, norm_weight = (None if weight is None else weight.contiguous() for weight in weights)
    inputs, strides, (tokens, n, width) = post_inputs(*sources)
    grad_y = x.new_zeros(width).expand(tokens, width) if grads[1] is None and fn is not None else grads[1]
    (grad_out, out_strides), (grad_y, y_strides) = as_streams(grads[0], n, width), as_streams(grad_y, 1, width)
    strides += y_strides[:1]
    shape = shape_of(n, width, 0 if fn is None else len(fn), (*strides[:3], y_strides[0], *out_strides))

    def floats(*size: int) -> Tensor:
        return x.new_empty(size, dtype=torch.float32)

    factors, grad_gates = None, floats(0)
    if fn is not None:
        (grad_post, post_stride), (grad_comb, comb_stride) = as_rows(grads[2], n), as_rows(grads[3], n * n)
        first, second, tiles = _plan_tokens(
            x.device, tokens, shape, (*strides, post_stride, comb_stride), norm_weight is not None, options
        )
        products, factors = floats(tokens, 2 * n), floats(tokens, shape.factors)
        partials = floats(tiles, len(fn) + len(weights[1]))
        first(*inputs, grad_y, norm_weight, stats, products)
        second(stats, scale, base, products, grad_post, grad_comb, factors, partials)
        grad_gates = sum_partials(partials)

    plan = _plan_streams(x.device, tokens, shape, x.dtype, strides + out_strides)
    f, prepared = sources[0], None if fn is None else plan.prepare(x, fn)
    grad_x, grad_f = x.new_empty(x.shape), floats(0) if f is None else f.new_empty(f.shape)
    of_tokens = floats(plan.slices, 0 if f is None else tokens * (n * n + n))
    of_weights = floats(plan.groups, sum(weight.numel() for weight in (fn, norm_weight) if weight is not None))
    through_fn = floats(plan.through_fn) if plan.weights else None

    def run(
        launch: Launch,
        prepared: Tensor | None,
        through_fn: Tensor | None,
        grad_x: Tensor | None,
        of_weights: Tensor | None,
    ) -> None:
        launch(
            *inputs,
            grad_out,
            grad_y,
            fn,
            prepared,
            norm_weight,
            stats,
            factors,
            through_fn,
            grad_x,
            grad_f,
            of_tokens,
            of_weights,
        )

    for product, streams in plan.chunks:
        if product:
            run(product, prepared, through_fn, None, None)
            run(streams, None, through_fn, grad_x, None)
        else:
            run(streams, prepared, None, grad_x, None if fn is None else of_weights)
    if plan.weights:
        run(plan.weights, None, None, None, of_weights)
    return grad_x, grad_f, sum_partials(of_tokens), sum_partials(of_weights), grad_gates
