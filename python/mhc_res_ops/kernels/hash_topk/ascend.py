"""Routing's accesses on Ascend, where whole rows move at the speed of a copy and single values would not."""

import triton
import triton.language as tl
from triton.language.extra.cann import extension

from ..common.floats import maximum, minimum
from ..common.ranges import Range
from ..target import store
from .tables import Tables, checked_index


@triton.jit
def _whole(x: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A row or a column, repeated to fill the tile.

    The compiler would put off a broadcast until after a comparison, and it then selects one token at a time.
    """
    lane, slot = tl.arange(0, TILE.GROUP)[:, None], tl.arange(0, TILE.SLOTS)[None, :]
    return x + 0.0 * (lane.to(tl.float32) + slot.to(tl.float32))


@triton.jit
def slot_numbers(TILE: tl.constexpr) -> tl.tensor:
    return _whole(tl.arange(0, TILE.SLOTS)[None, :].to(tl.float32), TILE)


@triton.jit
def look_up(tables: Tables, rows: Range, TILE: tl.constexpr) -> tl.tuple:
    lane, slot = tl.arange(0, TILE.GROUP), tl.arange(0, TILE.SLOTS)[None, :]
    token = tl.load(tables.input_ids + rows.first + lane, mask=lane < rows.length, other=0)
    row, known = checked_index(token, tables.vocabulary)
    token, known = _whole(token.to(tl.float32)[:, None], TILE), _whole(known[:, None], TILE)
    at = tables.table + row[:, None].to(tl.int64) * tables.table_stride + slot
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
def _slot(x: tl.tensor, k: tl.tensor) -> tl.tensor:
    """x[:, k], as a column. The reshape keeps the compiler from computing `x` anew for each slot."""
    GROUP: tl.constexpr = x.shape[0]
    return extension.extract_slice(x.T.reshape(x.numel), [k * GROUP], [GROUP], [1])[:, None]


@triton.jit
def _add_slot(total: tl.tensor, values: tl.tensor, columns: tl.tensor, k: tl.tensor) -> tl.tensor:
    """`total`, with the value of slot k added in the column of slot k."""
    column, value = _slot(columns, k), _slot(values, k)
    return tl.where(tl.arange(0, total.shape[1])[None, :].to(tl.float32) - column == 0, total + value, total)


@triton.jit
def fill_rows(
    out: tl.tensor, ids: tl.tensor, values: tl.tensor, live: tl.tensor, experts: tl.tensor, TILE: tl.constexpr
) -> None:
    column = tl.arange(0, TILE.COLUMNS)[None, :]
    for first in range(0, experts, TILE.COLUMNS):
        total, offsets = tl.full((TILE.GROUP, TILE.COLUMNS), 0.0, tl.float32), (ids - first).to(tl.float32)
        for k in range(1, TILE.K):
            total = _add_slot(total, values, offsets, k)
        # Slot 0 comes after the loop, since what a loop carries would be stored one value at a time.
        total = _add_slot(total, values, offsets, 0)
        store(out + first + column, total, live & (first + column < experts))
