"""python -m mhc_res_ops"""

import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import mhc_res_ops
from mhc_res_ops.__main__ import main
from mhc_res_ops.cli.cases import Case
from mhc_res_ops.cli.compare import errors
from mhc_res_ops.cli.entries import ENTRIES
from support import python

CRASHES = """
import os, sys, torch, mhc_res_ops
from mhc_res_ops.__main__ import main

def spoil_the_process(*arguments, sinkhorn=mhc_res_ops.sinkhorn, **options):
    if arguments[0].dtype != torch.float16:
        return sinkhorn(*arguments, **options)
    del mhc_res_ops.sinkhorn, mhc_res_ops.hash_topk
    raise RuntimeError("planted\\nfault")

mhc_res_ops.sinkhorn = spoil_the_process
mhc_res_ops.mhc_res = lambda x, h: os._exit(1) if len(h) == 16 else mhc_res_ops.mhc_res_einsum(x, h)
if __name__ == "__main__":
    sys.exit(main())
"""


def test_check_passes_and_covers_every_op():
    done = python("-m", "mhc_res_ops", "check")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(re.search(rf"^{name} +(ascendc|triton|reference) .* ok$", done.stdout, re.M) for name in ENTRIES)
    versions, _, counts = done.stdout.partition("Summary, for a bug report:\n")[2].splitlines()
    assert f"torch {torch.__version__.partition('+')[0]}" in versions
    assert counts == f"{sum(1 + len(entry.cases) for entry in ENTRIES.values())} passed, 0 failed"


@pytest.mark.exhaustive
def test_check_carries_on_past_an_error_and_a_dead_process(tmp_path):
    (tmp_path / "crashes.py").write_text(CRASHES)
    ops = ["--op", "mhc_res", "--op", "sinkhorn", "--op", "hash_topk"]
    done = python(tmp_path / "crashes.py", "check", "--device", "cpu", *ops)
    assert done.returncode == 1
    *_, counts, died, where_died, raised, where_raised = done.stdout.splitlines()
    assert counts.endswith(" passed, 2 failed"), done.stdout
    assert (died.split()[1], where_died) == ("BrokenProcessPool:", "  in mhc_res (16 streams)")
    assert (raised, where_raised) == ("- RuntimeError: planted fault", "  in sinkhorn (float16)")


@pytest.mark.parametrize("name", ["hc_pre", "hc_post_pre", "hc_head"])
def test_no_case_has_a_gradient_that_cancels_by_chance(name):
    """Such a sum, as for hc_head's one scale, would fail on a sound card. float32 on a CPU shows it too."""
    entry = ENTRIES[name]
    for case in entry.cases:
        torch.manual_seed(0)
        measured = errors(
            case.bound(entry.reference), case.bound(entry.exact(case.dtype)), case.arguments(entry.sample), "cpu"
        )
        assert max(error for error, dtype in measured[1] if dtype == torch.float32) < entry.tolerance[1] / 10, case


def test_copies_give_the_same_function_and_show_a_fault_in_one():
    entry, case = ENTRIES["hc_post_pre"], Case("", 67, torch.float32, norm=True, copies=4)

    def worst(op):
        arguments = case.arguments(entry.sample)
        measured = errors(case.on_copies(op), case.bound(entry.reference), arguments, "cpu")
        return max(error for group in measured for error, _ in group)

    def spoil_a_token(f, *arguments, **options):
        return entry.reference(f.index_fill(0, torch.tensor(200), 0), *arguments, **options)

    assert worst(entry.reference) < 1e-5
    assert worst(spoil_a_token) > 1e-2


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
    with (
        mock.patch("mhc_res_ops.mhc_res", fault),
        mock.patch("mhc_res_ops.cli.check._new_worker", ThreadPoolExecutor),  # a thread sees the fault
        mock.patch("sys.argv", ["", "check", "--op", "mhc_res"]),
    ):
        assert main() == 1
    assert re.search(r"^- wrong results on \w+\n  in .*mhc_res \(float32, ", capsys.readouterr().out, re.M)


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
