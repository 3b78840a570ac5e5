"""Lets a consumer kernel run beside its producer on NVIDIA's Hopper, and read each tile while it is still in L2.

The consumer is launched `early`: it starts once every program of the producer has called `admit`. All producers are
then running and none ever waits, so a consumer that waits for a tile cannot block them. If the driver starts the
consumer late, it finds every tile done. Other chips run the two in turn, on chunks that fit their L2.
"""

import functools

import torch
import triton
import triton.language as tl

from .platform import ASCEND, INTERPRETED


@functools.cache
def available(device: torch.device) -> bool:
    return not (ASCEND or INTERPRETED) and (device.type == "cpu" or torch.cuda.get_device_capability(device)[0] >= 9)


@triton.jit
def admit() -> None:
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_all() -> None:
    tl.extra.cuda.gdc_wait()


@triton.jit
def announce(counter: tl.tensor) -> None:
    """Count this program's stores so far as done. Triton would not prefetch across a barrier that it could see."""
    tl.inline_asm_elementwise(
        """{ .reg .pred first; bar.sync 0; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
        @first red.release.gpu.global.add.u32 [$1], 1; }""",
        "=&r,l,~{memory}",
        [counter],
        tl.int32,
        False,
        1,
    )


@triton.jit
def wait_for(counter: tl.tensor, count: tl.constexpr) -> None:
    while tl.atomic_add(counter, 0, sem="acquire") < count:
        pass
