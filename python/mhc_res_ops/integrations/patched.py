"""What our subclasses of every stack's stock modules share."""

from typing import Any

import torch
from torch import Tensor

from ..ops import require
from ..ops.internals import has_hooks
from ..ops.layer import hc_post
from ..ops.split_sinkhorn import MAX_STREAMS, check_sinkhorn


class Patched:
    # Whether `patch` passes over a module whose forward something else has replaced, where it would otherwise refuse.
    optional = False

    def check(self: Any) -> None:
        """Raise if the ops cannot serve this module. `patch` calls it while the module still has its stock class."""

    def extra_repr(self) -> str:
        return "patched by mhc_res_ops"


def check_connection(fn: Tensor, streams: int, sinkhorn_iters: int, eps: float) -> None:
    require.tensor("fn", fn)
    require.integer("hc_mult", streams, 1, MAX_STREAMS)
    check_sinkhorn(sinkhorn_iters, "deepseek")
    require.number("eps", eps)


def norm_eps(norm: Any) -> float:
    """The eps of an RMSNorm, whose name differs between classes and between releases."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def is_bare(module: Any) -> bool:
    """Whether a call would run its class's forward and nothing else, so that a fused op may stand in for it.

    Hooks expect to see the module's own inputs and outputs. Those of FSDP2 and device maps also fetch its weights.
    """
    return not has_hooks(module) and "forward" not in module.__dict__


def fused_norm(norm: Any, stock_norm: Any) -> dict[str, Any]:
    """The options with which an op does the work of `norm`; none if that must be called by itself."""
    return (
        {"norm_weight": norm.weight, "norm_eps": norm_eps(norm)} if is_bare(norm) and type(norm) is stock_norm else {}
    )


def post_in_dtype_of_f(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """`hc_post`, for stacks in which the streams take the dtype of a sublayer's output."""
    return hc_post(f, x.to(torch.promote_types(x.dtype, f.dtype)), post, comb).to(f.dtype)
