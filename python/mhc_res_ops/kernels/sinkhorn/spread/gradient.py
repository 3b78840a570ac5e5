"""The backward's kernels. panels.py has the shapes of their tensors, and explains `band` and `run`.

Let P be the matrix after an iteration, and W the gradient that reaches it. After the last iteration that is `grad`.
After any other it is a value for each column, since the next iteration sees only P's column sums. Then

    grad_f = row sums of P * W
    grad_x = sum over the iterations of P * (W - grad_f)

The walk back finds only each iteration's W and grad_f. One pass then adds up grad_x, so that is written once.
"""

import triton
import triton.language as tl

from ...target import LOG_E, power
from ..formulas import column_sums_backward
from .iterations import matrix_of
from .panels import (
    SIZES,
    Piece,
    column_line_length,
    cut_of,
    first_panel,
    piece_of,
    read_columns,
    read_logits,
    read_matrix,
    read_rows,
    row_line_length,
    sum_column_shares,
    write_column_share,
    write_columns,
    write_matrix,
    write_row_share,
    zero_panel,
)


@triton.jit
def _column_weights(g: tl.tensor, later_shares: tl.tensor, piece: Piece, PANEL: tl.constexpr) -> tl.tensor:
    """W of the iteration whose line is `g`. The next line follows it, and has `later_shares` of gradient."""
    later_g = read_columns(g + column_line_length(piece.cut, PANEL), piece, PANEL)
    grad_later = sum_column_shares(later_shares, piece, PANEL)
    return column_sums_backward(grad_later, read_columns(g, piece, PANEL), later_g, piece.cut.rows, piece.cut.columns)


@triton.jit(do_not_specialize=SIZES)
def sinkhorn_walk_back_kernel(
    logits: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    grad: tl.tensor,
    later_shares: tl.tensor,
    weights: tl.tensor,
    grad_f: tl.tensor,
    shares: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    PANEL: tl.constexpr,
    SUMS: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Back through the iteration that gave f and g: its grad_f, and the `shares` of g's gradient.

    The LAST iteration reads `grad`. Any other reads `later_shares`, and writes its W to `weights`. SUMS is as in
    `sinkhorn_iterate_kernel`, with grad_f for the row sums.
    """
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        own_g = read_columns(g, piece, PANEL)
        if not LAST:
            weight = _column_weights(g, later_shares, piece, PANEL)
            write_columns(weights, piece, weight, PANEL)
        for each in range(piece.first_band, piece.end_band):
            terms = zero_panel(PANEL)
            for panel in range(first_panel(piece, each), first_panel(piece, each + 1)):
                matrix = matrix_of(read_logits(logits, piece, panel, PANEL), read_rows(f, piece, panel, PANEL), own_g)
                weighted = matrix * (read_matrix(grad, piece, panel, 0.0, PANEL) if LAST else weight)
                if SUMS == "columns":
                    sums = read_rows(grad_f, piece, panel, PANEL)
                else:
                    sums = tl.sum(weighted, 1)[:, None]
                    write_row_share(grad_f, piece, panel, sums, PANEL)
                # Before the last iteration g acts only through f, since the next one normalises the columns.
                terms += weighted - matrix * sums if LAST else matrix * -sums
            if SUMS != "rows":
                write_column_share(shares, piece, each, terms, PANEL)


@triton.jit
def _term(
    centred: tl.tensor,
    weight: tl.tensor,
    lines: tl.tuple,
    step: tl.tensor,
    piece: Piece,
    panel: tl.tensor,
    PANEL: tl.constexpr,
) -> tl.tensor:
    """P * (W - grad_f) of one iteration."""
    f, g, grad_f = lines
    of_rows, of_columns = step * row_line_length(piece.cut, PANEL), step * column_line_length(piece.cut, PANEL)
    matrix = matrix_of(centred, read_rows(f + of_rows, piece, panel, PANEL), read_columns(g + of_columns, piece, PANEL))
    return matrix * (weight - read_rows(grad_f + of_rows, piece, panel, PANEL))


@triton.jit(do_not_specialize=[*SIZES, "iters"])
def sinkhorn_add_up_kernel(
    logits: tl.tensor,
    row_tops: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    grad: tl.tensor,
    first_shares: tl.tensor,
    weights: tl.tensor,
    grad_f: tl.tensor,
    grad_x: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    iters: tl.tensor,
    PANEL: tl.constexpr,
) -> None:
    """grad_x [matrices, rows, columns], from f, g, weights and grad_f, which have a line for each iteration.

    Line 0 stands for the matrix exp(x - tops) before the first iteration. Its W comes from `first_shares`.
    """
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        first_weight = _column_weights(g, first_shares, piece, PANEL)
        for panel in range(first_panel(piece, piece.first_band), first_panel(piece, piece.end_band)):
            centred = read_logits(logits, piece, panel, PANEL)
            total = power(centred + read_rows(row_tops, piece, panel, PANEL) * LOG_E) * first_weight
            for step in range(1, iters):
                weight = read_columns(weights + step * column_line_length(cut, PANEL), piece, PANEL)
                total += _term(centred, weight, (f, g, grad_f), step, piece, panel, PANEL)
            given = read_matrix(grad, piece, panel, 0.0, PANEL)
            total += _term(centred, given, (f, g, grad_f), iters, piece, panel, PANEL)
            write_matrix(grad_x, piece, panel, total, PANEL)
