"""Runs one op, forward and backward, at sizes that fill no tile. Run by test_memcheck.py under compute-sanitizer."""

import functools
import sys

import torch

from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.ops.layer import hc_pre_through
from support import DEVICE, forward_backward, on_device

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_LAYER = [(3, BF16, 4, 1001), (131, BF16, 4, 1001), (133, F32, 3, 328), (133, F16, 4, 300)]
_NO_MATRIX = [(*sizes, False) for sizes in (_LAYER[0], _LAYER[2])]
# Arguments of each entry's `sample`, chosen so that every kernel and schedule runs.
SIZES = {
    "mhc_res": [(7, BF16, 3, 4, 1301), (1, BF16, 1001, 8, 3), (3, F32, 77, 3, 11)],
    "hc_split_sinkhorn": [(37, F32, 4), (131, BF16, 3)],
    "hc_pre": [*_LAYER, *_NO_MATRIX],
    "hc_post": [*_LAYER, *_NO_MATRIX],
    "hc_post_pre": [*_LAYER, (147, BF16, 5, 200), *_NO_MATRIX],
    "hc_collapse": _LAYER,
    "hc_shifted_pre": _LAYER[:3],
    "hc_shifted_post_pre": _LAYER[:3],
    "hc_head": _LAYER[:2],
    "sinkhorn": [(37, F32, 5, 3), (5, BF16, 9, 33), (2, F32, 201, 131)],
    "hash_topk": [(37, F32, 257, 6), (131, BF16, 5, 3)],
    "svd": [(37, F32, 5, 3), (3, BF16, 33, 61), (2, F32, 1001, 7), (2, F32, 67, 301)],
    "svdvals": [(37, F32, 5, 3), (2, F32, 131, 67)],
    "svd_lowrank": [(3, BF16, 131, 67, 5)],
}


def read_past_the_end():
    from mhc_res_ops.kernels.common.partials import plan_sum

    plan_sum(DEVICE, 10, 10).run(partials=torch.ones(99, device=DEVICE), out=torch.ones(10, device=DEVICE))


def run(name):
    entry = ENTRIES[name]
    for sizes in SIZES[name]:
        arguments = entry.sample(*sizes)
        norm = name.endswith(("pre", "collapse")) and sizes[1] == F32
        options = {"norm_weight": torch.ones(sizes[3], device=DEVICE)} if norm else {}
        forward_backward(lambda *xs, options=options: entry.function(*xs, **options), on_device(*arguments))
        if name == "hc_pre":
            through = functools.partial(hc_pre_through, sinkhorn_iters=2, eps=1e-6, rms_eps=1e-6, **options)
            forward_backward(through, on_device(*arguments))
        with torch.no_grad():
            entry.function(*on_device(*arguments), **options)


if __name__ == "__main__":
    with torch.autograd.set_multithreading_enabled(False):
        read_past_the_end() if sys.argv[1] == "planted" else run(sys.argv[1])
    torch.accelerator.synchronize()
