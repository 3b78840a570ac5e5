"""Schedules the layer's backward: token_gradients.py, then stream_gradients.py, then the sums of their partials."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lanes import as_rows
from .layer_forward import post_inputs
from .operands import Preparation, plan_preparation, slicing_of
from .partials import sum_partials
from .platform import Launch, cdiv, ceil_pow2, cores, floor_pow2, per_chip, plan, programs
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


WITH_PRE = per_chip(
    nvidia=Tiling(16, 64, 16384, 4, 3, 2), ascend=Tiling(16, 64, 8192), interpreter=Tiling(64, 128, 2**17)
)
POST_ALONE = per_chip(nvidia=Tiling(1, 512, 2**17, 1, 1, 64), ascend=Tiling(1, 1024, 2**17), interpreter=WITH_PRE)
# (values of all streams in a tile, warps)
INNER_PRODUCTS = per_chip(nvidia=(4096, 4), ascend=(4096, 4))
# The matrix units round each addition towards zero, so a program adds up no more tokens than this.
MOST_TOKENS = 16384


def _groups(slices: int, tiles: int, least: int, slots: int) -> int:
    """How many programs share a slice: the fewest that keep about as many of the chip's `slots` busy as any count."""
    counts = range(least, max(least + 4, 3 * slots // slices) + 1)
    busy = {count: count * slices / (cdiv(count * slices, slots) * slots) for count in counts}
    return min(next(count for count in counts if busy[count] >= max(busy.values()) - 0.05), tiles)


@plan
def _plan_streams(
    device: torch.device, tokens: int, shape: Shape, dtype: torch.dtype, strides: tuple[int, ...]
) -> tuple[Preparation, Launch, int, int]:
    """The operands of fn, the launch, its slices and its groups."""
    tiling = WITH_PRE if shape.MIXES else POST_ALONE
    slicing = slicing_of(shape, dtype.itemsize, tiling.columns, tiling.weights, wide=True, paired=False)
    slices = slicing.SLICES
    least = max(cdiv(tokens, MOST_TOKENS), 1)
    groups = _groups(slices, cdiv(tokens, tiling.tokens), least, cores(device) * tiling.per_sm)
    launch = Launch(
        stream_gradients_kernel,
        programs(groups * slices, device, cube=shape.MIXES > 0),
        *(tokens, groups, *strides),
        warps=tiling.warps,
        S=shape,
        TOKENS=tiling.tokens,
        W=slicing,
        STAGES=tiling.stages,
    )
    return plan_preparation(device, dtype, shape, slicing), launch, slices, groups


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
) -> tuple[Tensor, ...]:
    """Five gradients: of x; of f; of comb, then post; of fn, then norm_weight; of base, then scale.

    The last three are flat and float32, and what does not apply is empty. `grads` are those of x', y, post' and comb';
    `sources` are f, x, post and comb; `weights` are fn, scale, base and norm_weight. Any may be None but x.
    """
    x, (n, width) = sources[1], sources[1].shape[-2:]
    fn, scale, base, norm_weight = (None if weight is None else weight.contiguous() for weight in weights)
    inputs, strides, tokens = post_inputs(*sources)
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
        partials = floats(tiles, len(base) + len(scale))
        first(*inputs, grad_y, norm_weight, stats, products)
        second(stats, scale, base, products, grad_post, grad_comb, factors, partials)
        grad_gates = sum_partials(partials)

    prepare, launch, slices, groups = _plan_streams(x.device, tokens, shape, x.dtype, strides + out_strides)
    prepared = None if fn is None else prepare(x, fn)
    f = sources[0]
    grad_x, grad_f = x.new_empty(x.shape), floats(0) if f is None else f.new_empty(f.shape)
    token_partials = floats(slices, 0 if f is None else tokens * (n * n + n))
    weight_partials = floats(groups, sum(weight.numel() for weight in (fn, norm_weight) if weight is not None))
    launch(
        *inputs,
        grad_out,
        grad_y,
        fn,
        prepared,
        norm_weight,
        stats,
        factors,
        grad_x,
        grad_f,
        token_partials,
        weight_partials,
    )
    return grad_x, grad_f, sum_partials(token_partials), sum_partials(weight_partials), grad_gates
