"""Batched SVD by one-sided Jacobi, and its gradient.

launches.py      chooses between the two paths
jacobi.py        the rotations, on tiles as layout.py describes them
on_chip.py       small matrices, in one launch
blocks.py        larger ones, in rounds of block_pair.py's steps, between the two copies of copies.py
gradient.py      the backward, with the products of matmul.py
low_rank.py      `svd_lowrank`, from all of these
target.py        what nvidia/ and ascend/ each supply
"""

from .gradient import backward
from .launches import forward

__all__ = ["backward", "forward"]
