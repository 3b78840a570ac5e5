"""Every plan that the planners can choose gives right values, on compiled code."""

import random

import pytest
import torch

from plans.cover import Depth, cover, shards, unreached
from plans.survey import FAMILIES
from plans.values import misses
from support import DEVICE, INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter has plans of its own")


@pytest.fixture
def _new_tensors_hold_nan():
    """So that a result which no kernel writes cannot be right by chance."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*deterministic")
@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.CHOICES, Depth.LAYOUTS))
def test_values(kernels, family, depth, shard, request):
    calls = cover(family, depth)[shard]
    request.getfixturevalue("_new_tensors_hold_nan")
    assert calls
    assert {str(call): found for call in calls if (found := misses(call, DEVICE))} == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_find_no_other_plan(family):
    generator = random.Random(0)
    calls = [FAMILIES[family].random(generator) for _ in range(300)]
    assert unreached(calls, by=cover(family, Depth.LAYOUTS)) == {}


def test_a_plan_that_no_case_reaches_is_found():
    calls = cover("split_sinkhorn", Depth.LAYOUTS)
    missed = unreached(calls, by=[call for call in calls if call.sizes["n"] != 7])
    assert ("split_sinkhorn_kernel", ("N", 7)) in missed
