"""Sinkhorn for large matrices, each of which is spread over the whole chip.

The state is a potential f for each row and g for each column, and the matrix is power(logits + f + g). An iteration is

    g -= logarithm(column sums * N / M);  f -= logarithm(row sums)

Each of these sums is at least 1 / N and at most M, so none needs a maximum taken first. A launch makes one iteration,
and reads the logits once. No program waits for another: it leaves its share of the column sums for the next launch.

panels.py      how a matrix is cut, and the loads and stores
iterations.py  the kernels that prepare the logits, iterate and write the result
gradient.py    those that walk back through the potentials
launches.py    the plan
"""

from .launches import backward, forward

__all__ = ["backward", "forward"]
