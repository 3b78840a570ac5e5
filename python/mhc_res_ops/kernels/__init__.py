"""Triton kernels, one source for Ascend and NVIDIA. Importing any of them needs a Triton."""
