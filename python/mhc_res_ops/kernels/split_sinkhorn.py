"""hc_split_sinkhorn: mixes [tokens, (2 + N) * N] to pre, post and comb, with one token on each lane."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .lanes import as_rows, load_block, load_parts, store_block, store_parts, tile_rows
from .mixing_weights import comb_matrix, load_parameters, logits_of, post_gate, pre_gate, weights_backward
from .partials import sum_partials
from .runtime import Launch, cdiv, empty, per_chip, plan, programs

# By N. Tokens in a tile: one warp on NVIDIA, so that few tokens still reach every multiprocessor; on Ascend, what the
# Unified Buffer holds.
FORWARD_GROUP = per_chip(
    nvidia=dict.fromkeys(range(1, 9), 32),
    ascend={1: 256, 2: 256, 3: 256, 4: 256, 5: 128, 6: 64, 7: 64, 8: 64},
    interpreter=dict.fromkeys(range(1, 9), 1024),
)
BACKWARD_GROUP = per_chip(
    nvidia=FORWARD_GROUP, ascend={1: 128, 2: 128, 3: 128, 4: 64, 5: 64, 6: 32, 7: 32, 8: 32}, interpreter=FORWARD_GROUP
)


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
    parameters = load_parameters(scale, base, N, GROUP)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_rows(tile, tokens, GROUP)
        logits = logits_of(load_parts(mixes, mixes_stride, rows, N, GROUP), parameters)
        store_block(pre, N, rows, pre_gate(logits[0], eps), 1, N)
        store_block(post, N, rows, post_gate(logits[1]), 1, N)
        store_block(comb, N * N, rows, comb_matrix(logits[2], iters, eps, N, DEEPSEEK), N, N)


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
    """The gradient of the mixes, and in partials[tile] the tile's share of the gradients of base, then scale."""
    parameters = load_parameters(scale, base, N, GROUP)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_rows(tile, tokens, GROUP)
        parts = load_parts(mixes, mixes_stride, rows, N, GROUP)
        grads = (
            load_block(grad_pre, pre_stride, rows, 1, N, GROUP),
            load_block(grad_post, post_stride, rows, 1, N, GROUP),
            load_block(grad_comb, comb_stride, rows, N, N, GROUP),
        )
        partial = partials + tl.cast(tile, tl.int64) * ((2 + N) * N + 3)
        store_parts(
            grad_mixes,
            (2 + N) * N,
            rows,
            weights_backward(parts, parameters, grads, partial, rows, iters, eps, N, DEEPSEEK),
            N,
        )


@plan
def _plan(
    backward: bool, device: torch.device, tokens: int, options: tuple[int, int, float, bool], *strides: int
) -> Launch:
    n, iters, eps, deepseek = options
    kernel, groups = (
        (split_sinkhorn_backward_kernel, BACKWARD_GROUP) if backward else (split_sinkhorn_kernel, FORWARD_GROUP)
    )
    grid = programs(cdiv(tokens, groups[n]), device)
    return Launch(kernel, grid, tokens, iters, float(eps), *strides, warps=1, N=n, DEEPSEEK=deepseek, GROUP=groups[n])


def forward(
    mixes: Tensor, scale: Tensor, base: Tensor, outputs: tuple[Tensor, ...], options: tuple[int, int, float, bool]
) -> None:
    """Fill `outputs`, which are pre, post and comb. `options` are n, iters, eps and DEEPSEEK."""
    width = mixes.shape[-1]
    rows, stride = as_rows(mixes, width)
    _plan(False, mixes.device, mixes.numel() // width, options, stride)(
        rows, scale.contiguous(), base.contiguous(), *outputs
    )


def backward(
    mixes: Tensor, scale: Tensor, base: Tensor, grads: tuple[Tensor | None, ...], options: tuple[int, int, float, bool]
) -> tuple[Tensor, Tensor]:
    """The gradient of the mixes, and those of base and scale in one float32 vector."""
    n, width = options[0], mixes.shape[-1]
    tokens = mixes.numel() // width
    rows, strides = zip(*map(as_rows, (mixes, *grads), (width, n, n, n * n)), strict=True)
    grad_mixes = empty(mixes, *mixes.shape, dtype=mixes.dtype)
    partials = empty(mixes, cdiv(tokens, BACKWARD_GROUP[n]), width + 3)
    launch = _plan(True, mixes.device, tokens, options, *strides)
    launch(rows[0], scale.contiguous(), base.contiguous(), *rows[1:], grad_mixes, partials)
    return grad_mixes, sum_partials(partials)
