"""Conversions, special functions and matrix products. Triton's own forms are the best ones here."""

import triton
import triton.language as tl

LOG_E = tl.constexpr(1.0)
MULTIPLIES_FLOAT32 = tl.constexpr(True)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


narrow_tile = narrow


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, x.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def fresh(total: tl.tensor) -> tl.tensor:
    """A sum that a loop has carried, in a new buffer. Stored directly, it would be copied one value at a time."""
    return total * tl.minimum(tl.num_programs(0), 1).to(tl.float32)  # a one that the compiler cannot drop


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """To pass over NaN would take several more instructions."""
    return tl.max(x, AXIS, keep_dims=True, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x


@triton.jit
def power(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def logarithm(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def dot_floats(a: tl.tensor, b: tl.tensor, total: tl.tensor, SYMMETRIC: tl.constexpr = False) -> tl.tensor:
    return dot(a, b, total)


@triton.jit
def _narrow_all(tiles: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    return [tile.to(dtype) for tile in tiles]


@triton.jit
def weighted_sums(
    tiles: tl.tuple,
    weights: tl.tuple,
    COUNT: tl.constexpr,
    TILE_STEP: tl.constexpr,
    SUM_STEP: tl.constexpr,
    ROUND_TO: tl.constexpr = None,
) -> tl.tuple:
    """The sums advance together. A core waits between dependent instructions, and so waits once for all of them."""
    sums = ()
    for i in tl.static_range(len(tiles)):
        tile, terms = widen(tiles[i]), ()
        for j in tl.static_range(COUNT):
            terms += (tile * weights[i * TILE_STEP + j * SUM_STEP],)
        earlier, sums = sums, ()
        for j in tl.static_range(COUNT):
            sums += (terms[j] if i == 0 else earlier[j] + terms[j],)
    return sums if ROUND_TO is None else _narrow_all(sums, ROUND_TO)
