"""The small operations that each chip does in its own way. Each has one meaning, which is given here.

Numbers
    narrow(x, dtype)            Round float32 to the nearest value of `dtype`.
    narrow_tile(x, dtype)       The same, for a large tile.
    widen(x)                    To float32.
    store(pointer, x, mask)     Store float32 values, rounded once to the pointer's dtype.
    pinned(x)                   `x`, which the compiler may move but not compute anew.
    fresh(total)                A float32 sum that a loop has carried, fit to be stored.
    largest(x, AXIS)            The maximum along an axis, which is kept.
    reciprocal(x)               1 / x, where neither is subnormal.
    power(x), logarithm(x)      In the chip's own base, so that exp(x) = power(x * LOG_E). Subnormal powers may be 0.
    dot(a, b, total)            total + a @ b on the matrix units, to float32 accuracy.
    dot_floats(a, b, total)     The same, tuned for float32 operands. With SYMMETRIC, only the symmetric part is right.
    weighted_sums(tiles, ...)   For each j < COUNT: sum_i weights[i * TILE_STEP + j * SUM_STEP] * tiles[i], in float32
                                or rounded to ROUND_TO.
    MULTIPLIES_FLOAT32          Whether the matrix units take float32 as it is.

Blocks hold one small matrix for each of GROUP tokens, as float32 [rows, columns, tokens]. In memory, a token's matrix
is contiguous and `stride` values after the last. `tokens` is a Range, and lanes past its end read as zeros.
    extent(size)                The length of a block's axis that holds `size` rows or columns.
    can_read_rows(stride, width)    On the host: whether blocks can be read from rows this far apart.
    read_block, store_block     Between memory and a block.
    load_mixes, store_mixes     The same for rows of (2 + N) * N values, as Mixes.
    broadcast_block             One matrix from memory, on every lane.
    write_lane_sums             Write the sum of a block over its lanes, as a contiguous matrix.
    fold(block, AXIS, ...)      The sum or the maximum of each column (AXIS 0) or row (AXIS 1), keeping that axis.

A history is on-chip room for a run of blocks, addressed by a loop counter.
    history_depth(n)            How many iterations' sums of n x n matrices fit.
    new_history, remember, recall
"""

from .runtime import ASCEND

if ASCEND:
    from .ascend import blocks, history, primitives
else:
    from .nvidia import blocks, history, primitives  # type: ignore[no-redef]

narrow, narrow_tile, widen, store = primitives.narrow, primitives.narrow_tile, primitives.widen, primitives.store
pinned, fresh = primitives.pinned, primitives.fresh
largest, weighted_sums = primitives.largest, primitives.weighted_sums
reciprocal, power, logarithm, LOG_E = primitives.reciprocal, primitives.power, primitives.logarithm, primitives.LOG_E
dot, dot_floats, MULTIPLIES_FLOAT32 = primitives.dot, primitives.dot_floats, primitives.MULTIPLIES_FLOAT32

extent, can_read_rows, fold = blocks.extent, blocks.can_read_rows, blocks.fold
read_block, store_block, broadcast_block = blocks.read_block, blocks.store_block, blocks.broadcast_block
load_mixes, store_mixes, write_lane_sums = blocks.load_mixes, blocks.store_mixes, blocks.write_lane_sums

history_depth, new_history = history.history_depth, history.new_history
remember, recall = history.remember, history.recall
