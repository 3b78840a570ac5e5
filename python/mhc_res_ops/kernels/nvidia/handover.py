"""Lets a consumer kernel run beside its producer on Hopper, and read each tile while it is still in L2.

The consumer is launched `early`: it starts once every program of the producer has called `admit`. All producers are
then running, and wait for the consumer only briefly, so a consumer that waits for a tile cannot block them. If the
driver starts the consumer late, it finds every tile done.

The producer's programs form groups, which take the tiles in turn. A *batch* is a few successive tiles of one group, and
has a counter. Each program of the group adds 1 when it has stored the batch, and the consumer adds 1 on reaching it.
"""

import functools

import torch
import triton
import triton.language as tl

from ..runtime import INTERPRETED

PATIENCE = tl.constexpr(100)  # looks at a counter, some tens of microseconds, before a producer stops waiting
LEAD = tl.constexpr(2)  # tiles by which a producer may be ahead; with more, they overflow an H100's L2

# $0 patience out, $1 counters, $2 the finished batch or -1, $3 the batch to wait for, $4 its final count, $5 patience.
# Thread 0 counts the batch while a thread of the next warp polls.
_ANNOUNCE = tl.constexpr(
    """{ .reg .pred p; .reg .u32 t, looks; .reg .u64 at;
    mov.u32 $0, $5; setp.lt.s32 p, $2, 0; @p bra.uni skip; mov.u32 t, %tid.x; bar.sync 0;
    setp.eq.u32 p, t, 0; mad.wide.s32 at, $2, 4, $1;
    @p red.release.gpu.global.add.u32 [at], 1;
    setp.eq.u32 p, t, 32; setp.ge.and.s32 p, $3, 0, p; setp.gt.and.s32 p, $0, 0, p; @!p bra done;
    mad.wide.s32 at, $3, 4, $1; mov.u32 looks, $0;
    poll: ld.relaxed.gpu.global.u32 t, [at]; setp.ge.u32 p, t, $4; @p bra done;
    sub.u32 looks, looks, 1; setp.ne.u32 p, looks, 0; @p bra poll;
    mov.u32 $0, 0;
    done: bar.warp.sync 0xffffffff; skip: }"""
)
# $1 the counter, $2 the count to wait for, $3 whether to add 1 afterwards. Thread 0 polls for all.
_WAIT = tl.constexpr(
    """{ .reg .pred wait; mov.u32 $0, %tid.x; setp.ne.u32 wait, $0, 0; @wait bra done;
    poll: ld.acquire.gpu.global.u32 $0, [$1]; setp.lt.u32 wait, $0, $2; @wait nanosleep.u32 200; @wait bra poll;
    setp.ne.u32 wait, $3, 0; @wait red.relaxed.gpu.global.add.u32 [$1], 1;
    done: bar.sync 0; }"""
)


@functools.cache
def available(device: torch.device) -> bool:
    """A cpu device outside the interpreter stands for an H100: kernels are then only compiled."""
    return not INTERPRETED and (device.type == "cpu" or torch.cuda.get_device_capability(device)[0] >= 9)


@triton.jit
def admit() -> None:
    """Let the next kernel start, if it was launched early."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_all() -> None:
    """Until the kernel before this one has ended."""
    tl.extra.cuda.gdc_wait()


@triton.jit
def counter_of(tile: tl.tensor, groups: tl.tensor, BATCH: tl.constexpr) -> tl.tensor:
    """The index of the counter for a tile's batch."""
    return tile // (groups * BATCH) * groups + tile % groups


@triton.jit
def announce(
    counters: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    step: tl.tensor,
    is_last: tl.tensor,
    patience: tl.tensor,
    PRODUCERS: tl.constexpr,
    BATCH: tl.constexpr,
) -> tl.tensor:
    """If this `step` ends a batch, count it, and wait until the consumer has reached an earlier one.

    Counting stalls a program for about a seventh of a tile's time, hence the batches. The wait keeps the consumer's
    tiles in L2: once it falls out, it slows down and never catches up. Nothing else depends on the wait, so it ends
    after `patience` looks. The result is the next call's patience, which is 0 once a wait has run out.

    The barrier is inside the PTX because Triton does not prefetch across one that it can see.
    """
    batch = group + step // BATCH * groups
    finished = tl.where(is_last | (step % BATCH == BATCH - 1), batch, -1)
    awaited = batch - groups * max(LEAD // BATCH, 1)
    finished, awaited = tl.cast(finished, tl.int32), tl.cast(awaited, tl.int32)
    operands = counters, finished, awaited, tl.cast(PRODUCERS + 1, tl.int32), tl.cast(patience, tl.int32)
    return tl.inline_asm_elementwise(_ANNOUNCE, "=&r,l,r,r,r,r,~{memory}", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_for(counter: tl.tensor, PRODUCERS: tl.constexpr, reports: tl.tensor) -> None:
    """Until all producers have announced a batch. A program that `reports` then adds the consumer's 1."""
    operands = counter, tl.cast(PRODUCERS, tl.int32), tl.cast(reports, tl.int32)
    tl.inline_asm_elementwise(_WAIT, "=&r,l,r,r,~{memory}", operands, tl.int32, is_pure=False, pack=1)
