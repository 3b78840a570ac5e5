"""From a token's mixes to its gates and its doubly stochastic matrix, and back, on the blocks of blocks.py.

reference.hc_split_sinkhorn is the same in PyTorch. The backward carries `weighted` = c * (gradient of c) for the matrix
c. In that form, one subtraction undoes a division by the sums of c's lines: weighted -= c * sum(weighted).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import per_chip
from ..target import broadcast_block, fold, history_depth, new_history, pinned, recall, reciprocal, remember
from .blocks import OF_COLUMNS, OF_ROWS, store_lane_sums, token_sums
from .floats import load_scalar, maximum
from .functions import exp, sigmoid
from .mixes import Mixes
from .ranges import Range

# Tokens in a block, by the number of streams. On NVIDIA they are one warp, so that few tokens still reach every
# multiprocessor. On Ascend they are what the Unified Buffer holds. The interpreter pays for each program.
_ONE_WARP, _MANY = dict.fromkeys(range(1, 9), 32), dict.fromkeys(range(1, 9), 1024)
FORWARD_GROUP = per_chip(
    nvidia=_ONE_WARP, ascend={1: 256, 2: 256, 3: 256, 4: 256, 5: 128, 6: 64, 7: 64, 8: 64}, interpreter=_MANY
)
BACKWARD_GROUP = per_chip(
    nvidia=_ONE_WARP, ascend={1: 128, 2: 128, 3: 128, 4: 112, 5: 64, 6: 32, 7: 32, 8: 32}, interpreter=_MANY
)
_LEAST_NORMAL = tl.constexpr(2e-38)  # just above float32's subnormal numbers, which `reciprocal` does not take


class Parameters(NamedTuple):
    scale: Mixes  # of scalars
    base: Mixes


class _Start(NamedTuple):
    matrix: tl.tensor  # that the iterations start from
    shifted: tl.tensor  # the logits, less their row's maximum
    softmax: tl.tensor
    sums: tl.tensor  # by which the softmax has divided its rows


@triton.jit
def load_parameters(
    scale: tl.tensor, base: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr, MATRIX: tl.constexpr = True
) -> Parameters:
    """Without a MATRIX, `scale` and `base` end before the values for comb, which are then zeros."""
    scales = Mixes(load_scalar(scale), load_scalar(scale + 1), load_scalar(scale + 2) if MATRIX else 0.0)
    pre, post = broadcast_block(base, 1, N, GROUP), broadcast_block(base + N, 1, N, GROUP)
    return Parameters(scales, Mixes(pre, post, broadcast_block(base + 2 * N, N, N, GROUP) if MATRIX else 0.0))


@triton.jit
def logits_of(mixes: Mixes, parameters: Parameters) -> Mixes:
    scale, base = parameters
    return Mixes(
        mixes.pre * scale.pre + base.pre, mixes.post * scale.post + base.post, mixes.comb * scale.comb + base.comb
    )


@triton.jit
def head_logits(mixes: tl.tensor, scale: tl.tensor, base: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The head has the mixes of `pre` alone. `scale` is a value, and `base` an address."""
    return mixes * scale + broadcast_block(base, 1, N, mixes.shape[2])


@triton.jit
def pre_gate(logits: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return sigmoid(logits) + eps


@triton.jit
def post_gate(logits: tl.tensor, post_scale: tl.tensor) -> tl.tensor:
    return sigmoid(logits) * post_scale


@triton.jit
def _normalise(c: tl.tensor, eps: tl.tensor, N: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """c / (sum(c) + eps) along each line, and those divisors."""
    sums = fold(c, AXIS, N, N) + eps
    return c * reciprocal(sums), sums


@triton.jit
def _undo(c: tl.tensor, weighted: tl.tensor, sums: tl.tensor, N: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """The matrix and its weighted gradient before the `_normalise` that gave `c` and `sums`."""
    # Unpinned, LLVM spends seconds trying to vectorise this for 8 streams.
    return c * sums, pinned(weighted - c * fold(weighted, AXIS, N, N))


@triton.jit
def _iterate(c: tl.tensor, count: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """`count` times: columns, then rows."""
    for _ in range(count):
        c = _normalise(_normalise(c, eps, N, OF_COLUMNS)[0], eps, N, OF_ROWS)[0]
    return c


@triton.jit
def _start(logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, DEEPSEEK: tl.constexpr) -> _Start:
    """The softmax of each row, with eps where the convention puts it."""
    shifted = logits - fold(logits, OF_ROWS, N, N, MAX=True)
    softmax, sums = _normalise(exp(shifted), 0.0 if DEEPSEEK else eps, N, OF_ROWS)
    return _Start(softmax + eps if DEEPSEEK else softmax, shifted, softmax, sums)


@triton.jit
def comb_matrix(
    logits: tl.tensor, iters: tl.tensor, eps: tl.tensor, N: tl.constexpr, DEEPSEEK: tl.constexpr
) -> tl.tensor:
    return _normalise(_iterate(_start(logits, eps, N, DEEPSEEK).matrix, iters - 1, eps, N), eps, N, OF_COLUMNS)[0]


@triton.jit
def _iterations_backward(
    first: tl.tensor, grad: tl.tensor, iters: tl.tensor, eps: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """The weighted gradient of the `first` matrix, given the gradient of the last.

    Dividing by a sum is undone by multiplying with it, so only the sums are kept: those of DEPTH iterations at a time,
    last ones first. Each such segment is replayed from the start, which also restores entries that later underflow.
    """
    DEPTH: tl.constexpr = history_depth(N)
    weighted, column_like, row_like = grad, fold(first, OF_COLUMNS, N, N), fold(first, OF_ROWS, N, N)
    column_history, row_history = new_history(column_like, DEPTH), new_history(row_like, DEPTH)
    for segment in range(tl.maximum(tl.cdiv(iters - 1, DEPTH), 1)):
        left = iters - 1 - segment * DEPTH
        count = tl.minimum(left, DEPTH)
        c = _iterate(first, left - count, eps, N)
        for step in range(count):
            c, column_sums = _normalise(c, eps, N, OF_COLUMNS)
            c, row_sums = _normalise(c, eps, N, OF_ROWS)
            column_history = remember(column_history, step, column_sums)
            row_history = remember(row_history, step, row_sums)
        if segment == 0:  # the iterations end on columns
            last, sums = _normalise(c, eps, N, OF_COLUMNS)
            weighted = _undo(last, last * weighted, sums, N, OF_COLUMNS)[1]
        for back in range(count):
            c, weighted = _undo(c, weighted, recall(row_history, count - 1 - back, row_like), N, OF_ROWS)
            c, weighted = _undo(c, weighted, recall(column_history, count - 1 - back, column_like), N, OF_COLUMNS)
    return weighted


@triton.jit
def _comb_backward(
    logits: tl.tensor, grad: tl.tensor, iters: tl.tensor, eps: tl.tensor, N: tl.constexpr, DEEPSEEK: tl.constexpr
) -> tl.tensor:
    """The gradient of the logits, given that of `comb_matrix`."""
    start = _start(logits, eps, N, DEEPSEEK)
    weighted = _iterations_backward(start.matrix, grad, iters, eps, N)
    shares = start.softmax
    if DEEPSEEK:
        weighted *= start.softmax * reciprocal(maximum(start.matrix, _LEAST_NORMAL))
    else:  # eps in the divisor makes the row's maximum matter; equal maxima share its gradient
        maxima = _normalise(tl.where(start.shifted == 0, 1.0, 0.0), 0.0, N, OF_ROWS)[0]
        shares += maxima * (eps * reciprocal(start.sums))
    return weighted - shares * fold(weighted, OF_ROWS, N, N)


@triton.jit
def gate_backward(logits: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Through a sigmoid."""
    return grad * sigmoid(logits) * sigmoid(-logits)


@triton.jit
def weights_backward(
    mixes: Mixes,
    parameters: Parameters,
    grads: Mixes,
    partial: tl.tensor,
    tokens: Range,
    iters: tl.tensor,
    eps: tl.tensor,
    post_scale: tl.tensor,
    N: tl.constexpr,
    DEEPSEEK: tl.constexpr,
    MATRIX: tl.constexpr = True,
) -> Mixes:
    """The gradient of the mixes, given `grads` of pre, post and comb.

    `partial` receives these tokens' share in the gradient of base, then in that of scale.
    """
    logits, scale = logits_of(mixes, parameters), parameters.scale
    of_comb = _comb_backward(logits.comb, grads.comb, iters, eps, N, DEEPSEEK) if MATRIX else tl.zeros_like(mixes.comb)
    of_post = gate_backward(logits.post, grads.post) * post_scale
    of_logits = Mixes(gate_backward(logits.pre, grads.pre), of_post, of_comb)
    BASES: tl.constexpr = (2 + N) * N if MATRIX else 2 * N
    for k in tl.static_range(3 if MATRIX else 2):
        store_lane_sums(partial + k * N, tokens, of_logits[k], N if k == 2 else 1, N)
        store_lane_sums(partial + BASES + k, tokens, token_sums(of_logits[k] * mixes[k], N), 1, 1)
    return Mixes(of_logits.pre * scale.pre, of_logits.post * scale.post, of_logits.comb * scale.comb)
