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
from .. import SVD_MAX_SIDE
from ..common.floats import maximum, minimum
from ..runtime import Launch, cdiv, empty, plan, programs
from .matmul import Matrix, load_line, load_matrix, matmul, ratio, store_matrix, tile_side

SIDE = 32  # of a tile of the core, at most
VALUES_PER_WARP = 256  # of such a tile: a thread holds eight values of each of its several inputs
LIFT_VALUES = 2 * SVD_MAX_SIDE  # in a tile of the lift: two rows, as Ascend would treat one row's floor as a scalar
SHORT_ROW = 16  # the lift has one tile for rows up to this long and one for all others, so that little is compiled
ULP = tl.constexpr(torch.finfo(torch.float32).eps)
LARGEST_OF_ZEROS = tl.constexpr(svd_gradient.LARGEST_OF_ZEROS)
FLOAT16_GAIN, FLOAT16_LEAST, FLOAT16_MOST = map(tl.constexpr, svd_gradient.FLOAT16_FLOOR)
_LEAST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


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

    A tile holds whole rows, since they change in place. If `leading` is float16, the floor is one that it holds.
    """
    slope = ULP * (1.0 - tl.arange(0, COLUMNS).to(tl.float32) / tl.cast(2 * k, tl.float32))
    for i in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        values = load_matrix(Matrix(s, 0, count, k), i, 0, ROWS, COLUMNS)
        largest = tl.max(values, 1)
        if leading.dtype.element_ty == tl.float16:
            raised = minimum(maximum(largest * FLOAT16_GAIN, FLOAT16_LEAST), FLOAT16_MOST)
            largest = tl.where(largest == 0.0, FLOAT16_MOST, maximum(largest, raised))
        else:
            largest = tl.where(largest == 0.0, LARGEST_OF_ZEROS, largest)
        floor = largest[:, None] * slope[None, :]
        values = tl.where(values < floor, floor, values)
        store_matrix(Matrix(s, 0, count, k), i, 0, values)
        store_matrix(Matrix(leading, 0, count, rank), i, 0, values)


@plan
def _plan_lift(device: torch.device, shape: torch.Size, rank: int) -> Launch:
    count, k, columns = shape[:-1].numel(), shape[-1], SHORT_ROW if shape[-1] <= SHORT_ROW else SVD_MAX_SIDE
    rows = LIFT_VALUES // columns
    grid = programs(cdiv(count, rows), device)
    return Launch(svd_lift_kernel, grid, count=count, k=k, rank=rank, ROWS=rows, COLUMNS=columns)


def lift(s: Tensor, leading: Tensor) -> None:
    """Lift the whole float32 `s` off zero, for the sake of the gradient, and copy its first values to `leading`."""
    _plan_lift(s.device, s.shape, leading.shape[-1]).run(s=s, leading=leading)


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
    """core [count, k, k] by this file's formula, from s [count, k] and grad_s [count, rank].

    `along_u` and `along_v` [count, k, rank] are A and B. A gradient that is None counts as zeros. LONGER is "u", "v" or
    neither, and names the side whose part outside the span the core makes up for.
    """
    tiles, index = tl.cdiv(k, SIDE), tl.arange(0, SIDE).to(tl.float32)
    for work in range(tl.program_id(0), count * tiles * tiles, tl.num_programs(0)):
        matrix, i, j = work // (tiles * tiles), work // tiles % tiles, work % tiles
        s_i, s_j = load_line(s, matrix, k, i, SIDE)[:, None], load_line(s, matrix, k, j, SIDE)[None, :]
        of_a, of_b = Matrix(along_u, matrix, k, rank), Matrix(along_v, matrix, k, rank)
        a, b = load_matrix(of_a, i, j, SIDE, SIDE), load_matrix(of_b, i, j, SIDE, SIDE)
        a_mirrored = load_matrix(of_a, i, j, SIDE, SIDE, TRANSPOSED=True)
        b_mirrored = load_matrix(of_b, i, j, SIDE, SIDE, TRANSPOSED=True)
        mean = maximum(0.5 * s_i + 0.5 * s_j, _LEAST_NORMAL)  # no square or sum that could overflow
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
        store_matrix(Matrix(core, matrix, k, k), i, j, tile)


@plan
def _plan_core(device: torch.device, shape: torch.Size, rank: int, longer: str) -> Launch:
    count, k, side = shape[:-1].numel(), shape[-1], tile_side(shape[-1], SIDE)
    grid = programs(count * cdiv(k, side) ** 2, device)
    warps = side * side // VALUES_PER_WARP
    return Launch(svd_core_kernel, grid, warps=warps, count=count, k=k, rank=rank, LONGER=longer, SIDE=side)


def backward(grads: tuple[Tensor | None, ...], factors: list[Tensor], rank: int, dtype: torch.dtype) -> Tensor:
    """The `factors` U, S and Vh are whole, float32 and contiguous. Their `grads` end at `rank`, and may be None."""
    u, s, vh = factors
    grad_u, grad_s, grad_vh = (None if grad is None else grad.contiguous() for grad in grads)
    along_u = None if grad_u is None else matmul(u, grad_u, transposed="a")
    along_v = None if grad_vh is None else matmul(vh, grad_vh, transposed="b")
    m, n, core = u.shape[-2], vh.shape[-1], empty(s, *s.shape, s.shape[-1])
    launch = _plan_core(s.device, s.shape, rank, "u" if m > n else "v" if m < n else "")
    launch.run(s=s, grad_s=grad_s, along_u=along_u, along_v=along_v, core=core)
    if m < n:
        return matmul(u, matmul(core, vh, added=grad_vh, divisors=s), dtype=dtype)
    return matmul(matmul(u, core, added=grad_u if m > n else None, divisors=s), vh, dtype=dtype)
