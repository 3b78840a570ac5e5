"""Batched SVD by one-sided Jacobi, and its gradient."""

from .gradient import backward, lift
from .launches import decompose

__all__ = ["backward", "decompose", "lift"]
