"""The kernels of hash routing."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.floats import minimum
from ..common.functions import exp
from ..common.ranges import Range, tile_range
from ..target import largest, reciprocal
from .tables import Tables, checked_index
from .target import fill_rows, look_up, pick, slot_numbers


class _Routing(NamedTuple):
    # For each slot.
    ids: tl.tensor
    weights: tl.tensor
    slopes: tl.tensor  # d log(score) / d logit
    # For each token.
    token: tl.tensor  # its id
    routed: tl.tensor  # 1.0 if that and all its entries are in range


@triton.jit
def _route(tables: Tables, rows: Range, TILE: tl.constexpr) -> _Routing:
    """The weights are the scores sqrt(softplus(x)) of the chosen logits x, over their sum.

    With e = exp(-|x|), softplus(x) = max(x, 0) + e * ratio, where ratio = log(1 + e) / e lies in [0.69, 1]. For x < 0
    the score is then exp(x / 2) * sqrt(ratio), and a common factor keeps the largest from underflowing.
    """
    lane = tl.arange(0, TILE.GROUP)[:, None]
    live = lane < rows.length
    token, known, entries = look_up(tables, rows, TILE)
    ids, exists = checked_index(entries, tables.experts)
    routed = known * (1 - largest(1 - exists, 1))
    x = pick(tables.logits + (rows.first + lane) * tables.logits_stride, ids, live, tables.experts, TILE)
    x = tl.where(slot_numbers(TILE) < TILE.K, x, -float("inf"))
    e = exp(-tl.abs(x))
    # log(1 + e) = 2 atanh(z) with z = e / (2 + e), and at z <= 1/3 seven terms of that series reach float32.
    inverse = reciprocal(2 + e)
    z2 = e * inverse * (e * inverse)
    series = 1 + z2 * (1 / 3 + z2 * (1 / 5 + z2 * (1 / 7 + z2 * (1 / 9 + z2 * (1 / 11 + z2 * (1 / 13))))))
    ratio = 2 * inverse * series
    squared = tl.where(x < 0, ratio, x + e * ratio)
    shift = minimum(largest(x, 1), 0.0)
    scores = tl.sqrt(squared) * exp(0.5 * (minimum(x, 0.0) - shift))
    weights = scores * reciprocal(tl.sum(scores, 1, keep_dims=True))
    return _Routing(ids, weights, 0.5 * reciprocal((1 + e) * squared), token, routed)


@triton.jit(do_not_specialize=["tokens", "vocabulary"])
def hash_topk_kernel(
    logits: tl.tensor,
    input_ids: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    logits_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    vocabulary: tl.tensor,
    shared_weight: tl.tensor,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """weights and ids [tokens, CHOSEN]: first the K experts of `_route`, then the shared ones."""
    tables = Tables(logits, input_ids, table, logits_stride, table_stride, experts, vocabulary)
    lane, slot = tl.arange(0, TILE.GROUP)[:, None], tl.arange(0, TILE.SLOTS)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TILE.GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, TILE.GROUP)
        found = _route(tables, rows, TILE)
        shared = slot_numbers(TILE) >= TILE.K
        values = tl.where(shared, shared_weight, tl.where(found.routed > 0, found.weights, float("nan")))
        at, mask = rows.first * CHOSEN + lane * CHOSEN + slot, (lane < rows.length) & (slot < CHOSEN)
        tl.store(weights + at, tl.where(found.token < 0, 0.0, values), mask=mask)
        tl.store(ids + at, found.ids + (experts - TILE.K + slot) * tl.where(shared, 1.0, 0.0).to(tl.int32), mask=mask)


@triton.jit(do_not_specialize=["tokens", "vocabulary"])
def hash_topk_backward_kernel(
    logits: tl.tensor,
    input_ids: tl.tensor,
    table: tl.tensor,
    grad_weights: tl.tensor,
    grad_logits: tl.tensor,
    logits_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    vocabulary: tl.tensor,
    grad_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """grad_logits [tokens, experts] gets w * (dw - sum(dw * w)) * slope at each chosen expert, and zeros elsewhere.

    A program writes whole rows, so repeated experts need no atomics.
    """
    tables = Tables(logits, input_ids, table, logits_stride, table_stride, experts, vocabulary)
    lane, slot = tl.arange(0, TILE.GROUP)[:, None], tl.arange(0, TILE.SLOTS)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TILE.GROUP), tl.num_programs(0)):
        rows = tile_range(tile, tokens, TILE.GROUP)
        found = _route(tables, rows, TILE)
        live = lane < rows.length
        grads = tl.load(grad_weights + (rows.first + lane) * grad_stride + slot, mask=live & (slot < TILE.K), other=0.0)
        grads = found.weights * (grads - tl.sum(grads * found.weights, 1, keep_dims=True)) * found.slopes
        grads = tl.where((found.routed > 0) & (slot_numbers(TILE) < TILE.K), grads, 0.0)
        fill_rows(grad_logits + (rows.first + lane) * experts, found.ids, grads, live, experts, TILE)
