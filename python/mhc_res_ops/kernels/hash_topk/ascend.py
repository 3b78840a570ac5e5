"""Routing's accesses on Ascend, where whole rows move at the speed of a copy and single values would not."""

import triton
import triton.language as tl

from ..common.floats import maximum, minimum
from ..common.ranges import Range
from ..target import store
from .tables import Tables, checked_index


@triton.jit
def look_up(tables: Tables, rows: Range, TILE: tl.constexpr) -> tl.tuple:
    lane, slot = tl.arange(0, TILE.GROUP), tl.arange(0, TILE.SLOTS)[None, :]
    token = tl.load(tables.input_ids + rows.first + lane, mask=lane < rows.length, other=0)
    row, known = checked_index(token, tables.vocabulary)
    token, row, known = token.to(tl.float32)[:, None], row[:, None], known[:, None]
    at = tables.table + row.to(tl.int64) * tables.table_stride + slot
    return token, known, tl.load(at, mask=slot < TILE.K, other=0) if TILE.K < TILE.SLOTS else tl.load(at)


@triton.jit
def pick(logits: tl.tensor, ids: tl.tensor, live: tl.tensor, experts: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    picked = tl.zeros(ids.shape, tl.float32)
    for first in range(0, experts, TILE.COLUMNS):
        column = first + tl.arange(0, TILE.COLUMNS)[None, :]
        rows = tl.load(logits + column, mask=live & (column < experts), other=0.0).to(tl.float32)
        offset = (ids - first).to(tl.float32)
        found = tl.gather(rows, minimum(maximum(offset, 0.0), TILE.COLUMNS - 1.0).to(tl.int32), 1)
        picked = tl.where(offset >= 0, found, picked)
    return picked


@triton.jit
def _spread(values: tl.tensor, columns: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Rows of zeros, with the value of slot k in the column of slot k."""
    this = tl.arange(0, values.shape[1])[None, :].to(tl.float32) == k
    column = tl.sum(tl.where(this, columns, 0.0), 1, keep_dims=True)
    value = tl.sum(tl.where(this, values, 0.0), 1, keep_dims=True)
    return tl.where(tl.arange(0, COLUMNS)[None, :].to(tl.float32) == column, value, 0.0)


@triton.jit
def fill_rows(
    out: tl.tensor, ids: tl.tensor, values: tl.tensor, live: tl.tensor, experts: tl.tensor, TILE: tl.constexpr
) -> None:
    column = tl.arange(0, TILE.COLUMNS)[None, :]
    for first in range(0, experts, TILE.COLUMNS):
        total, offsets = tl.full((TILE.GROUP, TILE.COLUMNS), 0.0, tl.float32), (ids - first).to(tl.float32)
        for k in range(1, TILE.K):
            total += _spread(values, offsets, k, TILE.COLUMNS)
        # Slot 0 comes after the loop, since what a loop carries would be stored one value at a time.
        total += _spread(values, offsets, 0, TILE.COLUMNS)
        store(out + first + column, total, live & (first + column < experts))
