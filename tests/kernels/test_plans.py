"""Every plan that the planners can choose gives right values, on compiled code."""

from unittest import mock

import pytest
import torch

from plans.cover import CORES, Depth, cover, shards
from plans.values import misses
from recording import cpu_as_chip
from support import DEVICE, INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter has plans of its own")


@pytest.fixture
def _new_tensors_hold_nan():
    """So that a result which no kernel writes cannot be right by chance."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*deterministic")
@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.LAYOUTS))
def test_values(kernels, family, depth, shard, request):
    calls = cover(family, depth)[shard]
    request.getfixturevalue("_new_tensors_hold_nan")
    assert calls
    assert {str(call): found for call in calls if (found := misses(call, DEVICE))} == {}


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("shard", range(4))
@pytest.mark.parametrize("family", ["layer", "svd"])
def test_values_as_planned_for_a_smaller_gpu(kernels, family, shard):
    """One with 99 KiB of shared memory, and without Hopper's handover."""
    calls = cover(family, Depth.CHOICES)[shard::4]
    with (
        cpu_as_chip(CORES),  # so that no plan is kept from before, or for later
        mock.patch("mhc_res_ops.kernels.runtime.chip.shared_memory", return_value=99 * 1024),
        mock.patch("mhc_res_ops.kernels.nvidia.handover.available", return_value=False),
    ):
        assert {str(call): found for call in calls if (found := misses(call, DEVICE))} == {}
