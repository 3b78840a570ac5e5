"""The host's time for an eager call at decode sizes, and what each private call of the kernels' runtime saves of it.

    python benchmarks/host.py

It needs an NPU or a GPU. tests/ascend/stand_in.py runs it without a card.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import mhc_res_ops
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.cli.machine import describe
from mhc_res_ops.kernels.runtime import allocation, launch, private

TOKENS = 32
OPS = {"hc_post_pre": {"width": 4096}, "hc_pre": {"width": 4096}, "hc_post": {"width": 4096}, "hc_split_sinkhorn": {}}
CALLS, BATCHES = 100, 5  # a batch is short enough that the device's queue never fills
ROUNDS = 8  # the variants take turns, so that a slow spell of the host does not fall on one of them


def public_runner(compiled: Any) -> tuple[Any, ...]:
    """In the place of private.direct: `compiled[grid](*arguments)`, which looks the stream up itself."""
    runners: dict[int, Any] = {}

    def launcher(grid: int, _y: int, _z: int, _stream: Any, *arguments: Any) -> None:
        (runners.get(grid) or runners.setdefault(grid, compiled[grid, 1, 1]))(*arguments)

    return launcher, int, ()


VARIANTS: dict[str, Callable[[], Any]] = {
    "as shipped": contextlib.nullcontext,
    "compiled.run": lambda: mock.patch.object(private, "_KNOWN_LAUNCHER", False),
    "compiled[grid]": lambda: mock.patch.object(launch, "direct", public_runner),
    "kernel[grid]": lambda: mock.patch.object(launch, "direct", lambda _: None),
    "new_empty": lambda: mock.patch.object(allocation, "bare_allocator", lambda: None),
}


def host_time(op: Callable[..., Any], arguments: list[Any]) -> float:
    """Microseconds for a call, in the fastest batch. The device is not waited for."""
    with mock.patch.object(launch, "hooked", lambda: True):  # so that the launches look their kernels up again
        op(*arguments)
    times = []
    for _ in range(BATCHES):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            op(*arguments)
        times.append(time.perf_counter() - start)
    return min(times) / CALLS * 1e6


def main() -> None:
    device = torch.accelerator.current_accelerator(check_available=True)
    assert device, "needs an NPU or a GPU"
    print(f"{describe(device)}\n\nMicroseconds a call, as shipped and with one public call in a private one's place")
    print(f"{'op':<19}" + "".join(f"{name:>16}" for name in VARIANTS))
    for name, sizes in OPS.items():
        sample = ENTRIES[name].sample(TOKENS, torch.bfloat16, **sizes)
        arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in sample]
        times: dict[str, list[float]] = {title: [] for title in VARIANTS}
        for title, variant in [*VARIANTS.items()] * ROUNDS:
            with variant():
                times[title].append(host_time(getattr(mhc_res_ops, name), arguments))
        print(f"{name:<19}" + "".join(f"{min(each):>16.1f}" for each in times.values()))


if __name__ == "__main__":
    main()
