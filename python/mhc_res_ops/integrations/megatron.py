"""Megatron-Core's hyper-connection. Its streams are [sequence, batch, n*D], and it calls `comb` h_res."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel.random import CheckpointWithoutOutput
from megatron.core.transformer import hyper_connection as stock
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from ..ops.layer import hc_post, hc_pre, hc_pre_through
from .patched import Patched, check_connection


class HyperConnectionModule(Patched, stock.HyperConnectionModule):
    def check(self) -> None:
        check_connection(self.mapping_proj.weight, self.n, self.sinkhorn_iterations, self.sinkhorn_eps)
        if self.compute_h_eps != self.sinkhorn_eps:
            raise ValueError(f"compute_h_eps must be sinkhorn_eps, {self.sinkhorn_eps}, got {self.compute_h_eps}")

    def forward(
        self,
        hidden_states: Tensor,
        mhc_recompute_manager: Any = None,
        return_residual: bool = False,
        *,
        checkpoint_fn: Callable[..., Any] | None = None,
    ) -> tuple[Tensor, ...]:
        if mhc_recompute_manager is not None:
            if checkpoint_fn is not None:
                raise ValueError("checkpoint_fn must be None beside an mhc_recompute_manager")
            checkpoint_fn = CheckpointWithoutOutput(ckpt_manager=mhc_recompute_manager).checkpoint
        fn = self.mapping_proj.weight
        ensure_params_ready((fn,))  # an overlapped gather waits in the hook of mapping_proj, which is never called
        weights = fn, torch.cat([self.alpha_pre, self.alpha_post, self.alpha_res]), self.bias
        options: dict = {
            "sinkhorn_iters": self.sinkhorn_iterations,
            "eps": self.sinkhorn_eps,
            "rms_eps": self.norm_eps,
            "rms_eps_outside": not self.config.mhc_norm_eps_inside_sqrt,
        }
        x = hidden_states.unflatten(-1, (self.n, self.hidden_size))
        if checkpoint_fn is not None:
            y, post, comb = checkpoint_fn(lambda *inputs: hc_pre(*inputs, **options), x, *weights)
        elif return_residual:
            x, y, post, comb = hc_pre_through(x, *weights, **options)
        else:
            y, post, comb = hc_pre(x, *weights, **options)
        return (y, comb, post, x.flatten(-2)) if return_residual else (y, comb, post)

    def _compute_write(
        self, h_res: Tensor, original_residual: Tensor, h_post: Tensor, x: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        """Megatron calls this for each write, recomputed or not. Its dropout has a mask for each stream."""
        if options["training"] and options["dropout_prob"] > 0:
            return super()._compute_write(h_res, original_residual, h_post, x, bias, **options)
        streams = original_residual.unflatten(-1, (self.n, self.hidden_size))
        return hc_post(x if bias is None else x + bias, streams, h_post, h_res).flatten(-2)


REPLACEMENTS = {stock.HyperConnectionModule: HyperConnectionModule}
