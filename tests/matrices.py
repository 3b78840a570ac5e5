"""Matrices that are hard to decompose."""

import torch

from support import DEVICE


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_spectrum(m, n, values):
    left, right = (torch.linalg.qr(noise(side, min(m, n))).Q for side in (m, n))
    return left * values @ right.T


def graded(m, n, decades):
    return with_spectrum(m, n, torch.logspace(0, -decades, min(m, n), dtype=torch.float64))


def of_rank(m, n, rank):
    return noise(m, rank) @ noise(rank, n)


KINDS = {
    "random": noise,
    "graded": lambda m, n: graded(m, n, 8),
    "clustered": lambda m, n: with_spectrum(m, n, 1 + 1e-5 * noise(min(m, n))),
    "repeated": lambda m, n: with_spectrum(m, n, 1 + torch.arange(min(m, n)) % 2),
    "rank 1": lambda m, n: of_rank(m, n, 1),
    "half rank": lambda m, n: of_rank(m, n, min(m, n) // 2),
    "zero": lambda m, n: torch.zeros(m, n),
    "ones": lambda m, n: torch.ones(m, n),
    "identity": lambda m, n: torch.eye(m, n),
    "nearly identity": lambda m, n: torch.eye(m, n) + 1e-6,
    "triangle of ones": lambda m, n: torch.ones(m, n).tril(),
    "zero rows": lambda m, n: noise(m, n) * (torch.arange(m) < min(m, n) // 2)[:, None],
    "equal rows": lambda m, n: noise(3, n)[torch.arange(m) % 3],
    "equal columns": lambda m, n: noise(m, 3)[:, torch.arange(n) % 3],
    "graded rows": lambda m, n: noise(m, n) * torch.logspace(0, -20, m)[:, None],
    "graded columns": lambda m, n: noise(m, n) * torch.logspace(-20, 0, n),
    "signs": lambda m, n: noise(m, n).sign(),
}


def batch(kinds, m, n, scales=(1.0,)):
    matrices = [KINDS[kind](m, n).double() * scales[i % len(scales)] for i, kind in enumerate(kinds)]
    return torch.stack(matrices).float().to(DEVICE)
