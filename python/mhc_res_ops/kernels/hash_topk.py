"""Hash routing. A tile is GROUP tokens by SLOTS >= K + shared chosen experts.

Ranges are compared in float32 throughout, because Ascend orders integers one at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .lanes import tile_rows
from .primitives import exp, largest, maximum, minimum, reciprocal, store
from .runtime import ASCEND, Launch, cdiv, ceil_pow2, empty, per_chip, plan, programs

# (slots in a tile, logits in a tile, warps). NVIDIA's forward reads only the chosen logits.
FORWARD = per_chip(nvidia=(128, 2**30, 4), ascend=(1024, 8192, 4), interpreter=(1024, 2**30, 4))
BACKWARD = per_chip(nvidia=(32, 2048, 1), ascend=(512, 4096, 4), interpreter=(512, 8192, 1))
MOST_COLUMNS = 512  # of the logits in one tile
LEAST_SLOTS = per_chip(nvidia=1, ascend=8)  # the 950 gets sums over 2 or 4 wrong


@triton.jit
def _index(x: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """An integer as int32 (0 unless it is in [0, limit)), and 1.0 or 0.0 for whether it is."""
    rough, low = x.to(tl.float32), x.to(tl.int32)
    inside = tl.where((rough >= 0) & (rough < 2147483648.0) & ((low - limit).to(tl.float32) < 0), 1.0, 0.0)
    return low * inside.to(tl.int32), inside


@triton.jit
def _load_each(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A load at scattered places. Flat, it keeps a token's slots in neighbouring threads as the other accesses do."""
    return tl.load(at.reshape(at.numel), mask=mask.reshape(at.numel), other=0).reshape(at.shape)


@triton.jit
def _pick(
    logits: tl.tensor, ids: tl.tensor, live: tl.tensor, used: tl.tensor, experts: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """logits[token, ids[token, slot]], where `logits` points at each token's row."""
    if ASCEND:  # whole rows come in at copy speed; single values would not
        picked = tl.zeros(ids.shape, tl.float32)
        for first in range(0, experts, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            rows = tl.load(logits + column, mask=live & (column < experts), other=0.0).to(tl.float32)
            offset = (ids - first).to(tl.float32)
            found = tl.gather(rows, minimum(maximum(offset, 0.0), COLUMNS - 1.0).to(tl.int32), 1)
            picked = tl.where(offset >= 0, found, picked)
    else:
        picked = _load_each(logits + ids, live & used).to(tl.float32)
    return picked


@triton.jit
def _route(
    logits: tl.tensor,
    input_ids: tl.tensor,
    table: tl.tensor,
    strides: tl.tuple,
    rows: tl.tuple,
    experts: tl.tensor,
    vocabulary: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Per slot: the expert, its weight and d log(score) / d logit. Per token: its id, and 1.0 if all is in range.

    With e = exp(-|x|), softplus(x) = max(x, 0) + e * ratio, where ratio = log(1 + e) / e lies in [0.69, 1]. For x < 0
    the score is then exp(x / 2) * sqrt(ratio), and a common factor keeps the largest from underflowing.
    """
    first, count = rows
    lane, slot = tl.arange(0, GROUP)[:, None], tl.arange(0, SLOTS)[None, :]
    live, used = lane < count, slot < K
    if ASCEND:
        token = tl.load(input_ids + first + tl.arange(0, GROUP), mask=tl.arange(0, GROUP) < count, other=0)
        row, known = _index(token, vocabulary)
        token, row, known = token.to(tl.float32)[:, None], row[:, None], known[:, None]
        entries = tl.load(table + row.to(tl.int64) * strides[1] + slot, mask=used, other=0)
    else:
        token = _load_each(input_ids + first + lane + 0 * slot, live & (slot < SLOTS))
        row, known = _index(token, vocabulary)
        entries = _load_each(table + row.to(tl.int64) * strides[1] + slot, live & used)
    ids, exists = _index(entries, experts)
    routed = known * (1 - largest(1 - exists, 1))
    x = _pick(logits + (first + lane) * strides[0], ids, live, used, experts, COLUMNS)
    x = tl.where(slot.to(tl.float32) < K, x, -float("inf"))
    e = exp(-tl.abs(x))
    inverse = reciprocal(2 + e)
    z2 = e * inverse * (e * inverse)
    series = 1 + z2 * (1 / 3 + z2 * (1 / 5 + z2 * (1 / 7 + z2 * (1 / 9 + z2 * (1 / 11 + z2 * (1 / 13))))))
    ratio = 2 * inverse * series  # log(1 + e) = 2 atanh(e / (2 + e))
    squared = tl.where(x < 0, ratio, x + e * ratio)
    shift = minimum(largest(x, 1), 0.0)
    scores = tl.sqrt(squared) * exp(0.5 * (minimum(x, 0.0) - shift))
    weights = scores * reciprocal(tl.sum(scores, 1, keep_dims=True))
    return ids, weights, 0.5 * reciprocal((1 + e) * squared), token, routed


@triton.jit(do_not_specialize=["tokens", "vocabulary"])
def hash_topk_kernel(
    logits: tl.tensor,
    input_ids: tl.tensor,
    table: tl.tensor,
    out_weights: tl.tensor,
    out_ids: tl.tensor,
    logits_stride: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    vocabulary: tl.tensor,
    shared_weight: tl.tensor,
    CHOSEN: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    lane, slot = tl.arange(0, GROUP)[:, None], tl.arange(0, SLOTS)[None, :]
    strides = (logits_stride, table_stride)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_rows(tile, tokens, GROUP)
        ids, weights, _, token, routed = _route(
            logits, input_ids, table, strides, rows, experts, vocabulary, K, SLOTS, GROUP, COLUMNS
        )
        shared = slot.to(tl.float32) >= K
        weights = tl.where(shared, shared_weight, tl.where(routed > 0, weights, float("nan")))
        at, mask = rows[0] * CHOSEN + lane * CHOSEN + slot, (lane < rows[1]) & (slot < CHOSEN)
        tl.store(out_weights + at, tl.where(token < 0, 0.0, weights), mask=mask)
        tl.store(out_ids + at, ids + (experts - K + slot) * tl.where(shared, 1.0, 0.0).to(tl.int32), mask=mask)


@triton.jit
def _spread(values: tl.tensor, columns: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Rows of zeros, with the value of slot k in the column of slot k."""
    this = tl.arange(0, values.shape[1])[None, :].to(tl.float32) == k
    column = tl.sum(tl.where(this, columns, 0.0), 1, keep_dims=True)
    value = tl.sum(tl.where(this, values, 0.0), 1, keep_dims=True)
    return tl.where(tl.arange(0, COLUMNS)[None, :].to(tl.float32) == column, value, 0.0)


@triton.jit
def _fill_rows(
    out: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    experts: tl.tensor,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The inverse of `_pick`: rows of zeros, with the values of the first K slots added at their `ids`."""
    column = tl.arange(0, COLUMNS)[None, :]
    for first in range(0, experts, COLUMNS):
        total = tl.zeros((ids.shape[0], COLUMNS), tl.float32)
        if ASCEND:  # whole rows again
            offsets = (ids - first).to(tl.float32)
            for k in range(1, K):
                total += _spread(values, offsets, k, COLUMNS)
            total += _spread(values, offsets, 0, COLUMNS)  # what a loop carries would be stored one value at a time
        store(out + first + column, total, live & (first + column < experts))
    if not ASCEND:  # over the zeros, while they are in L2; slots with the same expert write the same sum
        sums = tl.sum(tl.where(ids[:, :, None] == ids[:, None, :], values[:, None, :], 0.0), 2)
        tl.debug_barrier()
        store(out + ids, sums, live & (tl.arange(0, ids.shape[1])[None, :] < K))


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
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes whole rows of grad_logits, so repeated experts need no atomics."""
    lane, slot = tl.arange(0, GROUP)[:, None], tl.arange(0, SLOTS)[None, :]
    strides = (logits_stride, table_stride)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        rows = tile_rows(tile, tokens, GROUP)
        ids, weights, slopes, _, routed = _route(
            logits, input_ids, table, strides, rows, experts, vocabulary, K, SLOTS, GROUP, COLUMNS
        )
        live = lane < rows[1]
        grads = tl.load(grad_weights + (rows[0] + lane) * grad_stride + slot, mask=live & (slot < K), other=0.0)
        grads = weights * (grads - tl.sum(grads * weights, 1, keep_dims=True)) * slopes
        grads = tl.where((routed > 0) & (slot.to(tl.float32) < K), grads, 0.0)
        _fill_rows(grad_logits + (rows[0] + lane) * experts, ids, grads, live, experts, K, COLUMNS)


def _adjacent(x: Tensor) -> Tensor:
    """`x` with the values of each row adjacent, and no two rows in one place."""
    return x if x.stride(1) == 1 and x.stride(0) else x.clone(memory_format=torch.contiguous_format)


@plan
def _plan(backward: bool, device: torch.device, sizes: tuple[int, ...], k: int, chosen: int, last: float) -> Launch:
    """`sizes` and `last` are the kernel's scalars."""
    most_slots, most_logits, warps = BACKWARD if backward else FORWARD
    tokens, experts = sizes[2:4]
    slots, columns = max(ceil_pow2(chosen), LEAST_SLOTS), min(max(ceil_pow2(experts), 8), MOST_COLUMNS)
    group = max(min(most_slots // slots, most_logits // columns), 1)
    kernel, constants = (hash_topk_backward_kernel, {}) if backward else (hash_topk_kernel, {"CHOSEN": chosen})
    tiles: dict[str, Any] = {"K": k, "SLOTS": slots, "GROUP": group, "COLUMNS": columns, **constants}
    return Launch(kernel, programs(cdiv(tokens, group), device), *sizes, last, warps=warps, **tiles)


def _run(backward: bool, inputs: tuple[Tensor, ...], others: tuple[Tensor, Tensor], chosen: int, last: float) -> None:
    logits, table = _adjacent(inputs[0]), _adjacent(inputs[2])
    sizes = logits.stride(0), table.stride(0), *logits.shape, table.shape[0]
    _plan(backward, logits.device, sizes, table.shape[1], chosen, last)(logits, inputs[1].contiguous(), table, *others)


def forward(inputs: tuple[Tensor, ...], weights: Tensor, ids: Tensor, shared_weight: float) -> None:
    """Fill `weights` and `ids`. `inputs` are the logits, the token ids and the table."""
    _run(False, inputs, (weights, ids), weights.shape[1], shared_weight)


def backward(inputs: tuple[Tensor, ...], grad: Tensor) -> Tensor:
    grad, grad_logits = _adjacent(grad), empty(grad, *inputs[0].shape, dtype=inputs[0].dtype)
    _run(True, inputs, (grad, grad_logits), inputs[2].shape[1], grad.stride(0))
    return grad_logits
