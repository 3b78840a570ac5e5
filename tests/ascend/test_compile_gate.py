"""Every kernel that the public functions launch compiles well for 910B, 910C and 950."""

import re

import pytest
import torch

import mhc_res_ops
import planted_kernels
from ascend.compile_gate import faults
from ascend.on_cpu import compiled_for_ascend
from ascend.vendor_compiler import CHIPS, MAIN_CHIP, back_end, front_end, target
from mhc_res_ops.kernels.sinkhorn.spread.launches import WIDTHS
from plans.any_chip import *  # noqa: F403
from plans.call import Call
from plans.cover import Depth, cover, launches, shards
from plans.survey import FAMILIES, REAL
from plans.values import misses
from recording import record

WEIGHTS = "each weight is read once a tile, as the scalar operand of a vector multiply"
SCALES = "the three scales are read once, before the loop over tokens"
GROUPS = "the scales, and a single stream's base, are read once for each group of tokens"
UNIT = "the unit of a row of float16 parts is one scalar factor"
TABLE = "each token's id is read from the buffer to address its table row, which is then copied whole"
CONVERGENCE = "a sum over a matrix becomes one scalar, which decides whether to rotate again"
STAMPS = "a matrix's stamps are read once a round, to pass over it if it is done"
PEAK = "a matrix's largest magnitude becomes one scalar factor"
ORDER = "each column's place in the sorted order is read from the buffer to address it; it is then copied in runs"

# The scalar work that each kernel may keep, and why.
SCALAR_WORK = {
    "mix_kernel": {"scalar read": WEIGHTS, "scalar read in a loop": WEIGHTS},
    "split_sinkhorn_kernel": {"scalar read": SCALES},
    "split_sinkhorn_backward_kernel": {"scalar read": SCALES},
    "post_kernel": {"scalar buffer access": WEIGHTS},
    "post_backward_kernel": {"scalar buffer access": WEIGHTS},
    "split_fn_kernel": {"scalar buffer access": UNIT},
    "collapse_kernel": {"scalar read": GROUPS, "scalar read in a loop": GROUPS, "scalar buffer access": WEIGHTS},
    "project_and_collapse_kernel": {"scalar buffer access": WEIGHTS},
    "collapse_alone_kernel": {"scalar buffer access": WEIGHTS},
    "collapse_gradients_kernel": {"scalar buffer access": WEIGHTS},
    "norm_products_kernel": {"scalar buffer access": WEIGHTS},
    "factors_kernel": {"scalar read": SCALES, "scalar read in a loop": GROUPS},
    "join_shares_kernel": {"scalar read": UNIT, "scalar read in a loop": UNIT},
    "stream_gradients_kernel": {"scalar buffer access": WEIGHTS},
    "hash_topk_kernel": {"gathered access": TABLE, "scalar buffer access": TABLE},
    "hash_topk_backward_kernel": {"gathered access": TABLE, "scalar buffer access": TABLE},
    "svd_on_chip_kernel": {"scalar buffer access": CONVERGENCE},
    "svd_start_kernel": {"scalar buffer access": PEAK},
    "svd_phase_kernel": {"scalar read": STAMPS, "scalar read in a loop": STAMPS, "scalar buffer access": CONVERGENCE},
    "svd_table_kernel": {"scalar read": STAMPS, "scalar read in a loop": STAMPS, "scalar buffer access": CONVERGENCE},
    "svd_finish_kernel": {
        "scalar read": STAMPS,
        "scalar read in a loop": STAMPS,
        "gathered access": ORDER,
        "scalar buffer access": ORDER,
    },
}
LONE_ROW = "a panel of Sinkhorn's longest rows holds just one, whose sum and potential are scalars"
WIDENED = "a float16 scale or weight is widened in the buffer where it is read, and a single stream's base is put there"
# What the 950's compiler adds to that.
SCALAR_WORK_ON_950 = {
    name: {"scalar buffer access": WIDENED}
    for name in ("mix_kernel", "split_sinkhorn_kernel", "split_sinkhorn_backward_kernel", "factors_kernel")
}


@pytest.fixture
def chip_target():
    return target(MAIN_CHIP)


def faults_of(chip, recorded):
    def allowed(launch):
        if "Panel(ROWS=1," in str(launch):
            return {"scalar buffer access": LONE_ROW}
        return SCALAR_WORK.get(launch.name, {}) | (SCALAR_WORK_ON_950.get(launch.name, {}) if "950" in chip else {})

    assert recorded
    return {str(launch): found for launch in recorded if (found := faults(chip, launch, allowed(launch)))}


def faults_of_cover(chip, family, depth, shard=slice(None)):
    return faults_of(chip, launches(cover(family, depth), target(chip), CHIPS[chip], depth)[shard])


@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.LAYOUTS))
def test_kernels_compile(family, depth, shard):
    assert faults_of_cover(MAIN_CHIP, family, depth, shard) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_the_910c_gets_the_code_of_the_910b(family):
    """So what holds for the one holds for the other. Only the first line differs, which describes the chip."""

    def code(chip):
        recorded = launches(cover(family, Depth.KERNELS), target(chip), CHIPS[chip], Depth.KERNELS)
        return [re.sub("module attributes .*", "", back_end(front_end(chip, each)).lowered) for each in recorded]

    assert all(of_910b := code(MAIN_CHIP))
    assert code("Ascend910_9382") == of_910b


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kernel_compiles_for_the_950(family):
    assert faults_of_cover("Ascend950PR_9579", family, Depth.KERNELS) == {}


@pytest.mark.release
@pytest.mark.parametrize("chip", [chip for chip in CHIPS if chip != MAIN_CHIP])
@pytest.mark.parametrize(("family", "depth", "shard"), shards(Depth.LAYOUTS))
def test_every_layout_compiles_for_the_other_chips(family, depth, shard, chip):
    assert faults_of_cover(chip, family, depth, shard) == {}


@pytest.mark.release
@pytest.mark.parametrize("width", WIDTHS)
def test_each_width_of_sinkhorns_panels_compiles_and_is_right(width):
    """The cover takes them for one layout. The widest two also serve rows of several spans."""
    sizes = [(max(2**15 // width, 259), width - 1), *[(5, 2 * width - 1)] * (width in WIDTHS[-2:])]
    calls = [Call("sinkhorn", 1, torch.float32, {"rows": m, "columns": n}, {"iters": 3}) for m, n in sizes]
    for chip in CHIPS:
        assert faults_of(chip, launches(calls, target(chip), CHIPS[chip])) == {}
    with compiled_for_ascend(), mhc_res_ops.backend("triton"):
        assert not [miss for call in calls for miss in misses(call, torch.device("cpu"))]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "chip", [chip if chip == MAIN_CHIP else pytest.param(chip, marks=pytest.mark.release) for chip in CHIPS]
)
def test_kernels_compile_at_real_sizes(chip):
    with record(target(chip), CHIPS[chip]) as recorded:
        for call in REAL:
            call.launch()
    assert faults_of(chip, recorded.values()) == {}


@pytest.mark.parametrize(
    ("chip", "kernel", "grid", "block", "fault"),
    [
        *[(chip, "double", 48, 65536, "ub overflow") for chip in CHIPS],
        *[(chip, "double", 65536, 256, "grid of 65536") for chip in CHIPS],
        *[(chip, "gather", 48, 256, "unlisted gathered access") for chip in CHIPS],
        ("Ascend910B1", "opaque_mask", 48, 256, "dropped mask"),
        ("Ascend910_9382", "opaque_mask", 48, 256, "dropped mask"),
        ("Ascend950PR_9579", "opaque_mask", 48, 256, "unlisted gathered access"),
        *[(chip, "one_by_one", 48, 256, "unlisted scalar read in a loop") for chip in CHIPS],
        ("Ascend910B1", "double", 48, 32768, "without double buffering"),
        ("Ascend910_9382", "double", 48, 32768, "without double buffering"),
        ("Ascend950PR_9579", "double", 48, 32768, "ub overflow"),  # this compiler fails rather than drop a buffer
        ("Ascend910B1", "wide_arithmetic", 48, 256, "unlisted scalar buffer access"),
        ("Ascend910B1", "ragged_rows", 48, 128, "one value at a time"),
    ],
)
def test_gate_catches_planted_fault(chip, kernel, grid, block, fault):
    x = torch.empty(1)
    with record(target(chip), CHIPS[chip]) as recorded:
        getattr(planted_kernels, kernel)[(grid,)](x, x, 1000, BLOCK=block)
    (launch,) = recorded.values()
    assert fault in "\n".join(faults(chip, launch))
