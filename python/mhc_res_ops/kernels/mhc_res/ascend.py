"""Stream mixing on Ascend."""

import triton
import triton.language as tl
from torch import Tensor

from ..target import dot

SPANS_ROWS = False  # that takes a division in every lane, which would turn into scalar loads
ONE_PASS = False  # the vector cores mix and the cube cores sum, each in a kernel of its own
JOINS_ITEMS = True  # a tile holds one item at most, and costs the same however little of it is filled
mix_packed = gradients_packed = None
CUBE_SIDE = 16


def readable(x: Tensor) -> Tensor:
    """The copy engine moves runs of adjacent values."""
    return x.contiguous() if x.stride(2) != 1 or 0 in x.stride() else x


def product_side(n: int) -> int:
    """Padding would be zeroed before each load, with a barrier. Only one stream needs it, to stay on the cube."""
    return n if n > 1 else CUBE_SIDE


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
    """Whole tiles go from memory to the cube."""
    stream = tl.arange(0, products.shape[0])[:, None]
    in_tile = mask[None, :] if products.shape[0] == N else (stream < N) & mask[None, :]
    left = tl.load(x[None, :] + stream.to(tl.int64) * x_stride, mask=in_tile, other=0.0)
    right = tl.load(grad[None, :] + stream.to(tl.int64) * grad_stride, mask=in_tile, other=0.0).T
    return dot(left, right, products)
