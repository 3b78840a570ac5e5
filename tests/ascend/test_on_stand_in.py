"""The real binding, torch_npu and Triton launcher, on a stand-in ACL library. Each test starts a process for that."""

import re
import subprocess
import sys

import pytest

import fake_pip
from ascend.native import gxx
from ascend.stand_in import CANN_VERSION, SOURCES, cann_environment, editable_build, shared_folder

pytestmark = pytest.mark.exhaustive

SLOW_PRODUCER = "test_keeps_its_place_behind_a_slow_producer"
MIX = """
import ctypes, torch, mhc_res_ops

ctypes.CDLL("libascendcl.so").stand_in_fail_launches({error})
x, h_res = torch.empty(2, 3, 5, device="npu"), torch.empty(2, 2, device="npu")
print("returned", mhc_res_ops.mhc_res(x, h_res).cpu())
"""


@pytest.fixture
def shared(tmp_path_factory):
    return shared_folder(tmp_path_factory)


@pytest.fixture
def run(shared):
    """Runs a command in the copy of the project that holds the extension, with CANN sourced."""
    project, _ = editable_build(shared)

    def run(*command, path=(), **variables):
        folders = [*path, project / "python", project / "tests", project / "tests/ascend/acl_stand_in"]
        environment = cann_environment(shared) | {"PYTHONPATH": ":".join(map(str, folders))} | variables
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=project, env=environment, text=True, timeout=900, **streams)

    return run


def cases(*names):
    # A long traceback prints tensors, which takes built-in NPU kernels that the stand-in does not have.
    options = "-q", "--noconftest", "--tb=short", "--show-capture=stderr"
    return sys.executable, "-m", "pytest", *options, *(f"tests/ascend/acl_stand_in/{name}.py" for name in names)


def test_editable_install_builds_in_place_for_the_card_it_finds(shared):
    project, log = editable_build(shared)
    assert len(list(project.glob("python/mhc_res_ops/*.so"))) == 2
    assert "compiling for dav-2201" in log
    assert not re.search(r"op_(host|kernel)/\S+ warning:", log)


def test_binding_and_blocked_gradients(run):
    result = run(*cases("binding_cases", "gradient_format_cases"))
    assert result.returncode == 0, result.stdout


def test_launch_that_jumps_the_queue_is_caught(run, tmp_path):
    gxx("-shared", "-fPIC", SOURCES / "jump_queue.cpp", "-o", fault := tmp_path / "jump_queue.so")
    result = run(*cases("binding_cases"), "-k", f"{SLOW_PRODUCER} or test_gradient_of_x", LD_PRELOAD=str(fault))
    # With nothing queued ahead of it, such a launch is still right: only the slow producer shows the fault.
    assert "1 failed, 3 passed" in result.stdout, result.stdout
    assert f"::{SLOW_PRODUCER}" in result.stdout
    assert "Tensor-likes are not equal" in result.stdout


@pytest.mark.parametrize(
    ("error", "chip", "message"),
    [
        (507035, "Ascend910B2", "RuntimeError: .*current working operator name is mhc_res"),
        (0, "Ascend950PR_9579", "RuntimeError: .* built for dav-2201, but Ascend950PR_9579 needs dav-3510"),
        (0, "Ascend310P3", "RuntimeError: .* no kernels for Ascend310P3"),
    ],
    ids=["failed launch", "other chip", "unknown chip"],
)
def test_a_kernel_that_cannot_run_raises(run, error, chip, message):
    result = run(sys.executable, "-c", MIX.format(error=error), STAND_IN_SOC=chip)
    assert re.search(message, result.stdout), result.stdout
    assert not re.search("^returned", result.stdout, re.M)


def test_build_script_with_triton_ascend_3_2_serves_mhc_res_and_names_the_upgrade(run, tmp_path):
    old_triton = {
        "triton/__init__.py": "__version__ = '3.2.0'\nraise SystemExit",
        "triton/backends/ascend/compiler.py": "",
    }
    # Every Python process that uses the NPU needs the built-in ops, the workers of `check` too.
    built_in_ops = "import sys\nif '--multiprocessing-fork' in sys.argv:\n import host_npu; host_npu.add_built_in_ops()"
    fake_pip.write(tmp_path, {**old_triton, "pip.py": "", "sitecustomize.py": built_in_ops})

    result = run("bash", "build.sh", path=[tmp_path], PYTHON=sys.executable)
    assert result.returncode == 0, result.stdout
    assert re.search(r"^mhc_res +ascendc +bfloat16 +\S+ +\S+ +ok$", result.stdout, re.M)
    assert f"CANN {CANN_VERSION}\ndevice: npu (Ascend910B2" in result.stdout
    advice = r"triton-ascend 3\.2 is installed: .*'triton-ascend>=3\.6'.*BACKEND=reference"
    assert re.search(f"Only mhc_res works so far.*{advice}", result.stdout)

    result = run(sys.executable, "-m", "mhc_res_ops", "check", "--op", "hc_pre", "--op", "svd", path=[tmp_path])
    assert re.search(f"{advice}.\n  in hc_pre, svd$", result.stdout, re.M), result.stdout


@pytest.mark.parametrize(
    ("variables", "selection"),
    [
        pytest.param({"WITH_TRANSFER_TO_NPU": "1"}, "not exhaustive", id="with transfer_to_npu"),
        pytest.param({}, "", id="plain"),
    ],
)
def test_triton_launch_path(run, variables, selection):
    result = run(*cases("triton_cases"), "-m", selection, **variables)
    assert result.returncode == 0, result.stdout
