"""What differs by chip on the host: tile choice, core counts and grids."""

import functools
from typing import Any, TypeVar

import torch
import triton.language as tl

from ...backends import installed_triton, interpreted
from .integers import cdiv, ceil_pow2

# The installed Triton fixes the chip: the two packages own one folder. Kernels read these too.
# Either package's interpreter runs NVIDIA's code, which needs nothing but Triton's own language.
ASCEND = tl.constexpr(installed_triton() == "npu" and not interpreted())
INTERPRETED = tl.constexpr(interpreted())

CPU_CORES = 4  # for the interpreter: so few that tile loops repeat
H100_SHARED_MEMORY = 227 * 1024

T = TypeVar("T")


def per_chip(*, nvidia: T, ascend: T, interpreter: T | None = None) -> T:
    """This chip's entry of a tile table. The interpreter pays per program, so it may get larger tiles."""
    if ASCEND:
        return ascend
    return interpreter if INTERPRETED and interpreter is not None else nvidia


@functools.cache
def cores(device: torch.device) -> int:
    """Ascend's vector cores or NVIDIA's multiprocessors."""
    if device.type == "cpu":
        return CPU_CORES
    properties = torch.get_device_module(device).get_device_properties(device)
    return properties.vector_core_num if ASCEND else properties.multi_processor_count


def shared_memory(device: torch.device) -> int:
    """Bytes that a program may have on an NVIDIA GPU. Any other device stands for an H100."""
    if device.type != "cuda":
        return H100_SHARED_MEMORY
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def shrink(device: torch.device) -> int:
    """By what power of two the tiles that fill an H100's shared memory must shrink on this device."""
    return ceil_pow2(cdiv(H100_SHARED_MEMORY, shared_memory(device)))


def programs(tiles: int, device: torch.device, *, per_sm: int | None = None, cube: bool = False) -> int:
    """The grid of a kernel whose programs loop over `tiles`.

    Ascend runs one program per core, and has one cube core to two vector cores. NVIDIA runs one per tile, or at most
    `per_sm` per multiprocessor.
    """
    if ASCEND:
        return min(tiles, cores(device) // 2 if cube else cores(device))
    return min(tiles, cores(device) * per_sm) if per_sm else tiles
