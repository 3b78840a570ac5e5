"""The SVD of matrices that fit on chip, in one launch: X V = U S by jacobi.py, several matrices side by side."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.floats import unit_of
from ..common.ranges import tile_range
from ..runtime import ASCEND, Launch, cdiv, ceil_pow2, floor_pow2, per_chip, plan, programs
from ..target import largest
from . import jacobi
from .columns import View, load_columns, store_columns


class Tiling(NamedTuple):
    largest: tuple[tuple[int, int], ...]  # shapes that fit
    values: int  # of one side, both tiles together, that a warp (NVIDIA) or a core holds


TILING = per_chip(
    nvidia=Tiling(((256, 64), (512, 16)), 1024),
    ascend=Tiling(((64, 32),), 1024),
    interpreter=Tiling(((32, 16),), 1024),
)
MOST_SWEEPS = 64


@triton.jit
def _revived(sides: tl.tuple, place: tl.tuple, m: tl.tensor, n: tl.tensor, sweeps: tl.tensor) -> tl.tuple:
    """Both sides, with noise in the columns that have lost their direction."""
    left, right = sides[0][0], sides[1][0]
    lost = jacobi.lost([jacobi.inner(side, side, False) for side in sides], place, n)
    if tl.sum(lost[0] + lost[1]) > 0.0:
        row, seed = tl.arange(0, left.shape[0]).to(tl.float32)[:, None], tl.cast(sweeps * n, tl.float32)
        real = tl.where(row < tl.cast(m, tl.float32), jacobi.noise_size(m), 0.0)
        left += jacobi.scatter(row, place[0] + seed) * lost[0] * real
        right += jacobi.scatter(row, place[1] + seed) * lost[1] * real
    return (left,) + sides[0][1:], (right,) + sides[1][1:]


@triton.jit
def _decompose(
    x: tl.tensor,
    outputs: tl.tuple,
    matrices: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    TILE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = TILE[2]
    LANES: tl.constexpr = TILE[1] * PAIRS
    m, n, rank, most_sweeps = sizes
    width = (n + 1) // 2
    loaded = load_columns(x, strides, matrices, (m, n, width), TILE)
    peak = jacobi.peak_of(loaded[0], loaded[1], PAIRS)
    unit, finite = unit_of(peak), peak < float("inf")
    place, sides = jacobi.places(width, 0, PAIRS, LANES), ()
    for k in tl.static_range(2):
        side = (tl.where(finite, loaded[k] * (1.0 / unit), 0.0),)
        sides += (side + (jacobi.identity(place[k], PAIRS),) if len(outputs) > 1 else side,)
    left, right = sides

    present = tl.arange(0, LANES).to(tl.float32)[None, :] < tl.cast(matrices[1] * PAIRS, tl.float32)
    active, sweeps = tl.where(finite & present, 1.0, 0.0), 0
    while (sweeps < most_sweeps) & (tl.sum(active) > 0.0):
        left, right = _revived((left, right), jacobi.places(width, sweeps % 2, PAIRS, LANES), m, n, sweeps)
        left, right, cosines = jacobi.sweep(left, right, width, active, PAIRS, False)
        active = tl.where(jacobi.total(cosines, PAIRS) <= jacobi.CONVERGED, 0.0, 1.0)
        sweeps += 1

    place = jacobi.places(width, sweeps % 2, PAIRS, LANES)
    lengths = [tl.sqrt(jacobi.inner(side, side, False)) for side in (left, right)]
    sources = jacobi.descending(lengths, place, n, width, PAIRS)
    lengths = jacobi.pick(lengths[0], lengths[1], sources, PAIRS)
    valid = tl.where(finite & (active == 0.0), 1.0, float("nan"))
    values = [jacobi.singular_values(length, peak) * valid for length in lengths]
    store_columns(outputs[0], values, matrices, (1, rank, width), PAIRS, False)
    if len(outputs) > 1:
        v = jacobi.pick(left[1], right[1], sources, PAIRS)
        signs = [tl.where(largest(tile, 0) < largest(-tile, 0), -valid, valid) for tile in v]
        store_columns(outputs[2], (v[0] * signs[0], v[1] * signs[1]), matrices, (n, rank, width), PAIRS, not WIDE)
        u = jacobi.pick(left[0], right[0], sources, PAIRS)
        u = (u[0] * (signs[0] / lengths[0]), u[1] * (signs[1] / lengths[1]))
        store_columns(outputs[1], u, matrices, (m, rank, width), PAIRS, WIDE)


@triton.jit(
    do_not_specialize=["count", "m", "n", "rank", "most_sweeps"],
    do_not_specialize_on_alignment=["matrix_stride", "row_stride", "column_stride"],
)
def svd_on_chip_kernel(
    x: tl.tensor,
    u: tl.tensor,
    s: tl.tensor,
    v: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rank: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    most_sweeps: tl.tensor,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """x is [count, m, n] with m >= n. u is stored transposed if WIDE, and v if not. Both may be None."""
    outputs = (s,) if u is None else (s, u, v)
    sizes, strides = (m, n, rank, most_sweeps), (matrix_stride, row_stride, column_stride)
    first = tl.program_id(0)
    # Around a real loop, NVIDIA's compiler would hold every address of the results in registers.
    for tile in range(first, tl.cdiv(count, GROUP) if ASCEND else first + 1, tl.num_programs(0) if ASCEND else 1):
        _decompose(x, outputs, tile_range(tile, count, GROUP), sizes, strides, (ROWS, GROUP, PAIRS), WIDE)


def fits(m: int, n: int) -> bool:
    return any(m <= rows and n <= columns for rows, columns in TILING.largest)


@plan
def plan_on_chip(device: torch.device, view: View, rank: int) -> Launch:
    count, m, n = view.shape
    pairs = max(ceil_pow2(cdiv(n, 2)), 2)
    rows = max(ceil_pow2(m), 2 * pairs)
    height = rows + 2 * pairs
    warps = min(ceil_pow2(height * 32 // TILING.values), 8)
    if not ASCEND:  # with more warps than pairs, Triton spreads the lanes over warps
        pairs = max(pairs, warps)
    lanes = per_chip(nvidia=32, ascend=floor_pow2(TILING.values // height), interpreter=512)
    group = max(lanes // pairs, 1)
    grid, sizes = programs(cdiv(count, group), device), (*view.shape, rank, *view.strides, MOST_SWEEPS)
    return Launch(svd_on_chip_kernel, grid, *sizes, warps=warps, ROWS=rows, PAIRS=pairs, GROUP=group, WIDE=view.wide)
