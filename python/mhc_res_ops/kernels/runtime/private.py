"""The calls into PyTorch and Triton that neither promises to keep. Each stays only while it saves the host time.

Microseconds of an `hc_post_pre` of 32 tokens, by benchmarks/host.py, on an H100 and the stand-in for an NPU:

    as it is                                             53   44
    with `compiled.run` in the place of its `launch`     60
    with `compiled[grid](...)` in the place of `direct`  70   52
    with `kernel[grid](...)` in its place               133  156
    with `new_empty` in the place of `bare_allocator`    63   49

If an upgrade breaks a call, tests/kernels/test_runtime.py fails on NVIDIA, and tests/ascend/test_on_stand_in.py on
Ascend.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

from .chip import ASCEND

# How many TorchDispatchModes are watching. They would not see `bare_allocator`, which goes around the dispatcher.
dispatch_modes = torch._C._len_torch_dispatch_stack

# With this set, triton-ascend may answer a launch with a kernel that was compiled for other tiles and another grid.
_REUSES_KERNELS = os.environ.get("TRITON_ASCEND_ENABLE_DYNAMIC_REUSE", "0") != "0"

# The arguments of NVIDIA's bare launcher differ from release to release.
_KNOWN_LAUNCHER = triton.__version__.startswith("3.6.")


def _from_torch_npu(name: str) -> Any:
    """None if this release of torch_npu has no such call."""
    return getattr(importlib.import_module("torch_npu._C"), name, None)


@functools.cache
def bare_allocator() -> Callable[..., torch.Tensor] | None:
    """(sizes, strides, dtype) -> a tensor on the current device. The code that Inductor writes allocates with it."""
    guards: Any = torch._C._dynamo.guards
    return _from_torch_npu("_empty_strided_npu") if ASCEND else guards._empty_strided_cuda


class Direct(NamedTuple):
    """Call it as `launcher(grid, 1, 1, stream(device index), *handles, *arguments)`, with addresses for tensors."""

    launcher: Callable[..., Any]
    stream: Callable[[int], int]
    handles: tuple[Any, ...]


def direct(compiled: Any) -> Direct | None:
    """What runs the kernel of a finished launch again, without Triton's search for it.

    The interpreter has no such thing, nor has triton-ascend for a kernel with more programs than the chip has cores.
    """
    if type(compiled) is not CompiledKernel or _REUSES_KERNELS:
        return None
    launcher, stream = compiled.run, driver.active.get_current_stream
    options: tuple[Any, ...] = ()
    if ASCEND:  # it wraps both in Python that reads the environment and imports modules, at every call
        stream = _from_torch_npu("_npu_getCurrentRawStreamNoWait") or stream
        if getattr(launcher, "profile_scratch_size", None) == 0 and not launcher.compile_only:
            launcher = launcher.launch
    elif _KNOWN_LAUNCHER and launcher.global_scratch_size == launcher.profile_scratch_size == 0:
        # Its Python only allocates those two buffers, and passes them on with two options.
        launcher, options = launcher.launch, (launcher.launch_cooperative_grid, launcher.launch_pdl, None, None)
    no_hooks = None, None, None  # what they would be told, and the two hooks
    return Direct(launcher, stream, (compiled.function, *options, compiled.packed_metadata, *no_hooks))


def hooked() -> bool:
    """Whether a profiler listens to Triton's launches. A hook is a chain of functions, or one function, or None."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
