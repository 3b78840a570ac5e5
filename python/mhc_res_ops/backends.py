"""Which implementation serves a call: the device decides, unless the user has asked for one."""

import functools
import importlib.util

import torch

from .override import NAMES, VARIABLE

_INSTALL = {
    "cuda": "pip uninstall -y triton-ascend && pip install triton",
    "npu": "pip uninstall -y triton && pip install triton-ascend",
    "cpu": "pip install triton",
}


def takes_reference(name: str | None, device: torch.device) -> bool:
    """Whether PyTorch, and not a kernel, serves a call on `device` when `name` is asked for."""
    return name == "reference" or (name is None and device.type == "cpu")


@functools.cache
def installed_triton() -> str | None:
    """The kind of device that the installed Triton serves: "npu", "cuda", or None without one."""
    if importlib.util.find_spec("triton") is None:
        return None
    return "npu" if importlib.util.find_spec("triton.backends.ascend") else "cuda"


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
