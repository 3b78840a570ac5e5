"""`svd_lowrank` and its gradient, from the SVD's kernels. mhc_res_ops/range_finder.py has the method.

A step finds the basis Q = Y V / S of its product Y = Q S V^T. The results depend only on Q's span, so

    grad_Y = (grad_Q - Q Q^T grad_Q) / S @ V^T
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ... import range_finder
from ..runtime import empty
from . import gradient
from .launches import decompose
from .matmul import matmul

# The matrices are large, so one size of tile serves all of them, and little is compiled.
_product = functools.partial(matmul, largest_tiles=True)


class Settings(NamedTuple):
    rank: int
    oversample: int
    iters: int
    seed: int


class _Factors(NamedTuple):
    u: Tensor
    s: Tensor
    vh: Tensor


def _factors(y: Tensor, rank: int) -> _Factors:
    *batch, rows, columns = y.shape
    factors = _Factors(empty(y, *batch, rows, rank), empty(y, *batch, rank), empty(y, *batch, rank, columns))
    decompose(y, *factors)
    return factors


def _find_range(a: Tensor, settings: Settings) -> tuple[Tensor, list[_Factors]]:
    """The sketch, and the factors of each step's product."""
    width, steps = settings.rank + settings.oversample, []
    basis = sketch = range_finder.sketch(a, width, settings.seed).contiguous()
    for step in range(2 * settings.iters + 1):
        steps.append(_factors(_product(a, basis, "a" if step % 2 else ""), width))
        basis = steps[-1].u
    return sketch, steps


def forward(x: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    a, peak = range_finder.normalised(x, torch.float32)
    basis = _find_range(a, settings)[1][-1].u
    small = _factors(_product(basis, a, "a"), settings.rank)
    return range_finder.results(x, _product(basis, small.u), small.s, small.vh, peak)


def _scaled(grad: Tensor | None, factor: Tensor, turn: bool) -> Tensor | None:
    """Contiguous and float32."""
    return None if grad is None else ((grad.mT if turn else grad) * factor).contiguous()


def backward(
    grad_u: Tensor | None, grad_s: Tensor | None, grad_vh: Tensor | None, x: Tensor, settings: Settings
) -> Tensor:
    """It finds the bases again, so the forward keeps nothing."""
    (a, peak), rank, turned = range_finder.normalised(x, torch.float32), settings.rank, range_finder.is_turned(x)
    sketch, steps = _find_range(a, settings)
    basis = steps[-1].u
    small = _factors(_product(basis, a, "a"), basis.shape[-1])
    gradient.lift(small.s, empty(a, *small.s.shape))
    leading = small.u[..., :rank].contiguous()

    # A is x / peak, and S is multiplied by the peak again. So only the vectors' gradients are divided by it.
    factor = range_finder.signs_of(small.vh[..., :rank, :].mT) / peak
    grad_u, grad_vh = (grad_vh, grad_u) if turned else (grad_u, grad_vh)
    grad_u, grad_vh = _scaled(grad_u, factor, turned), _scaled(grad_vh, factor.mT, turned)
    grads = (
        None if grad_u is None else _product(basis, grad_u, "a"),
        None if grad_s is None else grad_s.float(),
        grad_vh,
    )
    grad_small = gradient.backward(grads, list(small), rank, torch.float32)
    grad_basis = _product(a, grad_small, "b")
    if grad_u is not None:
        grad_basis += _product(grad_u, leading, "b")

    # The gradient of A is the sum of left @ right^T over these pairs.
    pairs = [(basis, grad_small.mT)]
    for step, (u, s, vh) in reversed(list(enumerate(steps))):
        outside = grad_basis - _product(u, _product(u, grad_basis, "a"))
        grad_y = _product(outside * range_finder.inverse_values(s, rank, settings.iters)[..., None, :], vh)
        earlier = steps[step - 1].u if step else sketch
        pairs.append((earlier, grad_y) if step % 2 else (grad_y, earlier))
        if step:
            grad_basis = _product(a, grad_y, "" if step % 2 else "a")
    left, right = (torch.cat(side, -1).contiguous() for side in zip(*pairs, strict=True))
    return (_product(right, left, "b") if turned else _product(left, right, "b")).to(x.dtype)
