"""Hyper-connection kernels with one PyTorch API for Ascend NPUs, NVIDIA GPUs and CPUs."""

from . import nn, reference
from .integrations import patch
from .ops.hash_topk import check_routing_table, hash_topk
from .ops.layer import hc_head, hc_post, hc_post_pre, hc_pre
from .ops.low_rank import svd_lowrank
from .ops.mhc_res import mhc_res, mhc_res_einsum
from .ops.shifted import hc_collapse, hc_shifted_post_pre, hc_shifted_pre
from .ops.sinkhorn import sinkhorn
from .ops.split_sinkhorn import hc_split_sinkhorn
from .ops.svd import svd, svdvals
from .override import backend

__version__ = "0.2.0"

__all__ = [
    "backend",
    "check_routing_table",
    "hash_topk",
    "hc_collapse",
    "hc_head",
    "hc_post",
    "hc_post_pre",
    "hc_pre",
    "hc_shifted_post_pre",
    "hc_shifted_pre",
    "hc_split_sinkhorn",
    "mhc_res",
    "mhc_res_einsum",
    "nn",
    "patch",
    "reference",
    "sinkhorn",
    "svd",
    "svd_lowrank",
    "svdvals",
]

# A pickle names a function by its module. With this one, it stays valid wherever the function moves.
for _name in set(__all__) - {"nn", "reference"}:
    globals()[_name].__module__ = __name__
