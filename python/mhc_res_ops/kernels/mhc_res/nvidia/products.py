"""The sums for the gradient of h, on the matrix units."""

import triton
import triton.language as tl

from ...common.streams import load_streams
from ...common.tuples import stack
from ...target import dot


@triton.jit
def add_tile_products(xs: tl.tuple, grads: tl.tuple, products: tl.tensor) -> tl.tensor:
    """The matrix units take more rows than there are streams, so neighbouring columns of the tile fill the rest."""
    left, right = stack(xs), stack(grads)
    SIDE: tl.constexpr = products.shape[0]
    return dot(left.reshape(left.numel // SIDE, SIDE).T, right.reshape(left.numel // SIDE, SIDE), products)


@triton.jit
def add_products(
    x: tl.tensor,
    x_stride: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    mask: tl.tensor,
    products: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    return add_tile_products(load_streams(x, x_stride, mask, N), load_streams(grad, grad_stride, mask, N), products)
