"""Every kernel that the public functions launch compiles well for 910B, 910C and 950."""

import importlib
import pkgutil

import pytest
import torch
import triton

import planted_kernels
from ascend.compile_gate import faults
from ascend.vendor_compiler import CHIPS, target
from mhc_res_ops import kernels
from mhc_res_ops.cli.entries import ENTRIES
from recording import record
from workloads import WORKLOADS, assert_token_count_is_no_compile_key

WEIGHTS = "each weight is read once a tile, as the scalar operand of a vector multiply"
SCALES = "the three scales are read once, before the loop over tokens"
NORM = "a token's sum of squares becomes one scalar factor"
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
    "post_kernel": {"scalar read": WEIGHTS, "scalar read in a loop": WEIGHTS},
    "collapse_kernel": {"scalar read": WEIGHTS, "scalar read in a loop": WEIGHTS, "scalar buffer access": NORM},
    "inner_products_kernel": {"scalar read": WEIGHTS, "scalar read in a loop": WEIGHTS},
    "factors_kernel": {"scalar read": SCALES},
    "stream_gradients_kernel": {"scalar read": WEIGHTS, "scalar read in a loop": WEIGHTS},
    "hash_topk_kernel": {"gathered access": TABLE, "scalar buffer access": TABLE},
    "hash_topk_backward_kernel": {"gathered access": TABLE, "scalar buffer access": TABLE},
    "svd_on_chip_kernel": {"scalar buffer access": CONVERGENCE},
    "svd_start_kernel": {"scalar buffer access": PEAK},
    "svd_blocks_kernel": {"scalar read": STAMPS, "scalar read in a loop": STAMPS, "scalar buffer access": CONVERGENCE},
    "svd_finish_kernel": {
        "scalar read": STAMPS,
        "scalar read in a loop": STAMPS,
        "gathered access": ORDER,
        "scalar buffer access": ORDER,
    },
}


def launches_of(chip, *calls):
    with record(target(chip), CHIPS[chip]) as launches:
        for call in calls:
            call()
    return list(launches.values())


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_compile(workload, chip):
    launches = launches_of(chip, workload)
    assert launches
    found = {str(launch): faults(chip, launch, SCALAR_WORK.get(launch.name, ())) for launch in launches}
    assert not {name: problems for name, problems in found.items() if problems}


@pytest.mark.parametrize("name", ENTRIES)
def test_few_variants_serve_every_token_count(name):
    assert_token_count_is_no_compile_key(ENTRIES[name], target("Ascend910B1"), CHIPS["Ascend910B1"])


def test_workloads_reach_every_kernel():
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    defined = {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and name.endswith("_kernel")
    }
    assert {launch.name for launch in launches_of("Ascend910B1", *WORKLOADS)} == defined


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
    ],
)
def test_gate_catches_planted_fault(chip, kernel, grid, block, fault):
    x = torch.empty(1)
    (launch,) = launches_of(chip, lambda: getattr(planted_kernels, kernel)[(grid,)](x, x, 1000, BLOCK=block))
    assert fault in "\n".join(faults(chip, launch))
