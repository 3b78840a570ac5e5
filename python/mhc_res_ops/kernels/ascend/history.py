"""A history is a tile in the Unified Buffer, which the vendor's slice operations can index by a variable."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension


@triton.constexpr_function
def history_depth(n: int) -> int:
    """The usual 20 iterations then take two segments. A deeper history would leave room for fewer tokens."""
    return 10


@triton.jit
def new_history(like: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.zeros((COUNT * like.shape[0], like.shape[1], like.shape[2]), tl.float32)


@triton.jit
def remember(history: tl.tensor, position: tl.tensor, block: tl.tensor) -> tl.tensor:
    return extension.insert_slice(history, block, [position * block.shape[0], 0, 0], block.shape, [1, 1, 1])


@triton.jit
def recall(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    return extension.extract_slice(history, [position * like.shape[0], 0, 0], like.shape, [1, 1, 1])
