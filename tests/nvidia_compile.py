"""Compiles the workloads' kernels for an H100 without one. Run by test_nvidia_compile.py, outside the interpreter."""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import mhc_res_ops
import workloads
from mhc_res_ops.cli.entries import ENTRIES
from recording import record

H100 = GPUTarget("cuda", 90, 32)
MULTIPROCESSORS = 132
SHARED_MEMORY = 227 * 1024


def compile_sample(entry):
    with record(H100, MULTIPROCESSORS) as launches:
        workloads.train_sample(entry, 129, torch.bfloat16)
        if entry.large:
            workloads.train_sample(entry, dtype=torch.float32, **entry.large)
    assert launches
    for launch in launches.values():
        kernel = triton.compile(launch.source, H100, launch.options)
        assert kernel.metadata.shared <= SHARED_MEMORY, launch
        assert not re.search(r"\b(atom|red)\.\S*f(16|32)", kernel.asm["ptx"]), f"float atomics in {launch}"


def assert_svd_has_real_loops():
    """Unrolled, the rotations of a 17 x 17 matrix would be many thousand instructions and take minutes to compile."""
    with record(H100, MULTIPROCESSORS) as launches:
        for side in 15, 16, 17:
            mhc_res_ops.svd(torch.empty(1, side, side))
    assert len(launches) == 2
    for launch in launches.values():
        kernel = triton.compile(launch.source, H100, launch.options)
        assert kernel.asm["ttir"].count("math.rsqrt") == 2, "one rotation takes two"


if __name__ == "__main__":
    entry = ENTRIES[sys.argv[1]]
    compile_sample(entry)
    if entry.name == "svd":
        assert_svd_has_real_loops()
    workloads.assert_token_count_is_no_compile_key(entry, H100, MULTIPROCESSORS)
