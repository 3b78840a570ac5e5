"""Schedules the SVD: on chip where a matrix fits, and otherwise in blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import Buffer, Launch, allocate, buffer, cdiv, plan
from .blocks import Rounds
from .copies import plan_finish, plan_start
from .gradient import lift
from .layout import ALIGN, View, tall_view
from .on_chip import plan_on_chip
from .target import as_batch, schedule

plan_rounds = schedule().plan_rounds


class BlockPlan(NamedTuple):
    start: Launch
    rounds: Rounds
    finish: Launch
    buffers: tuple[Buffer, ...]  # those of blocks.Buffers


@plan
def _plan_blocks(device: torch.device, view: View, rank: int, vectors: bool) -> BlockPlan:
    count, n = view.matrices, view.n
    length = (cdiv(view.m, ALIGN.value) + (cdiv(n, ALIGN.value) if vectors else 0)) * ALIGN.value
    rounds = plan_rounds(device, view, length)
    sizes, blocks = rounds.cut.sizes, rounds.cut.blocks
    # So that one fill clears both, the int64 queues follow the stamps. They start on 16 bytes, as a tensor would.
    counters = cdiv(count * sizes.pairs, 4) * 4 + (2 * count if rounds.queued else 0)
    buffers = (
        buffer((count, n, length), torch.float32),
        buffer((count, sizes.pairs, sizes.shares, 2 * sizes.width, 2 * blocks.WIDTH), torch.float32),
        buffer((2, count, n), torch.float32),
        buffer((counters,), torch.int32),
    )
    finish = plan_finish(device, view, length, rank, sizes.pairs, rounds.cut.turns, vectors)
    return BlockPlan(plan_start(device, view, length), rounds, finish, buffers)


def _in_blocks(x: Tensor, view: View, factors: dict[str, Tensor], rank: int, vectors: bool) -> None:
    start, rounds, finish, buffers = _plan_blocks(x.device, view, rank, vectors)
    columns, grams, norms, stamps = allocate(x, buffers)
    peaks = torch.linalg.vector_norm(x, math.inf, (1, 2))
    start.run(x=x, peaks=peaks, columns=columns)
    queues = {"queues": stamps.view(torch.int64)[-view.matrices :]} if rounds.queued else {}
    stamps.zero_()
    for launch in rounds.launches:
        launch.run(x=columns, grams=grams, norms=norms, stamps=stamps, **queues)
    del grams  # the sort can use its memory

    sorted_norms, order = norms[-1].sort(descending=True, stable=True)
    finish.run(
        columns=columns, peaks=peaks, norms=norms, stamps=stamps, sorted_norms=sorted_norms, order=order, **factors
    )


def decompose(x: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
    """Fill the contiguous factors of x [..., m, n], to the rank that `s` has. `u` and `vh` may be empty."""
    if not s.numel():
        return
    x = as_batch(x)
    view, rank, vectors = tall_view(x.shape, x.stride()), s.shape[-1], u.numel() > 0
    factors = {"s": s}
    if vectors:
        factors["u"], factors["v"] = (vh, u) if view.wide else (u, vh)
    if on_chip := plan_on_chip(x.device, view, rank, vectors):
        on_chip.run(x=x, **factors)
    else:
        _in_blocks(x, view, factors, rank, vectors)


def forward(x: Tensor, results: Sequence[Buffer], keep: bool) -> list[Tensor]:
    """The six `results`: the leading U, S and Vh, then room for the whole ones, which are filled with `keep`."""
    u, s, vh, whole_u, whole_s, whole_vh = tensors = allocate(x, results)
    if not keep:
        decompose(x, u, s, vh)
        return tensors
    decompose(x, whole_u, whole_s, whole_vh)
    if u.shape[-1]:
        lift(whole_s, s)
        for result, whole in (u, whole_u), (vh, whole_vh):
            result.copy_(whole.as_strided(result.shape, whole.stride()))
    else:
        s.copy_(whole_s)
    return tensors
