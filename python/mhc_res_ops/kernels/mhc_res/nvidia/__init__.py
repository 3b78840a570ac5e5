"""Stream mixing on NVIDIA."""

from torch import Tensor

from ...runtime import ceil_pow2
from .packing import gradients_packed, mix_packed
from .products import add_products

__all__ = ["add_products", "gradients_packed", "mix_packed"]

SPANS_ROWS = True
ONE_PASS = True
JOINS_ITEMS = False  # packed tiles read short streams in place
product_side = ceil_pow2


def readable(x: Tensor) -> Tensor:
    return x
