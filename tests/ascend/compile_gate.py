"""Takes a recorded launch through triton-ascend's own compiler, as far as it goes without CANN, and lists its faults.

The last stage, from LLVM IR to a binary, needs CANN's `bisheng` and `ld.lld`. Stand-ins that write empty files take
their place, so the compiler's exit status speaks for all stages before that one.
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
SECONDS = 90  # the memory planner can search without end

_STAND_IN = '#!/bin/sh\nwhile [ $# -gt 1 ]; do [ "$1" = -o ] && : >"$2"; shift; done\nexit 0\n'
_GATHERED = re.compile("ExtractedLoadOrStore|indirect_(load|store)")
# Accesses without a mask. The 910B drops a mask that it cannot analyse, and so reads and writes out of bounds.
# A mask that is always true is dropped too, and counts as a fault.
_UNMASKED_IN_TRITON = re.compile(r"tt\.load %[\w#]+ [^,\n]*: tensor|tt\.store %[\w#]+, %[\w#]+ ")
_UNMASKED_IN_LINALG = re.compile(r"memref\.copy %reinterpret_cast|in writable %reinterpret_cast")
_SCALAR = {
    "scalar read": re.compile(r"memref\.load\b.*address_space<gm>"),
    "scalar write": re.compile(r"memref\.store\b.*address_space<gm>"),
    "scalar buffer access": re.compile(r"memref\.(load|store)\b.*address_space<ub>"),
    "scalar arithmetic": re.compile(r"\bcall @\w+_by_scalar\b"),
}


class _Finished(Exception):
    """Carries the compiler's finished process out of triton.compile."""


@dataclass
class Compiled:
    ok: bool
    log: str
    triton: str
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
        for program in work / "bisheng", work / "ld.lld":
            program.write_text(_STAND_IN)
            program.chmod(0o755)

        def run_compiler(command, environment, *_, **__):
            command = [*command, f"--save-temps={work}"]
            done = subprocess.run(command, env=environment, cwd=work, capture_output=True, text=True, timeout=SECONDS)
            raise _Finished(done)

        cube_cores = CHIPS[chip] // 2
        device = (chip, cube_cores, (False, cube_cores, CHIPS[chip]), None)  # what the compiler would ask the card
        environment = {"ASCEND_HOME_PATH": name, "TRITON_CACHE_DIR": str(work / "cache"), "ENABLE_PRINT_UB_BITS": "1"}
        environment["PATH"] = name + os.pathsep + os.environ["PATH"]
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(vendor, "_run_vendor_npubin", run_compiler),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            try:
                triton.compile(launch.source, target(chip), {**launch.options, "block_compile_context": device})
            except Exception as error:
                ok, log = _outcome(error)

        def read(pattern):
            return "".join(path.read_text() for path in work.rglob(pattern))

        return Compiled(ok, log, read("*.ttir"), read("*.ttadapter"), read("module.hivm.opt.mlir"))


def _outcome(error):
    """Whether the compiler succeeded, and its log; or the front end's error if the kernel never reached it."""
    while not isinstance(error, _Finished) and (error.__cause__ or error.__context__):
        error = error.__cause__ or error.__context__
    if not isinstance(error, _Finished):
        return False, f"error: {type(error).__name__}: {error}"
    (done,) = error.args
    return done.returncode == 0, done.stdout + done.stderr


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
    if not compiled.ok:
        errors = [line for line in compiled.log.splitlines() if "error" in line.lower()]
        return [*found, "does not compile: " + "\n".join(errors[:3])]
    assert compiled.linalg
    assert compiled.lowered
    if len(_UNMASKED_IN_LINALG.findall(compiled.linalg)) > len(_UNMASKED_IN_TRITON.findall(compiled.triton)):
        found.append("dropped mask")
    if "Ub overflow detected" in compiled.log:
        found.append("fits the Unified Buffer only without double buffering")
    return found + [f"unlisted {kind}" for kind in sorted(scalar_work(compiled) - set(allowed))]
