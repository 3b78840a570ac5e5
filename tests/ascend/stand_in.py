"""A stand-in CANN installation, and builds of a copy of the project against it."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ascend.native import HOST_MODEL, ROOT, gxx, run

SOURCES = Path(__file__).resolve().with_name("acl_stand_in")
TORCH_NPU = Path(importlib.util.find_spec("torch_npu").submodule_search_locations[0])

# Calls that leave nothing to do when streams are synchronous. torch_npu finds those in the list through dlsym.
HARMLESS = re.compile(r"Msprof|aclAppLog|aclInit|aclFinalize|aclrt(Synchronize|Destroy|Reset|RecordEvent|StreamWait)")
HARMLESS_BY_NAME = [
    "aclSetCompileopt",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetSysParamOpt",
    "aclrtSynchronizeDevice",
]
# What torch_npu and the kernel library link besides libascendcl.
EMPTY_LIBRARIES = [
    "hccl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "tiling_api",
    "register",
    "platform",
]


def other_calls():
    """C for each runtime call that torch_npu needs in order to load. acl.cpp overrides some; the rest fail loudly."""
    imported = re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w*)", run("nm", "-Du", TORCH_NPU / "lib/libtorch_npu.so"))
    lines = ["#include <stdio.h>"]
    for name in sorted({*imported, *HARMLESS_BY_NAME}):
        harmless = name in HARMLESS_BY_NAME or HARMLESS.match(name)
        body = "return 0;" if harmless else f'fputs("stand-in: no {name}\\n", stderr); return 500000;'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ {body} }}")
    return "\n".join(lines)


@functools.cache
def cann_environment(session_directory):
    """The environment of a user who has sourced CANN's set_env.sh."""
    home = Path(tempfile.mkdtemp(prefix="cann", dir=session_directory))
    lib = home / "lib64"
    shutil.copytree(SOURCES / "cmake", lib / "cmake")
    (home / "host_model").symlink_to(HOST_MODEL)
    run("gcc", "-xc", "-", "-fPIC", "-c", "-o", home / "other_calls.o", input=other_calls())
    sources = [SOURCES / "acl.cpp", HOST_MODEL / "model.cpp", home / "other_calls.o"]
    gxx("-shared", "-fPIC", "-I", HOST_MODEL, "-isystem", TORCH_NPU / "include", *sources, "-o", lib / "libascendcl.so")
    for name in EMPTY_LIBRARIES:
        # torch_npu looks up some calls in these, and so finds them in libascendcl.
        run("gcc", "-shared", "-Wl,--no-as-needed", f"-L{lib}", "-lascendcl", "-o", lib / f"lib{name}.so")
    for name in ["compiler", "opp", "runtime"]:  # torch_npu checks that they exist
        (home / name).mkdir()
    paths = {"ASCEND_HOME_PATH": home, "ASCEND_OPP_PATH": home / "opp", "LD_LIBRARY_PATH": lib}
    return plain_environment() | {name: str(path) for name, path in paths.items()}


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


@functools.cache
def editable_build(session_directory):
    """A copy of the project with the real extension built in place, and the build's log."""
    project = copy_project(Path(tempfile.mkdtemp(prefix="project", dir=session_directory)))
    result = build(project, "editable", cann_environment(session_directory))
    assert result.returncode == 0, result.stdout
    return project, result.stdout
