"""What differs by chip inside a kernel: small operations with one meaning and the best form for each target."""

import triton
import triton.language as tl

from .platform import ASCEND, INTERPRETED

# A loop of fixed length. NVIDIA needs it unrolled to keep values in registers; Ascend would hold every step's tiles in
# its Unified Buffer at once.
steps = range if INTERPRETED else tl.range if ASCEND else tl.static_range


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's cast truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def load_scalar(pointer: tl.tensor) -> tl.tensor:
    """One value, as float32."""
    x = tl.load(pointer)
    if x.dtype == tl.bfloat16:  # Ascend's scalar unit has no such cast
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, rounded once to the pointer's dtype."""
    tl.store(pointer, narrow(x, pointer.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on the matrix units, to float32 accuracy."""
    if INTERPRETED:  # the interpreter cannot multiply bfloat16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32 and not ASCEND:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
