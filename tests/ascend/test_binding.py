"""The real binding and the real torch_npu, on a stand-in ACL library with the host model behind each launch."""

import subprocess
import sys

import pytest

from ascend.native import gxx
from ascend.stand_in import SOURCES, cann_environment, editable_build

SLOW_PRODUCER = "test_keeps_its_place_behind_a_slow_producer"


@pytest.fixture
def run_cases(tmp_path_factory):
    """Runs acl_stand_in/npu_cases.py in the copy of the project that holds the extension."""
    project, _ = editable_build(tmp_path_factory.getbasetemp())

    def run(*options, **variables):
        # A long traceback prints tensors, which takes built-in NPU kernels that the stand-in does not have.
        cases = ["--noconftest", "--tb=short", "tests/ascend/acl_stand_in/npu_cases.py"]
        command = [sys.executable, "-m", "pytest", "-q", *cases, *options]
        environment = cann_environment(tmp_path_factory.getbasetemp()) | variables
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=300)

    return run


def test_npu_cases_pass(run_cases):
    result = run_cases()
    assert result.returncode == 0, result.stdout + result.stderr


def test_launch_that_jumps_the_queue_is_caught(run_cases, tmp_path):
    gxx("-shared", "-fPIC", SOURCES / "jump_queue.cpp", "-o", tmp_path / "jump_queue.so")
    result = run_cases("-k", f"{SLOW_PRODUCER} or test_gradient_of_x", LD_PRELOAD=str(tmp_path / "jump_queue.so"))
    # With nothing queued ahead of it, such a launch is still right: only the slow producer shows the fault.
    assert "1 failed, 3 passed" in result.stdout, result.stdout + result.stderr
    assert f"::{SLOW_PRODUCER}" in result.stdout
    assert "Tensor-likes are not equal" in result.stdout
