"""Plans and launches Sinkhorn."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import SINKHORN_PROGRAM_SIDE
from ..common.blocks import as_rows
from ..runtime import Launch, cdiv, empty, plan, programs
from . import spread
from .kernels import sinkhorn_backward_kernel, sinkhorn_kernel
from .layout import Layout
from .target import block_group, panel_layout

# The backward keeps the potentials of this many iterations, and the first of each such segment. That takes the least
# memory at the most iterations, 1,000.
SEGMENT = 32
MOST_BLOCK_SIDE = 8  # a lane holds a matrix of up to this many rows and columns
WARPS_PER_SM = 16  # that the backward's registers leave room for


class SinkhornPlan(NamedTuple):
    launch: Launch
    scratch: int  # values for the matrices that do not stay on chip
    history: int  # values for the backward's potentials


def _layout(rows: int, columns: int) -> Layout:
    if max(rows, columns) <= MOST_BLOCK_SIDE:
        return Layout(block_group(rows, columns), rows, columns, BLOCK=True)
    return panel_layout(rows, columns)


@plan
def _plan(device: torch.device, shape: torch.Size, iters: int, backward: bool, **strides: Any) -> SinkhornPlan:
    rows, columns = shape[-2:]
    matrices, layout = shape.numel() // (rows * columns), _layout(rows, columns)
    # Scratch memory goes by the program, so a kernel that uses any starts no more programs than can run at once.
    per_sm = cdiv(WARPS_PER_SM, layout.warps) if backward or not layout.RESIDENT else None
    grid = programs(cdiv(matrices, layout.GROUP), device, per_sm=per_sm)
    others: dict = strides | ({"SEGMENT": SEGMENT} if backward else {})
    launch = Launch(
        sinkhorn_backward_kernel if backward else sinkhorn_kernel,
        grid,
        warps=layout.warps,
        matrices=matrices,
        rows=rows,
        columns=columns,
        iters=iters,
        LAYOUT=layout,
        **others,
    )
    kept_rows = 0 if layout.RESIDENT else cdiv(rows, layout.ROWS) * layout.ROWS * (2 if backward else 1)
    potentials = min(iters, SEGMENT) + cdiv(iters, SEGMENT)
    return SinkhornPlan(launch, grid * kept_rows * layout.line, grid * potentials * layout.line)


def forward(log_alpha: Tensor, iters: int) -> Tensor:
    shape = log_alpha.shape
    if max(shape[-2:]) > SINKHORN_PROGRAM_SIDE:
        return spread.forward(log_alpha, iters)
    x, stride = as_rows(log_alpha, shape[-2] * shape[-1])
    launch, scratch, _ = _plan(log_alpha.device, shape, iters, backward=False, stride=stride)
    out = empty(log_alpha, *shape, dtype=log_alpha.dtype)
    launch.run(x=x, out=out, scratch=empty(out, scratch))
    return out


def backward(grad: Tensor, log_alpha: Tensor, iters: int) -> Tensor:
    shape = log_alpha.shape
    if max(shape[-2:]) > SINKHORN_PROGRAM_SIDE:
        return spread.backward(grad, log_alpha, iters)
    (x, stride), (rows, grad_stride) = as_rows(log_alpha, shape[-2] * shape[-1]), as_rows(grad, shape[-2] * shape[-1])
    launch, scratch, history = _plan(grad.device, shape, iters, backward=True, stride=stride, grad_stride=grad_stride)
    grad_x = empty(grad, *shape, dtype=log_alpha.dtype)
    launch.run(x=x, grad=rows, grad_x=grad_x, scratch=empty(grad, scratch), history=empty(grad, history))
    return grad_x
