"""Hy4: its hyper-connections, which have no matrix, and its head."""

from typing import Any

from torch import Tensor
from transformers.models.hy_v4 import modeling_hy_v4 as stock

from ..ops.layer import hc_post
from .hyper_connection import Connection, Head, enter_sublayer
from .patched import Patched, check_connection, norm_eps


class ConnectionWithoutMatrix(Connection):
    def check(self: Any) -> None:
        check_connection(self.fn, self.hc_mult, sinkhorn_iters=1, eps=self.hc_eps)

    def run(self: Any, op: Any, *sources: Tensor | None, **norm: Any) -> Any:
        gates = {"eps": self.hc_eps, "post_scale": self.hc_post_magnitude, "post_eps": self.hc_eps}
        weights = self.fn, self.scale, self.base
        return op(*sources, *weights, sinkhorn_iters=1, rms_eps=norm_eps(self.input_norm), **gates, **norm)


class Layer(Patched):
    stock_norm: type

    def forward(self: Any, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        x, y, post, _ = enter_sublayer(self.attn_hc, self.input_layernorm, self.stock_norm, hidden_states)
        y, _, topk_indices = self.self_attn(hidden_states=y, **kwargs)
        x, y, post, _ = enter_sublayer(self.ffn_hc, self.post_attention_layernorm, self.stock_norm, x, (y, post, None))
        return hc_post(self.mlp(y), x, post, None), topk_indices


class HYV4HyperConnection(ConnectionWithoutMatrix, stock.HYV4HyperConnection):
    pass


class HYV4HyperHead(Head, stock.HYV4HyperHead):
    pass


class HYV4DecoderLayer(Layer, stock.HYV4DecoderLayer):
    stock_norm = stock.HYV4RMSNorm


REPLACEMENTS = {
    stock.HYV4HyperConnection: HYV4HyperConnection,
    stock.HYV4HyperHead: HYV4HyperHead,
    stock.HYV4DecoderLayer: HYV4DecoderLayer,
}
