"""On-chip room for a run of blocks, addressed by a loop counter.

On Ascend it is a tile with the vendor's slice operations. Upstream Triton cannot index a tile by a variable, so on
NVIDIA it is shared memory, and in the interpreter a list.
"""

import triton
import triton.language as tl

from .lanes import extension
from .runtime import ASCEND, INTERPRETED


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 4 .b8 history[{4 * size}]; mov.u32 $0, history; }}"


@triton.jit
def new_history(like: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Room for COUNT blocks of `like`'s shape. The program must be one warp, whose accesses keep their order."""
    if ASCEND:
        history = tl.zeros((COUNT * like.shape[0], like.shape[1], like.shape[2]), tl.float32)
    elif INTERPRETED:
        history = [None] * COUNT
    else:
        history = tl.inline_asm_elementwise(_declaration(COUNT * like.numel), "=r", [], tl.int32, False, 1)
    return history


@triton.jit
def _addresses(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    line = tl.arange(0, like.shape[0])[:, None, None] * like.shape[1] + tl.arange(0, like.shape[1])[None, :, None]
    return history + 4 * (position * like.numel + line * like.shape[2] + tl.arange(0, like.shape[2])[None, None, :])


@triton.jit
def remember(history: tl.tensor, position: tl.tensor, block: tl.tensor) -> tl.tensor:
    if ASCEND:
        history = extension.insert_slice(history, block, [position * block.shape[0], 0, 0], block.shape, [1, 1, 1])
    elif INTERPRETED:
        history[position] = block
    else:
        at = _addresses(history, position, block)
        tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [at, block], tl.int32, False, 1)
    return history


@triton.jit
def recall(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    if ASCEND:
        block = extension.extract_slice(history, [position * like.shape[0], 0, 0], like.shape, [1, 1, 1])
    elif INTERPRETED:
        block = history[position]
    else:  # `like` lends its layout
        at = _addresses(history, position, like)
        block = tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r,r", [at, like], tl.float32, False, 1)
    return block
