"""build.sh's decisions, in empty environments with a fake pip."""

import os
import shutil
import subprocess
import venv

import pytest

import fake_pip
from support import ROOT

CANN = {"ASCEND_HOME_PATH": "/cann"}


@pytest.fixture
def build(tmp_path):
    """Runs a copy of build.sh, and returns the finished process and pip's calls."""
    shutil.copy(ROOT / "build.sh", tmp_path)
    for name in "user", ".venv", ".venv-ascend":
        venv.create(tmp_path / name, symlinks=True)
        (site,) = (tmp_path / name).glob("lib/*/site-packages")
        shutil.copy(fake_pip.__file__, site / "pip.py")
    (site,) = tmp_path.glob("user/lib/*/site-packages")
    (log := tmp_path / "pip.log").touch()

    def run(*arguments, installed=(), **variables):
        for package in installed:
            fake_pip.write(site, fake_pip.files_of(package))
        variables |= {"PATH": os.environ["PATH"], "PYTHON": tmp_path / "user/bin/python", "FAKE_PIP_LOG": log}
        done = subprocess.run(
            ["bash", tmp_path / "build.sh", *arguments], env=variables, capture_output=True, text=True
        )
        return done, log.read_text()

    return run


@pytest.mark.parametrize("source", ["mirror", "pytorch"])
def test_cann_without_torch_gets_the_cpu_build(build, source):
    done, calls = build(**CANN, FAKE_PIP_CPU_TORCH=source)
    assert done.returncode == 0, done.stderr
    assert "ran mhc_res_ops ['check'] in .venv" in done.stdout
    assert calls.count("torch==") == calls.count("torch==2.13.0+cpu") == 1 + (source == "pytorch")
    assert "torch-npu==2.13.0.*" in calls
    assert "--no-deps triton-ascend==3.6" in calls


def test_without_a_cpu_build_it_says_what_to_install(build):
    done, calls = build(**CANN, FAKE_PIP_CPU_TORCH="nowhere")
    assert done.returncode == 1
    assert "-m pip install torch-2.13.0+cpu-*.whl" in done.stderr
    assert all("+cpu" in call for call in calls.splitlines())


def test_a_cuda_build_beside_cann_is_refused(build):
    done, calls = build(**CANN, installed=["torch==2.10.0+cu128", "triton"])
    assert done.returncode == 1
    assert "pip uninstall -y torch triton" in done.stderr
    assert "pip install torch==2.10.0+cpu --index-url" in done.stderr
    assert calls == ""


def test_an_old_torch_is_refused(build):
    done, calls = build(**CANN, installed=["torch==2.7.1+cpu"])
    assert (done.returncode, calls) == (1, "")
    assert "needs torch 2.9" in done.stderr


@pytest.mark.parametrize(("torch", "cann"), [("torch==2.10.0+cpu", CANN), ("torch==2.11.0+cu130", {})])
def test_what_is_installed_stays(build, torch, cann):
    done, calls = build(**cann, installed=[torch, "torch-npu", "triton"])
    assert "ran mhc_res_ops ['check'] in user" in done.stdout, done.stderr
    assert "torch" not in calls
    assert "triton" not in calls


def test_a_missing_extension_is_an_error(build):
    done, _ = build(**CANN, FAKE_PIP_BUILDS_NOTHING="1")
    assert done.returncode == 1
    assert "The AscendC extension was not built" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "selection"), [(["test"], "not exhaustive and not release"), (["test", "all"], "not release")]
)
def test_tests_run_in_both_environments(build, arguments, selection):
    done, calls = build(*arguments)
    assert done.returncode == 0, done.stderr
    runs = [line for line in done.stdout.splitlines() if line.startswith("ran pytest")]
    assert all(f"'-m', '{selection}'" in line for line in runs)
    assert {line.split()[-1] for line in runs} == {".venv", ".venv-ascend"}
    assert all("+cpu" in call for call in calls.splitlines() if call.startswith(".venv-ascend") and "torch==" in call)


def test_a_failed_set_up_of_the_ascend_tests_is_an_error(build):
    done, _ = build("test", FAKE_PIP_CPU_TORCH="nowhere")
    assert done.returncode == 1
    assert "ran pytest" not in done.stdout


def test_usage(build):
    done, calls = build("test", "everything")
    assert (done.returncode, calls) == (2, "")
