"""What differs by chip on the host: core counts, tile choice and the launch."""

import functools
from typing import Any, TypeVar

import torch
import triton.language as tl

from ..backends import installed_triton, interpreted

# The installed Triton fixes the chip: the two packages own one folder. Kernels read these too.
ASCEND = tl.constexpr(installed_triton() == "npu")
INTERPRETED = tl.constexpr(interpreted())

_GENERAL_LAUNCH = bool(ASCEND or INTERPRETED)
MOST_LAUNCHERS = 4096
CPU_CORES = 4  # for the interpreter: so few that tile loops repeat

T = TypeVar("T")


def per_chip(*, nvidia: T, ascend: T, interpreter: T | None = None) -> T:
    """This chip's entry of a tile table. Upstream's interpreter pays per program, so it may get larger tiles."""
    if ASCEND:
        return ascend
    return interpreter if INTERPRETED and interpreter is not None else nvidia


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


_launchers: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def launch(kernel: Any, grid: int, *args: Any, warps: int = 4, stages: int = 1, **constants: Any) -> None:
    """Run `grid` programs on the first argument's device and its current stream. An empty grid does nothing.

    On NVIDIA, Triton takes longer to find a compiled kernel than a small one takes to run. So a call that repeats an
    earlier one in all but its addresses goes straight to the kernel that Triton chose then.
    """
    if grid == 0:
        return
    index = args[0].device.index
    with torch.accelerator.device_index(index):
        if index is None or _GENERAL_LAUNCH:
            kernel[(grid,)](
                *args, **constants, **per_chip(nvidia={"num_warps": warps, "num_stages": stages}, ascend={})
            )
            return
        values, traits = list(args), [id(kernel), index, grid, warps, stages, *constants.values(), *args]
        for position, x in enumerate(args):
            if isinstance(x, torch.Tensor):
                values[position] = address = x.data_ptr()
                traits[position - len(args)] = x.dtype, address % 128
        key = tuple(traits)
        if found := _launchers.get(key):
            found[0](*values, *found[1])
            return
        if len(_launchers) >= MOST_LAUNCHERS:
            _launchers.clear()
        compiled = kernel[(grid,)](*args, **constants, num_warps=warps, num_stages=stages)
        _launchers[key] = compiled[grid, 1, 1], [constants[name] for name in kernel.arg_names[len(args) :]]
