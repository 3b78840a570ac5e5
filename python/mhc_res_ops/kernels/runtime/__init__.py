"""What every kernel needs on the host: the chip, allocation and the launch."""

from .allocation import Buffer, allocate, buffer, empty
from .chip import ASCEND, INTERPRETED, cores, per_chip, programs, shrink
from .integers import cdiv, ceil_pow2, floor_pow2
from .launch import Launch, plan

__all__ = [
    "ASCEND",
    "INTERPRETED",
    "Buffer",
    "Launch",
    "allocate",
    "buffer",
    "cdiv",
    "ceil_pow2",
    "cores",
    "empty",
    "floor_pow2",
    "per_chip",
    "plan",
    "programs",
    "shrink",
]
