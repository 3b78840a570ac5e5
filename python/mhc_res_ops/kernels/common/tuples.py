"""Between a tuple of tensors and one tensor that holds them all."""

import triton
import triton.language as tl

from ..runtime import ceil_pow2

padded = triton.constexpr_function(ceil_pow2)


@triton.jit
def filled(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _join(values: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Every STEP-th tensor from FIRST on, along new axes of length 2."""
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
