"""The hyper-connection that transformers' DeepSeek-V4 and GLM5-Next share, and a layer's way into a sublayer."""

from typing import Any

from torch import Tensor
from transformers.utils.versions import require_version

from ..ops.internals import has_hooks
from ..ops.layer import hc_post, hc_post_pre, hc_pre, hc_pre_through
from .patched import Patched, check_connection

require_version("transformers>=5.10", "mhc_res_ops.patch needs a later transformers: pip install -U transformers")


def norm_eps(norm: Any) -> float:
    """The eps of an RMSNorm, whose name differs between classes and between releases."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


class Connection(Patched):
    """A hyper-connection with the stock call, for hooks and other callers, and `run` for the fused ops."""

    def check(self: Any) -> None:
        check_connection(self.fn, self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps)

    def run(self: Any, op: Any, *sources: Tensor, **norm: Any) -> Any:
        """One of the layer's ops, with this module's parameters and the options that its config gave it."""
        iters, eps, rms_eps = self.hc_sinkhorn_iters, self.hc_eps, norm_eps(self.input_norm)
        return op(*sources, self.fn, self.scale, self.base, sinkhorn_iters=iters, eps=eps, rms_eps=rms_eps, **norm)

    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, post, comb = self.run(hc_pre, hidden_streams)
        return post, comb, y


def _is_bare(module: Any) -> bool:
    """Whether a call would run its class's forward and nothing else, so that a fused op may stand in for it.

    Hooks expect to see the module's own inputs and outputs. Those of FSDP2 and device maps also fetch its weights.
    """
    return not has_hooks(module) and "forward" not in module.__dict__


def enter_sublayer(
    connection: Any, norm: Any, stock_norm: Any, x: Tensor, after: tuple[Tensor, Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Apply the previous sublayer's (output, post, comb), collapse and normalise, in as few ops as is safe.

    Returns the streams, the sublayer's input, post and comb.
    """
    if not (_is_bare(connection) and isinstance(connection, Connection)):
        x = x if after is None else hc_post(after[0], x, *after[1:])
        post, comb, y = connection(x)
        return x, norm(y), post, comb
    fuses_norm = _is_bare(norm) and type(norm) is stock_norm
    fused = {"norm_weight": norm.weight, "norm_eps": norm_eps(norm)} if fuses_norm else {}
    if after is None:
        x, y, post, comb = connection.run(hc_pre_through, x, **fused)
    else:
        x, y, post, comb = connection.run(hc_post_pre, after[0], x, *after[1:], **fused)
    return x, y if fuses_norm else norm(y), post, comb
