"""Adds the AscendC extension to the build when CANN is present. The metadata is in pyproject.toml."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

SOC_VARIABLE = "MHC_RES_OPS_SOC"
# A family, or a chip's name as the driver gives it. "Ascend910B" with no digit after it is an older generation.
NPU_ARCHS = {
    r"A2|A3|(Ascend)?910(B\d|_93).*": "dav-2201",
    r"(Ascend)?950.*": "dav-3510",
}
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
    for pattern, arch in NPU_ARCHS.items():
        if re.fullmatch(pattern, soc, re.IGNORECASE):
            return arch
    raise PlatformError(f"The AscendC kernel is not for {soc!r}. {SOC_VARIABLE} can be A2, A3 or 950.")


def find_cmake() -> str:
    """Returns the cmake program, once it is sure that the build has all it needs."""
    cmake = shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    missing = [name for name in ("torch", "torch_npu", "pybind11") if importlib.util.find_spec(name) is None]
    if missing or cmake is None:
        raise PlatformError(
            f"CANN is present (ASCEND_HOME_PATH is set), but the build cannot see {', '.join(missing) or 'cmake'}. "
            "The AscendC extension is built against the installed torch and torch_npu, which an isolated build hides. "
            "Run `bash build.sh`, or install cmake, pybind11 and setuptools and pass pip `--no-build-isolation`."
        )
    return cmake


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if KERNEL_LIBRARY.endswith(fullname):  # setuptools asks both with and without the package's name
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        cmake = find_cmake()
        options = [f"-DNPU_ARCH={npu_arch()}", f"-DPython_EXECUTABLE={sys.executable}"]
        tree = Path(self.build_temp, "cmake")
        shutil.rmtree(tree, ignore_errors=True)  # a cache from another CANN or another environment must not be reused
        for arguments in (["-S", str(Path(__file__).parent), "-B", str(tree), *options], ["--build", str(tree)]):
            if subprocess.run([cmake, *arguments]).returncode != 0:
                raise CompileError("The AscendC extension failed to build; it needs CANN 8.5 or later. See above.")
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tree / f"{extension.name.rpartition('.')[2]}.so", target)


names = [BINDING, KERNEL_LIBRARY] if os.environ.get("ASCEND_HOME_PATH") else []
setup(ext_modules=[Extension(name, sources=[]) for name in names], cmdclass={"build_ext": CMakeBuild})
