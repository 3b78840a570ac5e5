"""The check command: every op, forward and backward, against a known answer and float64."""

import importlib.metadata
import platform
from collections.abc import Sequence

import torch

from ..ops.require import FLOATS
from .compare import as_tuple, errors, placed, relative_error, rounding
from .entries import Entry

PACKAGES = ("mhc_res_ops", "torch", "torch_npu", "triton", "triton_ascend")
TOKENS = 37
KNOWN_ANSWER_TOLERANCE = 1e-5


def print_setup(device: torch.device) -> None:
    found = [d for name in PACKAGES for d in importlib.metadata.distributions(name=name)]
    print(", ".join(dict.fromkeys([f"Python {platform.python_version()}", *(f"{d.name} {d.version}" for d in found)])))
    name = platform.machine() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    print(f"device: {device} ({name})\n")


def _report(entry: Entry, device: torch.device, case: str, measured: Sequence[float], passed: bool) -> bool:
    figures = "".join(f"{error:>11.1e}" for error in measured)
    print(f"{entry.name:<19}{entry.backend(device):<11}{case:<14}{figures:<22}  {'ok' if passed else 'FAILED'}")
    return passed


def check(entries: Sequence[Entry], device: torch.device) -> bool:
    """Print each op's relative errors, and return whether all are within its tolerance."""
    print_setup(device)
    print(f"{'op':<19}{'backend':<11}{'case':<14}{'values':>11}{'gradients':>11}")
    results = []
    for entry in entries:
        arguments, index, answer = entry.known()
        error = relative_error(as_tuple(entry.function(*placed(arguments, device)))[index], answer)
        results.append(_report(entry, device, "known answer", [error], error <= KNOWN_ANSWER_TOLERANCE))
        cases = [(str(dtype).removeprefix("torch."), dtype, {"tokens": TOKENS}) for dtype in FLOATS]
        for case, dtype, sizes in cases + ([("large", torch.float32, entry.large)] if entry.large else []):
            torch.manual_seed(0)
            measured = errors(entry.function, entry.exact(dtype), entry.sample(dtype=dtype, **sizes), device)
            passed = all(
                error <= limit + rounding(result_dtype)
                for group, limit in zip(measured, entry.tolerance, strict=True)
                for error, result_dtype in group
            )
            worst = [max(error for error, _ in group) for group in measured]
            results.append(_report(entry, device, case, worst, passed))
    print(f"\n{results.count(True)} passed, {results.count(False)} failed")
    return all(results)
