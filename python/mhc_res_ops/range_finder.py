"""The steps of `svd_lowrank` that the reference and the kernels share, in plain PyTorch.

For a tall matrix A, it starts from a random sketch, and takes 2 * iters + 1 steps:

    basis = orthonormal columns that span A @ basis, in even steps, or A^T @ basis, in odd ones

The last basis Q nearly spans the leading left vectors of A. So the SVD of the small Q^T A gives those of A.
"""

import math

import torch
from torch import Tensor

# The sketch's hash works modulo this prime. The square of twice it fits an int64.
_PRIME = 2**30 - 35
# One is added in each round of the hash. Any will do that is not small, and these are digits of pi.
_OFFSETS = (314159265, 358979323, 846264338, 327950288)
# Singular values under this many ulps of the largest are rounding noise.
_NOISE_ULPS = 8


def is_turned(x: Tensor) -> bool:
    """Whether A is the transpose of `x`."""
    return x.shape[-2] < x.shape[-1]


def normalised(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A, contiguous and divided by its largest magnitude so that no product overflows, and that divisor [..., 1, 1]."""
    a = (x.mT if is_turned(x) else x).to(dtype, copy=True, memory_format=torch.contiguous_format)
    sides = a.dim() - 2, a.dim() - 1  # a traced norm of an empty batch refuses negative dims
    peak = torch.linalg.vector_norm(a.detach(), math.inf, sides, keepdim=True)
    peak = peak.masked_fill(peak == 0, 1)
    return a.div_(peak), peak


def sketch(a: Tensor, width: int, seed: int) -> Tensor:
    """Values spread evenly over (-1, 1), as [..., columns of a, width]. They are the same for each matrix and device.

    PyTorch's generators differ by device, and a graph cannot capture one that it has not been told of. So each value
    is a hash of its place. Every round but the first adds a digit of the seed.
    """
    state = torch.arange(a.shape[-1] * width, device=a.device) % _PRIME
    for offset, digit in zip(_OFFSETS, (0, seed // _PRIME**2, seed // _PRIME, seed), strict=True):
        state = (state + (offset + digit) % _PRIME).square() % _PRIME
    values = (state - _PRIME // 2).float() * 2.0**-29
    return values.to(a.dtype).view(-1, width).expand(*a.shape[:-2], -1, -1)


def inverse_values(s: Tensor, rank: int, iters: int) -> Tensor:
    """1 / s for the singular values of a step's product, which is how fast each of its vectors turns as that changes.

    It is 0 for vectors so weak that the power steps leave nothing of them in the results. Their turning would only
    add magnified rounding errors to the gradient.
    """
    ulp = torch.finfo(s.dtype).eps
    weak = torch.maximum(s[..., rank - 1 : rank] * ulp ** (1 / (2 * iters + 1)), s[..., :1] * (_NOISE_ULPS * ulp))
    return s.reciprocal().masked_fill(s <= weak, 0)


def signs_of(vectors: Tensor) -> Tensor:
    """[..., 1, columns]: what makes the largest entry of each column positive."""
    most, least = vectors.detach().amax(-2, keepdim=True), vectors.detach().amin(-2, keepdim=True)
    return torch.ones_like(most).masked_fill(most < -least, -1)


def results(x: Tensor, u: Tensor, s: Tensor, vh: Tensor, peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of `x` from those of A, signed as `svd` signs them."""
    signs = signs_of(vh.mT)
    u, s, vh = u * signs, s * peak[..., 0], vh * signs.mT
    factors = (vh.mT, s, u.mT) if is_turned(x) else (u, s, vh)
    u, s, vh = (factor.to(x.dtype, copy=True, memory_format=torch.contiguous_format) for factor in factors)
    return u, s, vh
