"""Memory accesses that give each thread a chosen set of values.

Triton spreads an access over threads along its axes, from the most contiguous to the least. An access to [runs of a
thread, threads, values of a run] therefore puts each run in one thread and the threads on the lanes. Arithmetic on the
result keeps that layout, so sums over a thread's own values need no exchange. Results do not depend on any of this.
"""

import triton
import triton.language as tl
from torch.torch_version import TorchVersion

# Of two equally contiguous axes, Triton 3.6 spreads the earlier first and later releases the later.
_THREADS_FIRST = tl.constexpr(TorchVersion(triton.__version__) < "3.7")


@triton.constexpr_function
def run_length(columns: int) -> int:
    """How many adjacent values of a row a thread moves at once: a power of two that divides it, up to 16 bytes."""
    return min(columns & -columns, 4)


@triton.jit
def thread_indices(THREADS: tl.constexpr, COUNT: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The thread, its run and the place in that run, for an access to COUNT values a thread in runs of RUN."""
    thread, run = tl.max_contiguous(tl.arange(0, THREADS), 1), tl.max_contiguous(tl.arange(0, COUNT // RUN), 1)
    if _THREADS_FIRST:
        thread, run = thread[:, None, None], run[None, :, None]
    else:
        thread, run = thread[None, :, None], run[:, None, None]
    return thread, run, tl.arange(0, RUN)[None, None, :]


@triton.jit
def by_thread(x: tl.tensor) -> tl.tensor:
    """What such an access has loaded, as [THREADS, COUNT]."""
    if not _THREADS_FIRST:
        x = x.permute(1, 0, 2)
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2])


@triton.jit
def by_run(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The inverse of `by_thread`, for a store."""
    x = x.reshape(x.shape[0], x.shape[1] // RUN, RUN)
    if not _THREADS_FIRST:
        x = x.permute(1, 0, 2)
    return x
