"""DeepSeek-V4: its hyper-connections, head and hash router."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from ..ops.hash_topk import check_routing_table, hash_topk
from ..ops.layer import hc_post
from .hyper_connection import Connection, Head, enter_sublayer
from .patched import Patched


class DeepseekV4HyperConnection(Connection, stock.DeepseekV4HyperConnection):
    pass


class DeepseekV4HyperHead(Head, stock.DeepseekV4HyperHead):
    pass


class DeepseekV4HashRouter(Patched, stock.DeepseekV4HashRouter):
    optional = True  # expert parallelism wraps the router's forward

    def check(self) -> None:
        if not self.tid2eid.is_meta:
            check_routing_table(self.tid2eid, self.num_experts)

    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(self.score_fn, SqrtSoftplusActivation):  # hash_topk has no other scoring function
            return super().forward(hidden_states, input_ids)
        logits = torch.nn.functional.linear(hidden_states.flatten(0, -2), self.weight)
        tokens = input_ids.flatten()
        # PyTorch's indexing refuses a token past the table, as in the stock router. Our kernel could only give NaN.
        experts = self.tid2eid[tokens].long()
        weights, _ = hash_topk(logits, tokens, self.tid2eid)
        return logits, (weights * self.routed_scaling_factor).to(logits.dtype), experts


class DeepseekV4DecoderLayer(Patched, stock.DeepseekV4DecoderLayer):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Tensor:
        norm = stock.DeepseekV4RMSNorm
        x, y, post, comb = enter_sublayer(self.attn_hc, self.input_layernorm, norm, hidden_states)
        y = self.self_attn(y, **kwargs)[0]
        x, y, post, comb = enter_sublayer(self.ffn_hc, self.post_attention_layernorm, norm, x, (y, post, comb))
        return hc_post(self.mlp(y, input_ids=input_ids), x, post, comb)


REPLACEMENTS = {
    stock.DeepseekV4HyperConnection: DeepseekV4HyperConnection,
    stock.DeepseekV4HyperHead: DeepseekV4HyperHead,
    stock.DeepseekV4HashRouter: DeepseekV4HashRouter,
    stock.DeepseekV4DecoderLayer: DeepseekV4DecoderLayer,
}
