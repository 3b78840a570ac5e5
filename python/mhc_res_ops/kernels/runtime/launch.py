"""Kernel launches."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor
from torch.accelerator import current_device_index

from .chip import ASCEND, per_chip
from .private import Direct, direct, hooked


@functools.cache
def _choose_ascend_driver() -> None:
    """torch_npu's transfer_to_npu makes CUDA look available, and Triton refuses to choose between two drivers."""
    if torch.cuda.is_available():
        triton.runtime.driver.set_active(triton.backends.backends["ascend"].driver())


class Launch:
    """A kernel with its grid and all arguments but the tensors, which come first in its signature.

        launch = Launch(scale_kernel, grid, tokens=tokens, WIDTH=64)
        launch.run(x=x, out=out)

    Triton takes longer to find a compiled kernel than a small one takes to run. So a call that repeats an
    earlier one in dtypes and alignment goes straight to the kernel that Triton chose then.
    """

    def __init__(
        self,
        kernel: Any,
        grid: int,
        *,
        warps: int = 4,
        stages: int = 1,
        early: bool = False,
        registers: int | None = None,
        **arguments: Any,
    ) -> None:
        self.kernel, self.grid = kernel, grid
        tensors = [name for name in kernel.arg_names if name not in arguments]
        others = kernel.arg_names[len(tensors) :]
        if unknown := arguments.keys() - kernel.arg_names:
            raise TypeError(f"{kernel.fn.__name__} has no argument {', '.join(sorted(unknown))}")
        if missing := [name for name in others if name not in arguments]:
            raise TypeError(f"{kernel.fn.__name__} needs a value for {', '.join(missing)}")
        self.places = {name: place for place, name in enumerate(tensors)}
        self.nones: list[Any] = [None] * len(tensors)
        self.values = tuple(arguments[name] for name in others)
        self.options = per_chip(nvidia={"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}, ascend={})
        if registers and not ASCEND:  # of a thread, at most
            self.options["maxnreg"] = registers
        if early:  # see nvidia/handover.py
            self.options["launch_pdl"] = True
        self.known: dict[tuple[Any, ...], Direct | None] = {}

    def run(self, **tensors: Tensor | None) -> None:
        """Run on the tensors' device and its current stream. A tensor that is not named is None."""
        if self.grid == 0:
            return
        places, addresses, traits = self.places, self.nones.copy(), self.nones.copy()
        try:
            for name, x in tensors.items():
                if x is not None:
                    addresses[place := places[name]] = address = x.data_ptr()
                    traits[place] = (x.dtype, address % 16) if address % 16 else x.dtype
                    last = x
        except KeyError:
            raise TypeError(f"{self.kernel.fn.__name__} has no tensor {name}") from None
        traits.append(index := last.get_device())
        if (found := self.known.get(key := tuple(traits))) and index == current_device_index() and not hooked():
            launcher, stream, handles = found
            launcher(self.grid, 1, 1, stream(index), *handles, *addresses, *self.values)
        else:
            self.known[key] = direct(self._through_triton(index, tensors))

    def _through_triton(self, index: int, tensors: dict[str, Tensor | None]) -> Any:
        """Triton's own launch, which compiles if need be. It returns the compiled kernel."""
        if ASCEND:
            _choose_ascend_driver()
        with torch.accelerator.device_index(index if index >= 0 else None):
            return self.kernel[(self.grid,)](*map(tensors.get, self.places), *self.values, **self.options)


# For functions that work out the launches for given sizes.
plan = functools.lru_cache(maxsize=1024)
