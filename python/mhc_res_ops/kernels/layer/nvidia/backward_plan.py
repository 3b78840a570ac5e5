"""Plans the backward's pass over the streams: its tiles, its launches, and where its partial sums lie.

The pass is one launch where it can be. With hc_post and more than four streams it cannot: a slice of fn that fits on
chip is then so narrow that the partial sums for post and comb would be as large as the streams. So there it is three
launches, each with tiles of its own: the product with fn, the gradients of the sources, and those of the weights.

Many partial sums for post and comb would add to the peak of memory. So the tokens are taken in *runs*, and a run keeps
its partial sums in the part of the gradient of x that later runs have yet to write.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...runtime import INTERPRETED, Buffer, Launch, buffer, cdiv, cores, plan, shrink
from ..shape import MOST_ALIGN, Shape
from .inputs import GradientStrides, SourceStrides
from .operands import Preparation, Slicing, plan_preparation, slicing_of
from .post_gradients import post_gradients_kernel
from .stream_gradients import EVERYTHING, SOURCES_ALONE, WEIGHTS_ALONE, stream_gradients_kernel
from .through_fn import through_fn_kernel


class BackwardTiling(NamedTuple):
    """Each table entry below is the fastest that was measured on an H100."""

    tokens: int  # in a tile
    columns: int = 64  # of each stream in a slice, at most
    fn_values: int = 16384  # in a slice, at most, over all streams and with padding
    warps: int = 4
    stages: int | None = 3  # tiles that are being loaded
    per_sm: int = 1  # programs on a multiprocessor


ONE_LAUNCH = BackwardTiling(tokens=16, per_sm=2)
# hc_pre with no norm, and no other gradient of the streams to add, has room for taller tiles.
PRE_ALONE = BackwardTiling(tokens=32, per_sm=2)
# With hc_post, a thread holds the weights of every token that it has values of. Where accesses are narrow, more warps
# keep that to one token.
NARROW_ACCESSES = BackwardTiling(tokens=16, warps=8)
# The three launches.
THROUGH_FN = BackwardTiling(tokens=64, stages=2, per_sm=2)
OF_SOURCES = BackwardTiling(tokens=1, columns=128, fn_values=2**18, warps=1, stages=1, per_sm=64)
OF_WEIGHTS = BackwardTiling(tokens=32, warps=8)
POST_ALONE = BackwardTiling(tokens=1, columns=512, fn_values=2**17, warps=1, stages=1, per_sm=64)
INTERPRETER = BackwardTiling(tokens=64, columns=512, fn_values=2**17, stages=None)  # it pays for each program

# The product with fn passes through memory a chunk of tokens at a time, in a buffer of at most this size.
CHUNK_BYTES = 2**17 if INTERPRETED else 2**28
# Partial sums for post and comb get memory of their own up to this size.
OWN_PARTIAL_BYTES = 2**12 if INTERPRETED else 2**25
# The matrix units round each addition towards zero, so a program adds up no more tokens than this.
MOST_SUMMED_TOKENS = 16384
# Loading a slice of fn and storing its gradient costs a program as much as the lesser of these.
SETUP_TILES, SETUP_TOKENS = 4, 64


class Chunk(NamedTuple):
    through_fn: Launch | None  # if it runs by itself
    sources: Launch


class Run(NamedTuple):
    tokens: int
    chunks: list[Chunk]
    weights: Launch | None  # if their gradients have a launch of their own
    groups: int  # partial sums for the weights
    borrowed: slice | None  # the values of the gradient of x that hold the partial sums for post and comb


class StreamPlan(NamedTuple):
    prepare: Preparation | None
    runs: list[Run]
    through_fn: Buffer | None  # between a chunk's launches
    slices: int  # partial sums for post and comb


def _groups(slices: int, tiles: int, setup: float, least: int, slots: int) -> int:
    """How many programs share a slice.

    All programs take equally long, so they run in waves of as many as the chip has `slots`. This tries the three
    fewest waves that hold `least` groups, and takes the fewest groups that come within 5% of the best time.
    """
    fewest_waves = cdiv(least * slices, slots)
    counts = {waves: waves * slots // slices for waves in range(fewest_waves, fewest_waves + 3)}
    times = {count: waves * (tiles / count + setup) for waves, count in reversed(counts.items())}
    return min(min(count for count, time in times.items() if time <= 1.05 * min(times.values())), tiles)


def _runs(tokens: int, values: int, partial: int, itemsize: int, multiple: int) -> Iterator[tuple[range, slice | None]]:
    """Each run's tokens and borrowed memory. A token has so many `values`, and its partial sums fill `partial` more."""
    first = 0
    while (tokens - first) * partial * itemsize > OWN_PARTIAL_BYTES:
        room = (tokens - first) * values - MOST_ALIGN
        count = room // (values + partial) // multiple * multiple
        if count <= 0:
            break
        start = cdiv((first + count) * values, MOST_ALIGN) * MOST_ALIGN  # aligned as a new tensor is
        yield range(first, first + count), slice(start, start + count * partial)
        first += count
    yield range(first, tokens), None


def _one_launch(shape: Shape, itemsize: int, with_post: bool, pre_alone: bool) -> BackwardTiling | None:
    """The tiles of the pass, if it is one launch."""
    if not shape.MIXES:
        return POST_ALONE
    if not with_post:
        return PRE_ALONE if shape.N <= 4 and shape.ALIGN == MOST_ALIGN and pre_alone else ONE_LAUNCH
    if shape.N > 4:
        return None
    return NARROW_ACCESSES if itemsize == 2 and shape.ALIGN in (2, 4) else ONE_LAUNCH


@plan
def plan_streams(
    device: torch.device,
    tokens: int,
    shape: Shape,
    dtype: torch.dtype,
    strides: SourceStrides,
    grad_strides: GradientStrides,
    fn_rows: int,
    post_values: int,
    pre_alone: bool,
) -> StreamPlan:
    """`post_values` counts a token's post and comb. `pre_alone` says there is no norm, and no gradient of x' to add."""

    def fitted(tiling: BackwardTiling) -> BackwardTiling:
        """Slices of more than four streams are too narrow to shrink, so with less shared memory the tiles must."""
        if shape.N > 4 and shrink(device) > 1:
            return tiling._replace(tokens=min(tiling.tokens, 16), stages=1)
        return INTERPRETER if INTERPRETED else tiling

    def slicing(tiling: BackwardTiling) -> Slicing:
        limits = {"columns": tiling.columns, "room": tiling.fn_values}
        return slicing_of(device, shape, dtype, **limits, side_by_side=True, paired=False)

    def groups(tiling: BackwardTiling, count: int) -> int:
        least, setup = max(cdiv(count, MOST_SUMMED_TOKENS), 1), min(SETUP_TILES, SETUP_TOKENS / tiling.tokens)
        return _groups(slicing(tiling).SLICES, cdiv(count, tiling.tokens), setup, least, cores(device) * tiling.per_sm)

    def launch(kernel: Any, tiling: BackwardTiling, chunk: range, **others: Any) -> Launch:
        return Launch(
            kernel,
            groups(tiling, len(chunk)) * slicing(tiling).SLICES,
            warps=tiling.warps,
            first_tile=chunk.start // tiling.tokens,
            tiles=cdiv(len(chunk), tiling.tokens),
            groups=groups(tiling, len(chunk)),
            SHAPE=shape,
            SLICING=slicing(tiling),
            TOKENS=tiling.tokens,
            STAGES=tiling.stages,
            **others,
        )

    whole = _one_launch(shape, dtype.itemsize, post_values > 0, pre_alone)
    of_fn, of_sources, of_weights = map(fitted, (whole,) * 3 if whole else (THROUGH_FN, OF_SOURCES, OF_WEIGHTS))
    values, slices = shape.N * shape.D, slicing(of_sources).SLICES
    chunk_tokens = max(CHUNK_BYTES // (torch.float32.itemsize * values * of_fn.tokens), 1) * of_fn.tokens

    def plan_run(run: range, borrowed: slice | None) -> Run:
        common: dict = {"first_token": run.start, "tokens": run.stop, "strides": strides, "grad_strides": grad_strides}
        weights, of_streams = None, functools.partial(launch, stream_gradients_kernel, fn_rows=fn_rows, **common)
        if not shape.MIXES:
            chunks = [Chunk(None, launch(post_gradients_kernel, of_sources, run, **common))]
        elif whole:
            chunks = [Chunk(None, of_streams(of_sources, run, JOB=EVERYTHING))]
        else:
            chunks = [
                Chunk(
                    launch(through_fn_kernel, of_fn, chunk, tokens=run.stop),
                    of_streams(of_sources, chunk, JOB=SOURCES_ALONE),
                )
                for chunk in (run[first : first + chunk_tokens] for first in range(0, len(run), chunk_tokens))
            ]
            weights = of_streams(of_weights, run, JOB=WEIGHTS_ALONE)
        return Run(len(run), chunks, weights, groups(of_weights, len(run)), borrowed)

    # Without comb, the partial sums are too few to borrow memory for.
    partial = slices * post_values * torch.float32.itemsize // dtype.itemsize if post_values > shape.N else 0
    return StreamPlan(
        prepare=plan_preparation(device, dtype, shape, slicing(of_fn), fn_rows) if shape.MIXES else None,
        runs=[plan_run(*run) for run in _runs(tokens, values, partial, dtype.itemsize, of_fn.tokens)],
        through_fn=None if whole else buffer((min(chunk_tokens, tokens) * values,), torch.float32),
        slices=slices,
    )
