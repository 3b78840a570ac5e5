"""The gradient of x = U S Vh, from those of the leading columns of U, values of S and rows of Vh.

With A = U^T dU and B = Vh dVh^T, it is U @ core @ Vh, where the core has dS on its diagonal and elsewhere

    core[i, j] = ((A - A^T)[i, j] * s[j] + (B - B^T)[i, j] * s[i]) / (s[j]^2 - s[i]^2)

The longer side adds a part outside the span of its vectors: (dU - U A) / S @ Vh if x is tall. The core takes -A / S.
mhc_res_ops/svd_gradient.py has the same in PyTorch, and says what becomes of values that are equal or zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import svd_gradient
from ..common.floats import maximum
from ..runtime import Launch, cdiv, empty, plan, programs
from .matmul import load_line, load_matrix, matmul, ratio, store_matrix, tile_side

SIDE = 32  # of a tile of the core, at most
LIFT_VALUES = 2048  # in a tile of the lift: two of the longest S, as Ascend would treat one row's floor as a scalar
ULP = tl.constexpr(torch.finfo(torch.float32).eps)
LARGEST_OF_ZEROS = tl.constexpr(svd_gradient.LARGEST_OF_ZEROS)


@triton.jit(do_not_specialize=["count"])
def svd_lift_kernel(
    s: tl.tensor,
    leading: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    rank: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """s[j] = max(s[j], s[0] * ULP * (1 - j / 2k)) in each row of `s` [count, k]; `leading` [count, rank] gets a copy.

    A tile holds whole rows, since they change in place.
    """
    slope = ULP * (1.0 - tl.arange(0, COLUMNS).to(tl.float32) / tl.cast(2 * k, tl.float32))
    for i in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        values = load_matrix(s, 0, (count, k), (i, 0), (ROWS, COLUMNS))
        largest = tl.max(values, 1)
        floor = tl.where(largest == 0.0, LARGEST_OF_ZEROS, largest)[:, None] * slope[None, :]
        values = tl.where(values < floor, floor, values)
        store_matrix(s, 0, (count, k), (i, 0), values)
        store_matrix(leading, 0, (count, rank), (i, 0), values)


@plan
def _plan_lift(device: torch.device, shape: torch.Size, rank: int) -> Launch:
    count, k, columns = shape[:-1].numel(), shape[-1], tile_side(shape[-1], LIFT_VALUES)
    rows = LIFT_VALUES // columns
    grid = programs(cdiv(count, rows), device)
    return Launch(svd_lift_kernel, grid, count=count, k=k, rank=rank, ROWS=rows, COLUMNS=columns)


def lift(s: Tensor, leading: Tensor) -> None:
    """Lift the whole float32 `s` off zero, for the sake of the gradient, and copy its first values to `leading`."""
    _plan_lift(s.device, s.shape, leading.shape[-1])(s=s, leading=leading)


@triton.jit(do_not_specialize=["count"])
def svd_core_kernel(
    s: tl.tensor,
    grad_s: tl.tensor,
    along_u: tl.tensor,
    along_v: tl.tensor,
    core: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    rank: tl.tensor,
    LONGER: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """`along_u` and `along_v` are A and B, [k, rank]. They and `grad_s` may be None. LONGER is "u", "v" or neither."""
    tiles, index = tl.cdiv(k, SIDE), tl.arange(0, SIDE).to(tl.float32)
    for work in range(tl.program_id(0), count * tiles * tiles, tl.num_programs(0)):
        matrix, i, j = work // (tiles * tiles), work // tiles % tiles, work % tiles
        s_i, s_j = load_line(s, matrix, k, i, SIDE)[:, None], load_line(s, matrix, k, j, SIDE)[None, :]
        a = load_matrix(along_u, matrix, (k, rank), (i, j), (SIDE, SIDE))
        b = load_matrix(along_v, matrix, (k, rank), (i, j), (SIDE, SIDE))
        a_mirrored = load_matrix(along_u, matrix, (rank, k), (i, j), (SIDE, SIDE), True)
        b_mirrored = load_matrix(along_v, matrix, (rank, k), (i, j), (SIDE, SIDE), True)
        mean = maximum(0.5 * s_i + 0.5 * s_j, 2.0**-126)  # no square or sum that could overflow
        turn = (a - a_mirrored) * (0.5 * s_j / mean) + (b - b_mirrored) * (0.5 * s_i / mean)
        diagonal = index[:, None] + tl.cast((i - j) * SIDE, tl.float32) == index[None, :]
        seen = tl.where(diagonal, 0.0, tl.abs(a) + tl.abs(a_mirrored) + tl.abs(b) + tl.abs(b_mirrored))
        tile = tl.where(seen == 0.0, 0.0, turn / (s_j - s_i))
        if grad_s is not None:
            tile += tl.where(diagonal, load_line(grad_s, matrix, rank, j, SIDE)[None, :], 0.0)
        if LONGER == "u":
            tile -= ratio(a, s_j)
        elif LONGER == "v":
            tile -= ratio(b_mirrored, s_i)
        store_matrix(core, matrix, (k, k), (i, j), tile)


@plan
def _plan(device: torch.device, shape: torch.Size, rank: int, longer: str) -> Launch:
    count, k, side = shape[:-1].numel(), shape[-1], tile_side(shape[-1], SIDE)
    grid = programs(count * cdiv(k, side) ** 2, device)
    return Launch(svd_core_kernel, grid, count, k, rank, warps=side * side // 256, LONGER=longer, SIDE=side)


def backward(grads: tuple[Tensor | None, ...], factors: list[Tensor], rank: int, dtype: torch.dtype) -> Tensor:
    """The factors are whole, float32 and contiguous; their `grads` end at `rank`."""
    u, s, vh = factors
    grad_u, grad_s, grad_vh = (None if grad is None else grad.contiguous() for grad in grads)
    along_u = None if grad_u is None else matmul(u, grad_u, "a")
    along_v = None if grad_vh is None else matmul(vh, grad_vh, "b")
    m, n, core = u.shape[-2], vh.shape[-1], empty(s, *s.shape, s.shape[-1])
    _plan(s.device, s.shape, rank, "u" if m > n else "v" if m < n else "")(s, grad_s, along_u, along_v, core)
    if m < n:
        return matmul(u, matmul(core, vh, added=grad_vh, divisors=s), dtype=dtype)
    return matmul(matmul(u, core, added=grad_u if m > n else None, divisors=s), vh, dtype=dtype)
