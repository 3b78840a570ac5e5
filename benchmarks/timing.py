"""How the benchmarks time a call on an NVIDIA GPU. Times are microseconds."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]


def _elapsed(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _replayed(call: Call, repeats: int, runs: int) -> float:
    torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot free others while it is captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(repeats):
            call()
        graph.capture_end()
    graph.replay()

    def run() -> float:
        graph.replay()  # the timed replay queues behind this one, which hides its launch
        return _elapsed(graph.replay)

    return statistics.median(run() for _ in range(runs)) / repeats


def device_time(call: Call, runs: int = 9) -> float:
    """The median over replays of a graph that repeats the call for about 2 ms, at most 100 times."""
    call()
    return _replayed(call, max(1, min(100, round(2000 / _replayed(call, 1, 1)))), runs)


def eager_time(call: Call, runs: int = 5) -> float:
    """From an idle device to the end of one call's work, host included: for calls that no graph can capture."""
    call()
    torch.cuda.synchronize()
    return statistics.median(_elapsed(call) for _ in range(runs))


def host_time(call: Call) -> float:
    """What an eager call costs the host: the median over fifteen batches of 100, with no wait for the device.

    A backward runs in this thread. Waking autograd's own can take longer, and a model pays for that once a step.
    """

    def batch() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        return (time.perf_counter() - start) * 1e4

    with torch.autograd.set_multithreading_enabled(False):
        return statistics.median(batch() for _ in range(15))


def peak_memory(call: Call) -> float:
    """MiB that a call holds at its peak, beyond its inputs and its outputs' gradients."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def forward(function: Callable[..., Any], *arguments: Any) -> Call:
    return torch.no_grad()(lambda: function(*arguments))


def training(function: Callable[..., Any], *arguments: Any) -> Call:
    """Forward, then backward from random gradients of all floating outputs to all floating arguments."""
    grads: list[torch.Tensor] = []

    def step() -> Any:
        # New leaves each time: autograd ties a leaf to the stream that first used it.
        floating = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in arguments]
        inputs = [x.detach().requires_grad_() if leaf else x for x, leaf in zip(arguments, floating, strict=True)]
        results = function(*inputs)
        outputs = [y for y in ((results,) if isinstance(results, torch.Tensor) else results) if y.requires_grad]
        grads.extend(torch.randn_like(y) for y in outputs[len(grads) :])
        return torch.autograd.grad(outputs, [x for x, leaf in zip(inputs, floating, strict=True) if leaf], grads)

    return step
