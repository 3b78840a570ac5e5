"""A history is a tile in the Unified Buffer, which the vendor's slice operations can index by a variable."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension


@triton.constexpr_function
def history_depth(n: int) -> int:
    """All 19 inner iterations of the usual 20, or half of them where more would leave room for fewer tokens."""
    return 19 if n <= 4 else 10


@triton.jit
def new_history(like: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Copies of `like`. Zeros would be made once and copied for each tile, and so take twice the room."""
    return like.reshape(1, like.numel).broadcast_to(COUNT, like.numel)


@triton.jit
def remember(history: tl.tensor, position: tl.tensor, block: tl.tensor) -> tl.tensor:
    return extension.insert_slice(history, block.reshape(1, block.numel), [position, 0], [1, block.numel], [1, 1])


@triton.jit
def recall(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    return extension.extract_slice(history, [position, 0], [1, like.numel], [1, 1]).reshape(like.shape)
