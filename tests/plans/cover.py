"""Asks the planners what each call would launch, and picks few calls that together reach all of it.

A launch is described by its *choices*: its compile-time constants and options, the dtype of its data, and which of its
tensors are None. Its *layout* is all constants and options together, less those that only follow the input's size. A
constant that is added to a kernel thus becomes part of its layout without a change here.
"""

import dataclasses
import enum
import functools
import heapq
import itertools
import operator

import pytest
import torch

from plans.survey import ASCEND, FAMILIES
from recording import intercepted, record

CORES = 48 if ASCEND else 132  # of a 910B and an H100
# Constants that count columns or tiles, and so take any value. What matters is if they are 1, or fill whole tiles.
FOLLOW_THE_SIZE = {"D", "SLICES", "TILES", "SPANS", "HELD", "USED_ROWS", "USED_COLUMNS", "K", "CHOSEN"}
# Input values that take about as long to check as a call takes to compile.
VALUES_PER_COMPILE = 2**19 if ASCEND else 2**22
SHIFTED_VALUES = 2**18  # smaller calls are also tried at an odd address
_NUMBERS = {}  # of the features that have been seen


class Depth(enum.IntEnum):
    """How much a cover reaches. Each depth includes those before it."""

    CHOICES = 1  # each value of each choice
    PAIRS = 2  # each two of them that can come together
    LAYOUTS = 3  # each whole layout


def _fields(name, value):
    if dataclasses.is_dataclass(value):
        members = vars(value).items()
    elif hasattr(value, "_asdict"):
        members = value._asdict().items()
    else:
        return [(name, value)]
    return [field for member, inner in members for field in _fields(f"{name}.{member}", inner)]


@functools.cache
def _compiled_features(kernel, constants, tensors, aligned, depths):
    """The features of these depths that a compiled kernel has."""
    layout, others = [], []
    for name, value in (field for constant in constants for field in _fields(*constant)):
        if name.rpartition(".")[2].upper() in FOLLOW_THE_SIZE:
            others.append((name, value if value < 2 else "any" if value & (value - 1) else "a power of two"))
        else:
            layout.append((name, value))
    others.append(("dtype", next(dtype for _, dtype in tensors if dtype)))
    others.append(("without", tuple(name for name, dtype in tensors if dtype is None)))
    return _combinations(kernel, tuple(layout), (*others, ("aligned", aligned)), tensors, depths)


@functools.cache
def _combinations(kernel, layout, others, tensors, depths):
    combinations = {
        Depth.CHOICES: zip(layout + others + tensors),
        Depth.PAIRS: itertools.combinations(layout + others, 2),
        Depth.LAYOUTS: [layout],
    }
    return _numbered((kernel, *combination) for depth in depths for combination in combinations[depth])


def _numbered(features):
    """A set of features as the bits of an integer, which is far smaller and faster."""
    return sum({1 << _NUMBERS.setdefault(feature, len(_NUMBERS)) for feature in features})


def _features(calls, *depths):
    """For each call, the features of these depths that its forward has, and those that its backward has."""

    def note(kernel, args, keywords, grid):
        constants, tensors, counts, aligned = [], [], [], True
        for parameter, value in zip(kernel.params, args, strict=True):
            if parameter.is_constexpr:
                constants.append((parameter.name, value))
            elif value is None:
                tensors.append((parameter.name, None))
            elif isinstance(value, torch.Tensor):
                tensors.append((parameter.name, value.dtype))
                aligned &= ASCEND or value.data_ptr() % 16 == 0
            elif isinstance(value, int) and "stride" not in parameter.name:  # it may make a loop repeat
                counts.append((parameter.name, "over 1" if value > 1 else "0 or 1"))
        compiled = _compiled_features(kernel.__name__, (*constants, *keywords.items()), tuple(tensors), aligned, depths)
        counts += [("launched again", compiled in launched), ("fills the chip", max(grid) >= CORES)]
        launched.append(compiled)
        found[-1] |= compiled | _numbered((kernel.__name__, count) for count in counts)

    results = []
    with intercepted(CORES, note):
        for call in calls:
            found, launched = [0], []
            call.launch(before_backward=functools.partial(found.append, 0))
            results.append(found)
    return results


def _union(features):
    return functools.reduce(operator.or_, itertools.chain(*features), 0)


@functools.cache
def cover(family, depth):
    """Calls that reach every feature that the family's survey has. Those that add no backward's have no backward.

    The large calls are all in the deepest cover. Each other call is the one that adds most for its cost.
    """
    large = list(FAMILIES[family].large()) if depth == Depth.LAYOUTS else []
    calls = list(FAMILIES[family].grid())
    if not ASCEND:  # NVIDIA's Triton compiles other code for a pointer that is not aligned
        calls += [dataclasses.replace(call, shifted=True) for call in calls if call.values < SHIFTED_VALUES]
    depths = [each for each in Depth if each <= depth]
    reached, chosen, missing = _features(calls, *depths), large[:], ~_union(_features(large, *depths))

    def priority(index):
        forward, backward = reached[index]
        return -((forward | backward) & missing).bit_count() / (1 + calls[index].values / VALUES_PER_COMPILE), index

    # A call's worth only falls as others are chosen, so only the best needs a fresh look.
    queue = sorted(map(priority, range(len(calls))))
    while queue:
        worth, index = fresh = priority(heapq.heappop(queue)[1])
        if worth and queue and fresh > queue[0]:
            heapq.heappush(queue, fresh)
        elif worth:
            forward, backward = reached[index]
            chosen.append(calls[index] if backward & missing else dataclasses.replace(calls[index], used=()))
            missing &= ~(forward | backward)
    return chosen


def unreached(calls, by):
    """Each layout or choice that one of `calls` has and none of those in `by`, with such a call."""
    depths = Depth.CHOICES, Depth.LAYOUTS
    missing, found = ~_union(_features(by, *depths)), {}
    for call, (forward, backward) in zip(calls, _features(calls, *depths), strict=True):
        if new := (forward | backward) & missing:
            found |= {feature: str(call) for feature, number in _NUMBERS.items() if new >> number & 1}
    return found


def shards(quick, exhaustive):
    """Parameters for a test of `cover(family, depth)[shard]`, in pieces that several workers can share."""
    parameters = []
    for family in FAMILIES:
        count = 24 if family == "layer" else 6
        parameters += [pytest.param(family, quick, slice(None), id=family)] if quick else []
        parameters += [
            pytest.param(family, exhaustive, slice(k, None, count), id=f"{family}-{k}", marks=pytest.mark.exhaustive)
            for k in range(count)
        ]
    return parameters


def launches(calls, target, cores):
    """Each kernel that these calls launch, specialised for the target."""
    with record(target, cores) as recorded:
        for call in calls:
            call.launch()
    return list(recorded.values())
