"""Small operations on float32 that are the same on every chip."""

import triton
import triton.language as tl

_EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def load_scalar(pointer: tl.tensor) -> tl.tensor:
    """One value, as float32. A bfloat16 is shifted into place, since Ascend's scalar unit has no such cast."""
    x = tl.load(pointer)
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """One instruction on both chips; to pass over NaN, as tl.maximum does by default, takes Ascend seven."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def unit_of(peak: tl.tensor) -> tl.tensor:
    """A power of two close to a magnitude, so that dividing by it is exact. Neither it nor 1 / it is subnormal."""
    power = (peak.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    return minimum(maximum(power, 2.0**-126), 2.0**126)
