"""What only the compiler can tell, for machines whose tests run in the interpreter."""

import pytest

from mhc_res_ops.backends import installed_triton
from mhc_res_ops.cli.entries import ENTRIES
from support import python


@pytest.mark.skipif(installed_triton() != "cuda", reason="needs NVIDIA's Triton")
@pytest.mark.parametrize("name", ENTRIES)
def test_compiles_for_h100_in_few_variants(name):
    done = python("-m", "nvidia_compile", name, TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
