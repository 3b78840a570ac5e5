"""What a report from this machine must say about it."""

import importlib.metadata
import platform

import torch

from ..backends import chip_name

PACKAGES = ("mhc_res_ops", "torch", "torch_npu", "triton", "triton_ascend")


def describe(device: torch.device) -> str:
    """Two lines: the versions, and the device."""
    found = [f"{each.name} {each.version}" for name in PACKAGES for each in importlib.metadata.distributions(name=name)]
    versions = [f"Python {platform.python_version()}", *dict.fromkeys(found)]
    chip = "" if device.type == "cpu" else f"{chip_name(device)}, "
    if device.type == "npu":
        versions.append(f"CANN {torch.get_device_module(device).utils.get_cann_version() or 'of unknown version'}")
    return f"{', '.join(versions)}\ndevice: {device} ({chip}{platform.machine()})"
