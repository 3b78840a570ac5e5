"""How a program holds its matrices.

A program takes a group of matrices, cut into *panels* of whole rows. A panel is a float32 tensor [matrices, rows,
columns]. A matrix of one panel stays on chip, and larger ones wait in a scratch buffer that belongs to the program.
The smallest matrices are blocks instead (common/blocks.py), with a matrix on each lane.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..target import extent

ROW_AXIS, COLUMN_AXIS = tl.constexpr(1), tl.constexpr(2)  # of a panel


@dataclass(frozen=True)
class Layout:
    GROUP: int  # matrices
    ROWS: int  # of a panel, with padding
    COLUMNS: int
    RESIDENT: bool = True  # one panel holds the matrix
    BLOCK: bool = False

    @property
    def line(self) -> int:
        """Values in one row of every matrix."""
        return self.GROUP * extent(self.COLUMNS)

    @property
    def warps(self) -> int:
        return 1


class Group(NamedTuple):
    """The matrices that a program is working on."""

    first: tl.tensor
    matrices: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def along(SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """The indices of one of a panel's axes. Ascend's address analysis follows new axes, but not a reshape."""
    index = tl.arange(0, SIZE)
    return index[:, None, None] if AXIS == 0 else index[None, :, None] if AXIS == 1 else index[None, None, :]
