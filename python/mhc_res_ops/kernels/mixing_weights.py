"""From a token's mixes to its gates and doubly stochastic matrix, and back: device functions on the blocks of lanes.py.

The backward carries weighted = comb * d(comb), for which a normalisation c / (sum(c) + eps) is undone by one
subtraction: weighted -= c * sum(weighted).
"""

import triton
import triton.language as tl

from .history import new_history, recall, remember
from .lanes import broadcast_block, broadcast_parts, fold, store_lane_sums
from .primitives import exp, load_scalar, maximum, pinned, reciprocal, sigmoid
from .runtime import ASCEND

# The axis that a sum over each of these runs along.
COLUMNS = tl.constexpr(0)
ROWS = tl.constexpr(1)


@triton.constexpr_function
def _depth(n: int) -> int:
    """How many iterations' sums the backward keeps on chip at a time."""
    return 19 if n <= 4 and not ASCEND else 10


@triton.jit
def load_parameters(scale: tl.tensor, base: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    return (load_scalar(scale), load_scalar(scale + 1), load_scalar(scale + 2)), broadcast_parts(base, N, GROUP)


@triton.jit
def logits_of(mixes: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    """The logits of pre, post and comb."""
    scale, base = parameters
    return mixes[0] * scale[0] + base[0], mixes[1] * scale[1] + base[1], mixes[2] * scale[2] + base[2]


@triton.jit
def head_logits(mixes: tl.tensor, scale: tl.tensor, base: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return mixes * scale + broadcast_block(base, 1, N, mixes.shape[2])


@triton.jit
def pre_gate(logits: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return sigmoid(logits) + eps


@triton.jit
def post_gate(logits: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(logits)


@triton.jit
def _normalise(c: tl.tensor, eps: tl.tensor, N: tl.constexpr, LINES: tl.constexpr) -> tl.tuple:
    """c / (sum(c) + eps) along each line, and those divisors."""
    sums = fold(c, LINES, N, N) + eps
    return c * reciprocal(sums), sums


@triton.jit
def _undo(c: tl.tensor, weighted: tl.tensor, sums: tl.tensor, N: tl.constexpr, LINES: tl.constexpr) -> tl.tuple:
    """The matrix and its weighted gradient before the `_normalise` that gave `c` and `sums`."""
    # Unpinned, LLVM spends seconds trying to vectorise this for 8 streams.
    return c * sums, pinned(weighted - c * fold(weighted, LINES, N, N))


@triton.jit
def _iterate(c: tl.tensor, count: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`count` times: columns, then rows."""
    for _ in range(count):
        c = _normalise(_normalise(c, eps, N, COLUMNS)[0], eps, N, ROWS)[0]
    return c


@triton.jit
def _start(logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, DEEPSEEK: tl.constexpr) -> tl.tuple:
    """The first matrix, then for its gradient: the shifted logits, their softmax and its divisors."""
    shifted = logits - fold(logits, ROWS, N, N, True)
    softmax, sums = _normalise(exp(shifted), 0.0 if DEEPSEEK else eps, N, ROWS)
    return softmax + eps if DEEPSEEK else softmax, shifted, softmax, sums


@triton.jit
def comb_matrix(
    logits: tl.tensor, iters: tl.tensor, eps: tl.tensor, N: tl.constexpr, DEEPSEEK: tl.constexpr
) -> tl.tensor:
    return _normalise(_iterate(_start(logits, eps, N, DEEPSEEK)[0], iters - 1, eps, N), eps, N, COLUMNS)[0]


@triton.jit
def _iterations_backward(
    first: tl.tensor, grad: tl.tensor, iters: tl.tensor, eps: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """The weighted gradient of the `first` matrix, given the gradient of the last.

    Dividing by a sum is undone by multiplying with it, so only the sums are kept: those of DEPTH iterations at a time,
    last ones first. Each such segment is replayed from the start, which also restores entries that later underflow.
    """
    DEPTH: tl.constexpr = _depth(N)
    weighted, column_like, row_like = grad, fold(first, COLUMNS, N, N), fold(first, ROWS, N, N)
    column_history, row_history = new_history(column_like, DEPTH), new_history(row_like, DEPTH)
    for segment in range(tl.maximum(tl.cdiv(iters - 1, DEPTH), 1)):
        left = iters - 1 - segment * DEPTH
        count = tl.minimum(left, DEPTH)
        c = _iterate(first, left - count, eps, N)
        for step in range(count):
            c, column_sums = _normalise(c, eps, N, COLUMNS)
            c, row_sums = _normalise(c, eps, N, ROWS)
            column_history = remember(column_history, step, column_sums)
            row_history = remember(row_history, step, row_sums)
        if segment == 0:  # the iterations end on columns
            last, sums = _normalise(c, eps, N, COLUMNS)
            weighted = _undo(last, last * weighted, sums, N, COLUMNS)[1]
        for back in range(count):
            c, weighted = _undo(c, weighted, recall(row_history, count - 1 - back, row_like), N, ROWS)
            c, weighted = _undo(c, weighted, recall(column_history, count - 1 - back, column_like), N, COLUMNS)
    return weighted


@triton.jit
def _comb_backward(
    logits: tl.tensor,
    grad: tl.tensor,
    iters: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> tl.tensor:
    first, shifted, softmax, sums = _start(logits, eps, N, DEEPSEEK)
    weighted = _iterations_backward(first, grad, iters, eps, N)
    shares = softmax
    if DEEPSEEK:
        weighted *= softmax * reciprocal(maximum(first, 2e-38))
    else:  # eps in the divisor makes the row's maximum matter; equal maxima share its gradient
        shares += _normalise(tl.where(shifted == 0, 1.0, 0.0), 0.0, N, ROWS)[0] * (eps * reciprocal(sums))
    return weighted - shares * fold(weighted, ROWS, N, N)


@triton.jit
def gate_backward(logits: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Through a sigmoid."""
    return grad * sigmoid(logits) * sigmoid(-logits)


@triton.jit
def weights_backward(
    mixes: tl.tuple,
    parameters: tl.tuple,
    grads: tl.tuple,
    partial: tl.tensor,
    tokens: tl.tuple,
    iters: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    DEEPSEEK: tl.constexpr,
) -> tl.tuple:
    """The gradient of the mixes, given `grads` of pre, post and comb.

    `partial` receives these tokens' share in the gradient of base, then in that of scale.
    """
    logits, scale = logits_of(mixes, parameters), parameters[0]
    comb = _comb_backward(logits[2], grads[2], iters, eps, N, DEEPSEEK)
    parts = gate_backward(logits[0], grads[0]), 2 * gate_backward(logits[1], grads[1]), comb
    for k in tl.static_range(3):
        store_lane_sums(partial + k * N, tokens, parts[k], N if k == 2 else 1, N)
        along = fold(fold(parts[k] * mixes[k], COLUMNS, N, N), ROWS, N, N)
        store_lane_sums(partial + (2 + N) * N + k, tokens, along, 1, 1)
    return parts[0] * scale[0], parts[1] * scale[1], parts[2] * scale[2]
