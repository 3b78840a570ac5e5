"""Log-domain Sinkhorn and its exact gradient.

Every iteration ends by normalising rows, so the whole state is one potential g per column: the matrix is
softmax_rows(logits + g), and an iteration is g -= log(its column sums). That takes one exponential per entry, and the
column sums, being at least 1 / N, cannot underflow. The backward needs only the potentials of each iteration.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .lanes import as_rows, tile_rows
from .panels import (
    fetch,
    keep,
    layout_for,
    load_panel,
    panel_of,
    peak,
    present,
    restore_line,
    save_line,
    store_panel,
    total,
)
from .primitives import LOG_E, exp, logarithm, maximum, power, reciprocal
from .runtime import Launch, cdiv, empty, plan, programs

# The backward keeps the potentials of this many iterations, and the first of each such segment.
SEGMENT = 32
WARPS_PER_SM = 16


@triton.jit
def _potentials(sums: tl.tensor, place: tl.tuple, L: tl.constexpr) -> tl.tensor:
    """-log(sums), and 0 for padding."""
    return -logarithm(sums + (1 - present(place, 0, 2, L)))


@triton.jit
def _prepare(
    x: tl.tensor, stride: tl.tensor, scratch: tl.tensor, place: tl.tuple, panels: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    """The logits in the base of `power`, ready to `fetch`; the first potentials; the columns' maxima.

    Each column's maximum, then each row's, is subtracted once. That changes no result, and keeps a large offset or a
    mask such as -1e9 from swallowing the potentials.
    """
    tops = peak(load_panel(x, stride, place, 0, -float("inf"), L), 1, L)
    for panel in range(1, panels):
        tops = maximum(tops, peak(load_panel(x, stride, place, panel, -float("inf"), L), 1, L))
    tops = tl.where(present(place, 0, 2, L) > 0, tops, 0.0)
    sums, kept = tl.zeros_like(tops), panel_of(0.0, L)
    for panel in range(panels):
        given = load_panel(x, stride, place, panel, -float("inf"), L)
        logits = given - tops
        sums += total(exp(logits), 1, L)
        lost = tl.where(logits > -float("inf"), given - logits - tops, 0.0)  # to rounding, in a row far below the rest
        logits = tl.where(present(place, panel, 1, L) > 0, logits, 0.0)
        kept = keep(scratch, panel, (logits - peak(logits, 2, L) + lost) * LOG_E, L)
    if not L.RESIDENT:
        tl.debug_barrier()
    return kept, _potentials(sums, place, L), tops


@triton.jit
def _softmax_rows(
    kept: tl.tensor, scratch: tl.tensor, g: tl.tensor, place: tl.tuple, panel: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    logits = fetch(scratch, panel, kept, L) + g
    powers = power(logits - peak(logits, 2, L))
    return powers * (reciprocal(total(powers, 2, L)) * present(place, panel, 1, L))


@triton.jit
def _softmax_rows_backward(softmax: tl.tensor, grad: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return softmax * (grad - total(softmax * grad, 2, L))


@triton.jit
def _aspect(place: tl.tuple) -> tl.tensor:
    """N / M. Column sums tend to M / N; left in, that factor would make the potentials grow without end."""
    return place[3].to(tl.float32) / place[2].to(tl.float32)


@triton.jit
def _step(
    kept: tl.tensor, scratch: tl.tensor, g: tl.tensor, place: tl.tuple, panels: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    matrix = _softmax_rows(kept, scratch, g, place, 0, L)
    for panel in range(1, panels):
        matrix += _softmax_rows(kept, scratch, g, place, panel, L)
    return g + _potentials(total(matrix, 1, L) * _aspect(place), place, L)


@triton.jit
def _slot(step: tl.tensor, iters: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    """Where the history holds a step's potentials: segments share their slots, except for each one's first step."""
    return tl.where(step % SEGMENT == 0, tl.minimum(iters, SEGMENT) + step // SEGMENT, step % SEGMENT)


@triton.jit(do_not_specialize=["stride", "matrices", "rows", "columns", "iters"])
def sinkhorn_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    stride: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    iters: tl.tensor,
    L: tl.constexpr,
) -> None:
    panels = 1 if L.RESIDENT else tl.cdiv(rows, L.ROWS)
    scratch += tl.program_id(0) * panels * (L.GROUP * L.ROWS * L.COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(matrices, L.GROUP), tl.num_programs(0)):
        place = tile_rows(tile, matrices, L.GROUP) + (rows, columns)
        kept, g, _tops = _prepare(x, stride, scratch, place, panels, L)
        for _ in range(iters - 1):
            g = _step(kept, scratch, g, place, panels, L)
        for panel in range(panels):
            store_panel(out, place, panel, _softmax_rows(kept, scratch, g, place, panel, L), L)
        if not L.RESIDENT:
            tl.debug_barrier()


@triton.jit(do_not_specialize=["stride", "grad_stride", "matrices", "rows", "columns", "iters"])
def sinkhorn_backward_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    scratch: tl.tensor,
    history: tl.tensor,
    stride: tl.tensor,
    grad_stride: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    iters: tl.tensor,
    L: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """Replays the potentials, then walks back through them, adding each softmax's gradient to `gathered`."""
    panels = 1 if L.RESIDENT else tl.cdiv(rows, L.ROWS)
    matrix_size = panels * (L.GROUP * L.ROWS * L.COLUMNS)
    scratch += tl.program_id(0) * 2 * matrix_size
    gathered_scratch = scratch + matrix_size
    history += tl.program_id(0) * (tl.minimum(iters, SEGMENT) + tl.cdiv(iters, SEGMENT)) * L.line
    for tile in range(tl.program_id(0), tl.cdiv(matrices, L.GROUP), tl.num_programs(0)):
        place = tile_rows(tile, matrices, L.GROUP) + (rows, columns)
        kept, g, tops = _prepare(x, stride, scratch, place, panels, L)
        save_line(history, _slot(0, iters, SEGMENT), g, L)
        for step in range(1, iters):
            g = _step(kept, scratch, g, place, panels, L)
            save_line(history, _slot(step, iters, SEGMENT), g, L)

        gathered, grad_g = kept, tl.zeros_like(g)
        for panel in range(panels):
            softmax = _softmax_rows(kept, scratch, g, place, panel, L)
            term = _softmax_rows_backward(softmax, load_panel(grad, grad_stride, place, panel, 0.0, L), L)
            gathered = keep(gathered_scratch, panel, term, L)
            grad_g += total(term, 1, L)

        tl.debug_barrier()
        later = restore_line(history, _slot(iters - 1, iters, SEGMENT), L)
        for back in range(1, iters):
            step = iters - 1 - back
            if step % SEGMENT == SEGMENT - 1:  # a later segment has taken this one's slots
                tl.debug_barrier()
                replayed = peak(restore_line(history, _slot(step + 1 - SEGMENT, iters, SEGMENT), L), 1, L)
                for slot in range(1, SEGMENT):
                    replayed = _step(kept, scratch, replayed, place, panels, L)
                    save_line(history, slot, replayed, L)
                tl.debug_barrier()
            earlier = restore_line(history, _slot(step, iters, SEGMENT), L)
            grad_sums = -grad_g * power(later - earlier) * _aspect(place)
            later, terms = earlier, panel_of(0.0, L)
            for panel in range(panels):
                term = _softmax_rows_backward(_softmax_rows(kept, scratch, earlier, place, panel, L), grad_sums, L)
                gathered = keep(gathered_scratch, panel, fetch(gathered_scratch, panel, gathered, L) + term, L)
                terms = term if L.RESIDENT else terms + term
            grad_g += total(terms, 1, L)
            if not L.RESIDENT:
                tl.debug_barrier()

        for panel in range(panels):  # the first potentials come from a softmax over each column
            first = power((load_panel(x, stride, place, panel, -float("inf"), L) - tops) * LOG_E + later)
            store_panel(grad_x, place, panel, fetch(gathered_scratch, panel, gathered, L) - first * grad_g, L)
        tl.debug_barrier()


@plan
def _plan(device: torch.device, shape: torch.Size, iters: int, *strides: int) -> tuple[Launch, list[int]]:
    """The forward for one stride, or the backward for two; and the sizes of its scratch buffers."""
    rows, columns = shape[-2:]
    matrices, backward = shape.numel() // (rows * columns), len(strides) > 1
    layout = layout_for(rows, columns)
    # Scratch memory goes by the program, so a kernel that uses any starts no more programs than can run at once.
    per_sm = cdiv(WARPS_PER_SM, layout.warps) if backward or not layout.RESIDENT else None
    grid = programs(cdiv(matrices, layout.GROUP), device, per_sm=per_sm)
    lines = [0 if layout.RESIDENT else len(strides) * cdiv(rows, layout.ROWS) * layout.ROWS]
    kernel = sinkhorn_kernel
    constants: dict[str, Any] = {}
    if backward:
        lines.append(min(iters, SEGMENT) + cdiv(iters, SEGMENT))
        kernel, constants = sinkhorn_backward_kernel, {"SEGMENT": SEGMENT}
    launch = Launch(kernel, grid, *strides, matrices, rows, columns, iters, warps=layout.warps, L=layout, **constants)
    return launch, [grid * count * layout.line for count in lines]


def _run(inputs: tuple[Tensor, ...], iters: int) -> Tensor:
    x = inputs[0]
    rows, strides = zip(*[as_rows(tensor, x.shape[-2] * x.shape[-1]) for tensor in inputs], strict=True)
    launch, scratch = _plan(x.device, x.shape, iters, *strides)
    out = empty(x, *x.shape, dtype=x.dtype)
    launch(*rows, out, *[empty(x, size) for size in scratch])
    return out


def forward(log_alpha: Tensor, iters: int) -> Tensor:
    return _run((log_alpha,), iters)


def backward(grad: Tensor, log_alpha: Tensor, iters: int) -> Tensor:
    return _run((log_alpha, grad), iters)
