"""The forward's kernels. panels.py has the shapes of their tensors, and explains `band` and `run`."""

import triton
import triton.language as tl

from ...common.floats import maximum, minimum
from ...common.functions import exp
from ...target import LOG_E, largest, logarithm, power, reciprocal
from ..formulas import aspect, rounded_away
from .panels import (
    SIZES,
    cut_of,
    first_panel,
    piece_of,
    read_columns,
    read_logits,
    read_matrix,
    read_real_rows,
    read_rows,
    read_tops,
    sum_column_shares,
    write_column_share,
    write_columns,
    write_logits,
    write_matrix,
    write_row_share,
    write_rows,
    zero_panel,
)

# Padding sums to 0 and has -inf for its maximum. These two keep its potentials finite, and change no others.
LEAST_SUM = tl.constexpr(2.0**-60)
MOST_POTENTIAL = tl.constexpr(2.0**127 * (2 - 2.0**-23))


@triton.jit
def matrix_of(logits: tl.tensor, f: tl.tensor, g: tl.tensor) -> tl.tensor:
    """A panel of the matrix, for potentials f [ROWS, 1] and g [1, COLUMNS]."""
    return power(logits + f + g)


@triton.jit(do_not_specialize=SIZES)
def sinkhorn_row_tops_kernel(
    x: tl.tensor,
    tops: tl.tensor,
    row_shares: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    PANEL: tl.constexpr,
) -> None:
    """row_shares = the maximum of x - tops in each row of a span. tops [matrices, columns] is the columns' maxima."""
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        top = read_tops(tops, piece, PANEL)
        for panel in range(first_panel(piece, piece.first_band), first_panel(piece, piece.end_band)):
            lowered = read_matrix(x, piece, panel, -float("inf"), PANEL) - top
            write_row_share(row_shares, piece, panel, largest(lowered, 1), PANEL)


@triton.jit(do_not_specialize=SIZES)
def sinkhorn_centre_kernel(
    x: tl.tensor,
    tops: tl.tensor,
    row_tops: tl.tensor,
    logits: tl.tensor,
    row_shares: tl.tensor,
    column_shares: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    PANEL: tl.constexpr,
) -> None:
    """logits = x - tops - row_tops in the base of `power`, and what the first iteration starts from.

    That is the column sums of exp(x - tops), and as f the least of `row_shares`, which brings a row's maximum to 0.
    """
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        top = read_tops(tops, piece, PANEL)
        for each in range(piece.first_band, piece.end_band):
            terms = zero_panel(PANEL)
            for panel in range(first_panel(piece, each), first_panel(piece, each + 1)):
                given = read_matrix(x, piece, panel, -float("inf"), PANEL)
                lowered = given - top
                terms += exp(lowered)
                row_top = read_real_rows(row_tops, piece, panel, PANEL)
                centred = (lowered - row_top + rounded_away(given, top, lowered)) * LOG_E
                write_logits(logits, piece, panel, centred, PANEL)
                write_row_share(row_shares, piece, panel, minimum(-largest(centred, 1), MOST_POTENTIAL), PANEL)
            write_column_share(column_shares, piece, each, terms, PANEL)


@triton.jit(do_not_specialize=SIZES)
def sinkhorn_iterate_kernel(
    logits: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    column_shares: tl.tensor,
    row_sums: tl.tensor,
    next_f: tl.tensor,
    next_g: tl.tensor,
    next_shares: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    PANEL: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """One iteration: from f, g and the shares of their matrix's column sums to the next three.

    With one span it finds "both" SUMS. Otherwise a launch for the "rows" writes the shares of `row_sums`, and one for
    the "columns" reads their totals there.
    """
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        column_sums = sum_column_shares(column_shares, piece, PANEL) * aspect(rows, columns)
        new_g = read_columns(g, piece, PANEL) - logarithm(maximum(column_sums, LEAST_SUM))
        write_columns(next_g, piece, new_g, PANEL)
        for each in range(piece.first_band, piece.end_band):
            terms = zero_panel(PANEL)
            for panel in range(first_panel(piece, each), first_panel(piece, each + 1)):
                old_f = read_rows(f, piece, panel, PANEL)
                matrix = matrix_of(read_logits(logits, piece, panel, PANEL), old_f, new_g)
                sums = read_rows(row_sums, piece, panel, PANEL) if SUMS == "columns" else tl.sum(matrix, 1)[:, None]
                if SUMS == "rows":
                    write_row_share(row_sums, piece, panel, sums, PANEL)
                else:
                    sums = maximum(sums, LEAST_SUM)
                    terms += matrix * reciprocal(sums)
                    if SUMS == "both" or piece.span == 0:
                        write_rows(next_f, piece, panel, old_f - logarithm(sums), PANEL)
            if SUMS != "rows":
                write_column_share(next_shares, piece, each, terms, PANEL)


@triton.jit(do_not_specialize=SIZES)
def sinkhorn_result_kernel(
    logits: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    band: tl.tensor,
    run: tl.tensor,
    PANEL: tl.constexpr,
) -> None:
    """out [matrices, rows, columns] = power(logits + f + g)."""
    cut = cut_of(matrices, rows, columns, band, run, PANEL)
    for number in range(tl.program_id(0), cut.pieces, tl.num_programs(0)):
        piece = piece_of(number, cut)
        last_g = read_columns(g, piece, PANEL)
        for panel in range(first_panel(piece, piece.first_band), first_panel(piece, piece.end_band)):
            matrix = matrix_of(read_logits(logits, piece, panel, PANEL), read_rows(f, piece, panel, PANEL), last_g)
            write_matrix(out, piece, panel, matrix, PANEL)
