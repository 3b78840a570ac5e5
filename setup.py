"""Adds the AscendC extension where CANN and the build tools are present. The metadata is in pyproject.toml."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

ROOT = Path(__file__).parent
CMAKE = shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
SOC_VARIABLE = "MHC_RES_OPS_SOC"
BINDING = "mhc_res_ops._ascendc"
# A shared library that the binding loads. As an Extension, setuptools puts it in place in editable installs too.
KERNEL_LIBRARY = "mhc_res_ops.libmhc_res_kernel"


def installed_soc() -> str:
    """Asks the driver for the chip's name, from a process of its own so that the build holds no device."""
    query = "import torch, torch_npu; print('soc:', torch_npu.npu.get_device_name(0))"
    answer = subprocess.run([sys.executable, "-c", query], capture_output=True, text=True)
    found = re.search(r"^soc: (\S+)$", answer.stdout, re.MULTILINE)
    if found is None:
        raise PlatformError(
            f"CANN is present but torch_npu found no card. To build without one, set {SOC_VARIABLE} to A2, A3 or 950."
            f"\n{answer.stderr}"
        )
    return found[1]


def npu_arch() -> str:
    soc = os.environ.get(SOC_VARIABLE) or installed_soc()
    arch = runpy.run_path(str(ROOT / "python/mhc_res_ops/ascend_chips.py"))["architecture"](soc)
    if arch is None:
        raise PlatformError(f"The AscendC kernel is not for {soc!r}. {SOC_VARIABLE} can be A2, A3 or 950.")
    return arch


def extensions() -> list[Extension]:
    """The extension is built against the installed torch and torch_npu, which pip's isolated build hides."""
    if not os.environ.get("ASCEND_HOME_PATH"):
        return []
    missing = [name for name in ("torch", "torch_npu", "pybind11") if importlib.util.find_spec(name) is None]
    if missing or CMAKE is None:
        print(
            f"CANN is present, but the build cannot see {', '.join(missing) or 'cmake'}, so it leaves the AscendC "
            "extension out. `bash build.sh` builds it.",
            file=sys.stderr,
        )
        return []
    return [Extension(name, sources=[]) for name in (BINDING, KERNEL_LIBRARY)]


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if KERNEL_LIBRARY.endswith(fullname):  # setuptools asks both with and without the package's name
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        assert CMAKE
        options = [f"-DNPU_ARCH={npu_arch()}", f"-DPython_EXECUTABLE={sys.executable}"]
        tree = Path(self.build_temp, "cmake")
        shutil.rmtree(tree, ignore_errors=True)  # a cache from another CANN or another environment must not be reused
        for arguments in (["-S", str(ROOT), "-B", str(tree), *options], ["--build", str(tree)]):
            if subprocess.run([CMAKE, *arguments]).returncode != 0:
                raise CompileError("The AscendC extension failed to build; it needs CANN 8.5 or later. See above.")
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tree / f"{extension.name.rpartition('.')[2]}.so", target)


setup(ext_modules=extensions(), cmdclass={"build_ext": CMakeBuild})
