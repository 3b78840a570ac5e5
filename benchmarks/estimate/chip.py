"""What a 910B's work costs. Times are in cycles, and rates in bytes for each cycle.

Each figure is the vendor's (from the tables of triton-ascend's cost model), from published profiles, or a guess.
"""

import functools
import re
from typing import NamedTuple

VECTOR_BYTES = 256  # that a vector instruction takes in one repeat
LINE_BYTES = 64  # of the scalar unit's cache


class Path(NamedTuple):
    """Of one core's copies."""

    latency: float
    rate: float


class Chip(NamedTuple):
    # The vendor's.
    vector_cores: int = 48
    memory_gb_per_s: float = 1600
    from_l2: Path = Path(180, 76)
    to_memory: Path = Path(135, 52)
    vector_latency: float = 32  # from an instruction's last repeat to its result
    l2_bytes: int = 96 << 20  # the smallest of the family, and half of the largest

    # From published profiles.
    mhz: float = 1800
    from_memory: Path = Path(410, 39)
    launch: float = 5400  # on the device, before the first instruction

    # Guesses, from here to the last field.
    l2_gb_per_s: float = 4000
    shortest_burst: float = 256  # bytes: a shorter run of adjacent values costs as much as this
    issue: float = 12  # the scalar unit's work for one call of the library
    branch: float = 4
    scalar_hit: float = 10  # a scalar access to the Unified Buffer, or to a line that is cached
    scalar_miss: float = 400
    signal: float = 300  # between a cube core and its vector cores
    queue: float = 16  # how many instructions the scalar unit can run ahead of a pipe
    cube_latency: float = 20
    row_reduction: float = 7  # for each row that is reduced along its length

    def with_guesses(self, factor: float) -> "Chip":
        """Every guess `factor` times as costly."""
        guesses = self._fields[self._fields.index("l2_gb_per_s") :]
        gains = "l2_gb_per_s", "queue"  # more of these makes the chip faster
        scaled = {name: getattr(self, name) * (1 / factor if name in gains else factor) for name in guesses}
        return self._replace(**scaled)


CHIPS = {"910B": Chip(), "910B4": Chip(vector_cores=40, memory_gb_per_s=1060, mhz=1500)}

# By the name in the library: cycles for each repeat (the vendor's), and steps that wait for each other (guesses).
_VECTOR_COSTS = {
    r"v(add|sub|mul|max|min|and|or|cmp|sel|exp|sqrt|ln)_|vcast_(bfloat16_t|half)_to_float": (2, 1),
    r"vdiv": (4, 1),
    r"reduce": (2, 2),
    r"gather": (14, 2),
    r"transpose_.d_with_": (8, 3),
    r"last_axis_align": (1, 2),
    r"arange": (1, 4),
}


@functools.cache
def vector_cost(name: str) -> tuple[int, int]:
    return next((cost for pattern, cost in _VECTOR_COSTS.items() if re.search(pattern, name)), (1, 1))
