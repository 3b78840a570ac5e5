"""Hyper-connection kernels with one PyTorch API for Ascend NPUs, NVIDIA GPUs and CPUs."""

from . import reference
from .backends import backend
from .ops.mhc_res import mhc_res, mhc_res_einsum

__all__ = ["backend", "mhc_res", "mhc_res_einsum", "reference"]
