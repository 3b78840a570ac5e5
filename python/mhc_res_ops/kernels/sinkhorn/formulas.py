"""The steps that Sinkhorn's kernels share, whether a matrix has one program or many."""

import triton
import triton.language as tl

from ..target import power


@triton.jit
def rounded_away(given: tl.tensor, tops: tl.tensor, lowered: tl.tensor) -> tl.tensor:
    """What `lowered` = given - tops has lost. It matters in a row that lies far below the others."""
    return tl.where(lowered > -float("inf"), given - lowered - tops, 0.0)


@triton.jit
def aspect(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """N / M. Column sums tend to M / N; left in, that factor would make the potentials grow without end."""
    return columns.to(tl.float32) / rows.to(tl.float32)


@triton.jit
def column_sums_backward(
    grad_later: tl.tensor, earlier: tl.tensor, later: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The gradient of the column sums that turned the `earlier` column potentials into the `later` ones."""
    return -grad_later * power(later - earlier) * aspect(rows, columns)
