"""hc_collapse: y from a given pre, and its backward. Both kernels run on the vector cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.blocks import load_block
from ...common.partials import sum_partials
from ...common.streams import weighted_sum
from ...runtime import Launch, cdiv, cores, empty, plan, programs
from ...target import fresh, widen
from ..factors import find_collapse_factors
from ..formulas import norm_backward
from ..shape import Shape, shape_of
from .collapse import STREAMS_ROOM, collapse_cut, collapse_tokens
from .norm_products import token_products
from .tiles import (
    load_streams,
    load_table,
    load_tile,
    rows_of,
    scalars_of,
    share_of,
    share_range,
    store_tiles,
    vector_cut,
    zeros,
)

# Bytes of the 192 KiB Unified Buffer for the backward's tiles.
ROOM = 160 * 1024
# A program takes at most this many tokens at a time, and fetches their weights together.
SHARE = tl.constexpr(64)


@triton.jit(do_not_specialize=["tokens", "share"])
def collapse_alone_kernel(
    x: tl.tensor,
    given_pre: tl.tensor,
    norm_weight: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """y [tokens, D] from x [tokens, N, D] and given_pre [tokens, N]."""
    for piece in range(tl.program_id(0), tl.cdiv(tokens, share), tl.num_programs(0)):
        rows = share_range(piece, tokens, share)
        pre = load_block(given_pre, N, rows, 1, N, SHARE).reshape(N, SHARE)
        collapse_tokens(x, norm_weight, y, pre, rows, norm_eps, CUT, STREAMS_ROOM)


@triton.jit(do_not_specialize=["tokens", "share"])
def collapse_gradients_kernel(
    x: tl.tensor,
    grad_y: tl.tensor,
    norm_weight: tl.tensor,
    stats: tl.tensor,
    factors: tl.tensor,
    grad_x: tl.tensor,
    norm_shares: tl.tensor,
    tokens: tl.tensor,
    share: tl.tensor,
    SHAPE: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """grad_x[i] = pre[i] * (gradient of y before the norm). The rows of norm_shares [rows, D] add up to norm_weight's.

    A program takes one tile of `share` tokens at a time, and leaves a row's tile of norm_shares for them.
    """
    for work in range(tl.program_id(0), tl.cdiv(tokens, share) * CUT.TILES, tl.num_programs(0)):
        rows, tile, norm_share = share_range(work // CUT.TILES, tokens, share), work % CUT.TILES, zeros(CUT.SIZE)
        of_stats = load_table(stats, rows, SHAPE.stats.length, SHARE)
        if norm_weight is not None:
            of_factors = load_table(factors, rows, SHAPE.factors.length, SHARE)
            weight = widen(load_tile(norm_weight, 0, tile, CUT))
        for row in range(rows.length):
            token, pre = rows.first + row, scalars_of(of_stats, row * SHAPE.stats.length + SHAPE.stats.pre, SHAPE.N)
            dy = widen(load_tile(grad_y, token, tile, CUT))
            if norm_weight is not None:
                y = weighted_sum(rows_of(widen(load_streams(x, token, tile, SHAPE.N, CUT))), pre)
                of_dy, of_y = scalars_of(of_factors, row * SHAPE.factors.length + SHAPE.factors.of_dy, 2)
                dy, of_token = norm_backward(y, dy, weight, of_dy, of_y)
                norm_share += of_token
            store_tiles(grad_x, token, tile, [dy * gate for gate in pre], CUT)
        if norm_weight is not None:
            store_tiles(norm_shares, work // CUT.TILES, tile, (fresh(norm_share),), CUT)


@plan
def _plan(device: torch.device, tokens: int, n: int, width: int, itemsize: int, norm: bool, norm_eps: float) -> Launch:
    share, tiles = share_of(tokens, cores(device), SHARE.value), collapse_cut(n, width, itemsize, norm)
    grid = programs(cdiv(tokens, share), device)
    return Launch(collapse_alone_kernel, grid, tokens=tokens, share=share, norm_eps=float(norm_eps), N=n, CUT=tiles)


@plan
def _plan_gradients(device: torch.device, tokens: int, shape: Shape, itemsize: int) -> tuple[Launch, int]:
    """The launch, and the rows of its norm_shares."""
    # A column has each stream and its gradient twice as stored and once as float32, and a few more values.
    tiles = vector_cut(shape.D, ROOM // (shape.N * (4 * itemsize + 8) + 32))
    share = share_of(tokens, cores(device), SHARE.value)
    grid = programs(cdiv(tokens, share) * tiles.TILES, device)
    launch = Launch(collapse_gradients_kernel, grid, tokens=tokens, share=share, SHAPE=shape, CUT=tiles)
    return launch, cdiv(tokens, share)


def collapse(x: Tensor, given_pre: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    *batch, n, width = x.shape
    y = empty(x, *batch, width, dtype=x.dtype)
    launch = _plan(x.device, y.numel() // width, n, width, x.element_size(), norm_weight is not None, norm_eps)
    launch.run(x=x.contiguous(), given_pre=given_pre, norm_weight=norm_weight, y=y)
    return y


def collapse_backward(
    grad_y: Tensor, x: Tensor, given_pre: Tensor, norm_weight: Tensor | None, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    (*_, n, width), tokens, norm = x.shape, x.shape[:-2].numel(), norm_weight is not None
    streams, grad_y, shape = x.contiguous().view(-1, n, width), grad_y.contiguous(), shape_of(n, width, 0, 1)
    products, stride = token_products(streams, grad_y, norm_weight, given_pre, shape)
    factors, grad_pre = find_collapse_factors(products, stride, given_pre, norm_eps if norm else None, shape)
    launch, rows = _plan_gradients(x.device, tokens, shape, x.element_size())
    grad_x, norm_shares = empty(x, *x.shape, dtype=x.dtype), empty(x, rows, width if norm else 0)
    launch.run(
        x=streams,
        grad_y=grad_y,
        norm_weight=norm_weight,
        stats=given_pre,
        factors=factors,
        grad_x=grad_x,
        norm_shares=norm_shares,
    )
    return grad_x, grad_pre, sum_partials(norm_shares)
