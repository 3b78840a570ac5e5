"""Which schedules the cases of `python -m mhc_res_ops check` reach on the installed Triton's chip."""

import random

from mhc_res_ops.cli.entries import ENTRIES
from plans.call import Call
from plans.cover import follows_the_size, unreached
from plans.survey import FAMILIES


def calls_of_check():
    return [
        Call(name, case.tokens * case.copies, case.dtype, case.sizes, case.options, case.norm)
        for name, entry in ENTRIES.items()
        for case in entry.cases
    ]


def _is_schedule(name, value):
    """A constant that picks a kernel's job and not its tiles, or whether one call launches the kernel again."""
    picks_job = name.rpartition(".")[2].isupper() and not follows_the_size(name) and isinstance(value, bool | str)
    return picks_job or name == "launched again"


def missed_schedules(calls):
    """Those that the survey's large and random calls have, and `calls` do not."""
    generator = random.Random(0)
    surveyed = [call for family in FAMILIES.values() for call in family.large()]
    surveyed += [family.random(generator) for family in FAMILIES.values() for _ in range(60)]
    missed = unreached(surveyed, by=calls)
    return {feature: call for feature, call in missed.items() if len(feature) == 2 and _is_schedule(*feature[1])}


def test_check_reaches_every_schedule():
    assert missed_schedules(calls_of_check()) == {}


def test_one_size_does_not():
    missed = missed_schedules([call for call in calls_of_check() if call.tokens == 37])
    assert ("sinkhorn_kernel", ("L.RESIDENT", False)) in missed
