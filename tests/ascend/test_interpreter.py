"""The kernels' Ascend branches, with the vendor's slice operations, run for their values in its interpreter."""

import pytest

from mhc_res_ops.backends import installed_triton
from support import ROOT, python

# Tests of each file whose results depend on tiles, padding or the chip's primitives.
SELECTIONS = {
    "test_every_op.py": "(known_answer or test_dtypes or views or zero_tokens or outside) and triton",
    "test_mhc_res.py": "(any_shape or long_and_many) and triton",
    "test_split_sinkhorn.py": "(stream_counts or any_options or maxima or (spread and 30)) and triton",
    "test_sinkhorn.py": "(any_shape or finite_mask or (segment and not size4) or reuse) and triton",
    "test_hash_topk.py": "(any_shape or out_of_range or however_small or equal_logits) and triton",
    "test_layer.py": "(stream_counts and post_pre or any_options or as_models or 131 or spans or through) and triton",
    "test_svd.py": "(any_small or long_matrices or several_pairs or lost_columns or tiles and whole) and triton",
}


@pytest.mark.parametrize("file", SELECTIONS)
def test_values(file):
    assert installed_triton() == "npu"
    done = python("-m", "pytest", "-q", "-x", ROOT / "tests" / file, "-k", SELECTIONS[file], TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
