"""Kernel launches."""

import functools
from typing import Any

import torch

from .chip import ASCEND, INTERPRETED, per_chip

_DIRECT = not (ASCEND or INTERPRETED)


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
