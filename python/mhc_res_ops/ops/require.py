"""Argument checks. Each error names the argument, what it got and what is allowed."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_STRIDED = torch.strided
_INTS = (int, torch.SymInt)
_NUMBERS = (float, int, torch.SymFloat)


def tensor(
    name: str, value: object, dtypes: tuple[torch.dtype, ...] = FLOATS, device: torch.device | None = None
) -> None:
    """`value` is a dense tensor of one of `dtypes`, on `device` if that is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{name} must have dtype {allowed}, got {value.dtype}")
    if value.layout is not _STRIDED:
        raise TypeError(f"{name} must have layout torch.strided, got {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other tensors, got {value.device}")


def wrong_shape(name: str, value: Tensor, allowed: str) -> ValueError:
    """The error to raise for a tensor whose shape is not `allowed`."""
    return ValueError(f"{name} must have shape {allowed}, got {list(value.shape)}")


def shaped(
    name: str, value: Tensor, expected: tuple[int, ...], device: torch.device, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    """`tensor`, of this shape. Every call has several of these, so one test passes all that is right."""
    if not (
        isinstance(value, Tensor)
        and value.dtype in dtypes
        and value.layout is _STRIDED
        and value.device == device
        and value.shape == expected
    ):
        tensor(name, value, dtypes, device)
        raise wrong_shape(name, value, str(list(expected)))


def integer(name: str, value: object, least: int, most: int) -> None:
    if type(value) is bool or not isinstance(value, _INTS):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least or value > most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def number(name: str, value: Any, least: float = 0.0) -> float:
    """Returns `value`, for the caller to use in its place: under torch.compile it is then a constant.

    A kernel's plan holds its floats anyway, and Dynamo fails on a symbolic float that two checkpoints share.
    """
    if type(value) is not float and (type(value) is bool or not isinstance(value, _NUMBERS)):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    if is_dynamo_compiling():
        constant: Any = torch.fx.experimental.symbolic_shapes.guard_scalar
        value, least = constant(value), constant(least)
    if not least <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least {least}, got {value}")
    return value


def numbers(names: tuple[str, ...], values: tuple[float, ...]) -> tuple[float, ...]:
    """`number` for each. The layer has five, so one loop passes all that is right."""
    if not is_dynamo_compiling():
        for value in values:
            if type(value) is not float or not 0.0 <= value < math.inf:
                break
        else:
            return values
    return tuple(map(number, names, values))


def flag(name: str, value: object) -> None:
    if type(value) is not bool:
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


def choice(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")


def kept_by_kernels(kept: Tensor) -> None:
    """`kept` is from the kernels' forward. The reference leaves it empty, and a backward kernel would read past it."""
    if not kept.shape[-1]:
        raise RuntimeError(
            "a checkpoint ran its forward again on another backend; call backward() outside `with mhc_res_ops.backend`"
        )
