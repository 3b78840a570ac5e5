"""Lets a consumer kernel run beside its producer on NVIDIA's Hopper, and read each tile while it is still in L2.

The consumer is launched `early`: it starts once every program of the producer has called `admit`. All producers are
then running, and wait for the consumer only briefly, so a consumer that waits for a tile cannot block them. If the
driver starts the consumer late, it finds every tile done. Other chips run the two in turn, on chunks of tokens.
"""

import functools

import torch
import triton
import triton.language as tl

from .runtime import ASCEND, INTERPRETED

PATIENCE = tl.constexpr(100)
LEAD = tl.constexpr(2)  # tiles by which a producer may be ahead of the consumer


@functools.cache
def available(device: torch.device) -> bool:
    """A cpu device outside the interpreter stands for an H100: kernels are then only compiled."""
    return not (ASCEND or INTERPRETED) and (device.type == "cpu" or torch.cuda.get_device_capability(device)[0] >= 9)


@triton.jit
def admit() -> None:
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_all() -> None:
    tl.extra.cuda.gdc_wait()


@triton.jit
def counter_of(tile: tl.tensor, groups: tl.tensor, BATCH: tl.constexpr) -> tl.tensor:
    """`groups` of producers take the tiles in turn. A counter stands for BATCH successive tiles of one group."""
    return tile // (groups * BATCH) * groups + tile % groups


@triton.jit
def announce(
    counters: tl.tensor,
    turn: tl.tuple,
    step: tl.tensor,
    last: tl.tensor,
    count: tl.constexpr,
    BATCH: tl.constexpr,
    patience: tl.tensor,
) -> tl.tensor:
    """If this `step` ends a batch, count the program's stores so far, and let the consumer reach an earlier batch.

    `turn` is the program's group and the number of groups. Counting stalls a program for about a seventh of a tile's
    time, hence the batches. A consumer that falls out of L2 slows down and never catches up. The wait only prevents
    that, so it ends after `patience` looks. The result is the next call's patience, which is 0 once a wait has run out.
    The barrier is in here because Triton does not prefetch across one that it can see.
    """
    group, groups = turn
    batch = group + step // BATCH * groups
    done = tl.where(last | (step % BATCH == BATCH - 1), batch, -1)
    behind = batch - groups * max(LEAD // BATCH, 1)
    return tl.inline_asm_elementwise(
        """{ .reg .pred p; .reg .u32 t, looks; .reg .u64 at;
        mov.u32 $0, $5; setp.lt.s32 p, $2, 0; @p bra.uni skip; mov.u32 t, %tid.x; bar.sync 0;
        setp.eq.u32 p, t, 0; mad.wide.s32 at, $2, 4, $1;
        @p red.release.gpu.global.add.u32 [at], 1;
        setp.eq.u32 p, t, 32; setp.ge.and.s32 p, $3, 0, p; setp.gt.and.s32 p, $0, 0, p; @!p bra done;
        mad.wide.s32 at, $3, 4, $1; mov.u32 looks, $0;
        poll: ld.relaxed.gpu.global.u32 t, [at]; setp.ge.u32 p, t, $4; @p bra done;
        sub.u32 looks, looks, 1; setp.ne.u32 p, looks, 0; @p bra poll;
        mov.u32 $0, 0;
        done: bar.warp.sync 0xffffffff; skip: }""",
        "=&r,l,r,r,r,r,~{memory}",
        [
            counters,
            tl.cast(done, tl.int32),
            tl.cast(behind, tl.int32),
            tl.cast(count + 1, tl.int32),
            tl.cast(patience, tl.int32),
        ],
        tl.int32,
        False,
        1,
    )


@triton.jit
def wait_for(counter: tl.tensor, count: tl.constexpr, reports: tl.tensor) -> None:
    """Until `count` producers have announced. A program that `reports` then adds 1, which `announce` waits for."""
    tl.inline_asm_elementwise(
        """{ .reg .pred wait; mov.u32 $0, %tid.x; setp.ne.u32 wait, $0, 0; @wait bra done;
        poll: ld.acquire.gpu.global.u32 $0, [$1]; setp.lt.u32 wait, $0, $2; @wait nanosleep.u32 200; @wait bra poll;
        setp.ne.u32 wait, $3, 0; @wait red.relaxed.gpu.global.add.u32 [$1], 1;
        done: bar.sync 0; }""",
        "=&r,l,r,r,~{memory}",
        [counter, tl.cast(count, tl.int32), tl.cast(reports, tl.int32)],
        tl.int32,
        False,
        1,
    )
