"""Routing's accesses on NVIDIA, which reads and writes single values where they lie."""

import triton
import triton.language as tl

from ..common.ranges import Range
from ..target import store
from .tables import Tables, checked_index


@triton.jit
def _load_each(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A load at scattered places. Flat, it keeps a token's slots in neighbouring threads as the other accesses do."""
    return tl.load(at.reshape(at.numel), mask=mask.reshape(at.numel), other=0).reshape(at.shape)


@triton.jit
def slot_numbers(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE.SLOTS)[None, :].to(tl.float32)


@triton.jit
def look_up(tables: Tables, rows: Range, TILE: tl.constexpr) -> tl.tuple:
    lane, slot = tl.arange(0, TILE.GROUP)[:, None], tl.arange(0, TILE.SLOTS)[None, :]
    live = lane < rows.length
    # Every slot loads its token's id, which is cheaper than passing it between threads.
    token = _load_each(tables.input_ids + rows.first + lane + 0 * slot, live & (slot < TILE.SLOTS))
    row, known = checked_index(token, tables.vocabulary)
    return (
        token,
        known,
        _load_each(tables.table + row.to(tl.int64) * tables.table_stride + slot, live & (slot < TILE.K)),
    )


@triton.jit
def pick(logits: tl.tensor, ids: tl.tensor, live: tl.tensor, experts: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return _load_each(logits + ids, live & (tl.arange(0, TILE.SLOTS)[None, :] < TILE.K)).to(tl.float32)


@triton.jit
def fill_rows(
    out: tl.tensor, ids: tl.tensor, values: tl.tensor, live: tl.tensor, experts: tl.tensor, TILE: tl.constexpr
) -> None:
    """The values go over the zeros while those are in L2. Slots with the same expert write the same sum."""
    column = tl.arange(0, TILE.COLUMNS)[None, :]
    for first in range(0, experts, TILE.COLUMNS):
        store(
            out + first + column,
            tl.full((TILE.GROUP, TILE.COLUMNS), 0.0, tl.float32),
            live & (first + column < experts),
        )
    sums = tl.sum(tl.where(ids[:, :, None] == ids[:, None, :], values[:, None, :], 0.0), 2)
    tl.debug_barrier()
    store(out + ids, sums, live & (tl.arange(0, TILE.SLOTS)[None, :] < TILE.K))
