"""The options that turn a token's projection into its weights, as the kernels take them, and the formulas that differ
from hc_split_sinkhorn's.

They are run-time values, so no choice of them compiles another kernel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.floats import maximum
from ..common.mixing_weights import post_gate
from ..target import reciprocal
from .arguments import Options

_LAST_BIT = tl.constexpr(2.0**-24)  # of a float32 just under 1


class Gating(NamedTuple):
    eps: tl.tensor
    inner_eps: tl.tensor  # rms_eps is one of these two, and the other is 0
    outer_eps: tl.tensor
    post_scale: tl.tensor
    post_eps: tl.tensor


class Results(NamedTuple):
    """Where a token's weights go. Those that an op does not have are None."""

    stats: tl.tensor
    next_pre: tl.tensor
    post: tl.tensor
    comb: tl.tensor


def gating_arguments(options: Options) -> dict[str, Any]:
    """A kernel takes each field as an argument of its own."""
    inner, outer = (0, options.rms_eps) if options.rms_eps_outside else (options.rms_eps, 0)
    return Gating(*map(float, (options.eps, inner, outer, options.post_scale, options.post_eps)))._asdict()


@triton.jit
def inverse_rms_of(squares: tl.tensor, SHAPE: tl.constexpr, gating: Gating) -> tl.tensor:
    """What the projection is multiplied by, from the sum of a token's squares."""
    return reciprocal(tl.sqrt(squares * (1.0 / (SHAPE.N * SHAPE.D)) + gating.inner_eps) + gating.outer_eps)


@triton.jit
def inverse_rms_backward(
    along_mixes: tl.tensor, inverse_rms: tl.tensor, SHAPE: tl.constexpr, gating: Gating
) -> tl.tensor:
    """The factor of x in its own gradient, given the inner product of the mixes with their gradient.

    Where the root's share in the divisor is lost to rounding, so is this whole term beside the one through fn.
    """
    share_of_root = maximum(1.0 - gating.outer_eps * inverse_rms, _LAST_BIT)
    return along_mixes * inverse_rms * inverse_rms * reciprocal(share_of_root) * (-1.0 / (SHAPE.N * SHAPE.D))


@triton.jit
def post_of(logits: tl.tensor, gating: Gating) -> tl.tensor:
    return post_gate(logits, gating.post_scale) + gating.post_eps
