"""DDP, FSDP2 and DTensors, on two processes that meet through a file and talk over loopback."""

import pickle

import pytest
import torch

from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, ROOT, python


@pytest.mark.exhaustive
def test_two_ranks(tmp_path):
    # The ranks hold CPU tensors, and a machine with an accelerator need not be set up for Triton's interpreter.
    backends = ["reference", "triton"] if DEVICE.type == "cpu" else ["reference"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
    done = python(ROOT / "tests" / "ops" / "distributed_cases.py", tmp_path / "store", *backends, **environment)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr


def test_each_op_compiles_by_itself_and_pickles():
    """Ops that shared their code would also share torch.compile's limit on graphs."""
    torch.compiler.reset()
    for entry in ENTRIES.values():
        with torch._dynamo.config.patch(recompile_limit=1):
            torch.compile(entry.function, fullgraph=True, backend="eager")(*entry.sample(2, torch.float32))
        assert pickle.loads(pickle.dumps(entry.function)) is entry.function
