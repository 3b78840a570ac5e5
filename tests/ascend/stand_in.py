"""A stand-in CANN installation, and builds of a copy of the project against it.

To run a script on it: PYTHONPATH=tests .venv-ascend/bin/python -m ascend.stand_in benchmarks/host.py
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from ascend.native import HOST_MODEL, ROOT, gxx, run

SOURCES = Path(__file__).resolve().with_name("acl_stand_in")
TORCH_NPU = Path(importlib.util.find_spec("torch_npu").submodule_search_locations[0])
CANN_VERSION = "9.3.0"

# Calls that leave nothing to do when streams are synchronous. torch_npu finds those in the list through dlsym.
HARMLESS = re.compile(r"Msprof|aclAppLog|aclInit|aclFinalize|aclrt(Synchronize|Destroy|Reset|RecordEvent|StreamWait)")
HARMLESS_BY_NAME = [
    "aclSetCompileopt",
    "aclmdlRICaptureThreadExchangeMode",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetStreamAttribute",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
    "aclrtSynchronizeDevice",
]
# What Triton's launcher imports besides.
TRITON_IMPORTS = [
    "aclrtMemsetAsync",
    "MsprofGetHashId",
    "MsprofRegisterCallback",
    "MsprofReportAdditionalInfo",
    "MsprofReportApi",
    "MsprofReportCompactInfo",
    "MsprofSysCycleTime",
]
# What torch_npu, Triton and the kernel library link besides libascendcl.
EMPTY_LIBRARIES = [
    "hccl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "tiling_api",
    "register",
    "platform",
    "runtime",
]


def other_calls():
    """C for each runtime call that torch_npu needs in order to load. acl.cpp overrides some; the rest fail loudly."""
    imported = re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w*)", run("nm", "-Du", TORCH_NPU / "lib/libtorch_npu.so"))
    imported += TRITON_IMPORTS
    lines = ["#include <stdio.h>"]
    for name in sorted({*imported, *HARMLESS_BY_NAME}):
        harmless = name in HARMLESS_BY_NAME or HARMLESS.match(name)
        body = "return 0;" if harmless else f'fputs("stand-in: no {name}\\n", stderr); return 500000;'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ {body} }}")
    return "\n".join(lines)


def once(folder, make):
    """`folder`, which `make(folder)` fills for the first of the test processes that asks."""
    with FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def shared_folder(tmp_path_factory):
    """A temporary folder that all of xdist's workers see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def _install_cann(home):
    lib = home / "lib64"
    shutil.copytree(SOURCES / "cmake", lib / "cmake")
    shutil.copytree(SOURCES / "bin", home / "bin")
    shutil.copytree(SOURCES / "include", home / "include")
    for name in ["acl", "profiling"]:  # torch_npu ships CANN's own headers
        (home / "include" / name).symlink_to(TORCH_NPU / "include" / name)
    (home / "host_model").symlink_to(HOST_MODEL)
    run("gcc", "-xc", "-", "-fPIC", "-c", "-o", home / "other_calls.o", input=other_calls())
    sources = [SOURCES / "acl.cpp", SOURCES / "triton_runtime.cpp", HOST_MODEL / "model.cpp", home / "other_calls.o"]
    options = ["-I", HOST_MODEL, "-isystem", TORCH_NPU / "include", f'-DCANN_VERSION="{CANN_VERSION}"']
    gxx("-shared", "-fPIC", *options, *sources, "-o", lib / "libascendcl.so")
    for name in EMPTY_LIBRARIES:
        # torch_npu looks up some calls in these, and so finds them in libascendcl.
        run("gcc", "-shared", "-Wl,--no-as-needed", f"-L{lib}", "-lascendcl", "-o", lib / f"lib{name}.so")
    toolkit = f"{os.uname().machine}-linux"
    for name in ["compiler", "opp", "runtime", toolkit]:  # torch_npu checks that they exist
        (home / name).mkdir()
    (home / toolkit / "ascend_toolkit_install.info").write_text(f"version={CANN_VERSION}\n")


def cann_environment(shared):
    """The environment of a user who has sourced CANN's set_env.sh."""
    home = once(shared / "cann", _install_cann)
    variables = {
        "ASCEND_HOME_PATH": home,
        "ASCEND_OPP_PATH": home / "opp",
        "LD_LIBRARY_PATH": home / "lib64",
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "TRITON_CACHE_DIR": shared / "triton",
    }
    return plain_environment() | {name: str(value) for name, value in variables.items()}


def plain_environment():
    """This process's environment, less all that would tell the build or torch about a CANN, real or not."""
    hidden = ("ASCEND_", "MHC_RES_OPS_", "TORCH_DEVICE_BACKEND_AUTOLOAD", "TASK_QUEUE_", "TRITON_", "PYTHONPATH")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


def copy_project(target):
    for name in ["op_host", "op_kernel", "python", "tests"]:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info"))
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, target)
    return target


def build(project, kind, environment, prelude=""):
    """Calls the build backend as pip does, for a "wheel", an "sdist" or an "editable" wheel in project/dist."""
    hook = f"{prelude}\nfrom setuptools import build_meta\nbuild_meta.build_{kind}('dist')"
    command = [sys.executable, "-c", hook]
    return subprocess.run(
        command, cwd=project, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def editable_build(shared):
    """A copy of the project with the real extension built in place, and the build's log."""

    def make(project):
        result = build(copy_project(project), "editable", cann_environment(shared))
        assert result.returncode == 0, result.stdout
        (project / "build.log").write_text(result.stdout)

    project = once(shared / "project", make)
    return project, (project / "build.log").read_text()


def run_script(path):
    """Run a Python script on the stand-in NPU, where Triton kernels launch but do nothing."""
    program = f"""
import runpy, host_npu
host_npu.add_built_in_ops()
host_npu.add_triton_kernels(run=False)
runpy.run_path({path!r}, run_name="__main__")
"""
    with tempfile.TemporaryDirectory() as folder:
        paths = os.pathsep.join(map(str, [ROOT / "python", ROOT / "tests", SOURCES]))
        environment = cann_environment(Path(folder)) | {"PYTHONPATH": paths}
        return subprocess.run([sys.executable, "-c", program], env=environment).returncode


if __name__ == "__main__":
    sys.exit(run_script(sys.argv[1]))
