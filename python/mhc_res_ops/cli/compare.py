"""Runs a function forward and backward, and measures it against its float64 reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def as_tuple(outputs: Tensor | Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Without the None that a layer with no matrix gives for comb."""
    return (outputs,) if isinstance(outputs, Tensor) else tuple(y for y in outputs if y is not None)


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def placed(arguments: Sequence[Any], device: torch.device | str, dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments on `device`, with each floating tensor a new leaf that requires grad."""
    moved = [x.detach().to(device) if isinstance(x, Tensor) else x for x in arguments]
    return [x.to(dtype or x.dtype).requires_grad_() if is_floating(x) else x for x in moved]


def random_grads(outputs: Sequence[Tensor]) -> list[Tensor]:
    """A gradient for each floating output, the same on every device."""
    generator = torch.Generator().manual_seed(1)
    floating = [y for y in outputs if y.is_floating_point()]
    return [torch.randn(y.shape, generator=generator, device="cpu").to(y.dtype).to(y.device) for y in floating]


def gradients(outputs: Sequence[Tensor], arguments: Sequence[Any], grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of each argument that requires one, given `grads` for the floating outputs."""
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    floating = [y for y in outputs if y.is_floating_point()]
    pairs = [(y, grad.to(y.device).to(y.dtype)) for y, grad in zip(floating, grads, strict=True) if y.requires_grad]
    return torch.autograd.grad([y for y, _ in pairs], leaves, [grad for _, grad in pairs], materialize_grads=True)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """||actual - expected|| / ||expected||; infinite for a NaN or another shape."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm() / expected.norm().clamp_min(1e-300)
    return error.nan_to_num(float("inf"), float("inf")).item()


def rounding(dtype: torch.dtype) -> float:
    """The most that rounding a float32 result to `dtype` adds to its relative error."""
    return torch.finfo(dtype).eps / 2 if dtype in (torch.bfloat16, torch.float16) else 0.0


def errors(
    function: Callable[..., Any], reference: Callable[..., Any], arguments: Sequence[Any], device: torch.device | str
) -> tuple[list[tuple[float, torch.dtype]], ...]:
    """(relative error, dtype) of each output, and of each gradient. The reference runs on the CPU."""
    ours, exact = placed(arguments, device), placed(arguments, "cpu", torch.float64)
    outputs, expected = as_tuple(function(*ours)), as_tuple(reference(*exact))
    grads = random_grads(outputs)
    pairs = (outputs, expected), (gradients(outputs, ours, grads), gradients(expected, exact, grads))
    return tuple([(relative_error(a, b), a.dtype) for a, b in zip(*pair, strict=True)] for pair in pairs)
