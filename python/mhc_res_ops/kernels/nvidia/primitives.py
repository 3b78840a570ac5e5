"""Conversions, special functions and matrix products."""

import math

import triton
import triton.language as tl

from ..runtime import INTERPRETED

LOG_E = tl.constexpr(1.0 if INTERPRETED else math.log2(math.e))  # the special function unit works in base 2
MULTIPLIES_FLOAT32 = tl.constexpr(False)

_WIDEN_BFLOAT16 = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)
_WIDEN_FLOAT16 = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)
_TF32_STEP = tl.constexpr(0x2000)  # the last bit that TF32 keeps of a float32


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's cast truncates, so this rounds to even by hand
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """The compiler would spend more instructions on a pair of values, or more registers."""
    if not INTERPRETED and x.dtype != tl.float32 and x.numel > 1:
        CODE: tl.constexpr = _WIDEN_BFLOAT16 if x.dtype == tl.bfloat16 else _WIDEN_FLOAT16
        y = tl.inline_asm_elementwise(CODE, "=r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        y = x.to(tl.float32)
    return y


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrow(x, pointer.dtype.element_ty), mask=mask)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """A move that the compilers cannot see through."""
    if not INTERPRETED and x.numel > 1:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK)
    return x


@triton.jit
def _narrow_pairs(x: tl.tensor, dtype: tl.constexpr, PINNED: tl.constexpr) -> tl.tensor:
    """Rounding two values at a time is eight times as fast as rounding one."""
    if not INTERPRETED and dtype == tl.bfloat16 and x.numel > 1:
        CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        y = tl.inline_asm_elementwise(CODE, "=r,r,r", [x], tl.bfloat16, is_pure=not PINNED, pack=2)
    else:
        y = pinned(narrow(x, dtype)) if PINNED else narrow(x, dtype)
    return y


@triton.jit
def narrow_tile(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _narrow_pairs(x, dtype, PINNED=False)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(x, AXIS, keep_dims=True)


@triton.jit
def _special_function(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction of the special function unit, good to two units in the last place."""
    CODE: tl.constexpr = INSTRUCTION + ".approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x if INTERPRETED else _special_function("rcp", x)


@triton.jit
def power(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if INTERPRETED else _special_function("ex2", x)


@triton.jit
def logarithm(x: tl.tensor) -> tl.tensor:
    return tl.log(x) if INTERPRETED else _special_function("lg2", x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter cannot multiply bfloat16
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else "ieee")
    return total


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + _TF32_STEP // 2) & -_TF32_STEP).to(tl.float32, bitcast=True)


@triton.jit
def dot_floats(a: tl.tensor, b: tl.tensor, total: tl.tensor, SYMMETRIC: tl.constexpr = False) -> tl.tensor:
    """Each operand is two TF32 parts. Triton's own tf32x3 spends twice the instructions on splitting them."""
    high_a, high_b = _nearest_tf32(a), _nearest_tf32(b)
    if SYMMETRIC:
        small = tl.dot((a - high_a) * 2.0, high_b, input_precision="tf32")
    else:
        small = tl.dot(a - high_a, high_b, input_precision="tf32")
        small = tl.dot(high_a, b - high_b, small, input_precision="tf32")
    return total + tl.dot(high_a, high_b, small, input_precision="tf32")


@triton.jit
def weighted_sums(
    tiles: tl.tuple,
    weights: tl.tuple,
    COUNT: tl.constexpr,
    TILE_STEP: tl.constexpr,
    SUM_STEP: tl.constexpr,
    ROUND_TO: tl.constexpr = None,
) -> tl.tuple:
    """One sum after the other, which takes the fewest registers. Pinning keeps a rounded one from being redone."""
    sums = ()
    for j in tl.static_range(COUNT):
        total = widen(tiles[0]) * weights[j * SUM_STEP]
        for i in tl.static_range(1, len(tiles)):
            total += widen(tiles[i]) * weights[i * TILE_STEP + j * SUM_STEP]
        sums += (total if ROUND_TO is None else _narrow_pairs(total, ROUND_TO, PINNED=True),)
    return sums


@triton.jit
def fresh(total: tl.tensor) -> tl.tensor:
    return total
