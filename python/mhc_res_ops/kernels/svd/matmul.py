"""Batched matrix products at float32 accuracy, for the SVD's backward and `svd_lowrank`.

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


class ProductLimits(NamedTuple):
    side: int  # of a tile of the result, at most
    step: int  # along the summed index, at most
    least_steps: int  # that are worth a program of their own
    per_core: int = 1  # programs that few long sums are divided among


LIMITS = per_chip(
    nvidia=ProductLimits(side=64, step=32, least_steps=16, per_core=8),
    ascend=ProductLimits(side=64, step=64, least_steps=16),
    interpreter=ProductLimits(side=16, step=128, least_steps=2),
)
LEAST_SIDE = 16  # that the matrix units take
VALUES_PER_WARP = 1024  # of a tile of the result: 32 registers of each thread


class Matrix(NamedTuple):
    """One of the contiguous matrices that lie one after the other from `start` on."""

    start: tl.tensor
    number: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


class Product(NamedTuple):
    launch: Launch
    shape: tuple[int, ...]  # of the result
    shares: int  # of each sum


@triton.jit
def _access(x: Matrix, i: tl.tensor, j: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    rows, columns = tile_range(i, x.rows, ROWS), tile_range(j, x.columns, COLUMNS)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at = x.start + (tl.cast(x.number, tl.int64) * x.rows + rows.first + row) * x.columns + columns.first + column
    return at, (row < rows.length) & (column < columns.length)


@triton.jit
def load_matrix(
    x: Matrix, i: tl.tensor, j: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr = False
) -> tl.tensor:
    """Tile (i, j) of `x`, or of its transpose, as float32. It is zero past the edges, and if `x` has no `start`."""
    if x.start is None:
        tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    elif TRANSPOSED:
        at, mask = _access(x, j, i, COLUMNS, ROWS)
        tile = tl.load(at, mask=mask, other=0.0).to(tl.float32).T
    else:
        at, mask = _access(x, i, j, ROWS, COLUMNS)
        tile = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    return tile


@triton.jit
def load_line(x: tl.tensor, matrix: tl.tensor, length: tl.tensor, place: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """`load_matrix` for vectors."""
    first, count = tile_range(place, length, TILE)
    at = x + tl.cast(matrix, tl.int64) * length + first + tl.arange(0, TILE)
    return tl.load(at, mask=tl.arange(0, TILE) < count, other=0.0).to(tl.float32)


@triton.jit
def store_matrix(x: Matrix, i: tl.tensor, j: tl.tensor, tile: tl.tensor) -> None:
    at, mask = _access(x, i, j, tile.shape[0], tile.shape[1])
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
    DIVIDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out [shares, count, m, n] = a [count, m, k] @ b [count, k, n]. TRANSPOSED names one that is stored transposed.

    A matrix has `down` by `across` tiles, and the shares divide the steps along k. If DIVIDED is "rows" or "columns",
    `added` [count, added_m, added_n] is added, with each of those divided by its entry of `divisors`.
    """
    each = tl.cdiv(steps, shares)
    for work in range(tl.program_id(0), shares * count * down * across, tl.num_programs(0)):
        i, j, result = work // across % down, work % across, work // (across * down)
        matrix, first = result % count, result // count * each
        of_a = Matrix(a, matrix, k, m) if TRANSPOSED == "a" else Matrix(a, matrix, m, k)
        of_b = Matrix(b, matrix, n, k) if TRANSPOSED == "b" else Matrix(b, matrix, k, n)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(first, tl.minimum(first + each, steps)):
            left = load_matrix(of_a, i, step, ROWS, STEP, TRANSPOSED == "a")
            right = load_matrix(of_b, step, j, STEP, COLUMNS, TRANSPOSED == "b")
            total = dot_floats(left, right, total)
        if DIVIDED != "":
            if DIVIDED == "rows":
                by = load_line(divisors, matrix, m, i, ROWS)[:, None]
            else:
                by = load_line(divisors, matrix, n, j, COLUMNS)[None, :]
            total += ratio(load_matrix(Matrix(added, matrix, added_m, added_n), i, j, ROWS, COLUMNS), by)
        store_matrix(Matrix(out, result, m, n), i, j, total)


def tile_side(size: int, most: int) -> int:
    return min(max(ceil_pow2(size), LEAST_SIDE), most)


@plan
def _plan(
    device: torch.device,
    a: torch.Size,
    b: torch.Size,
    transposed: str,
    added: tuple[int, ...],
    whole: bool,
    largest_tiles: bool,
) -> Product:
    """`added` is the shape of the added matrix, or empty. A sum that must stay `whole` has one share."""
    m, k = (a[-1], a[-2]) if transposed == "a" else a[-2:]
    count, n = a[:-2].numel(), b[-2 if transposed == "b" else -1]
    rows, columns, step = tile_side(m, LIMITS.side), tile_side(n, LIMITS.side), tile_side(k, LIMITS.step)
    if largest_tiles:
        rows, columns, step = LIMITS.side, LIMITS.side, LIMITS.step
    down, across, steps = cdiv(m, rows), cdiv(n, columns), cdiv(k, step)
    tiles, (added_m, added_n) = count * down * across, added or (0, 0)
    shares = 1 if whole else max(min(LIMITS.per_core * cores(device) // max(tiles, 1), steps // LIMITS.least_steps), 1)
    launch = Launch(
        matmul_kernel,
        programs(shares * tiles, device, cube=True),
        warps=max(rows * columns // VALUES_PER_WARP, 1),
        count=count,
        shares=shares,
        down=down,
        across=across,
        steps=steps,
        m=m,
        n=n,
        k=k,
        added_m=added_m,
        added_n=added_n,
        TRANSPOSED=transposed,
        DIVIDED="" if not added else "rows" if m < n else "columns",
        ROWS=rows,
        COLUMNS=columns,
        STEP=step,
    )
    return Product(launch, (*a[:-2], m, n), shares)


def matmul(
    a: Tensor,
    b: Tensor,
    transposed: str = "",
    added: Tensor | None = None,
    divisors: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    largest_tiles: bool = False,
) -> Tensor:
    """a @ b, or with `transposed` "a" or "b" its transpose, plus `ratio`(added, divisors). All are contiguous.

    `added` may be smaller than the result. `divisors` has a value for each index of the result's shorter side. The
    tiles fit the sizes, unless `largest_tiles` is set.
    """
    whole = added is not None or dtype != torch.float32
    launch, shape, shares = _plan(
        a.device, a.shape, b.shape, transposed, () if added is None else added.shape[-2:], whole, largest_tiles
    )
    out = empty(a, *((shares, *shape) if shares > 1 else shape), dtype=dtype)
    launch.run(a=a, b=b, added=added, divisors=divisors, out=out)
    return sum_partials(out) if shares > 1 else out
