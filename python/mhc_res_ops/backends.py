"""Which implementation serves a call: the device decides, unless the user has asked for one."""

import functools
import importlib.util
import re
from pathlib import Path

import torch

from . import ascend_chips
from .override import NAMES, VARIABLE
from .override import backend as backend  # pickles of release 0.1.0 look for it here

_OLDEST_TRITON = (3, 6)  # triton-ascend 3.2, which many Ascend images hold, has no tuples
_PACKAGES = {"cuda": "triton", "npu": "triton-ascend", "cpu": "triton"}
_EXTENSION = "mhc_res_ops._ascendc"
_BUILD = "source CANN's set_env.sh, then run `bash build.sh`"
_REFERENCE = f"The reference backend runs anywhere, more slowly: set {VARIABLE}=reference."


def takes_reference(name: str | None, device: torch.device) -> bool:
    """Whether PyTorch, and not a kernel, serves a call on `device` when `name` is asked for."""
    return name == "reference" or (name is None and device.type == "cpu")


@functools.cache
def _triton_folder() -> Path | None:
    """Where Triton is. It is read and not imported, since a Triton that we cannot use may not import either."""
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def installed_triton() -> str | None:
    """The kind of device that the installed Triton is for: "npu", "cuda", or None without one."""
    if (folder := _triton_folder()) is None:
        return None
    return "npu" if (folder / "backends/ascend/compiler.py").exists() else "cuda"


@functools.cache
def _triton_version() -> tuple[int, ...]:
    """The major and minor version in Triton's folder, which several packages write to; empty without one."""
    folder = _triton_folder()
    found = folder and re.search(r"__version__ = .(\d+)\.(\d+)", (folder / "__init__.py").read_text())
    return tuple(map(int, found.groups())) if found else ()


@functools.cache
def interpreted() -> bool:
    """Whether Triton runs kernels in its interpreter, as TRITON_INTERPRET=1 asks."""
    return importlib.import_module("triton").knobs.runtime.interpret


def triton_problem(kind: str) -> str | None:
    """Why the installed Triton cannot serve this kind of device, and what to do about it; None if it can."""
    installed = installed_triton()
    if installed and kind in ("cpu", installed) and _triton_version() >= _OLDEST_TRITON:
        return None
    found = f"{_PACKAGES[installed]} {'.'.join(map(str, _triton_version()))}" if installed else "no Triton"
    needed = f"{_PACKAGES[kind]}>={'.'.join(map(str, _OLDEST_TRITON))}"
    return (
        f"the kernels for {kind} tensors need {needed}, and {found} is installed: "
        f"run `pip uninstall -y triton triton-ascend && pip install '{needed}'`. {_REFERENCE}"
    )


def triton_serves(device: torch.device) -> bool:
    """Whether the installed Triton can run our kernels on `device`. On a CPU, that takes its interpreter."""
    kind = device.type
    return kind in _PACKAGES and triton_problem(kind) is None and (kind != "cpu" or interpreted())


def chip_name(device: torch.device) -> str:
    """The name that the driver gives an NPU or a GPU."""
    return torch.get_device_module(device).get_device_name(device)


def _require_known_chip(device: torch.device) -> None:
    # ROCm's torch calls its devices "cuda" too, but the kernels for those hold NVIDIA's assembly.
    if (device.type == "cuda" and torch.version.hip) or (
        device.type == "npu" and ascend_chips.architecture(chip_name(device)) is None
    ):
        raise RuntimeError(
            f"there are no kernels for {chip_name(device)}: they are for NVIDIA GPUs and for Ascend "
            f"{ascend_chips.FAMILIES}. {_REFERENCE}"
        )


def _require_extension_for(device: torch.device) -> None:
    built_for, chip = importlib.import_module(_EXTENSION).architecture, chip_name(device)
    if built_for != (needed := ascend_chips.architecture(chip)):
        raise RuntimeError(f"the AscendC extension is built for {built_for}, but {chip} needs {needed}: {_BUILD}")


@functools.cache
def resolve(name: str | None, device: torch.device, has_ascendc: bool = False) -> str:
    """The backend that runs an op on `device`. An op without an AscendC kernel takes Triton in its place."""
    kind = device.type
    if name is not None and name not in NAMES:
        raise ValueError(f"{VARIABLE} must be one of {NAMES}, got {name!r}")
    if takes_reference(name, device):
        return "reference"
    if kind not in _PACKAGES:
        raise ValueError(f"tensors must be on an npu, cuda or cpu device, got {device}; backend 'reference' takes any")
    if name == "ascendc" and kind != "npu":
        raise ValueError(f"backend 'ascendc' needs tensors on an npu device, got {device}")
    _require_known_chip(device)
    problem = triton_problem(kind)
    if has_ascendc and kind == "npu" and name != "triton":
        if importlib.util.find_spec(_EXTENSION):
            _require_extension_for(device)
            return "ascendc"
        if name == "ascendc" or problem:
            also = f". Without it, {problem}" if problem else ""
            raise RuntimeError(f"the AscendC extension is not built: {_BUILD}{also}")
    if problem:
        raise RuntimeError(problem)
    if kind == "cpu" and not interpreted():
        raise ValueError("backend 'triton' takes cpu tensors only if the process starts with TRITON_INTERPRET=1")
    return "triton"
