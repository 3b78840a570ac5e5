"""The hyper-connection that the models of transformers share, and a layer's way into a sublayer."""

from typing import Any

from torch import Tensor
from transformers.utils.versions import require_version

from ..ops.layer import hc_head, hc_post, hc_post_pre, hc_pre, hc_pre_through
from .patched import Patched, check_connection, fused_norm, is_bare, norm_eps

require_version("transformers>=5.10", "mhc_res_ops.patch needs a later transformers: pip install -U transformers")


class Connection(Patched):
    """A hyper-connection with the stock call, for hooks and other callers, and `run` for the fused ops."""

    def check(self: Any) -> None:
        check_connection(self.fn, self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps)

    def run(self: Any, op: Any, *sources: Tensor | None, **norm: Any) -> Any:
        """One of the layer's ops, with this module's parameters and the options that its config gave it."""
        iters, eps, rms_eps = self.hc_sinkhorn_iters, self.hc_eps, norm_eps(self.input_norm)
        return op(*sources, self.fn, self.scale, self.base, sinkhorn_iters=iters, eps=eps, rms_eps=rms_eps, **norm)

    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, ...]:
        y, post, comb = self.run(hc_pre, hidden_streams)
        return (post, y) if comb is None else (post, comb, y)


class Head(Patched):
    def forward(self: Any, x: Tensor) -> Tensor:
        return hc_head(x, self.hc_fn, self.hc_scale, self.hc_base, eps=self.eps, rms_eps=norm_eps(self.input_norm))


def enter_sublayer(
    connection: Any, norm: Any, stock_norm: Any, x: Tensor, after: tuple[Tensor, Tensor, Tensor | None] | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Apply the previous sublayer's (output, post, comb), collapse and normalise, in as few ops as is safe.

    Returns the streams, the sublayer's input, post and comb.
    """
    if not (is_bare(connection) and isinstance(connection, Connection)):
        x = x if after is None else hc_post(after[0], x, *after[1:])
        post, *matrix, y = connection(x)
        return x, norm(y), post, matrix[0] if matrix else None
    fused = fused_norm(norm, stock_norm)
    if after is None:
        x, y, post, comb = connection.run(hc_pre_through, x, **fused)
    else:
        x, y, post, comb = connection.run(hc_post_pre, after[0], x, *after[1:], **fused)
    return x, y if fused else norm(y), post, comb
