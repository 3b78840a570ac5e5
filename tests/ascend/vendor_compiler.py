"""Takes a recorded launch through triton-ascend's own compiler, as far as it goes without CANN.

The front end turns a kernel into linalg IR. The back end, a program of its own, plans buffers and synchronisation and
goes on to LLVM IR. The last stage needs CANN's `bisheng` and `ld.lld`. Stand-ins that write empty files take their
place, so the back end's exit status speaks for all stages before that one.
"""

import contextlib
import io
import os
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import triton
from triton.backends.ascend import compiler as vendor
from triton.backends.compiler import GPUTarget

from caching import cached

# Vector cores of the chips, by the compiler's names for 910B, 910C and 950.
CHIPS = {"Ascend910B1": 48, "Ascend910_9382": 48, "Ascend950PR_9579": 56}
MAIN_CHIP = "Ascend910B1"
PROGRAMS = Path(vendor.__file__).with_name("bishengir") / "bin"
SECONDS = 90  # the memory planner can search without end

_STAND_IN = '#!/bin/sh\nwhile [ $# -gt 1 ]; do [ "$1" = -o ] && : >"$2"; shift; done\nexit 0\n'
TOOLCHAIN = version("triton-ascend") + Path(__file__).read_text()


@dataclass(frozen=True)
class FrontEnd:
    triton: str  # the kernel in Triton's own IR
    linalg: str  # the kernel as it is handed to the back end
    flags: tuple[str, ...]  # for the back end


@dataclass(frozen=True)
class BackEnd:
    ok: bool
    log: str
    lowered: str  # the kernel after buffer planning


class _HandedOver(BaseException):
    """Ends triton.compile where it would start the back end. No handler of Triton's catches a BaseException."""


def target(chip):
    return GPUTarget("npu", chip, 0)


def front_end(chip, launch):
    def compile_source():
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            cann_version = work / f"{os.uname().machine}-linux" / "ascend_toolkit_install.info"
            cann_version.parent.mkdir()
            cann_version.write_text("version=9.3.0\n")

            def hand_over(command, *_, **__):
                _program, linalg, *flags, _dash_o, _output = command
                ttir = next(work.rglob("*.ttir")).read_text()
                raise _HandedOver(FrontEnd(ttir, Path(linalg).read_text(), tuple(flags)))

            cube_cores = CHIPS[chip] // 2
            card = (chip, cube_cores, (False, cube_cores, CHIPS[chip]), None)  # what the compiler would ask the card
            with (
                mock.patch.dict(os.environ, ASCEND_HOME_PATH=name, TRITON_CACHE_DIR=name, ENABLE_PRINT_UB_BITS="1"),
                mock.patch.object(vendor, "_run_vendor_npubin", hand_over),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                try:
                    triton.compile(launch.source, target(chip), {**launch.options, "block_compile_context": card})
                except _HandedOver as handed:
                    return handed.args[0]
        raise AssertionError("triton-ascend no longer starts its back end through _run_vendor_npubin")

    return cached("front_end.pickle", (TOOLCHAIN, chip, launch.source.hash(), launch.options), compile_source)


def back_end(kernel):
    def compile_linalg():
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            for program in work / "bisheng", work / "ld.lld":
                program.write_text(_STAND_IN)
                program.chmod(0o755)
            (work / "kernel.mlir").write_text(kernel.linalg)
            done = subprocess.run(
                [PROGRAMS / "bishengir-compile", "kernel.mlir", *kernel.flags, "-o", "kernel", f"--save-temps={work}"],
                env=os.environ | {"PATH": os.pathsep.join([name, str(PROGRAMS), os.environ["PATH"]])},
                cwd=work,
                capture_output=True,
                text=True,
                timeout=SECONDS,
            )
            lowered = "".join(path.read_text() for path in work.rglob("module.hivm.opt.mlir"))
            return BackEnd(done.returncode == 0, done.stdout + done.stderr, lowered)

    return cached("back_end.pickle", (TOOLCHAIN, kernel.linalg, kernel.flags), compile_linalg)
