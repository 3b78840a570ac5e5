"""Schedules the SVD: on chip where a matrix fits, and otherwise in blocks."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime import ASCEND, cdiv, empty
from .block_pair import ALIGN
from .blocks import plan_blocks
from .columns import View, tall_view
from .copies import plan_finish, plan_start
from .on_chip import fits, plan_on_chip


def _in_blocks(x: Tensor, view: View, outputs: tuple[Any, Tensor, Any], rank: int) -> None:
    count, m, n = view.shape
    length = (cdiv(m, ALIGN.value) + (0 if outputs[0] is None else cdiv(n, ALIGN.value))) * ALIGN.value
    peaks, columns = torch.linalg.vector_norm(x, math.inf, (1, 2)), empty(x, count, n, length)
    plan_start(x.device, view, length)(x, peaks, columns)
    plan = plan_blocks(x.device, count, m, n, length)
    grams, norms = empty(x, count, plan.grams), empty(x, 2, count, n)
    stamps = x.new_zeros(count, plan.pairs, dtype=torch.int32)
    queues = None if ASCEND else x.new_zeros(count, dtype=torch.int64)
    for launch in plan.launches:
        launch(columns, grams, norms, stamps, queues)
    del grams
    finish = plan_finish(x.device, view, length, rank, plan.pairs, plan.turns)
    finish(columns, peaks, norms, stamps, *norms[1].sort(descending=True, stable=True), *outputs)


def decompose(x: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
    """Fill the contiguous factors of x [..., m, n], to the rank that `s` has. `u` and `vh` may be empty."""
    if not s.numel():
        return
    m, n = x.shape[-2:]
    if ASCEND or x.dim() != 3:
        x = (x.contiguous().view(-1) if ASCEND else x).reshape(-1, m, n)
    view, rank = tall_view(x), s.shape[-1]
    outputs = (None, s, None) if not u.numel() else (vh, s, u) if view.wide else (u, s, vh)
    if fits(*view.shape[1:]):
        plan_on_chip(x.device, view, rank)(x, *outputs)
    else:
        _in_blocks(x, view, outputs, rank)
