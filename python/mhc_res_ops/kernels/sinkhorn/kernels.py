"""The kernels of Sinkhorn, on the panels of layout.py.

Every iteration ends by normalising rows, so the whole state is one potential g per column: the matrix is
softmax_rows(logits + g), and an iteration is g -= log(its column sums). That takes one exponential per entry, and the
column sums, being at least 1 / N, cannot underflow. The backward needs only the potentials of each iteration.
"""

import triton
import triton.language as tl

from ..common.floats import maximum
from ..common.functions import exp
from ..common.ranges import tile_range
from ..target import LOG_E, logarithm, power, reciprocal
from .formulas import aspect, column_sums_backward, rounded_away
from .layout import COLUMN_AXIS, ROW_AXIS, Group
from .panels import fetch, keep, load_panel, max_over, present, store_panel, sum_over, zero_panel
from .target import restore_line, save_line


@triton.jit
def _group(tile: tl.tensor, matrices: tl.tensor, rows: tl.tensor, columns: tl.tensor, LAYOUT: tl.constexpr) -> Group:
    first, count = tile_range(tile, matrices, LAYOUT.GROUP)
    return Group(first, count, rows, columns)


@triton.jit
def _potentials(sums: tl.tensor, group: Group, LAYOUT: tl.constexpr) -> tl.tensor:
    """-log(sums), and 0 for padding."""
    return -logarithm(sums + (1 - present(group, 0, COLUMN_AXIS, LAYOUT)))


@triton.jit
def _prepare(
    x: tl.tensor, stride: tl.tensor, scratch: tl.tensor, group: Group, panels: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The logits in the base of `power`, ready to `fetch`; the first potentials; the columns' maxima.

    Each column's maximum, then each row's, is subtracted once. That changes no result, and keeps a large offset or a
    mask such as -1e9 from swallowing the potentials.
    """
    tops = max_over(load_panel(x, stride, group, 0, -float("inf"), LAYOUT), ROW_AXIS, LAYOUT)
    for panel in range(1, panels):
        tops = maximum(tops, max_over(load_panel(x, stride, group, panel, -float("inf"), LAYOUT), ROW_AXIS, LAYOUT))
    tops = tl.where(present(group, 0, COLUMN_AXIS, LAYOUT) > 0, tops, 0.0)
    sums, kept = tl.zeros_like(tops), zero_panel(LAYOUT)
    for panel in range(panels):
        given = load_panel(x, stride, group, panel, -float("inf"), LAYOUT)
        logits = given - tops
        sums += sum_over(exp(logits), ROW_AXIS, LAYOUT)
        lost = rounded_away(given, tops, logits)
        logits = tl.where(present(group, panel, ROW_AXIS, LAYOUT) > 0, logits, 0.0)
        kept = keep(scratch, panel, (logits - max_over(logits, COLUMN_AXIS, LAYOUT) + lost) * LOG_E, LAYOUT)
    if not LAYOUT.RESIDENT:
        tl.debug_barrier()
    return kept, _potentials(sums, group, LAYOUT), tops


@triton.jit
def _softmax_rows(
    kept: tl.tensor, scratch: tl.tensor, g: tl.tensor, group: Group, panel: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    logits = fetch(scratch, panel, kept, LAYOUT) + g
    powers = power(logits - max_over(logits, COLUMN_AXIS, LAYOUT))
    return powers * (reciprocal(sum_over(powers, COLUMN_AXIS, LAYOUT)) * present(group, panel, ROW_AXIS, LAYOUT))


@triton.jit
def _softmax_rows_backward(softmax: tl.tensor, grad: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return softmax * (grad - sum_over(softmax * grad, COLUMN_AXIS, LAYOUT))


@triton.jit
def _step(
    kept: tl.tensor, scratch: tl.tensor, g: tl.tensor, group: Group, panels: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    """The potentials after one more iteration."""
    matrix = _softmax_rows(kept, scratch, g, group, 0, LAYOUT)
    for panel in range(1, panels):
        matrix += _softmax_rows(kept, scratch, g, group, panel, LAYOUT)
    return g + _potentials(sum_over(matrix, ROW_AXIS, LAYOUT) * aspect(group.rows, group.columns), group, LAYOUT)


@triton.jit
def _slot(
    history: tl.tensor, step: tl.tensor, iters: tl.tensor, SEGMENT: tl.constexpr, LINE: tl.constexpr
) -> tl.tensor:
    """Where the history holds a step's potentials: segments share their slots, except for each one's first step."""
    slot = tl.where(step % SEGMENT == 0, tl.minimum(iters, SEGMENT) + step // SEGMENT, step % SEGMENT)
    return history + slot * LINE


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
    LAYOUT: tl.constexpr,
) -> None:
    """out = softmax_rows(x + g) after `iters` iterations. x and out are [matrices, rows, columns].

    A program takes a group of matrices through all iterations, so x is read and out is written once.
    """
    panels = 1 if LAYOUT.RESIDENT else tl.cdiv(rows, LAYOUT.ROWS)
    scratch += tl.program_id(0) * panels * (LAYOUT.GROUP * LAYOUT.ROWS * LAYOUT.COLUMNS)
    for tile in range(tl.program_id(0), tl.cdiv(matrices, LAYOUT.GROUP), tl.num_programs(0)):
        group = _group(tile, matrices, rows, columns, LAYOUT)
        kept, g, _tops = _prepare(x, stride, scratch, group, panels, LAYOUT)
        for _ in range(iters - 1):
            g = _step(kept, scratch, g, group, panels, LAYOUT)
        for panel in range(panels):
            store_panel(out, group, panel, _softmax_rows(kept, scratch, g, group, panel, LAYOUT), LAYOUT)
        if not LAYOUT.RESIDENT:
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
    LAYOUT: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """grad_x [matrices, rows, columns], given the gradient `grad` of `sinkhorn_kernel`'s result.

    It replays the potentials into `history`, then walks back through them and adds up each softmax's gradient.
    """
    panels = 1 if LAYOUT.RESIDENT else tl.cdiv(rows, LAYOUT.ROWS)
    matrix_size = panels * (LAYOUT.GROUP * LAYOUT.ROWS * LAYOUT.COLUMNS)
    scratch += tl.program_id(0) * 2 * matrix_size
    gathered_scratch = scratch + matrix_size
    history += tl.program_id(0) * (tl.minimum(iters, SEGMENT) + tl.cdiv(iters, SEGMENT)) * LAYOUT.line
    for tile in range(tl.program_id(0), tl.cdiv(matrices, LAYOUT.GROUP), tl.num_programs(0)):
        group = _group(tile, matrices, rows, columns, LAYOUT)
        kept, g, tops = _prepare(x, stride, scratch, group, panels, LAYOUT)
        save_line(_slot(history, 0, iters, SEGMENT, LAYOUT.line), g, LAYOUT)
        for step in range(1, iters):
            g = _step(kept, scratch, g, group, panels, LAYOUT)
            save_line(_slot(history, step, iters, SEGMENT, LAYOUT.line), g, LAYOUT)

        gathered, grad_g = kept, tl.zeros_like(g)
        for panel in range(panels):
            softmax = _softmax_rows(kept, scratch, g, group, panel, LAYOUT)
            term = _softmax_rows_backward(softmax, load_panel(grad, grad_stride, group, panel, 0.0, LAYOUT), LAYOUT)
            gathered = keep(gathered_scratch, panel, term, LAYOUT)
            grad_g += sum_over(term, ROW_AXIS, LAYOUT)

        tl.debug_barrier()
        later = restore_line(_slot(history, iters - 1, iters, SEGMENT, LAYOUT.line), LAYOUT)
        for back in range(1, iters):
            step = iters - 1 - back
            if step % SEGMENT == SEGMENT - 1:  # a later segment has taken this one's slots
                tl.debug_barrier()
                replayed = max_over(
                    restore_line(_slot(history, step + 1 - SEGMENT, iters, SEGMENT, LAYOUT.line), LAYOUT),
                    ROW_AXIS,
                    LAYOUT,
                )
                for slot in range(1, SEGMENT):
                    replayed = _step(kept, scratch, replayed, group, panels, LAYOUT)
                    save_line(history + slot * LAYOUT.line, replayed, LAYOUT)
                tl.debug_barrier()
            earlier = restore_line(_slot(history, step, iters, SEGMENT, LAYOUT.line), LAYOUT)
            grad_sums = column_sums_backward(grad_g, earlier, later, group.rows, group.columns)
            later, terms = earlier, zero_panel(LAYOUT)
            for panel in range(panels):
                term = _softmax_rows_backward(
                    _softmax_rows(kept, scratch, earlier, group, panel, LAYOUT), grad_sums, LAYOUT
                )
                gathered = keep(
                    gathered_scratch, panel, fetch(gathered_scratch, panel, gathered, LAYOUT) + term, LAYOUT
                )
                terms = term if LAYOUT.RESIDENT else terms + term
            grad_g += sum_over(terms, ROW_AXIS, LAYOUT)
            if not LAYOUT.RESIDENT:
                tl.debug_barrier()

        for panel in range(panels):  # the first potentials come from a softmax over each column
            first = power((load_panel(x, stride, group, panel, -float("inf"), LAYOUT) - tops) * LOG_E + later)
            store_panel(grad_x, group, panel, fetch(gathered_scratch, panel, gathered, LAYOUT) - first * grad_g, LAYOUT)
        tl.debug_barrier()
