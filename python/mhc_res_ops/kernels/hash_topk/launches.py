"""Plans and launches hash routing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import Launch, cdiv, ceil_pow2, empty, per_chip, plan, programs
from .kernels import hash_topk_backward_kernel, hash_topk_kernel
from .tables import Tile


class Limits(NamedTuple):
    slots: int  # in a tile
    logits: int | None  # in a tile; None where only the chosen ones are read
    warps: int = 4


FORWARD = per_chip(nvidia=Limits(128, None), ascend=Limits(1024, 8192), interpreter=Limits(1024, None))
BACKWARD = per_chip(nvidia=Limits(32, 2048, warps=1), ascend=Limits(512, 4096), interpreter=Limits(512, 8192))
LEAST_COLUMNS = per_chip(nvidia=8, ascend=64)  # of the logits in a tile: a sector, or what a vector core takes at once
MOST_COLUMNS = 512  # the most experts that models have
LEAST_SLOTS = per_chip(nvidia=1, ascend=8)  # the 950 gets sums over 2 or 4 values wrong


def _tile(limits: Limits, experts: int, k: int, chosen: int) -> Tile:
    slots, columns = max(ceil_pow2(chosen), LEAST_SLOTS), min(max(ceil_pow2(experts), LEAST_COLUMNS), MOST_COLUMNS)
    group = min(limits.slots // slots, limits.logits // columns) if limits.logits else limits.slots // slots
    return Tile(K=k, SLOTS=slots, GROUP=max(group, 1), COLUMNS=columns)


@plan
def _plan(device: torch.device, logits: torch.Size, table: torch.Size, backward: bool, **others: Any) -> Launch:
    (tokens, experts), (vocabulary, k) = logits, table
    limits = BACKWARD if backward else FORWARD
    tile = _tile(limits, experts, k, others.get("CHOSEN", k))
    return Launch(
        hash_topk_backward_kernel if backward else hash_topk_kernel,
        programs(cdiv(tokens, tile.GROUP), device),
        warps=limits.warps,
        tokens=tokens,
        experts=experts,
        vocabulary=vocabulary,
        TILE=tile,
        **others,
    )


def _adjacent(x: Tensor) -> Tensor:
    """`x` with the values of each row adjacent, and no two rows in one place."""
    return x if x.stride(1) == 1 and x.stride(0) else x.clone(memory_format=torch.contiguous_format)


def forward(
    logits: Tensor, input_ids: Tensor, table: Tensor, weights: Tensor, ids: Tensor, shared_weight: float
) -> None:
    """Fill the contiguous `weights` and `ids`."""
    logits, table = _adjacent(logits), _adjacent(table)
    launch = _plan(
        logits.device,
        logits.shape,
        table.shape,
        backward=False,
        logits_stride=logits.stride(0),
        table_stride=table.stride(0),
        shared_weight=shared_weight,
        CHOSEN=weights.shape[1],
    )
    launch.run(logits=logits, input_ids=input_ids.contiguous(), table=table, weights=weights, ids=ids)


def backward(logits: Tensor, input_ids: Tensor, table: Tensor, grad_weights: Tensor) -> Tensor:
    logits, table, grad_weights = _adjacent(logits), _adjacent(table), _adjacent(grad_weights)
    grad_logits = empty(logits, *logits.shape, dtype=logits.dtype)
    launch = _plan(
        logits.device,
        logits.shape,
        table.shape,
        backward=True,
        logits_stride=logits.stride(0),
        table_stride=table.stride(0),
        grad_stride=grad_weights.stride(0),
    )
    launch.run(
        logits=logits, input_ids=input_ids.contiguous(), table=table, grad_weights=grad_weights, grad_logits=grad_logits
    )
    return grad_logits
