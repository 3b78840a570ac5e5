"""What the compiler can tell about the H100's plans without a GPU."""

import pytest
import torch
import triton
from sm90 import H100, MULTIPROCESSORS, faults

import mhc_res_ops
from plans.cover import Depth, cover, launches, shards
from recording import record


@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.CHOICES, Depth.PAIRS))
def test_kernels_compile(family, depth, shard):
    recorded = launches(cover(family, depth)[shard], H100, MULTIPROCESSORS)
    assert recorded
    assert {str(launch): found for launch in recorded if (found := faults(launch))} == {}


def test_svd_has_real_loops():
    """Unrolled, the rotations of a 17 x 17 matrix would be many thousand instructions and take minutes to compile."""
    with record(H100, MULTIPROCESSORS) as recorded:
        for side in 15, 16, 17:
            mhc_res_ops.svd(torch.empty(1, side, side))
    assert len(recorded) == 2
    for launch in recorded.values():
        kernel = triton.compile(launch.source, H100, launch.options)
        assert kernel.asm["ttir"].count("math.rsqrt") == 2, "one rotation takes two"
