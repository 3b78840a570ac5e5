"""The tokens, rows or matrices that a tile covers."""

from typing import NamedTuple

import triton
import triton.language as tl


class Range(NamedTuple):
    first: tl.tensor  # int64, so that an address computed from it cannot overflow
    length: tl.tensor


@triton.jit
def tile_range(tile: tl.tensor, total: tl.tensor, SIZE: tl.constexpr) -> Range:
    """Those of a tile's SIZE items that lie below `total`."""
    first = tl.cast(tile, tl.int64) * SIZE
    return Range(first, tl.minimum(total - first, SIZE).to(tl.int32))
