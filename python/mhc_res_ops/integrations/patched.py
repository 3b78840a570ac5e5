"""What our subclasses of every stack's stock modules share."""

from typing import Any

from torch import Tensor

from ..ops import require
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
