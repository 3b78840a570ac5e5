"""The layer's maths on tiles of the streams, as common/streams.py holds them. Every chip's kernels call these.

The gates and Sinkhorn are in common/mixing_weights.py. factors.py explains the factors of the backward.
"""

import triton
import triton.language as tl

from ..common.streams import added
from ..target import narrow_tile, pinned, weighted_sums, widen


@triton.jit
def apply_post(sources: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """x'[j] = sum_i comb[i, j] * x[i] + post[j] * f, rounded to the streams' dtype.

    `sources` are the streams, then f. `weights` are the rows of comb, then post as one more row. With that row
    alone, comb is the identity.
    """
    N: tl.constexpr = len(sources) - 1
    STREAMS: tl.constexpr = sources[0].dtype
    if len(weights) > N:
        streams = weighted_sums(sources, weights, COUNT=N, TILE_STEP=N, SUM_STEP=1, ROUND_TO=STREAMS)
    else:
        sums = added(sources[:N], weighted_sums(sources[N:], weights, COUNT=N, TILE_STEP=N, SUM_STEP=1))
        streams = [pinned(narrow_tile(total, STREAMS)) for total in sums]
    return streams


@triton.jit
def source_gradients(grads: tl.tuple, weights: tl.tuple) -> tl.tuple:
    """The gradients of `apply_post`'s sources, given those of its streams, in float32.

    `weights` has a row for each source whose gradient is wanted.
    """
    return weighted_sums(grads, weights, COUNT=len(weights) // len(grads), TILE_STEP=1, SUM_STEP=len(grads))


@triton.jit
def norm_backward(
    y: tl.tensor, grad_y: tl.tensor, norm_weight: tl.tensor, of_dy: tl.tensor, of_y: tl.tensor
) -> tl.tuple:
    """From y before the norm: its gradient, and each value's share in the gradient of norm_weight."""
    scaled = grad_y * of_dy
    return scaled * norm_weight + of_y * y, scaled * y


@triton.jit
def pre_backward(
    streams: tl.tuple, pre: tl.tuple, grad_y: tl.tensor, through_fn: tl.tuple, of_x: tl.tensor
) -> tl.tuple:
    """The gradient of the streams, from that of y before the norm and that which comes back through fn."""
    through_y, through_rms = [weight * grad_y for weight in pre], [of_x * widen(stream) for stream in streams]
    return added(added(through_fn, through_y), through_rms)
