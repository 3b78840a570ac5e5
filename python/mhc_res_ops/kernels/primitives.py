"""What differs by chip inside a kernel: small operations with one meaning and the best form for each target."""

import math

import triton
import triton.language as tl

from .runtime import ASCEND, INTERPRETED, ceil_pow2

_NVIDIA = tl.constexpr(not ASCEND and not INTERPRETED)
LOG_E = tl.constexpr(math.log2(math.e) if _NVIDIA else 1.0)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's cast truncates
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


_WIDEN_BFLOAT16 = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)
_WIDEN_FLOAT16 = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32. NVIDIA's compiler would spend more instructions on a pair of values, or more registers."""
    if _NVIDIA and x.dtype != tl.float32 and x.numel > 1:
        CODE: tl.constexpr = _WIDEN_BFLOAT16 if x.dtype == tl.bfloat16 else _WIDEN_FLOAT16
        y = tl.inline_asm_elementwise(CODE, "=r,=r,r", [x], tl.float32, True, 2)
    else:
        y = x.to(tl.float32)
    return y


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


padded = triton.constexpr_function(ceil_pow2)


@triton.jit
def _join(values: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    if len(values) > STEP:
        joined = tl.join(_join(values, FIRST, 2 * STEP), _join(values, FIRST + STEP, 2 * STEP))
    elif len(values) > FIRST:
        joined = values[FIRST]
    else:
        joined = tl.zeros_like(values[0])
    return joined


@triton.jit
def stack(values: tl.tuple) -> tl.tensor:
    """[values of one tensor, tensors], padded with zeros to a power of two. On NVIDIA this only renames registers."""
    return _join(values, 0, 1).reshape(values[0].numel, padded(len(values)))


@triton.jit
def unstack(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The first COUNT columns of a matrix, each [rows, 1]."""
    if x.shape[1] == 1:
        values = (x,)
    else:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        halves = (unstack(even, (COUNT + 1) // 2), unstack(odd, COUNT // 2))
        values = ()
        for k in tl.static_range(COUNT):
            values += (halves[k % 2][k // 2],)
    return values


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """One instruction on both chips; to pass over NaN, as tl.maximum does by default, takes Ascend seven."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def unit_of(peak: tl.tensor) -> tl.tensor:
    """A power of two close to a magnitude, so that dividing by it is exact."""
    power = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return minimum(maximum(power, 2.0**-126), 2.0**126)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The maximum along an axis, which is kept."""
    if ASCEND:
        top = tl.max(x, AXIS, keep_dims=True, propagate_nan=tl.PropagateNan.ALL)
    else:
        top = tl.max(x, AXIS, keep_dims=True)
    return top


@triton.jit
def _special_function(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction of NVIDIA's special function unit, good to two units in the last place."""
    return tl.inline_asm_elementwise(INSTRUCTION + ".approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """`x`, hidden from NVIDIA's compilers: they may move it between threads, but not compute it anew or regroup it."""
    if _NVIDIA and x.numel > 1:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)
    return x


@triton.jit
def narrow_pairs(x: tl.tensor, dtype: tl.constexpr, PINNED: tl.constexpr = False) -> tl.tensor:
    """`narrow` for a tile. NVIDIA rounds two values at a time eight times as fast as one."""
    if _NVIDIA and dtype == tl.bfloat16 and x.numel > 1:
        y = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, not PINNED, 2)
    else:
        y = pinned(narrow(x, dtype)) if PINNED else narrow(x, dtype)
    return y


@triton.jit
def narrow_once(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`narrow` and `pinned`."""
    return narrow_pairs(x, dtype, True)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x, for x that is neither subnormal nor has a subnormal reciprocal."""
    return _special_function("rcp", x) if _NVIDIA else 1.0 / x


@triton.jit
def power(x: tl.tensor) -> tl.tensor:
    """The chip's own base to the power x, so that exp(x) = power(x * LOG_E). Subnormal results may be zero."""
    return _special_function("ex2", x) if _NVIDIA else tl.exp(x)


@triton.jit
def logarithm(x: tl.tensor) -> tl.tensor:
    """The inverse of `power`."""
    return _special_function("lg2", x) if _NVIDIA else tl.log(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return power(x * LOG_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp(-x))
