"""Kernels with one fault each, to show that the compile gate sees it."""

import triton
import triton.language as tl


@triton.jit
def double(x, out, tiles, BLOCK: tl.constexpr):
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.exp(tl.load(x + at)))


@triton.jit
def gather(x, out, tiles, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(out + at).to(tl.int32)))


@triton.jit
def opaque_mask(x, out, tiles, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at * at < tiles), mask=at * at < tiles)


@triton.jit
def wide_arithmetic(x, out, tiles, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    wide = tl.load(x + at).to(tl.int64)
    tl.store(out + at, (wide * wide + tiles).to(tl.float32))


@triton.jit
def one_by_one(x, out, tiles, BLOCK: tl.constexpr):
    for i in range(tiles):
        tl.store(out + i, tl.load(x + i) * 2)


@triton.jit
def ragged_rows(x, out, tiles, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)[:, None]
    rows = tl.load(x + lane * tiles + tl.arange(0, 12)[None, :], mask=lane < tiles, other=0.0)
    tl.store(out + tl.arange(0, 3 * BLOCK), tl.sum(tl.exp(rows.T.reshape(4, 3, BLOCK)), 0).reshape(3 * BLOCK))
