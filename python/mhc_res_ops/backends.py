"""Which implementation serves a call: the device decides, unless the user has asked for one."""

import functools
import importlib.util
import re
from pathlib import Path

import torch

from .override import NAMES, VARIABLE

_OLDEST = {"cuda": (3, 5), "npu": (3, 6)}  # Triton; torch 2.9 brings 3.5, and triton-ascend 3.2 has no tuples
_INSTALL = {
    "cuda": "pip uninstall -y triton-ascend && pip install triton",
    "npu": "pip uninstall -y triton && pip install triton-ascend",
    "cpu": "pip install triton",
}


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
def triton_version() -> tuple[int, ...]:
    """The major and minor version in Triton's folder, which several packages write to; empty without one."""
    folder = _triton_folder()
    found = folder and re.search(r"__version__ = .(\d+)\.(\d+)", (folder / "__init__.py").read_text())
    return tuple(map(int, found.groups())) if found else ()


def triton_serves(device: torch.device) -> bool:
    """Whether the installed Triton can run our kernels on `device`. On a CPU, that takes its interpreter."""
    kind = installed_triton()
    if kind is None or triton_version() < _OLDEST[kind]:
        return False
    return interpreted() if device.type == "cpu" else device.type == kind


@functools.cache
def interpreted() -> bool:
    """Whether Triton runs kernels in its interpreter, as TRITON_INTERPRET=1 asks."""
    return importlib.import_module("triton").knobs.runtime.interpret


@functools.cache
def resolve(name: str | None, device: torch.device, has_ascendc: bool = False) -> str:
    """The backend that runs an op on `device`. An op without an AscendC kernel takes Triton in its place."""
    kind = device.type
    if name is not None and name not in NAMES:
        raise ValueError(f"{VARIABLE} must be one of {NAMES}, got {name!r}")
    if takes_reference(name, device):
        return "reference"
    if kind not in _INSTALL:
        raise ValueError(f"tensors must be on an npu, cuda or cpu device, got {device}; backend 'reference' takes any")
    if name == "ascendc" and kind != "npu":
        raise ValueError(f"backend 'ascendc' needs tensors on an npu device, got {device}")
    if has_ascendc and kind == "npu" and name != "triton":
        if importlib.util.find_spec("mhc_res_ops._ascendc"):
            return "ascendc"
        if name == "ascendc":
            raise RuntimeError("the AscendC extension is not built: source CANN's set_env.sh, then run `bash build.sh`")
    if installed_triton() is None or kind not in ("cpu", installed_triton()):
        raise RuntimeError(f"the Triton for {kind} tensors is not installed: run `{_INSTALL[kind]}`")
    if kind == "cpu" and not interpreted():
        raise ValueError("backend 'triton' takes cpu tensors only if the process starts with TRITON_INTERPRET=1")
    return "triton"
