"""The kernels of hc_split_sinkhorn. A tile is a block of GROUP tokens, one on each lane."""

import triton
import triton.language as tl

from ..common.blocks import load_block
from ..common.mixes import Mixes
from ..common.mixing_weights import comb_matrix, load_parameters, logits_of, post_gate, pre_gate, weights_backward
from ..common.ranges import tile_range
from ..target import load_mixes, store_block, store_mixes

POST_SCALE = tl.constexpr(2.0)


@triton.jit(do_not_specialize=["tokens", "iters"])
def split_sinkhorn_kernel(
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    tokens: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    mixes_stride: tl.tensor,
    N: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The gates pre and post [tokens, N] and the matrix comb [tokens, N, N], of mixes [tokens, (2 + N) * N]."""
    parameters = load_parameters(scale, base, N, GROUP)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, GROUP)
        logits = logits_of(load_mixes(mixes, mixes_stride, rows, N, GROUP), parameters)
        store_block(pre, N, rows, pre_gate(logits.pre, eps), 1, N)
        store_block(post, N, rows, post_gate(logits.post, POST_SCALE), 1, N)
        store_block(comb, N * N, rows, comb_matrix(logits.comb, iters, eps, N, DEEPSEEK), N, N)


@triton.jit(do_not_specialize=["tokens", "iters"])
def split_sinkhorn_backward_kernel(
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    grad_pre: tl.tensor,
    grad_post: tl.tensor,
    grad_comb: tl.tensor,
    grad_mixes: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    mixes_stride: tl.tensor,
    pre_stride: tl.tensor,
    post_stride: tl.tensor,
    comb_stride: tl.tensor,
    N: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """grad_mixes [tokens, (2 + N) * N], and in partials[tile] the tile's share of the gradients of base, then scale.

    The gradient of an output that the loss does not use is None.
    """
    MIXES: tl.constexpr = (2 + N) * N
    parameters = load_parameters(scale, base, N, GROUP)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, GROUP)
        loaded = load_mixes(mixes, mixes_stride, rows, N, GROUP)
        given = Mixes(
            load_block(grad_pre, pre_stride, rows, 1, N, GROUP),
            load_block(grad_post, post_stride, rows, 1, N, GROUP),
            load_block(grad_comb, comb_stride, rows, N, N, GROUP),
        )
        partial = partials + tl.cast(tile, tl.int64) * (MIXES + 3)
        grads = weights_backward(loaded, parameters, given, partial, rows, iters, eps, POST_SCALE, N, DEEPSEEK)
        store_mixes(grad_mixes, MIXES, rows, grads, N)
