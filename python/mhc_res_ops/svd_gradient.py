"""The SVD's gradient, in plain PyTorch. kernels/svd/gradient.py computes the same.

It is that of torch.linalg.svd, which divides by the singular values and by their differences, with two changes for
matrices of short rank:

- Two equal values do no harm if the loss does not see their vectors. torch takes 0 / 0 there, and gives NaN.
- No value is zero. In a product such as U S Vh, a zero would wipe out the gradients of its vectors before they reach
  us, although the gradient of x depends on them. So a call that autograd records gets lifted values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# What stands for the largest value of a zero matrix. Its floor, times a small gradient, is still a normal float32.
LARGEST_OF_ZEROS = 2.0**-48


class Float16Floor(NamedTuple):
    """Float16 would round the usual floor to few bits or to zero. So there, a larger value stands for the largest."""

    gain: float = 2.0**13  # the floor rises to one ulp of float16, and so stays within the rounding of the largest,
    least: float = 1.0  # but is never under float16's smallest number,
    most: float = 2.0**10  # and need not rise past its smallest normal one. This also serves for a zero matrix.


FLOAT16_FLOOR = Float16Floor()


def _lifted(s: Tensor, precision: torch.dtype, float16: bool) -> Tensor:
    """The descending `s` [..., k], raised to a floor that falls from one ulp of the largest value towards half of one.

    Smaller values are rounding noise. The slope keeps them apart, where LAPACK would make them all equal.
    """
    k, largest = s.shape[-1], s[..., :1]
    slope = torch.finfo(precision).eps * (1 - torch.arange(k, dtype=s.dtype, device=s.device) / (2 * k))
    if float16:
        raised = (largest * FLOAT16_FLOOR.gain).clamp(FLOAT16_FLOOR.least, FLOAT16_FLOOR.most)
        largest = torch.maximum(largest, raised).masked_fill(largest == 0, FLOAT16_FLOOR.most)
    return torch.maximum(s, largest.masked_fill(largest == 0, LARGEST_OF_ZEROS) * slope)


def _gradient(u: Tensor, s: Tensor, vh: Tensor, grad_u: Tensor, grad_s: Tensor, grad_vh: Tensor) -> Tensor:
    s_i, s_j = s[..., :, None], s[..., None, :]
    a, b = u.mT @ grad_u, vh @ grad_vh.mT
    mean = s_i / 2 + s_j / 2  # no square or sum that could overflow
    mean = mean.masked_fill(mean == 0, 1)
    turn = (a - a.mT) * (s_j / mean / 2) + (b - b.mT) * (s_i / mean / 2)
    unseen = (a == 0) & (b == 0)
    harmless = (s_i == s_j) & unseen & unseen.mT | torch.eye(s.shape[-1], dtype=torch.bool, device=s.device)
    core = turn / (s_j - s_i).masked_fill(harmless, 1) + grad_s.diag_embed()
    # The longer side's vectors also move out of their span.
    if u.shape[-2] > s.shape[-1]:
        return (u @ core + _ratio(grad_u - u @ a, s_j)) @ vh
    if vh.shape[-1] > s.shape[-1]:
        return u @ (core @ vh + _ratio(grad_vh - b.mT @ vh, s_i))
    return u @ core @ vh


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, with 0 / 0 = 0."""
    return a / b.where((a != 0) | (b != 0), 1)


class _Factors(torch.autograd.Function):
    """Passes on the factors of x, and sends their gradients straight to x."""

    @staticmethod
    def forward(
        x: Tensor, u: Tensor, s: Tensor, vh: Tensor, lift: bool, float16: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return u.clone(), _lifted(s, x.dtype, float16) if lift else s.clone(), vh.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad_u: Tensor, grad_s: Tensor, grad_vh: Tensor) -> tuple[Tensor | None, ...]:
        u, s, vh = ctx.saved_tensors
        with torch.autocast(u.device.type, enabled=False):
            return _gradient(u, s, vh, grad_u, grad_s, grad_vh), None, None, None, None, None

    @staticmethod
    def vmap(
        info: Any, dims: Any, x: Tensor, u: Tensor, s: Tensor, vh: Tensor, lift: bool, float16: bool
    ) -> tuple[Any, int]:
        """Inside `vmap`, x does not show that it requires grad. Here it does."""
        x, u, s, vh = (each.movedim(dim, 0) for each, dim in zip((x, u, s, vh), dims, strict=False))
        return with_gradient(x, u, s, vh, lift, float16), 0

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor, of_u: Tensor, of_s: Tensor, of_vh: Tensor, *of_flags: None) -> tuple[Tensor, ...]:
        """Forward mode stays torch's."""
        return of_u, of_s, of_vh


def with_gradient(
    x: Tensor, u: Tensor, s: Tensor, vh: Tensor, lift: bool, float16: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole factors of x, with this file's gradient. S is lifted with `lift`, or if autograd records the call.

    `float16` says that the caller will round the factors to that.
    """
    if torch.compiler.is_dynamo_compiling():
        # Dynamo's copy of an autograd.Function has second derivatives of zero. So a compiled `reference.svd` keeps
        # torch's gradient. Dynamo does not look inside the op `svd`, which gets this one.
        return u, s, vh
    return _Factors.apply(x, u, s, vh, lift or (torch.is_grad_enabled() and x.requires_grad), float16)
