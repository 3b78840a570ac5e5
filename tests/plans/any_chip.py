"""Tests of the installed chip's planners that run no kernel. Each chip's compile gate imports them."""

import collections
import importlib
import random
from pathlib import Path

import pytest
import torch
import triton

from mhc_res_ops import kernels
from mhc_res_ops.cli.entries import ENTRIES
from plans.call import Call
from plans.cover import CORES, Depth, cover, follows_the_size, launches, unreached
from plans.survey import ASCEND, FAMILIES
from recording import intercepted


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_find_no_other_plan(family):
    generator = random.Random(0)
    calls = [FAMILIES[family].random(generator) for _ in range(300)]
    missed = unreached(calls, by=cover(family, Depth.LAYOUTS))
    assert not missed, missed


def test_a_plan_that_no_case_reaches_is_found():
    calls = cover("split_sinkhorn", Depth.LAYOUTS)
    missed = unreached(calls, by=[call for call in calls if call.sizes["n"] != 7])
    assert ("split_sinkhorn_kernel", ("N", 7)) in missed


def test_the_cases_reach_every_kernel():
    root, other_chip = Path(kernels.__file__).parent, "nvidia" if ASCEND else "ascend"
    paths = [path.relative_to(root).with_suffix("").parts for path in root.rglob("[a-z]*.py")]
    modules = [importlib.import_module(".".join([kernels.__name__, *path])) for path in paths if other_chip not in path]
    values = [value for module in modules for value in vars(module).values() if isinstance(value, triton.JITFunction)]
    launched = set()
    with intercepted(CORES, lambda kernel, *_: launched.add(kernel.fn)):
        for family in FAMILIES:
            for call in cover(family, Depth.CHOICES):
                call.launch()
    assert launched == {value.fn for value in values if value.__name__.endswith("_kernel")}


@pytest.mark.parametrize("name", ENTRIES)
def test_few_variants_serve_every_token_count(name, chip_target):
    def compiled(*counts):
        return launches([Call(name, tokens, torch.bfloat16, {}) for tokens in counts], chip_target, CORES)

    warm = compiled(1, 2, 3, 16, 37, 256, 1000, 1001, 8192, 8193)
    keys = {launch.key for launch in warm}
    assert [str(each) for each in compiled(1, 7, 48, 129, 786, 896, 4097, 70001, 131072) if each.key not in keys] == []
    assert max(collections.Counter(launch.name for launch in warm).values()) <= 6


def calls_of_check():
    return [
        Call(name, case.tokens * case.copies, case.dtype, case.sizes, case.options, case.norm)
        for name, entry in ENTRIES.items()
        for case in entry.cases
    ]


def _is_schedule(name, value):
    """A constant that picks a kernel's job and not its tiles, or whether one call launches the kernel again."""
    constant = name.rpartition(".")[2]
    picks_job = constant.isupper() and not follows_the_size(name) and isinstance(value, bool | str)
    return picks_job or name == "launched again"


def missed_schedules(calls):
    """Those that the survey's large and random calls have, and `calls` do not."""
    generator = random.Random(0)
    surveyed = [call for family in FAMILIES.values() for call in family.large()]
    surveyed += [family.random(generator) for family in FAMILIES.values() for _ in range(60)]
    missed = unreached(surveyed, by=calls)
    return {feature: call for feature, call in missed.items() if len(feature) == 2 and _is_schedule(*feature[1])}


def test_check_reaches_every_schedule():
    missed = missed_schedules(calls_of_check())
    assert not missed, missed


def test_one_size_does_not():
    missed = missed_schedules([call for call in calls_of_check() if call.tokens == 37])
    assert ("sinkhorn_kernel", ("LAYOUT.RESIDENT", False)) in missed
