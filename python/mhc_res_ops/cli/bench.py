"""The bench command: eager time and bandwidth of every op, beside a device copy and plain PyTorch."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .check import print_setup
from .compare import as_tuple, gradients, placed, random_grads
from .entries import Entry

CPU_SHRINK = 64  # a CPU gets this many times fewer tokens


def wall_time(call: Callable[[], Any], device: torch.device) -> float:
    """Seconds per call, host and device together: the median of five batches of about 50 ms."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(1, int(0.05 / batch(1)))
    return statistics.median(batch(calls) for _ in range(5))


def _bytes(values: Sequence[Any]) -> int:
    return sum(x.nbytes for x in values if isinstance(x, Tensor))


def _times(function: Callable[..., Any], arguments: Sequence[Any], device: torch.device) -> tuple[float, float]:
    """Seconds forward, and forward plus backward."""
    grads = random_grads(as_tuple(function(*arguments)))
    both = wall_time(lambda: gradients(as_tuple(function(*arguments)), arguments, grads), device)
    with torch.no_grad():
        return wall_time(lambda: function(*arguments), device), both


def bench(entries: Sequence[Entry], device: torch.device) -> None:
    print_setup(device)
    shrink = CPU_SHRINK if device.type == "cpu" else 1
    source = torch.randn(2**26, device=device)
    copy = 2 * source.nbytes / wall_time(lambda: torch.empty_like(source).copy_(source), device)
    print(f"device copy: {copy / 1e9:,.0f} GB/s\n")
    print(f"{'':<56}{'forward':-^41} {'with backward':-^23}")
    print(f"{'op':<19}{'backend':<11}{'first input':<26}{'us':>11}{'GB/s':>9}{'of copy':>9}{'vs PyTorch':>12}", end="")
    print(f"{'us':>12}{'vs PyTorch':>12}")
    for entry in entries:
        with device:
            arguments = placed(entry.sample(**{**entry.timed, "tokens": entry.timed["tokens"] // shrink}), device)
        read = entry.bytes_read(*arguments) if entry.bytes_read else _bytes(arguments)
        moved = read + _bytes(as_tuple(entry.function(*arguments)))
        forward, both = _times(entry.function, arguments, device)
        plain_forward, plain_both = _times(entry.reference, arguments, device)
        first = f"{'x'.join(map(str, arguments[0].shape))} {str(arguments[0].dtype).removeprefix('torch.')}"
        print(
            f"{entry.name:<19}{entry.backend(device):<11}{first:<26}{forward * 1e6:>11,.1f}"
            f"{moved / forward / 1e9:>9,.0f}{moved / forward / copy:>9.0%}{plain_forward / forward:>11.1f}x"
            f"{both * 1e6:>12,.1f}{plain_both / both:>11.1f}x"
        )
