"""What each chip supplies for stream mixing.

readable(x)                     On the host: `x`, or a copy if the kernels cannot read it in place.
product_side(n)                 Streams in the matrix product that sums the gradient of h, with padding.
add_products(...)               Adds a tile's share to that product.
mix_packed, gradients_packed    The loops over packed tiles, or None for a chip that has none.
SPANS_ROWS                      Whether a tile may run on from one short row into the next.
ONE_PASS                        Whether one kernel finds both gradients.
JOINS_ITEMS                     Whether many items of short streams are first copied into one of long streams.
"""

from ..runtime import ASCEND

if ASCEND:
    from . import ascend as chip
else:
    from . import nvidia as chip  # type: ignore[no-redef]

readable, product_side, add_products = chip.readable, chip.product_side, chip.add_products
mix_packed, gradients_packed = chip.mix_packed, chip.gradients_packed
SPANS_ROWS, ONE_PASS, JOINS_ITEMS = chip.SPANS_ROWS, chip.ONE_PASS, chip.JOINS_ITEMS
