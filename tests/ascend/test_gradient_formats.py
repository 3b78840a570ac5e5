"""A gradient in one of torch_npu's blocked formats gives the result of a plain one."""

import subprocess
import sys

from ascend.stand_in import cann_environment, editable_build


def test_gradient_format_cases_pass(tmp_path_factory):
    project, _ = editable_build(tmp_path_factory.getbasetemp())
    cases = ["--noconftest", "--tb=short", "tests/ascend/acl_stand_in/gradient_format_cases.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *cases],
        cwd=project,
        env=cann_environment(tmp_path_factory.getbasetemp()),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
