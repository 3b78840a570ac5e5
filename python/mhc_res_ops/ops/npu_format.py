"""torch_npu can store a tensor in a blocked format, such as FRACTAL_NZ, which its strides do not describe."""

import functools
from typing import Any

import torch
from torch import Tensor

_ND = 2
_PLAIN = (0, 1, _ND, 30)  # NCHW, NHWC, ND, NCDHW


@functools.cache  # a look-up is faster than `device.type`
def applies(device: torch.device) -> bool:
    return device.type == "npu"


def require_plain(name: str, value: Tensor | None) -> None:
    """For an op's inputs, which the caller can convert once, where we would do it in every call."""
    if value is not None and (stored := torch.ops.npu.get_npu_format(value)) not in _PLAIN:
        raise ValueError(
            f"{name} must be stored in the ND format, got NPU format {stored}; "
            f"convert it with torch_npu.npu_format_cast({name}, {_ND})"
        )


def as_plain(value: Any) -> Any:
    """For the arguments of a backward. A gradient has whatever format the op after ours gave it."""
    if isinstance(value, Tensor) and torch.ops.npu.get_npu_format(value) not in _PLAIN:
        return torch.ops.npu.npu_format_cast(value, _ND)
    return value
