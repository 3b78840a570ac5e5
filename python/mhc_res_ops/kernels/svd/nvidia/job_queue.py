"""A queue of numbered jobs that the programs of one launch share, where a job may wait for earlier ones.

Programs take the jobs in order, so whatever a job waits for is in the hands of a program that is running. The queue
thus moves on however few programs the GPU runs at once, and a kernel needs no cooperative launch.

A queue is one int64 that starts at 0. Its high half counts the jobs that are taken and its low half those that are
done, so that one atomic addition reports a job, takes the next and shows whether that may start.
"""

import triton
import triton.language as tl

_TAKEN = tl.constexpr(2**32)
_CLOSED = tl.constexpr(2**30)  # a bit of the low half, above any count of jobs


@triton.jit
def take(queue: tl.tensor, AFTER_JOB: tl.constexpr) -> tl.tensor:
    """Take the next job, and return the queue's state. AFTER_JOB reports the last one, whose stores a barrier ended."""
    DONE: tl.constexpr = 1 if AFTER_JOB else 0
    return tl.atomic_add(queue, _TAKEN + DONE, sem="acq_rel") + DONE


@triton.jit
def number(state: tl.tensor) -> tl.tensor:
    """Of the job that was taken with this state."""
    return (state >> 32).to(tl.int32)


@triton.jit
def wait(queue: tl.tensor, state: tl.tensor, jobs: tl.tensor) -> tl.tensor:
    """Until this many jobs are done, and their stores are visible. Returns False if the queue is closed instead."""
    done = state.to(tl.int32)
    while done < jobs:
        done = tl.atomic_add(queue, 0, sem="acquire").to(tl.int32)
    return done < _CLOSED


@triton.jit
def close(queue: tl.tensor) -> None:
    """End the wait of every program that has a job, or takes one later."""
    tl.atomic_or(queue, _CLOSED, sem="relaxed")
