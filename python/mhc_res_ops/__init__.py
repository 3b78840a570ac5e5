"""Hyper-connection kernels with one PyTorch API for Ascend NPUs, NVIDIA GPUs and CPUs."""

from . import reference
from .backends import backend
from .ops.hash_topk import check_routing_table, hash_topk
from .ops.layer import hc_head, hc_post, hc_post_pre, hc_pre
from .ops.mhc_res import mhc_res, mhc_res_einsum
from .ops.sinkhorn import sinkhorn
from .ops.split_sinkhorn import hc_split_sinkhorn

__all__ = [
    "backend",
    "check_routing_table",
    "hash_topk",
    "hc_head",
    "hc_post",
    "hc_post_pre",
    "hc_pre",
    "hc_split_sinkhorn",
    "mhc_res",
    "mhc_res_einsum",
    "reference",
    "sinkhorn",
]
