"""No kernel reads or writes outside its tensors, by NVIDIA's compute-sanitizer."""

import shutil
from pathlib import Path

import pytest

from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, python

pytestmark = pytest.mark.skipif(
    DEVICE.type != "cuda" or not shutil.which("compute-sanitizer"), reason="needs an NVIDIA GPU and compute-sanitizer"
)


def memcheck(name):
    """Without PyTorch's memory pool, each tensor is an allocation of its exact size."""
    sanitizer = "compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"
    return python(Path(__file__).with_name("ragged.py"), name, under=sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@pytest.mark.parametrize("name", ENTRIES)
def test_ragged_shapes_are_clean(name):
    done = memcheck(name)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_a_read_past_the_end_is_found():
    assert "Invalid __global__ read" in memcheck("planted").stdout
