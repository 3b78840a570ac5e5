"""The sizes that the layer's kernels are compiled for."""

import math
from dataclasses import dataclass

from ..runtime import plan
from .arguments import StatsRow, room_for_mixes, row_length, stats_row

MOST_ALIGN = 8  # 16-bit values in the widest access of an NVIDIA thread


@dataclass(frozen=True)
class FactorsRow:
    """Where the values lie that factors.py leaves for each token. The gradient of the projection comes first."""

    of_dy: int
    of_y: int
    of_x: int
    length: int


@dataclass(frozen=True)
class Shape:
    N: int  # streams
    D: int  # columns of each
    MIXES: int  # per token: (2 + N) * N, even without a matrix; N for the head; 0 for hc_post or hc_collapse
    ALIGN: int  # divides D and every stride of a stream, so that this many values can move at once

    @property
    def is_head(self) -> bool:
        return self.MIXES == self.N

    @property
    def stats(self) -> StatsRow:
        """hc_collapse keeps none. Its backward reads the given pre in their place."""
        return stats_row(self.N, self.MIXES) if self.MIXES else StatsRow(pre=0, inverse_rms=self.N, length=self.N)

    @property
    def factors(self) -> FactorsRow:
        first = self.MIXES
        return FactorsRow(of_dy=first, of_y=first + 1, of_x=first + 2, length=row_length(first + 3))


@plan
def shape_of(n: int, width: int, fn_rows: int, *strides: int) -> Shape:
    return Shape(n, width, room_for_mixes(n, fn_rows), math.gcd(MOST_ALIGN, width, *strides))
