"""A history is shared memory, since Triton cannot index a tile by a variable. In the interpreter it is a list."""

import triton
import triton.language as tl

from ..runtime import INTERPRETED


@triton.constexpr_function
def history_depth(n: int) -> int:
    """All 19 inner iterations of the usual 20, or half of them where the sums are twice as many."""
    return 19 if n <= 4 else 10


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 4 .b8 history[{4 * size}]; mov.u32 $0, history; }}"


@triton.jit
def new_history(like: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Room for COUNT blocks of `like`'s shape. The program must be one warp, whose accesses keep their order."""
    if INTERPRETED:
        history = [None] * COUNT
    else:
        history = tl.inline_asm_elementwise(_declaration(COUNT * like.numel), "=r", [], tl.int32, is_pure=False, pack=1)
    return history


@triton.jit
def _addresses(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    line = tl.arange(0, like.shape[0])[:, None, None] * like.shape[1] + tl.arange(0, like.shape[1])[None, :, None]
    return history + 4 * (position * like.numel + line * like.shape[2] + tl.arange(0, like.shape[2])[None, None, :])


@triton.jit
def remember(history: tl.tensor, position: tl.tensor, block: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        history[position] = block
    else:
        at = _addresses(history, position, block)
        tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [at, block], tl.int32, is_pure=False, pack=1)
    return history


@triton.jit
def recall(history: tl.tensor, position: tl.tensor, like: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        block = history[position]
    else:  # `like` is an operand only so that the result gets its layout
        operands = _addresses(history, position, like), like
        block = tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r,r", operands, tl.float32, False, 1)
    return block
