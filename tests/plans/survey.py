"""The calls from which cover.py chooses, for each family of ops that share kernels.

`grid` tries each stream count and dtype at sizes between all powers of two, in every alignment. `large` gives every
program several tiles and crosses the limits on chunks. `random` draws from all that an op takes, and shows whether
the other two have missed a plan.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from mhc_res_ops.backends import installed_triton
from plans.call import SHIFTED_THROUGH, THROUGH, Call

BF16, F16, F32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
ASCEND = installed_triton() == "npu"
STREAMS = range(1, 9)
MINDSPEED = {"convention": "mindspeed"}
MOST_VALUES = 2**28  # in a random call


class Family(NamedTuple):
    grid: Callable
    large: Callable
    random: Callable


def _between(random, least, most):
    """An integer with each power of two as likely as the next, and often a multiple of 2, 4, 8 or 16."""
    value = round(math.exp(random.uniform(math.log(least), math.log(most))))
    return max(value - value % random.choice([1, 2, 4, 8, 16]), least)


def _tokens(random, *sizes):
    return _between(random, 1, max(MOST_VALUES // math.prod(sizes), 1))


_PRE_OPS = ["hc_pre", "hc_post_pre", THROUGH]
_LAYER_OPS = [*((op, norm) for op in _PRE_OPS for norm in (False, True)), ("hc_head", False), ("hc_post", False)]
_DECODE_AND_PREFILL = (19, 131)
_NO_MATRIX = {"matrix": False}
# The shifted layer and the one without a matrix take the tiles of the ops above. Each is (op, norm, more sizes).
_VARIANTS = [
    *itertools.product(["hc_shifted_pre", "hc_shifted_post_pre"], (False, True), [{}]),
    *itertools.product(["hc_pre", "hc_post_pre"], (False, True), [_NO_MATRIX]),
    ("hc_post", False, _NO_MATRIX),
]
_COLLAPSES = [("hc_collapse", norm, {}) for norm in (False, True)]


def _rare_inputs_of_variants():
    sizes = {"n": 4, "width": 296}
    for op, norm, more in *_VARIANTS, *_COLLAPSES:
        yield from (Call(op, 19, dtype, sizes | more, norm=norm, narrow=True) for dtype in (BF16, F16))
        yield Call(op, 19, BF16, sizes | more, norm=norm, sliced=True)
        yield Call(op, 1, BF16, sizes | more, norm=norm)
    yield from (
        Call(op, 19, BF16, sizes | more, norm=True) for op, more in [(SHIFTED_THROUGH, {}), (THROUGH, _NO_MATRIX)]
    )
    yield from (Call("hc_shifted_pre", 19, BF16, sizes, used=used) for used in [(0,), (1,), (0, 1), (0, 2, 3)])


def _ascend_layer_grid():
    """A call compiles ten kernels for its width, so only four streams have more than one width."""
    for n in STREAMS:
        sizes, dtype = {"n": n, "width": 296}, DTYPES[n % 3]
        for tokens, (op, norm) in itertools.product(_DECODE_AND_PREFILL, _LAYER_OPS):
            yield Call(op, tokens, dtype, sizes, norm=norm)
        for op, norm, more in *_VARIANTS, *_COLLAPSES:
            yield Call(op, 131, dtype, sizes | more, norm=norm)
        yield from (
            Call("hc_pre", 19, dtype, sizes | more, options) for more, options in [({}, MINDSPEED), (_NO_MATRIX, {})]
        )
        yield from (Call("hc_post_pre", 131, each, sizes) for each in DTYPES)
    for (op, norm), tokens in itertools.product(_LAYER_OPS, [1, 19, 771]):
        yield Call(op, tokens, BF16, {"n": 4, "width": 296}, norm=norm)
    for op, norm in _LAYER_OPS:
        yield from (Call(op, 19, dtype, {"n": 4, "width": 296}, norm=norm, narrow=True) for dtype in (BF16, F16))
        yield Call(op, 19, BF16, {"n": 4, "width": 296}, norm=norm, sliced=True)
    yield from (Call("hc_post_pre", 19, F32, {"n": 4, "width": width}, norm=True) for width in (1, 1024))
    yield from (Call("hc_pre", 19, BF16, {"n": 4, "width": 296}, used=used) for used in [(0,), (0, 1), (0, 2), (1, 2)])
    yield from (Call(op, 3, BF16, {"n": 4, "width": 6144}) for op in ("hc_pre", "hc_post"))
    yield from (Call(op, 1, F32, {"n": 1, "width": 1}) for op in ("hc_head", "hc_post", "hc_post_pre", "hc_collapse"))
    yield from _rare_inputs_of_variants()
    yield from (Call("hc_collapse", 771, F32, {"n": 4, "width": width}, norm=True) for width in (296, 1024))
    yield Call("hc_collapse", 3, BF16, {"n": 4, "width": 6144})


def _layer_grid():
    widths = [296 * 2**doublings + extra for doublings in range(7) for extra in (0, 1, 2, 4)]
    for (op, norm), n, dtype, tokens in itertools.product(_LAYER_OPS, STREAMS, DTYPES, _DECODE_AND_PREFILL):
        for width in widths[:4] if op == THROUGH else [*widths, 1024]:
            yield Call(op, tokens, dtype, {"n": n, "width": width}, norm=norm)
    for (op, norm), dtype, tokens in itertools.product(_LAYER_OPS, DTYPES, _DECODE_AND_PREFILL):
        for count, width in (tokens, 1), (tokens, 40), (1, 296):
            yield Call(op, count, dtype, {"n": 4, "width": width}, norm=norm)
        yield Call(op, tokens, dtype, {"n": 4, "width": 296}, norm=norm, narrow=True)
        yield Call(op, tokens, dtype, {"n": 4, "width": 296}, norm=norm, sliced=True)
    for (op, norm, more), n, dtype, tokens in itertools.product(_VARIANTS, STREAMS, DTYPES, _DECODE_AND_PREFILL):
        for width in widths if (n, dtype) == (4, BF16) else widths[:4]:
            yield Call(op, tokens, dtype, {"n": n, "width": width} | more, norm=norm)
    for norm, n, dtype, width in itertools.product((False, True), STREAMS, DTYPES, [1, *widths, 1024]):
        yield Call("hc_collapse", 19, dtype, {"n": n, "width": width}, norm=norm)
    yield from _rare_inputs_of_variants()
    yield Call("hc_head", 1, F32, {"n": 1, "width": 1})
    yield from (Call("hc_post_pre", tokens, F32, {"n": 6, "width": width}) for tokens, width in [(1, 8), (19, 1)])
    for op, n, dtype, tokens in itertools.product(_PRE_OPS[:2], STREAMS, DTYPES, _DECODE_AND_PREFILL):
        sizes, y = {"n": n, "width": 296}, _PRE_OPS.index(op)
        yield Call(op, tokens, dtype, sizes, MINDSPEED)
        for used in (y,), (y, y + 1), (y, y + 2):
            yield Call(op, tokens, dtype, sizes, used=used)


def _layer_large():
    if ASCEND:
        for op in "hc_post_pre", "hc_head", "hc_post":
            yield Call(op, 12803, BF16, {"n": 2, "width": 24})
        yield Call("hc_post_pre", 131, BF16, {"n": 4, "width": 7168}, norm=True)
        yield Call("hc_post_pre", 131, BF16, {"n": 4, "width": 2560}, norm=True)
        yield Call("hc_shifted_post_pre", 131, BF16, {"n": 4, "width": 5120}, norm=True)
        yield Call("hc_post_pre", 131, BF16, {"n": 4, "width": 6144} | _NO_MATRIX, norm=True)
        yield Call("hc_shifted_pre", 1701, BF16, {"n": 4, "width": 296}, norm=True, used=())
        for n, width in (1, 1), (2, 5924):
            yield Call("hc_shifted_pre", 131, F32, {"n": n, "width": width}, norm=True, used=())
        yield Call("hc_shifted_pre", 131, BF16, {"n": 4, "width": 4096}, used=())
        yield Call("hc_collapse", 12803, BF16, {"n": 2, "width": 24}, norm=True)
        yield Call("hc_collapse", 3, BF16, {"n": 4, "width": 5120}, norm=True)
        yield Call("hc_collapse", 3, F32, {"n": 8, "width": 20479}, norm=True)
        yield Call("hc_pre", 131, BF16, {"n": 4, "width": 4096})
        yield Call("hc_post", 131, BF16, {"n": 4, "width": 4096})
        # The longest tiles, with masks. A token with a norm is one tile at the first width, and is not at the second.
        for n, dtype, width in [(1, F32, 5119), (8, BF16, 5119), (3, F32, 20479), (8, BF16, 20479)]:
            yield Call("hc_post_pre", 3, dtype, {"n": n, "width": width}, norm=True)
        return
    yield Call("hc_post_pre", 20001, BF16, {"n": 4, "width": 1024} | _NO_MATRIX, norm=True)
    for op in "hc_post_pre", "hc_pre", "hc_head", "hc_shifted_post_pre", "hc_collapse":
        yield Call(op, 20001, BF16, {"n": 4, "width": 1024}, norm=op != "hc_head")
    # Several chunks of tokens, with partial sums in borrowed memory that starts at an odd place.
    yield Call("hc_post", 20000, BF16, {"n": 7, "width": 1023})
    yield Call("hc_post", 250001, BF16, {"n": 6, "width": 3})
    yield Call("hc_post_pre", 20001, BF16, {"n": 7, "width": 1023})


def _layer_random(random):
    op, norm, more = random.choice([*((op, norm, {}) for op, norm in _LAYER_OPS), *_VARIANTS, *_COLLAPSES])
    n, width = random.choice(STREAMS), _between(random, 1, 2**16)
    tokens = _tokens(random, n + 8, width + 64)
    return Call(op, tokens, random.choice(DTYPES), {"n": n, "width": width} | more, norm=norm)


def _split_sinkhorn_grid():
    for n, dtype, options in itertools.product(STREAMS, DTYPES, [{}, MINDSPEED]):
        yield Call("hc_split_sinkhorn", 37, dtype, {"n": n}, options)
    for dtype in DTYPES:
        yield Call("hc_split_sinkhorn", 1, dtype, {"n": 4}, narrow=True)
        yield Call("hc_split_sinkhorn", 37, dtype, {"n": 3}, sliced=True)
    for output in range(3):
        yield Call("hc_split_sinkhorn", 37, F32, {"n": 4}, used=(output,))


def _split_sinkhorn_random(random):
    return Call("hc_split_sinkhorn", _tokens(random, 128), random.choice(DTYPES), {"n": random.choice(STREAMS)})


def _sinkhorn_grid():
    sides = [*range(1, 9), *(2**power + extra for power in range(3, 8) for extra in (1, 2, 4, 2**power))]
    for rows, columns, dtype in itertools.product(sides, sides, DTYPES):
        tokens = 37 if rows * columns <= 256 else 3
        yield Call("sinkhorn", tokens, dtype, {"rows": rows, "columns": columns}, {"iters": 3})
    yield Call("sinkhorn", 1, F32, {"rows": 4, "columns": 4}, {"iters": 1})
    # Matrices that are spread over the chip. All kernels of a call are compiled for its dtype and its width.
    for rows, columns in (
        (300, 3),
        (300, 1),
        (1, 257),
        *((5 if width > 256 else 257, width + 1) for width in (2**k for k in range(3, 14))),
    ):
        yield Call("sinkhorn", 2, F32, {"rows": rows, "columns": columns}, {"iters": 3})
    yield from (Call("sinkhorn", 1, dtype, {"rows": 300, "columns": 3}, {"iters": 1}) for dtype in DTYPES)


def _sinkhorn_large():
    for tokens, rows, columns in (70001, 3, 3), (5000, 9, 12), (107 if ASCEND else 600, 130, 140):
        yield Call("sinkhorn", tokens, F32, {"rows": rows, "columns": columns}, {"iters": 2})
    for rows, columns in (4, 4), (12, 20), (130, 140):  # more iterations than the backward keeps at once
        yield Call("sinkhorn", 2, F32, {"rows": rows, "columns": columns}, {"iters": 35})
    for tokens, rows, columns in (51 if ASCEND else 150, 1100, 3), (5 if ASCEND else 40, 70, 8193):
        yield Call("sinkhorn", tokens, F32, {"rows": rows, "columns": columns}, {"iters": 2})
    yield Call("sinkhorn", 4099, F32, {"rows": 257, "columns": 2}, {"iters": 1})  # two chunks


def _sinkhorn_random(random):
    most = random.choice([256, 256, 2**14])
    sizes = {"rows": _between(random, 1, most), "columns": _between(random, 1, most)}
    return Call("sinkhorn", _tokens(random, 16, *sizes.values()), random.choice(DTYPES), sizes)


def _hash_topk_grid():
    counts = [1, 2, 3, 6, 7, 12, 15, 24, 31, 48, 63]
    for experts, k, dtype in itertools.product([1, 7, 9, 17, 33, 65, 129, 256, 257, 1001], counts, DTYPES):
        yield Call("hash_topk", 37, dtype, {"experts": experts, "k": k})
    yield Call("hash_topk", 1, F32, {"experts": 256, "k": 8}, sliced=True)
    yield Call("hash_topk", 37, BF16, {"experts": 384, "k": 6}, narrow=True)


def _hash_topk_random(random):
    sizes = {"experts": _between(random, 1, 2**14), "k": _between(random, 1, 63)}
    return Call("hash_topk", _tokens(random, 16, *sizes.values()), random.choice(DTYPES), sizes)


def _mhc_res_grid():
    # (batch, tokens, width): short streams, middling ones, and those of many tiles.
    shapes = [(700, 1, 3), (150, 1, 16), (50, 1, 61), (1, 1, 1), (3, 1, 1), (3, 7, 143), (3, 7, 144), (1, 3, 22001)]
    for n, dtype, (batch, tokens, width) in itertools.product(range(1, 17), DTYPES, shapes):
        yield Call("mhc_res", tokens, dtype, {"batch": batch, "n": n, "width": width})
    for dtype, width in itertools.product(DTYPES, [143, 144, 70001]):
        yield Call("mhc_res", 3, dtype, {"batch": 2, "n": 4, "width": width}, narrow=True, sliced=True)


def _mhc_res_large():
    for batch, tokens, width in (2, 129, 4097), (1301 if ASCEND else 700001, 1, 3):
        yield Call("mhc_res", tokens, BF16, {"batch": batch, "n": 4, "width": width})
    if ASCEND:  # a view whose items are joined
        yield Call("mhc_res", 2, F32, {"batch": 601, "n": 3, "width": 5}, sliced=True)


def _mhc_res_random(random):
    sizes = {"batch": _between(random, 1, 2**12), "n": random.randint(1, 16), "width": _between(random, 1, 2**12)}
    return Call("mhc_res", _tokens(random, *sizes.values()), random.choice(DTYPES), sizes)


def _svd_grid():
    sides = [1, 2, 3, 5, 8, 9, 16, 17, 32, 33, 64, 65, 97, 129, 257, 513]
    for op, rows, columns, dtype in itertools.product(["svd", "svdvals"], sides, sides, DTYPES):
        if min(rows, columns) <= (65 if ASCEND else 129):
            yield Call(op, 5 if rows * columns < 512 else 2, dtype, {"rows": rows, "columns": columns})
    for rows, columns in itertools.permutations([3, 9, 17, 33, 65], 2):
        for rank in 2, 17:
            if rank < min(rows, columns):
                yield Call("svd", 2, F32, {"rows": rows, "columns": columns}, {"rank": rank})
    for (rows, columns), used in itertools.product([(9, 5), (5, 9), (5, 5)], [(0,), (1,), (2,), (0, 2)]):
        yield Call("svd", 1, F32, {"rows": rows, "columns": columns}, used=used, sliced=True)


def _svd_large():
    many = (
        [(7001, 4, 3), (51, 70, 3), (25, 70, 65), (1, 200, 193), (1, 8200, 65)]
        if ASCEND
        else [(70001, 4, 3), (600, 600, 3), (300, 130, 100), (1, 1024, 1024)]
    )
    for tokens, rows, columns in *many, (1, 40001, 3), (1, 5, 40001), (1, 1, 40001), (2, 4200, 21), (1, 2100, 66):
        yield Call("svd", tokens, F32, {"rows": rows, "columns": columns})
    for rows, columns, rank in (20, 4200, 6), (130, 90, 60):
        yield Call("svd_lowrank", 1, F32, {"rows": rows, "columns": columns, "rank": rank}, {"iters": 1})


def _svd_random(random):
    sides = random.sample([_between(random, 1, 1024), _between(random, 1, 2**14)], 2)
    sizes = dict(zip(["rows", "columns"], sides, strict=True))
    op = random.choice(["svd", "svdvals", "svd_lowrank"])  # the last must have no plan of its own
    rank = {"rank": _between(random, 1, min(sides))} if op == "svd_lowrank" else {}
    return Call(op, _tokens(random, 256, *sides), random.choice(DTYPES), sizes | rank)


FAMILIES = {
    "layer": Family(_ascend_layer_grid if ASCEND else _layer_grid, _layer_large, _layer_random),
    "split_sinkhorn": Family(
        _split_sinkhorn_grid, lambda: [Call("hc_split_sinkhorn", 33001, F32, {"n": 2})], _split_sinkhorn_random
    ),
    "sinkhorn": Family(_sinkhorn_grid, _sinkhorn_large, _sinkhorn_random),
    "hash_topk": Family(
        _hash_topk_grid, lambda: [Call("hash_topk", 7001, BF16, {"experts": 256, "k": 6})], _hash_topk_random
    ),
    "mhc_res": Family(_mhc_res_grid, _mhc_res_large, _mhc_res_random),
    "svd": Family(_svd_grid, _svd_large, _svd_random),
}

# Sizes that models have, and some past 2**31 values. They are too large to run on a CPU, and are only compiled.
REAL = [
    *(
        Call(op, tokens, BF16, {"n": 4, "width": width}, norm=norm)
        for op, norm in _LAYER_OPS
        for tokens, width in ((8192, 4096), (32, 4096), (80000, 7168))
    ),
    *(
        Call(op, tokens, BF16, {"n": 4, "width": width} | more, norm=True)
        for op, more, width in [
            ("hc_shifted_post_pre", {}, 5120),
            ("hc_post_pre", _NO_MATRIX, 6144),
            ("hc_post_pre", _NO_MATRIX, 2816),
        ]
        for tokens in (8192, 32)
    ),
    Call("hc_split_sinkhorn", 262144, F32, {"n": 4}),
    Call("sinkhorn", 2**22, F32, {"rows": 32, "columns": 32}),
    Call("sinkhorn", 1, F32, {"rows": 2**19 + 1, "columns": 4096}),
    Call("hash_topk", 2**23 + 1, BF16, {"experts": 256, "k": 6}),
    Call("mhc_res", 4096, BF16, {"batch": 2, "n": 4, "width": 4096}),
    Call("mhc_res", 2**16 + 1, BF16, {"batch": 1, "n": 4, "width": 2**15}),
    Call("svd", 70001, F32, {"rows": 4, "columns": 4}),
    Call("svd", 2, F32, {"rows": 1024, "columns": 1024}),
]
