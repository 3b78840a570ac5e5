"""The counts that decide speed on Ascend, and the estimator that finds them. Nothing here is timed."""

import functools
import itertools
import operator
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from benchmarks.estimate import published
from benchmarks.estimate.cases import Case, layer, passes
from benchmarks.estimate.chip import CHIPS
from benchmarks.estimate.launches import estimates, recorded, total, walk
from benchmarks.estimate.timeline import play
from benchmarks.estimate.walk import Signal

import mhc_res_ops
from recording import intercepted

CHIP = CHIPS["910B"]
TOKENS = 1536  # few, to be quick, and the same number for each core
NO_L2 = CHIP._replace(l2_bytes=0)  # so few tokens would stay in L2 from one launch to the next


class Limits(NamedTuple):
    launches: int
    bytes_over_least: float
    burst_bytes: int  # at least
    barriers: int  # for each token of a core


# Forward and backward, for four bfloat16 streams of 4096. They are about a tenth wider than what the kernels need.
LIMITS = {
    "hc_pre": [Limits(3, 2.1, 1150, 25), Limits(7, 2.7, 1600, 38)],
    "hc_post": [Limits(1, 1.05, 3600, 44), Limits(3, 1.4, 1400, 38)],
    "hc_post_pre": [Limits(3, 2.0, 1600, 69), Limits(8, 2.3, 900, 160)],
}


@functools.cache
def layer_passes(op):
    return passes(layer(op, TOKENS), CHIP)


@pytest.mark.parametrize("op", LIMITS)
def test_the_layer_keeps_its_counts(op):
    for (launches, least_bytes), limits in zip(layer_passes(op), LIMITS[op], strict=True):
        found = total(estimates(launches, NO_L2))
        assert found.launches <= limits.launches
        assert found.memory_bytes <= limits.bytes_over_least * least_bytes
        assert found.burst_bytes >= limits.burst_bytes
        assert found.barriers <= limits.barriers * TOKENS / CHIP.vector_cores
        assert found.working > 0.85


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("op", "sizes", "barriers"),
    [
        ("hc_split_sinkhorn", {"tokens": 48 * 112}, [250, 500]),
        ("hash_topk", {"tokens": 48 * 32}, [83, 210]),
        ("svd", {"tokens": 96, "rows": 32, "columns": 32}, [13700, 48]),
    ],
)
def test_the_other_ops_keep_their_barriers(op, sizes, barriers):
    """Of the forward and the backward, with a tile or two for each core."""
    found = passes(Case(op, sizes | {"dtype": torch.float32}), CHIP)
    for each, most in zip(found, barriers, strict=True):
        assert total(estimates(each.launches, CHIP)).barriers <= most


def test_launches_do_not_grow_with_the_tokens_and_fill_a_910b4():
    def launches(tokens):
        with recorded(CHIPS["910B4"]) as found:
            layer("hc_post_pre", tokens).run()
        return found

    few, many = launches(32), launches(65536)
    assert [launch.name for launch in few] == [launch.name for launch in many]
    assert [launch.name for launch in many if launch.grid != launch.slots(CHIPS["910B4"])] == ["sum_partials_kernel"]


def _turns(launch, program, slow_cube, buffers=("through_fn", "grad_parts")):
    """For each buffer between the cube and the vector cores, how often it changes hands; None if two copies meet."""
    slow = CHIP._replace(issue=1e5)
    cube, *vectors = play(program, [slow, CHIP, CHIP] if slow_cube else [CHIP, slow, slow], {})
    turns = {}
    for tensor, name in enumerate(launch.arguments):
        if name.startswith(buffers):
            copies = [
                (*copy[1:], core is cube)
                for core in (cube, *vectors)
                for copy in core.accesses
                if copy.tensor == tensor
            ]
            runs = [list(run) for _, run in itertools.groupby(sorted(copies), operator.itemgetter(2))]
            apart = all(max(end for _, end, _ in run) <= later[0][0] for run, later in itertools.pairwise(runs))
            turns[name] = len(runs) if apart else None
    return turns


@pytest.mark.parametrize("slow_cube", [False, True], ids=["slow vector cores", "slow cube"])
def test_the_compilers_flags_make_the_cores_take_turns_at_each_buffer(slow_cube):
    """No run on a CPU can show this. A program has four pairs of blocks, and fills its first buffer once more."""
    (launch,) = [
        each.launch for each in layer_passes("hc_post_pre")[1].launches if "stream_gradients" in each.launch.name
    ]
    program = launch.program(0)
    expected = {"through_fn_a": 9, "through_fn_b": 8, "grad_parts_a": 8, "grad_parts_b": 8}
    assert _turns(launch, program, slow_cube) == expected
    without_flags = [[each for each in core if not isinstance(each, Signal)] for core in program]
    assert _turns(launch, without_flags, slow_cube) != expected


def test_in_the_shifted_forward_the_cube_and_the_vector_cores_do_not_wait_for_each_other():
    with recorded(CHIP) as launches:
        layer("hc_shifted_pre", TOKENS, backward=False).run()
    cores = next(each for each in launches if each.name == "project_and_collapse_kernel").program(0)
    assert [bool(core) for core in cores] == [True] * 3
    assert not [each for core in cores for each in core if isinstance(each, Signal)]


@triton.jit
def _copy_rows(x, out, rows, WIDTH: tl.constexpr, PITCH: tl.constexpr):
    for first in range(tl.program_id(0) * 4, rows, tl.num_programs(0) * 4):
        at = (first + tl.arange(0, 4)[:, None]) * PITCH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + at, tl.load(x + at))


def test_the_counts_of_a_copy_are_exact():
    """Ten programs, of which three take a second tile."""
    x = torch.empty(52, 512)
    with recorded(CHIP) as launches:
        _copy_rows[(10,)](x, torch.empty_like(x), 52, WIDTH=128, PITCH=512)
    (found,) = estimates([walk(*launches, CHIP)], CHIP)
    assert (found.memory_bytes, found.bursts, found.burst_bytes) == (2 * 52 * 128 * 4, 2 * 52, 128 * 4)
    assert found.working == pytest.approx(13 / (2 * 48))


def test_the_estimate_of_a_published_kernel_is_near_its_time():
    with recorded(CHIP) as launches:
        published.post(4096, 3584, 8)
    (found,) = estimates([walk(*launches, CHIP)], CHIP)
    assert found.microseconds == pytest.approx(published.PUBLISHED[0].microseconds[4096, 3584], rel=0.2)


@pytest.mark.parametrize(("count", "side", "most"), [(64, 128, 36), (1, 256, 116), (1, 1024, 932)])
def test_the_svd_queues_few_launches(count, side, most):
    launches = []
    with intercepted(CHIP.vector_cores, lambda *launch: launches.append(launch)):
        mhc_res_ops.svd(torch.empty(count, side, side))
    assert 0 < len(launches) <= most


def test_the_cores_of_a_table_take_turns_however_long_each_vector_core_needs():
    """One of them here finds its pair orthogonal. If the cube followed their branches, all would wait for ever."""
    with recorded(CHIP) as launches:
        mhc_res_ops.svdvals(torch.empty(1, 66, 66))
    launch = next(each for each in launches if each.name == "svd_table_kernel")
    cube, busy, _ = launch.program(0)
    with mock.patch("benchmarks.estimate.walk.UNKNOWN_TRIPS", 0):
        _, _, idle = launch.program(0)
    assert len(idle) < len(busy)
    signals = [[each for each in core if isinstance(each, Signal)] for core in (busy, idle)]
    assert signals[0] == signals[1]
    for slow_cube in False, True:
        assert all(_turns(launch, [cube, busy, idle], slow_cube, buffers=("x", "grams")).values())
