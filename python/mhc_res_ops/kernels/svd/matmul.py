"""Batched matrix products at float32 accuracy, for the SVD's backward.

torch.matmul would follow the user's TF32 setting, and takes far too long over many tiny matrices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.partials import sum_partials
from ..common.ranges import tile_range
from ..runtime import Launch, cdiv, ceil_pow2, cores, empty, per_chip, plan, programs
from ..target import dot_floats, store


class Tiling(NamedTuple):
    side: int  # of a tile of the result, at most
    step: int  # along the summed index, at most
    least_steps: int  # that are worth a program of their own
    per_core: int = 1  # programs that few long sums are divided among


TILING = per_chip(nvidia=Tiling(64, 32, 16, 8), ascend=Tiling(64, 64, 16), interpreter=Tiling(16, 128, 2))


@triton.jit
def _access(x: tl.tensor, matrix: tl.tensor, shape: tl.tuple, place: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    rows, columns = tile_range(place[0], shape[0], TILE[0]), tile_range(place[1], shape[1], TILE[1])
    row, column = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1])[None, :]
    at = x + (tl.cast(matrix, tl.int64) * shape[0] + rows[0] + row) * shape[1] + columns[0] + column
    return at, (row < rows[1]) & (column < columns[1])


@triton.jit
def load_matrix(
    x: tl.tensor,
    matrix: tl.tensor,
    shape: tl.tuple,
    place: tl.tuple,
    TILE: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A float32 tile of one of the contiguous matrices in `x`, or of its transpose. `place` counts in tiles.

    It is zero past the matrix's edges, and if `x` is None.
    """
    if x is None:
        tile = tl.zeros((TILE[0], TILE[1]), tl.float32)
    elif TRANSPOSED:
        at, mask = _access(x, matrix, (shape[1], shape[0]), (place[1], place[0]), (TILE[1], TILE[0]))
        tile = tl.load(at, mask=mask, other=0.0).to(tl.float32).T
    else:
        at, mask = _access(x, matrix, shape, place, TILE)
        tile = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    return tile


@triton.jit
def load_line(x: tl.tensor, matrix: tl.tensor, length: tl.tensor, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`load_matrix` for vectors."""
    first, count = tile_range(place, length, TILE)
    at = x + tl.cast(matrix, tl.int64) * length + first + tl.arange(0, TILE)
    return tl.load(at, mask=tl.arange(0, TILE) < count, other=0.0).to(tl.float32)


@triton.jit
def store_matrix(x: tl.tensor, matrix: tl.tensor, shape: tl.tuple, place: tl.tuple, tile: tl.tensor) -> None:
    at, mask = _access(x, matrix, shape, place, (tile.shape[0], tile.shape[1]))
    store(at, tile, mask)


@triton.jit
def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a / b, with 0 / 0 = 0: a singular value of zero does no harm unless the loss sees its vectors."""
    return tl.where(a == 0.0, 0.0, a / b)


@triton.jit(do_not_specialize=["count", "shares", "down", "across", "steps"])
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    added: tl.tensor,
    divisors: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    shares: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    added_m: tl.tensor,
    added_n: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BY_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out is [shares, count, m, n], with `down` by `across` tiles in a matrix. The shares divide the steps along k."""
    each = tl.cdiv(steps, shares)
    for work in range(tl.program_id(0), shares * count * down * across, tl.num_programs(0)):
        i, j, result = work // across % down, work % across, work // (across * down)
        matrix, first = result % count, result // count * each
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(first, tl.minimum(first + each, steps)):
            left = load_matrix(a, matrix, (m, k), (i, step), (ROWS, STEP), TRANSPOSED == "a")
            right = load_matrix(b, matrix, (k, n), (step, j), (STEP, COLUMNS), TRANSPOSED == "b")
            total = dot_floats(left, right, total)
        if added is not None:
            if BY_ROWS:
                by = load_line(divisors, matrix, m, i, ROWS)[:, None]
            else:
                by = load_line(divisors, matrix, n, j, COLUMNS)[None, :]
            total += ratio(load_matrix(added, matrix, (added_m, added_n), (i, j), (ROWS, COLUMNS)), by)
        store_matrix(out, result, (m, n), (i, j), total)


def tile_side(size: int, most: int) -> int:
    return min(max(ceil_pow2(size), 16), most)


@plan
def _plan(
    device: torch.device, a: torch.Size, b: torch.Size, transposed: str, added: tuple[int, ...], whole: bool
) -> tuple[Launch, tuple[int, ...], int]:
    """The launch, the shape of the result, and the shares of each sum, which is one if it must stay `whole`."""
    m, k = a[:-3:-1] if transposed == "a" else a[-2:]
    count, n = a[:-2].numel(), b[-2 if transposed == "b" else -1]
    rows, columns, step = tile_side(m, TILING.side), tile_side(n, TILING.side), tile_side(k, TILING.step)
    down, across, steps = cdiv(m, rows), cdiv(n, columns), cdiv(k, step)
    tiles = count * down * across
    shares = 1 if whole else max(min(TILING.per_core * cores(device) // max(tiles, 1), steps // TILING.least_steps), 1)
    launch = Launch(
        matmul_kernel,
        programs(shares * tiles, device, cube=True),
        *(count, shares, down, across, steps, m, n, k, *(added or (0, 0))),
        warps=max(rows * columns // 1024, 1),
        TRANSPOSED=transposed,
        BY_ROWS=bool(added) and m < n,
        ROWS=rows,
        COLUMNS=columns,
        STEP=step,
    )
    return launch, (*a[:-2], m, n), shares


def matmul(
    a: Tensor,
    b: Tensor,
    transposed: str = "",
    added: Tensor | None = None,
    divisors: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """a @ b, or with `transposed` "a" or "b" its transpose, plus `ratio`(added, divisors). All are contiguous.

    `added` may be smaller than the result. `divisors` has a value for each index of the result's shorter side.
    """
    whole = added is not None or dtype != torch.float32
    launch, shape, shares = _plan(
        a.device, a.shape, b.shape, transposed, () if added is None else added.shape[-2:], whole
    )
    out = empty(a, *((shares, *shape) if shares > 1 else shape), dtype=dtype)
    launch(a, b, added, divisors, out)
    return sum_partials(out) if shares > 1 else out
