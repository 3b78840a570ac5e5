"""GLM5-Next: its hyper-connections. Its head is a plain mean, and it has no hash router."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as stock

from ..ops.layer import hc_post
from .hyper_connection import Connection, enter_sublayer
from .patched import Patched

_NOT_FOR_LINEAR_ATTENTION = ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices")


class Glm5NextTextHyperConnection(Connection, stock.Glm5NextTextHyperConnection):
    pass


class Glm5NextTextDecoderLayer(Patched, stock.Glm5NextTextDecoderLayer):
    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        norm = stock.Glm5NextTextRMSNorm
        x, y, post, comb = enter_sublayer(self.attn_hc, self.input_layernorm, norm, hidden_states)
        if self.block_type == "linear_attention":
            kwargs = {name: value for name, value in kwargs.items() if name not in _NOT_FOR_LINEAR_ATTENTION}
            if "past_key_values" in kwargs:  # later releases call it `cache` throughout
                kwargs["cache_params"] = kwargs.pop("past_key_values")
            y, topk_indices = self.self_attn(hidden_states=y, **kwargs), None
        else:
            y, _, topk_indices = self.self_attn(hidden_states=y, **kwargs)
        x, y, post, comb = enter_sublayer(self.ffn_hc, self.post_attention_layernorm, norm, x, (y, post, comb))
        return hc_post(self.mlp(y), x, post, comb), topk_indices


REPLACEMENTS = {
    stock.Glm5NextTextHyperConnection: Glm5NextTextHyperConnection,
    stock.Glm5NextTextDecoderLayer: Glm5NextTextDecoderLayer,
}
