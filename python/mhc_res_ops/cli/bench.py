"""The bench command: eager time and bandwidth of every op, beside a copy, plain PyTorch and torch_npu's ops."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import vendor
from .compare import as_tuple, gradients, placed, random_grads, relative_error
from .entries import Entry
from .machine import describe

CPU_SHRINK = 64  # a CPU gets this many times fewer tokens
DECODE_TOKENS = 32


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


def _timed_sample(entry: Entry, tokens: int, device: torch.device) -> list[Any]:
    with device:
        return placed(entry.sample(**{**entry.timed, "tokens": tokens}), device)


def _beside_vendor(entry: Entry, tokens: int, device: torch.device) -> str:
    """Our times beside those of torch_npu's ops, and how far apart the results are."""
    arguments, theirs = _timed_sample(entry, tokens, device), vendor.OPS[entry.name]
    try:
        with torch.no_grad():
            pairs = zip(as_tuple(entry.function(*arguments)), as_tuple(theirs(*arguments)), strict=True)
            apart = max(relative_error(*pair) for pair in pairs)
        their_times = _times(theirs, arguments, device)
    except (AttributeError, RuntimeError) as error:  # this torch_npu, CANN or chip has no such op
        return f"  torch_npu cannot run it: {str(error).strip().splitlines()[0]}"
    times = zip(_times(entry.function, arguments, device), their_times, strict=True)
    return "".join(f"{ours * 1e6:>11,.1f}{other * 1e6:>11,.1f}" for ours, other in times) + f"{apart:>12.1e}"


def bench(entries: Sequence[Entry], device: torch.device) -> None:
    print(describe(device), end="\n\n")
    shrink = CPU_SHRINK if device.type == "cpu" else 1
    source = torch.randn(2**26, device=device)
    copy = 2 * source.nbytes / wall_time(lambda: torch.empty_like(source).copy_(source), device)
    print(f"device copy: {copy / 1e9:,.0f} GB/s\n")
    print(f"{'':<56}{'forward':-^41} {'with backward':-^23}")
    print(f"{'op':<21}{'backend':<11}{'first input':<26}{'us':>11}{'GB/s':>9}{'of copy':>9}{'vs PyTorch':>12}", end="")
    print(f"{'us':>12}{'vs PyTorch':>12}")
    for entry in entries:
        arguments = _timed_sample(entry, entry.timed["tokens"] // shrink, device)
        read = entry.bytes_read(*arguments) if entry.bytes_read else _bytes(arguments)
        moved = read + _bytes(as_tuple(entry.function(*arguments)))
        forward, both = _times(entry.function, arguments, device)
        plain_forward, plain_both = _times(entry.reference, arguments, device)
        first = f"{'x'.join(map(str, arguments[0].shape))} {str(arguments[0].dtype).removeprefix('torch.')}"
        print(
            f"{entry.name:<21}{entry.backend(device):<11}{first:<26}{forward * 1e6:>11,.1f}"
            f"{moved / forward / 1e9:>9,.0f}{moved / forward / copy:>9.0%}{plain_forward / forward:>11.1f}x"
            f"{both * 1e6:>12,.1f}{plain_both / both:>11.1f}x"
        )
    # These come last, since an op that fails on the device spoils all later work of the process.
    if device.type == "npu" and (shared := [entry for entry in entries if entry.name in vendor.OPS]):
        print(f"\n{'':<28}{'forward, us':-^21} {'with backward, us':-^21}")
        print(f"{'op':<21}{'tokens':>8}{2 * '       ours  torch_npu'}{'difference':>12}")
        for entry in shared:
            for tokens in entry.timed["tokens"], DECODE_TOKENS:
                print(f"{entry.name:<21}{tokens:>8,}{_beside_vendor(entry, tokens, device)}")
