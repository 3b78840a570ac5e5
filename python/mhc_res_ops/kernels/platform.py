"""What differs by chip on the host: core counts, tile choice and the launch."""

import functools
from typing import Any, TypeVar

import torch
import triton.language as tl

from ..backends import installed_triton, interpreted

# The installed Triton fixes the chip: the two packages own one folder. Kernels read these too.
ASCEND = tl.constexpr(installed_triton() == "npu")
INTERPRETED = tl.constexpr(interpreted())

CPU_CORES = 4  # for the interpreter: so few that tile loops repeat

T = TypeVar("T")


def per_chip(*, nvidia: T, ascend: T) -> T:
    """This chip's entry of a tile table."""
    return ascend if ASCEND else nvidia


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


@functools.cache
def cores(device: torch.device) -> int:
    """Ascend's vector cores or NVIDIA's multiprocessors."""
    if device.type == "cpu":
        return CPU_CORES
    properties = torch.get_device_module(device).get_device_properties(device)
    return properties.vector_core_num if ASCEND else properties.multi_processor_count


def programs(tiles: int, device: torch.device, *, per_sm: int | None = None, cube: bool = False) -> int:
    """The grid of a kernel whose programs loop over `tiles`.

    Ascend runs one program per core, and has one cube core to two vector cores. NVIDIA runs one per tile, or at most
    `per_sm` per multiprocessor.
    """
    if ASCEND:
        return min(tiles, cores(device) // 2 if cube else cores(device))
    return min(tiles, cores(device) * per_sm) if per_sm else tiles


def launch(kernel: Any, grid: int, *args: Any, warps: int = 4, stages: int = 1, **constants: Any) -> None:
    """Run `grid` programs on the first argument's device and its current stream. An empty grid does nothing."""
    if grid == 0:
        return
    if not ASCEND:
        constants.update(num_warps=warps, num_stages=stages)
    with torch.accelerator.device_index(args[0].device.index):
        kernel[(grid,)](*args, **constants)
