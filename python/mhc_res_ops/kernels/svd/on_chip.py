"""The SVD of matrices that fit on chip, in one launch: X V = U S by jacobi.py, several matrices side by side."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.floats import unit_of
from ..common.ranges import Range, tile_range
from ..runtime import Launch, cdiv, plan, programs
from ..target import largest
from . import jacobi
from .jacobi import MATRIX, ROTATIONS
from .layout import Shape, Sides, Strides, View
from .target import load_columns, on_chip_tile, own_tiles, store_columns

MOST_SWEEPS = 64  # only a guard against a loop without end: each matrix stops when it has converged


class _Factors(NamedTuple):
    u: tl.tensor
    s: tl.tensor
    v: tl.tensor
    rank: tl.tensor


@triton.jit
def _revived(left: tl.tuple, right: tl.tuple, place: Sides, shape: Shape, sweeps: tl.tensor) -> tl.tuple:
    """Both stacks, with noise in the columns that have lost their direction."""
    left_tile, right_tile = left[MATRIX], right[MATRIX]
    lost = jacobi.lost(jacobi.squared_lengths(left, right, GRAM=False), place, shape.columns)
    if tl.sum(lost.left + lost.right) > 0.0:
        row = tl.arange(0, left_tile.shape[0]).to(tl.float32)[:, None]
        seed = tl.cast(sweeps * shape.columns, tl.float32)  # so that each sweep has new noise
        real = tl.where(row < tl.cast(shape.rows, tl.float32), jacobi.noise_size(shape.rows), 0.0)
        left_tile += jacobi.scatter(row, place.left + seed) * lost.left * real
        right_tile += jacobi.scatter(row, place.right + seed) * lost.right * real
    return (left_tile,) + left[1:], (right_tile,) + right[1:]


@triton.jit
def _decompose(
    x: tl.tensor,
    strides: Strides,
    factors: _Factors,
    matrices: Range,
    m: tl.tensor,
    n: tl.tensor,
    most_sweeps: tl.tensor,
    TILE: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = TILE.PAIRS
    LANES: tl.constexpr = TILE.GROUP * PAIRS
    width = (n + 1) // 2
    shape = Shape(m, n, width)
    loaded = load_columns(x, strides, matrices, shape, TILE)
    peak = jacobi.peak_of(loaded, PAIRS)
    unit, finite = unit_of(peak), peak < float("inf")
    place, stacks = jacobi.places(width, 0, PAIRS, LANES), ()
    for side in tl.static_range(2):
        stack = (tl.where(finite, loaded[side] * (1.0 / unit), 0.0),)
        stacks += (stack + (jacobi.identity(place[side], PAIRS),) if VECTORS else stack,)
    left, right = stacks

    present = tl.arange(0, LANES).to(tl.float32)[None, :] < tl.cast(matrices.length * PAIRS, tl.float32)
    active, sweeps = tl.where(finite & present, 1.0, 0.0), 0
    while (sweeps < most_sweeps) & (tl.sum(active) > 0.0):
        left, right = _revived(left, right, jacobi.places(width, sweeps % 2, PAIRS, LANES), shape, sweeps)
        left, right, cosines = jacobi.sweep(left, right, width, active, PAIRS, GRAM=False)
        active = tl.where(jacobi.total(cosines, PAIRS) <= jacobi.CONVERGED, 0.0, 1.0)
        sweeps += 1

    place = jacobi.places(width, sweeps % 2, PAIRS, LANES)
    lengths = Sides(tl.sqrt(jacobi.inner(left, left, GRAM=False)), tl.sqrt(jacobi.inner(right, right, GRAM=False)))
    sources = jacobi.descending(lengths, place, n, width, PAIRS)
    lengths = jacobi.pick(lengths.left, lengths.right, sources, PAIRS)
    valid = tl.where(finite & (active == 0.0), 1.0, float("nan"))
    s = Sides(jacobi.singular_values(lengths.left, peak) * valid, jacobi.singular_values(lengths.right, peak) * valid)
    store_columns(factors.s, s, matrices, Shape(1, factors.rank, width), PAIRS, TRANSPOSED=False)
    if VECTORS:
        v = jacobi.pick(left[ROTATIONS], right[ROTATIONS], sources, PAIRS)
        left_sign, right_sign = [tl.where(largest(tile, 0) < largest(-tile, 0), -valid, valid) for tile in v]
        v = Sides(v.left * left_sign, v.right * right_sign)
        store_columns(factors.v, v, matrices, Shape(n, factors.rank, width), PAIRS, TRANSPOSED=not WIDE)
        u = jacobi.pick(left[MATRIX], right[MATRIX], sources, PAIRS)
        u = Sides(u.left * (left_sign / lengths.left), u.right * (right_sign / lengths.right))
        store_columns(factors.u, u, matrices, Shape(m, factors.rank, width), PAIRS, TRANSPOSED=WIDE)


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
    TILE: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """x = u diag(s) v^T, for x [count, m, n] with m >= n.

    It writes s [count, rank] and, with VECTORS, u [count, m, rank] and v [count, n, rank]. If WIDE, u is stored
    transposed, and otherwise v is.
    """
    strides, factors = Strides(matrix_stride, row_stride, column_stride), _Factors(u, s, v, rank)
    walk = own_tiles(tl.cdiv(count, TILE.GROUP))
    for tile in range(walk.first, walk.end, walk.step):
        _decompose(x, strides, factors, tile_range(tile, count, TILE.GROUP), m, n, most_sweeps, TILE, VECTORS, WIDE)


@plan
def plan_on_chip(device: torch.device, view: View, rank: int, vectors: bool) -> Launch | None:
    """None if the matrices do not fit."""
    if (fitting := on_chip_tile(view.m, view.n)) is None:
        return None
    tile, warps = fitting
    return Launch(
        svd_on_chip_kernel,
        programs(cdiv(view.matrices, tile.GROUP), device),
        warps=warps,
        **view.sizes,
        **view.named_strides,
        rank=rank,
        most_sweeps=MOST_SWEEPS,
        TILE=tile,
        VECTORS=vectors,
        WIDE=view.wide,
    )
