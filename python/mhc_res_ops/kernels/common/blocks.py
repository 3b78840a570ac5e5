"""Blocks: one small matrix for each token, held as float32 [rows, columns, tokens], so with a token on each lane.

Sums within a token are then additions of whole vectors, which suits both chips and avoids the reductions that Ascend's
compiler is known to get wrong. ../target.py lists what each chip supplies for them.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..target import can_read_rows, extent, fold, read_block, write_lane_sums
from .ranges import Range

# The axis along which `fold` sums each column, and each row.
OF_COLUMNS = tl.constexpr(0)
OF_ROWS = tl.constexpr(1)


def as_rows(x: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    """`x` as rows of `width` adjacent values, and their stride. It is copied only if `load_block` cannot read it."""
    if x is None or x.is_contiguous():
        return x, width
    x = x.reshape(-1, width)
    stride = x.stride(0)
    return (x, stride) if x.stride(1) == 1 and can_read_rows(stride, width) else (x.contiguous(), width)


@triton.jit
def load_block(
    x: tl.tensor, stride: tl.tensor, tokens: Range, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The matrices of `tokens`. Missing tokens, and all if `x` is None, read as zeros."""
    if x is None:
        block = tl.zeros((extent(ROWS), extent(COLUMNS), GROUP), tl.float32)
    else:
        block = read_block(x, stride, tokens, ROWS, COLUMNS, GROUP)
    return block


@triton.jit
def token_sums(block: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The sum of each token's matrix, which is at most N x N."""
    return fold(fold(block, OF_COLUMNS, N, N), OF_ROWS, N, N)


@triton.jit
def store_lane_sums(x: tl.tensor, tokens: Range, block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Write the sum of a block over its tokens, as a contiguous matrix. Lanes without a token may hold NaN."""
    lane = tl.arange(0, block.shape[2]).to(tl.float32)[None, None, :]  # Ascend compares only floats in vectors
    write_lane_sums(x, tl.where(lane < tl.cast(tokens.length, tl.float32), block, 0.0), ROWS, COLUMNS)
