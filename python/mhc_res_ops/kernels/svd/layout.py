"""How the SVD's kernels hold their matrices.

On chip, columns lie on the lanes of a left and a right tile [rows, lanes], and each lane rotates its two columns.
A matrix takes PAIRS adjacent lanes. The left tile has its first `width` columns, and the right one the rest.

In memory, the working copy of a larger matrix has each column as a row, and adjacent columns form blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime import plan

# Values of which a column's length in memory is a multiple: 32 bytes, the unit in which both chips copy.
ALIGN = tl.constexpr(8)


class Strides(NamedTuple):
    matrix: tl.tensor
    row: tl.tensor
    column: tl.tensor


class View(NamedTuple):
    """Matrices with m >= n, which are the transposes of the input if that is `wide`."""

    matrices: int
    m: int
    n: int
    strides: Strides
    wide: bool

    @property
    def sizes(self) -> dict[str, Any]:
        """As the kernels name them."""
        return {"count": self.matrices, "m": self.m, "n": self.n}

    @property
    def named_strides(self) -> dict[str, Any]:
        return {f"{axis}_stride": stride for axis, stride in self.strides._asdict().items()}


@plan
def tall_view(shape: torch.Size, strides: tuple[int, ...]) -> View:
    (count, m, n), (matrix, row, column) = shape, strides
    if m < n:
        return View(count, n, m, Strides(matrix, row=column, column=row), wide=True)
    return View(count, m, n, Strides(matrix, row, column), wide=False)


@dataclass(frozen=True)
class Tile:
    ROWS: int  # with padding
    GROUP: int  # matrices side by side
    PAIRS: int  # lanes of each


class Sides(NamedTuple):
    """Anything of which the left and the right columns each have one."""

    left: tl.tensor
    right: tl.tensor


class Shape(NamedTuple):
    """What a left and a right tile hold of each matrix."""

    rows: tl.tensor
    columns: tl.tensor
    width: tl.tensor  # columns in the left tile


class Walk(NamedTuple):
    """The arguments of a `range`."""

    first: tl.tensor
    end: tl.tensor
    step: tl.tensor


class Block(NamedTuple):
    first: tl.tensor  # column
    columns: tl.tensor


class Part(NamedTuple):
    """Those columns of a pair of blocks that move as one tile. Each field is a vector."""

    column: tl.tensor  # in the matrix
    exists: tl.tensor
    gram_row: tl.tensor  # in the pair's Gram matrix
    gram_column: tl.tensor


@triton.jit
def round_robin(index: tl.tensor, turn: tl.tensor, pairs: tl.tensor) -> Sides:
    """Who meets in pair `index`, in ascending order. The last stays where it is, and the others go round a circle."""
    last = 2 * pairs - 1
    a, b = (turn + index) % last, tl.where(index == 0, last, (turn + last - index) % last)
    return Sides(tl.minimum(a, b), tl.maximum(a, b))


@triton.jit
def slots(PAIRS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane's place within its matrix. Ascend compares floats in vectors, and integers one by one."""
    lane = tl.arange(0, LANES).to(tl.float32)[None, :]
    return lane - tl.floor(lane * (1.0 / PAIRS)) * PAIRS
