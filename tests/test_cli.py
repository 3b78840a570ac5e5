"""python -m mhc_res_ops"""

import re
from unittest import mock

import pytest
import torch

import mhc_res_ops
from mhc_res_ops.__main__ import main
from mhc_res_ops.cli.entries import ENTRIES
from support import python


def test_check_passes_and_covers_every_op():
    done = python("-m", "mhc_res_ops", "check")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch {torch.__version__.partition('+')[0]}" in done.stdout
    assert all(re.search(rf"^{name} +(ascendc|triton|reference) .* ok$", done.stdout, re.M) for name in ENTRIES)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x, h: mhc_res_ops.mhc_res_einsum(x, h.T),
        lambda x, h: mhc_res_ops.mhc_res_einsum(x, 2 * h - h.detach()),
        lambda x, h: mhc_res_ops.mhc_res_einsum(x, h) * torch.nan,
    ],
    ids=["transposed", "gradient alone", "nan"],
)
def test_check_fails_on_a_planted_fault(fault, capsys):
    with mock.patch("mhc_res_ops.mhc_res", fault), mock.patch("sys.argv", ["", "check", "--op", "mhc_res"]):
        assert main() == 1
    assert "FAILED" in capsys.readouterr().out


def test_bench_prints_a_row_for_every_op(capsys):
    def once(call, device):
        call()
        return 1e-3

    with (
        mock.patch("mhc_res_ops.cli.bench.wall_time", once),
        mock.patch("sys.argv", ["", "bench", "--device", "cpu"]),
    ):
        assert main() == 0
    printed = capsys.readouterr().out
    assert "device copy: 537 GB/s" in printed
    assert all(re.search(rf"^{name} +reference .* 1,000\.0 .*% +1\.0x", printed, re.M) for name in ENTRIES)
