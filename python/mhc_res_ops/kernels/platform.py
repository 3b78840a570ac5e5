"""What differs by chip on the host: core counts, tile choice and the launch."""

import functools
from typing import Any, TypeVar

import torch
import triton.language as tl

from ..backends import installed_triton, interpreted

# The installed Triton fixes the chip: the two packages own one folder. Kernels read these too.
ASCEND = tl.constexpr(installed_triton() == "npu")
INTERPRETED = tl.constexpr(interpreted())

_DIRECT = not (ASCEND or INTERPRETED)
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
    """The least power of two that is at least n."""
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


@functools.cache
def shrink(device: torch.device) -> int:
    """By what power of two the tiles that fill an H100's shared memory must shrink on this device."""
    if device.type != "cuda":
        return 1
    properties: Any = torch.cuda.get_device_properties(device)
    return ceil_pow2(cdiv(227 * 1024, properties.shared_memory_per_block_optin))


def programs(tiles: int, device: torch.device, *, per_sm: int | None = None, cube: bool = False) -> int:
    """The grid of a kernel whose programs loop over `tiles`.

    Ascend runs one program per core, and has one cube core to two vector cores. NVIDIA runs one per tile, or at most
    `per_sm` per multiprocessor.
    """
    if ASCEND:
        return min(tiles, cores(device) // 2 if cube else cores(device))
    return min(tiles, cores(device) * per_sm) if per_sm else tiles


class Launch:
    """A kernel with its grid and all arguments but the tensors, which come first in its signature.

    On NVIDIA, Triton takes longer to find a compiled kernel than a small one takes to run. So a call that repeats an
    earlier one in dtypes and alignment goes straight to the kernel that Triton chose then.
    """

    def __init__(
        self,
        kernel: Any,
        grid: int,
        *scalars: Any,
        warps: int = 4,
        stages: int = 1,
        early: bool = False,
        registers: int | None = None,
        together: bool = False,
        **constants: Any,
    ) -> None:
        self.kernel, self.grid, self.scalars, self.constants = kernel, grid, scalars, constants
        self.options = per_chip(nvidia={"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}, ascend={})
        if registers and not ASCEND:  # of a thread, at most
            self.options["maxnreg"] = registers
        if together:  # all programs run at once, so that they may wait for each other
            self.options["launch_cooperative_grid"] = True
        if early:  # see handover.py
            self.options["launch_pdl"] = True
        self.known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, *tensors: Any) -> None:
        """Run on the first tensor's device and its current stream. Later tensors may be None."""
        if self.grid == 0:
            return
        index = tensors[0].get_device()
        direct = _DIRECT and index >= 0
        if direct:
            addresses: list[int | None] = []
            traits: list[Any] = [index]
            for x in tensors:
                if x is None:
                    addresses.append(None)
                    traits.append(None)
                else:
                    addresses.append(address := x.data_ptr())
                    traits.append((x.dtype, address % 16) if address % 16 else x.dtype)
            key = tuple(traits)
            if (found := self.known.get(key)) and index == torch._C._cuda_getDevice():
                run, handles, rest = found
                run(self.grid, 1, 1, torch._C._cuda_getCurrentRawStream(index), *handles, *addresses, *rest)
                return
        with torch.accelerator.device_index(index if index >= 0 else None):
            compiled = self.kernel[(self.grid,)](*tensors, *self.scalars, **self.constants, **self.options)
        if direct:
            names = self.kernel.arg_names[len(tensors) + len(self.scalars) :]
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no launch hooks
            self.known[key] = compiled.run, handles, (*self.scalars, *[self.constants[name] for name in names])


# For functions that work out the launches for given sizes.
plan = functools.lru_cache(maxsize=1024)
