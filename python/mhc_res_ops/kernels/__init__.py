"""Triton kernels, with the maths written once for Ascend and NVIDIA. Importing any of them needs a Triton.

Each op has a folder. A file or folder named `ascend` or `nvidia` holds what only that chip needs, and the `target.py`
beside it picks one of the two and says what each must supply. docs/architecture.md has the map and a glossary.
"""

SVD_MAX_SIDE = 1024  # of the shorter side of a matrix; a power of two
SINKHORN_PROGRAM_SIDE = 256  # one program takes a matrix of up to this many rows and columns
