"""The shifted layer's y does not wait for the projection, so the vector cores find it while the cube projects."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ...common.blocks import load_block
from .collapse import collapse_tokens
from .project import project_kernel
from .tiles import VECTOR_CORES, share_range

# A vector core takes at most this many tokens at a time. So all stay near the cube, and find the streams in L2.
SHARE = tl.constexpr(16)
# Bytes of streams that are loaded at once, which hides the wait for them. Without Sinkhorn there is room for so many.
ROOM = tl.constexpr(40 * 1024)


@triton.jit(do_not_specialize=["tokens", "slice_rows", "share"])
def project_and_collapse_kernel(
    x: tl.tensor,
    fn_parts: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    given_pre: tl.tensor,
    norm_weight: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    slice_rows: tl.tensor,
    share: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    SLICING: tl.constexpr,
    CUT: tl.constexpr,
    Y_CUT: tl.constexpr,
) -> None:
    """`project_kernel` and `collapse_alone_kernel` at the same time. Both start with the last tokens.

    They write different tensors, so neither kind of core waits for the other.
    """
    project_kernel(x, fn_parts, products, squares, tokens, slice_rows, PARTS, SLICING, CUT)
    with extension.scope(core_mode="vector"):
        for core in range(extension.sub_vec_id(), VECTOR_CORES, VECTOR_CORES):
            first, pieces = tl.program_id(0) * VECTOR_CORES + tl.cast(core, tl.int32), tl.cdiv(tokens, share)
            for piece in range(first, pieces, tl.num_programs(0) * VECTOR_CORES):
                rows = share_range(pieces - 1 - piece, tokens, share)
                pre = load_block(given_pre, N, rows, 1, N, SHARE).reshape(N, SHARE)
                collapse_tokens(x, norm_weight, y, pre, rows, norm_eps, Y_CUT, ROOM)
