"""Hyper-connection kernels with one PyTorch API for Ascend NPUs, NVIDIA GPUs and CPUs."""

from . import nn, reference
from .integrations import patch
from .ops.hash_topk import check_routing_table
from .ops.mhc_res import mhc_res_einsum
from .override import backend
from .sharding import (
    hash_topk,
    hc_head,
    hc_post,
    hc_post_pre,
    hc_pre,
    hc_split_sinkhorn,
    mhc_res,
    sinkhorn,
    svd,
    svdvals,
)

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
    "nn",
    "patch",
    "reference",
    "sinkhorn",
    "svd",
    "svdvals",
]
