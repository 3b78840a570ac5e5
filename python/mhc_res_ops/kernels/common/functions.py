"""Functions that are built from the chip's own `power` and `reciprocal`."""

import triton
import triton.language as tl

from ..target import LOG_E, power, reciprocal


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return power(x * LOG_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp(-x))


@triton.jit
def rms_factor(squares: tl.tensor, COUNT: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    """What an RMSNorm multiplies by, from the sum of COUNT squares."""
    return reciprocal(tl.sqrt(squares * (1.0 / COUNT) + eps))
