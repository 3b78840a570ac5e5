"""The inner products that the backward needs when y has a norm.

They are the vector cores' work, as the cube could get neither y before the norm nor norm_weight * dy from memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.ranges import Range
from ...runtime import Launch, cdiv, cores, empty, plan, programs
from ...target import fresh, widen
from ..shape import Shape
from .inner_products import products_with_grad_y
from .tiles import (
    collapsed,
    load_streams,
    load_table,
    load_tile,
    rows_of,
    scalars_of,
    share_of,
    share_range,
    vector_cut,
    zeros,
)

# Bytes of the 192 KiB Unified Buffer for the tiles.
ROOM = 160 * 1024
# A program takes at most this many tokens at a time, and fetches their weights together.
SHARE = tl.constexpr(16)


@triton.jit(do_not_specialize=["tokens", "share"])
def norm_products_kernel(
    x: tl.tensor,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    products: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    SHAPE: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """products [tokens, 2, N] = <x[i], norm_weight * dy>, then <x[i], y> for y = sum_j pre[j] * x[j].

    The streams are one matrix, so that an instruction serves them all. Each tile is reduced at once, which
    leaves room for long tiles.
    """
    N: tl.constexpr = SHAPE.N
    for piece in range(tl.program_id(0), tl.cdiv(tokens, share), tl.num_programs(0)):
        first, count = share_range(piece, tokens, share)
        table = load_table(stats, Range(first, count), SHAPE.stats.length, SHARE)
        for row in range(count):
            token, pre = first + row, scalars_of(table, row * SHAPE.stats.length + SHAPE.stats.pre, N)
            with_grad, with_y = zeros(N), zeros(N)
            for tile in range(CUT.TILES):
                streams = widen(load_streams(x, token, tile, N, CUT))
                grad = widen(load_tile(grad_y, token, tile, CUT)) * widen(load_tile(norm_weight, 0, tile, CUT))
                y = collapsed(rows_of(streams), pre)
                with_grad += tl.sum(streams * grad[None, :], 1)
                with_y += tl.sum(streams * y[None, :], 1)
            at = products + token * (2 * N) + tl.arange(0, N)
            tl.store(at, fresh(with_grad))
            tl.store(at + N, fresh(with_y))


@plan
def _plan(device: torch.device, tokens: int, shape: Shape, itemsize: int) -> Launch:
    # A column has each input twice as stored and once as float32, and for each stream one product.
    tiles = vector_cut(shape.D, ROOM // ((shape.N + 2) * (2 * itemsize + 4) + shape.N * 4))
    share = share_of(tokens, cores(device), SHARE.value)
    grid = programs(cdiv(tokens, share), device)
    return Launch(norm_products_kernel, grid, tokens=tokens, share=share, SHAPE=shape, CUT=tiles)


def token_products(
    streams: Tensor, grad_y: Tensor, norm_weight: Tensor | None, stats: Tensor, shape: Shape
) -> tuple[Tensor, int]:
    """The `products` that ../factors.py needs, and the stride of their rows. Without a norm the cube finds them."""
    if norm_weight is None:
        return products_with_grad_y(streams, grad_y)
    products = empty(streams, len(streams), 2 * shape.N)
    launch = _plan(streams.device, len(streams), shape, streams.element_size())
    launch.run(x=streams, grad_y=grad_y, norm_weight=norm_weight, stats=stats, products=products)
    return products, 2 * shape.N
