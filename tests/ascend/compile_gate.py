"""Takes a recorded launch through triton-ascend's own compiler, as far as it goes without CANN, and lists its faults.

The last stage, from LLVM IR to a binary, is CANN's `bisheng`. A kernel passes if the compiler asks for that program
and has reported nothing else.
"""

import contextlib
import io
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import triton
from triton.backends.ascend import compiler as vendor
from triton.backends.compiler import GPUTarget

# Vector cores of the chips, by the compiler's names for 910B, 910C and 950.
CHIPS = {"Ascend910B1": 48, "Ascend910_9382": 48, "Ascend950PR_9579": 56}
MAX_GRID = 65535
SECONDS = 40  # the memory planner can search without end

# Threads of the compiler interleave these messages, so they are matched in pieces.
_MISSING_BISHENG = re.compile(
    r"BiShengLIR|External hivmc run fails|Failed to run BiShengIR (regbase )?pipeline|BiSheng compiler"
    r"|Cannot find|failed to execute|^(\[ERROR\] )+$"
)
_GATHERED = re.compile("ExtractedLoadOrStore|indirect_(load|store)")
_SCALAR = {
    "scalar read": re.compile(r"memref\.load\b.*address_space<gm>"),
    "scalar write": re.compile(r"memref\.store\b.*address_space<gm>"),
    "scalar buffer access": re.compile(r"memref\.(load|store)\b.*address_space<ub>"),
    "scalar arithmetic": re.compile(r"\bcall @\w+_by_scalar\b"),
}


class _Finished(Exception):
    """Carries the compiler's log out of triton.compile."""


@dataclass
class Compiled:
    log: str
    linalg: str  # the kernel as the Triton front end hands it over
    lowered: str  # after buffer planning


def target(chip):
    return GPUTarget("npu", chip, 0)


def compile_for(chip, launch):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        version = work / f"{os.uname().machine}-linux" / "ascend_toolkit_install.info"
        version.parent.mkdir()
        version.write_text("version=9.3.0\n")

        def run_compiler(command, environment, *_, **__):
            command = [*command, f"--save-temps={work}"]
            done = subprocess.run(command, env=environment, cwd=work, capture_output=True, text=True, timeout=SECONDS)
            raise _Finished(done.stdout + done.stderr)

        cube_cores = CHIPS[chip] // 2
        device = (chip, cube_cores, (False, cube_cores, CHIPS[chip]), None)  # what the compiler would ask the card
        environment = {"ASCEND_HOME_PATH": name, "TRITON_CACHE_DIR": str(work / "cache"), "ENABLE_PRINT_UB_BITS": "1"}
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(vendor, "_run_vendor_npubin", run_compiler),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            try:
                triton.compile(launch.source, target(chip), {**launch.options, "block_compile_context": device})
            except Exception as error:
                log = _log_of(error)

        def read(pattern):
            return "".join(path.read_text() for path in work.rglob(pattern))

        if os.environ.get("KEEP"):
            subprocess.run(["cp", "-r", name, os.environ["KEEP"] + "/" + launch.name + chip])
        return Compiled(log, read("*.ttadapter"), read("module.hivm.opt.mlir"))


def _log_of(error):
    """The compiler's log, or the front end's error if the kernel never reached the compiler."""
    while not isinstance(error, _Finished) and (error.__cause__ or error.__context__):
        error = error.__cause__ or error.__context__
    return str(error) if isinstance(error, _Finished) else f"error: {type(error).__name__}: {error}"


def scalar_work(compiled):
    """The kinds of work that the kernel does one value at a time."""
    kinds = {kind for kind, pattern in _SCALAR.items() if pattern.search(compiled.lowered)}
    if _GATHERED.search(compiled.linalg):
        kinds.add("gathered access")
    loop = None  # indentation of the outermost open loop; the lowered form for the 950 has branches instead
    for line in compiled.linalg.splitlines():
        indent = len(line) - len(line.lstrip())
        if loop is not None and indent <= loop and not line.lstrip().startswith(("} do {", "^bb")):
            loop = None
        if loop is None and re.search(r"\bscf\.(for|while)\b", line):
            loop = indent
        if loop is not None and "memref.load" in line:
            kinds.add("scalar read in a loop")
    return kinds


def faults(chip, launch, allowed=()):
    """Why `launch` is unfit for `chip`; empty if it is fit. `allowed` lists the kinds of scalar work that may stay."""
    found = [f"grid of {launch.grid} programs"] if launch.grid > MAX_GRID else []
    compiled = compile_for(chip, launch)
    errors = [
        line for line in compiled.log.splitlines() if "error" in line.lower() and not _MISSING_BISHENG.search(line)
    ]
    if errors or "$PATH" not in compiled.log:
        return [*found, "does not compile: " + ("\n".join(errors[:3]) if compiled.linalg else compiled.log)]
    if "Ub overflow detected" in compiled.log:
        found.append("fits the Unified Buffer only without double buffering")
    return found + [f"unlisted {kind}" for kind in sorted(scalar_work(compiled) - set(allowed))]
