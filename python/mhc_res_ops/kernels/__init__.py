"""Triton kernels, one source for Ascend and NVIDIA. Importing any of them needs a Triton."""

SVD_MAX_SIDE = 1024  # of the shorter side of a matrix; a power of two
