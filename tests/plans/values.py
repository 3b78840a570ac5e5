"""Runs a call forward and backward, and holds its results to float64 on the same device."""

import torch

from mhc_res_ops.cli.compare import is_floating, placed, rounding

# A result that is exactly zero, such as the gradient through a single weight, may be this far from it.
ZERO = 1e-5
ORTHOGONALITY = 5e-5


def _error(actual, expected):
    """In relative norm, unless nothing is expected. A NaN gives NaN, which passes no comparison."""
    size = expected.double().norm().item()
    return (actual.double() - expected.double()).norm().item() / size if size > ZERO * 1e-3 else 0.0


def _misses(what, results, exact, tolerance):
    for index, (actual, expected) in enumerate(zip(results, exact, strict=True)):
        if actual.shape != expected.shape:
            yield f"{what} {index} has shape {list(actual.shape)}"
        elif not actual.isfinite().all():
            yield f"{what} {index} is not finite"
        elif (error := _error(actual, expected)) > tolerance + rounding(actual.dtype):
            yield f"{what} {index} is {error:.1e} off"
        elif expected.double().norm() <= ZERO * 1e-3 and actual.abs().max() > ZERO:
            yield f"{what} {index} is not zero"


def _lone_values(count):
    """The places of the singular values that `_decomposable` sets apart: the first, the middle and the last."""
    return sorted({0, count // 2, count - 1})


def _decomposable(x):
    """Matrices like `x`. Vectors of close singular values are ill-conditioned, so three stand apart to be compared."""
    u, _, vh = torch.linalg.svd(x.cpu().double(), full_matrices=False)
    count = u.shape[-1]
    place = torch.arange(count, dtype=torch.float64)
    gaps_passed = sum((place >= lone).double() + (place > lone) for lone in _lone_values(count))
    return (u * (8 - gaps_passed - place / count) @ vh).to(x)


def _of_lone_values(factors, count):
    """Those parts of U, S and Vh, or of S alone. A singular value's gradient is as ill-conditioned as its vectors."""
    lone = [place for place in _lone_values(count) if place < factors[len(factors) // 2].shape[-1]]
    return [x[..., lone, :] if index == 2 else x[..., lone] for index, x in enumerate(factors)]


def _factor_misses(x, u, s, vh, tolerance):
    """What holds for all vectors, whatever their values."""
    allowed = 2 * rounding(u.dtype)
    u, s, vh, x = u.double(), s.double(), vh.double(), x.double()
    for name, gram in ("U", u.mT @ u), ("Vh", vh @ vh.mT):
        if not (gram - torch.eye(s.shape[-1], device=x.device)).abs().max() <= ORTHOGONALITY + allowed:
            yield f"{name} is not orthonormal"
    if not _error(u * s[..., None, :], x @ vh.mT) <= tolerance + allowed:
        yield "U S is not x V"
    if not (s.diff() <= 0).all():
        yield "S does not descend"


def misses(call, device):
    """What is wrong with the call's results; empty if they are as accurate as the op promises."""
    torch.manual_seed(0)
    with device:
        arguments = call.sample()
    if call.op.startswith("svd"):
        arguments[0] = _decomposable(arguments[0])
    ours, exact = call.viewed(placed(arguments, device)), placed(arguments, device, torch.float64)
    outputs = call.ours(*ours)
    if call.op.startswith("svd"):  # the reference's own is slow on a GPU
        expected = [y.to(device) for y in call.exact(exact[0].cpu(), *exact[1:])]
    else:
        expected = call.exact(*exact)
    of_values, of_gradients = call.entry.tolerance
    found = []
    if call.op.startswith("svd"):
        if call.op == "svd":
            found += _factor_misses(*arguments, *outputs, of_values)
        found += _misses("S", [outputs[len(outputs) // 2]], [expected[len(outputs) // 2]], of_values)
        outputs, expected = (_of_lone_values(each, min(arguments[0].shape[-2:])) for each in (outputs, expected))
    found += _misses("output", outputs, expected, of_values)
    if used := call.differentiated(outputs):
        grads = [torch.randn_like(y) for y in used]
        gradients = torch.autograd.grad(used, list(filter(is_floating, ours)), grads, materialize_grads=True)
        wide, leaves = [grad.double() for grad in grads], list(filter(is_floating, exact))
        expected = torch.autograd.grad(call.differentiated(expected), leaves, wide, materialize_grads=True)
        found += _misses("gradient", gradients, expected, of_gradients)
    return found
