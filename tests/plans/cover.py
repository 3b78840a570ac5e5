"""Asks the planners what each call would launch, and picks few calls that together reach all of it.

A launch is described by its *choices*: its compile-time constants and options, the dtype of its data, and which of its
tensors are None. Its *layout* is all constants and options together, less those that only follow the input's size. A
constant that is added to a kernel thus becomes part of its layout without a change here. A *feature* is a choice,
a pair of them, or a layout.
"""

import dataclasses
import enum
import functools
import heapq
import itertools
import operator
import re
from pathlib import Path

import pytest
import torch

import mhc_res_ops
from caching import cached
from plans.survey import ASCEND, FAMILIES
from recording import intercepted, specialise

CORES = 48 if ASCEND else 132  # of a 910B and an H100
# Constants that count columns or tiles, and so take any value. What matters is if they are 1, or fill whole tiles.
FOLLOW_THE_SIZE = {"D", "SLICES", "TILES", "SPANS", "HELD", "USED_ROWS", "USED_COLUMNS", "K", "CHOSEN"}
# The same on Ascend, where tiles and panels are cut to fit the width, and the layer's parts follow the dtype.
FOLLOW_ON_ASCEND = re.compile(
    r"(\w*CUT|ROW)\.(LENGTH|SIZE|RAGGED)|SLICING\.STEPS|PARTS\.(LINES|COUNT|SCALED)|.*OF_[XF]\.RIGHT|PANEL\..*"
)
# Input values that take about as long to check as a call takes to compile.
VALUES_PER_COMPILE = 2**19 if ASCEND else 2**22
UNALIGNED_VALUES = 2**18  # smaller calls are also tried at an odd address


class Depth(enum.IntEnum):
    """How much a cover reaches. Each depth includes those before it."""

    KERNELS = 0  # each kernel
    CHOICES = 1  # each value of each choice
    STREAMS = 2  # each of a layout's values with each stream count
    PAIRS = 3  # each two choices that can come together
    LAYOUTS = 4  # each whole layout


_NUMBERS = {}  # of the features that have been seen
_OF_DEPTH = dict.fromkeys(Depth, 0)  # those of each depth, as bits


def follows_the_size(name):
    return name.rpartition(".")[2] in FOLLOW_THE_SIZE or bool(ASCEND and FOLLOW_ON_ASCEND.fullmatch(name))


def _fields(name, value):
    if dataclasses.is_dataclass(value):
        members = vars(value).items()
    elif hasattr(value, "_asdict"):
        members = value._asdict().items()
    else:
        return [(name, value)]
    return [field for member, inner in members for field in _fields(f"{name}.{member}", inner)]


def _numbered(features, depth):
    """A set of features as the bits of an integer, which is far smaller and faster."""
    bits = sum({1 << _NUMBERS.setdefault(feature, len(_NUMBERS)) for feature in features})
    _OF_DEPTH[depth] |= bits
    return bits


def _up_to(depth):
    return functools.reduce(operator.or_, (bits for each, bits in _OF_DEPTH.items() if each <= depth))


@functools.cache
def _combinations(kernel, layout, others, tensors):
    streams = [choice for choice in layout if choice[0] in ("N", "SHAPE.N")]
    return (
        _numbered([(kernel,)], Depth.KERNELS)
        | _numbered(((kernel, choice) for choice in layout + others + tensors), Depth.CHOICES)
        | _numbered(((kernel, "with", *pair) for pair in itertools.product(streams, layout)), Depth.STREAMS)
        | _numbered(((kernel, *pair) for pair in itertools.combinations(layout + others, 2)), Depth.PAIRS)
        | _numbered([(kernel, *layout)], Depth.LAYOUTS)
    )


@functools.cache
def _of_constants(kernel, constants, tensors, aligned):
    layout, others = [], []
    for name, value in (field for constant in constants for field in _fields(*constant)):
        if follows_the_size(name) and value is not None:
            others.append((name, value if value < 2 else "any" if value & (value - 1) else "a power of two"))
        else:
            layout.append((name, value))
    others.append(("dtype", next(dtype for _, dtype in tensors if dtype)))
    others.append(("without", tuple(name for name, dtype in tensors if dtype is None)))
    return _combinations(kernel, tuple(layout), (*others, ("aligned", aligned)), tensors)


def _compiled_features(kernel, args, keywords):
    """Those that a launch's compiled code has."""
    constants, tensors, aligned = [], [], True
    for parameter, value in zip(kernel.params, args, strict=True):
        if parameter.is_constexpr:
            constants.append((parameter.name, value))
        elif value is None:
            tensors.append((parameter.name, None))
        elif isinstance(value, torch.Tensor):
            tensors.append((parameter.name, value.dtype))
            aligned &= ASCEND or value.data_ptr() % 16 == 0
    return _of_constants(kernel.__name__, (*constants, *keywords.items()), tuple(tensors), aligned)


@functools.cache
def _of_counts(kernel, counts):
    return _numbered(((kernel, count) for count in counts), Depth.CHOICES)


def _features(calls):
    """For each call, the features of its forward and those of its backward.

    Beside those of the compiled code, they say which counts are over 1, since such a count may make a loop repeat.
    """

    def note(kernel, args, keywords, grid):
        compiled = _compiled_features(kernel, args, keywords)
        counts = [
            (parameter.name, "over 1" if value > 1 else "0 or 1")
            for parameter, value in zip(kernel.params, args, strict=True)
            if type(value) is int and not parameter.is_constexpr and "stride" not in parameter.name
        ]
        counts += [("launched again", compiled in launched), ("fills the chip", max(grid) >= CORES)]
        launched.append(compiled)
        found[-1] |= compiled | _of_counts(kernel.__name__, tuple(counts))

    results = []
    with intercepted(CORES, note):
        for call in calls:
            found, launched = [0], []
            call.launch(before_backward=functools.partial(found.append, 0))
            results.append(found)
    return results


def _union(features):
    return functools.reduce(operator.or_, itertools.chain(*features), 0)


def _choose(calls, reached, missing):
    """Each time, the call that adds most of what is `missing` for its cost. It has a backward only if that adds any."""

    def priority(index):
        forward, backward = reached[index]
        return -((forward | backward) & missing).bit_count() / (1 + calls[index].values / VALUES_PER_COMPILE), index

    # A call's worth only falls as others are chosen, so only the best needs a fresh look.
    chosen, queue = [], sorted(map(priority, range(len(calls))))
    while queue:
        worth, index = fresh = priority(heapq.heappop(queue)[1])
        if worth and queue and fresh > queue[0]:
            heapq.heappush(queue, fresh)
        elif worth:
            forward, backward = reached[index]
            chosen.append(calls[index] if backward & missing else dataclasses.replace(calls[index], used=()))
            missing &= ~(forward | backward)
    return chosen


def _covers(family):
    large, calls = list(FAMILIES[family].large()), list(FAMILIES[family].grid())
    if not ASCEND:  # NVIDIA's Triton compiles other code for a pointer that is not aligned
        calls += [dataclasses.replace(call, unaligned=True) for call in calls if call.values < UNALIGNED_VALUES]
    reached, by_large = _features(calls), _union(_features(large))
    covers = {depth: _choose(calls, reached, _up_to(depth)) for depth in Depth if depth < Depth.PAIRS}
    return covers | {Depth.LAYOUTS: large + _choose(calls, reached, ~by_large)}


def cover(family, depth):
    """Calls that reach every feature of this depth that the family's survey has. The deepest has the large ones too."""
    folders = Path(mhc_res_ops.__file__).parent, Path(__file__).parent
    sources = [path.read_text() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return cached("covers.pickle", (family, ASCEND, sources), lambda: _covers(family))[depth]


def unreached(calls, by):
    """Each layout or choice that one of `calls` has and none of those in `by`, with such a call."""
    reached, covered = _features(calls), _union(_features(by))
    missing, found = (_OF_DEPTH[Depth.CHOICES] | _OF_DEPTH[Depth.LAYOUTS]) & ~covered, {}
    for call, (forward, backward) in zip(calls, reached, strict=True):
        if new := (forward | backward) & missing:
            found |= {feature: str(call) for feature, number in _NUMBERS.items() if new >> number & 1}
    return found


def launches(calls, target, cores, depth=None):
    """The kernels that these calls launch, specialised for the target. With a `depth`, only those that add to it."""
    found, covered = {}, 0

    def note(kernel, args, keywords, grid):
        nonlocal covered
        features = _compiled_features(kernel, args, keywords)
        if depth is None or features & _up_to(depth) & ~covered:
            launch, _ = specialise(target, kernel, args, keywords, grid)
            found.setdefault(launch.key, launch)
        covered |= features

    with intercepted(cores, note):
        for call in calls:
            call.launch()
    return list(found.values())


def shards(depth):
    """Parameters (family, depth, shard): each kernel once, then for the exhaustive run all of `depth`.

    A `shard` is a slice of the work, so that several workers can share it.
    """
    parameters = []
    for family in FAMILIES:
        count = 32 if family == "layer" and not ASCEND else 6
        parameters += [pytest.param(family, Depth.KERNELS, slice(None), id=family)]
        parameters += [
            pytest.param(family, depth, slice(k, None, count), id=f"{family}-{k}", marks=pytest.mark.exhaustive)
            for k in range(count)
        ]
    return parameters
