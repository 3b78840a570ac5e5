"""What the compiler can tell about the H100's plans without a GPU."""

from unittest import mock

import pytest
import torch
import triton
from sm90 import H100, MULTIPROCESSORS, faults

import mhc_res_ops
from mhc_res_ops.kernels.layer.nvidia import forward
from plans.any_chip import *  # noqa: F403
from plans.call import Call
from plans.cover import Depth, cover, launches, shards
from recording import record


@pytest.fixture
def chip_target():
    return H100


@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.STREAMS))
def test_kernels_compile(family, depth, shard):
    recorded = launches(cover(family, depth), H100, MULTIPROCESSORS, depth)[shard]
    assert recorded
    assert {str(launch): found for launch in recorded if (found := faults(launch))} == {}


def test_a_reduction_over_scattered_lanes_is_found():
    """Decode's own tiling, were it used for eight streams too, would give a wrong comb."""
    with mock.patch.object(forward, "_tiling", return_value=forward.DECODE):
        calls = [Call("hc_pre", 4, torch.float32, {"n": 8, "width": 256}, used=())]
        _, collapse = launches(calls, H100, MULTIPROCESSORS)
    assert "reduces 8x8x2xf32 over scattered lanes" in faults(collapse)


def test_svd_has_real_loops():
    """Unrolled, the rotations of a 17 x 17 matrix would be many thousand instructions and take minutes to compile."""
    with record(H100, MULTIPROCESSORS) as recorded:
        for side in 15, 16, 17:
            mhc_res_ops.svd(torch.empty(1, side, side))
    assert len(recorded) == 2
    for launch in recorded.values():
        kernel = triton.compile(launch.source, H100, launch.options)
        assert kernel.asm["ttir"].count("math.rsqrt") == 2, "one rotation takes two"
