"""NeMo Automodel's DeepSeek-V4.1: its shifted hyper-connections, and the block that calls them."""

from typing import Any

import torch
from nemo_automodel.components.models.deepseek_v41 import layers
from nemo_automodel.components.models.deepseek_v41 import model as stock
from nemo_automodel.components.models.deepseek_v41.layers import DeepseekV41Mix as Mix
from torch import Tensor

from ..ops.shifted import hc_collapse, hc_shifted_post_pre, hc_shifted_pre, hc_shifted_pre_through
from .patched import Patched, check_connection, fused_norm, is_bare, post_in_dtype_of_f


class DeepseekV41HyperConnection(Patched, layers.DeepseekV41HyperConnection):
    """It has the three stock steps, for hooks and other callers, and `run` for the fused ops."""

    def check(self) -> None:
        check_connection(self.fn, self.streams, self.iterations, self.eps)

    def run(self, op: Any, *sources: Tensor, **norm: Any) -> Any:
        options = {"sinkhorn_iters": self.iterations, "eps": self.eps, "rms_eps": self.norm_eps}
        return op(*sources, self.fn, self.scale, self.base, **options, **norm)

    def forward(self, hidden_states: Tensor) -> Mix:
        any_pre = hidden_states.new_zeros(hidden_states.shape[:-1], dtype=torch.float32)  # only y depends on it
        return Mix(*self.run(hc_shifted_pre, hidden_states, any_pre)[1:])

    @staticmethod
    def collapse(hidden_states: Tensor, pre_mix: Tensor) -> Tensor:
        return hc_collapse(hidden_states, pre_mix)

    @staticmethod
    def expand(output: Tensor, residual: Tensor, mix: Mix) -> Tensor:
        return post_in_dtype_of_f(output, residual, mix.post, mix.comb)


def _enter_sublayer(
    connection: Any, norm: Any, x: Tensor, pre: Tensor, after: Any = None
) -> tuple[Tensor, Tensor, Mix]:
    """Apply the previous sublayer's (output, Mix), collapse and normalise, in as few ops as is safe.

    Returns the streams, the sublayer's input and its Mix.
    """
    fuses = is_bare(connection) and isinstance(connection, DeepseekV41HyperConnection)
    if after is not None and not (fuses and after[0].dtype == x.dtype):
        x, after = connection.expand(after[0], x, after[1]), None
    if not fuses:
        mix = connection(x)
        return x, norm(connection.collapse(x, pre)), mix
    fused = fused_norm(norm, layers.DeepseekV41RMSNorm)
    if after is None:
        x, y, *weights = connection.run(hc_shifted_pre_through, x, pre, **fused)
    else:
        f, mix = after
        x, y, *weights = connection.run(hc_shifted_post_pre, f, x, pre, mix.post, mix.comb, **fused)
    return x, y if fused else norm(y), Mix(*weights)


class DeepseekV41Block(Patched, stock.DeepseekV41Block):
    def forward(
        self,
        hidden_states: Tensor,
        pre_mix: Tensor,
        state: Any,
        *,
        attention_mask: Tensor | None = None,
        image_mask: Tensor | None = None,
        engram_hash_ids: Tensor | None = None,
        **for_attention: Any,
    ) -> tuple[Tensor, Tensor, Any]:
        if pre_mix.dtype != torch.float32:
            raise TypeError(f"pre_mix must be float32, got {pre_mix.dtype}: give FSDP cast_forward_inputs=False")
        padding = None if attention_mask is None else ~attention_mask.bool()
        if self.engram is not None:
            if engram_hash_ids is None:
                raise ValueError("engram_hash_ids must be given to a block with an Engram")
            left_out = [mask for mask in (padding, image_mask) if mask is not None]
            text = ~torch.stack(left_out).any(0) if left_out else None
            hidden_states = self.engram(hidden_states, engram_hash_ids, token_mask=text)
        x, y, mix = _enter_sublayer(self.attn_hc, self.attn_norm, hidden_states, pre_mix)
        attended = self.attn(y, state=state, attention_mask=attention_mask, **for_attention)
        x, y, mix = _enter_sublayer(self.ffn_hc, self.ffn_norm, x, mix.pre, (attended.hidden_states, mix))
        if isinstance(self.ffn.gate, stock.DeepseekV4VisionGate):  # it knows image tokens by 0, and text by -1
            self.ffn.gate.set_routing_context(None, None if image_mask is None else image_mask.int() - 1)
        return self.ffn_hc.expand(self.ffn(y, padding), x, mix), mix.pre, attended.state


REPLACEMENTS = {layers.DeepseekV41HyperConnection: DeepseekV41HyperConnection, stock.DeepseekV41Block: DeepseekV41Block}
