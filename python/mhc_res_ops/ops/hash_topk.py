"""Hash routing."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..override import requested
from . import require
from .definition import Definition
from .library import backward_op, register

MAX_CHOSEN = 64
MAX_ROWS = 2**30  # of the table, and experts: both are indexed in 32 bits
INTEGERS = (torch.int32, torch.int64)


def hash_topk(
    router_logits: Tensor,
    input_ids: Tensor,
    tid2eid: Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    scoring_func: str = "sqrtsoftplus",
) -> tuple[Tensor, Tensor]:
    """Route each token to the experts in its row of `tid2eid`, weighted by sqrt(softplus(logit)), normalised.

    `router_logits` is [T, E], `input_ids` is [T] and `tid2eid` is [V, K]. Returns float32 weights and int32 expert ids,
    each [T, K + shared]. Shared experts get the ids E, E + 1, ... and the weight 1 / `routed_scaling_factor`.
    A negative token id is padding, with weights 0. A token id or table entry out of range gives NaN routed weights.
    """
    require.tensor("router_logits", router_logits)
    _check_table(tid2eid, router_logits.device)
    if router_logits.dim() != 2 or not 0 < router_logits.shape[1] <= MAX_ROWS:
        raise require.wrong_shape("router_logits", router_logits, "[T, E] with E from 1 to 2**30")
    require.shaped("input_ids", input_ids, router_logits.shape[:1], router_logits.device, INTEGERS)
    require.integer("num_fused_shared_experts", num_fused_shared_experts, 0, MAX_CHOSEN - tid2eid.shape[1])
    scaling = require.number("routed_scaling_factor", routed_scaling_factor, least=1e-30)
    require.choice("scoring_func", scoring_func, ("sqrtsoftplus",))
    return _call(router_logits, input_ids, tid2eid, num_fused_shared_experts, scaling, requested())


def check_routing_table(tid2eid: Tensor, num_experts: int) -> None:
    """Raise ValueError if an entry is outside [0, num_experts). This waits for the device: call it at load time."""
    _check_table(tid2eid)
    require.integer("num_experts", num_experts, 1, MAX_ROWS)
    table = tid2eid.cpu()
    outside = ((table < 0) | (table >= num_experts)).nonzero()
    if len(outside):
        row, column = outside[0].tolist()
        raise ValueError(
            f"tid2eid must hold experts from 0 to {num_experts - 1}, got {table[row, column].item()} at "
            f"[{row}, {column}] ({len(outside)} of {table.numel()} entries are out of range)"
        )


def _check_table(tid2eid: Tensor, device: torch.device | None = None) -> None:
    require.tensor("tid2eid", tid2eid, INTEGERS, device)
    if tid2eid.dim() != 2 or not (0 < tid2eid.shape[0] <= MAX_ROWS and 0 < tid2eid.shape[1] <= MAX_CHOSEN):
        raise require.wrong_shape("tid2eid", tid2eid, f"[V, K] with V from 1 to 2**30 and K from 1 to {MAX_CHOSEN}")


def _reference(logits: Tensor, input_ids: Tensor, table: Tensor, shared: int, scaling: float) -> tuple[Tensor, Tensor]:
    return reference.hash_topk(logits, input_ids, table, shared, scaling)


def _empty_outputs(logits: Tensor, table: Tensor, shared: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], table.shape[1] + shared
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _hash_topk(
    logits: Tensor, input_ids: Tensor, table: Tensor, shared: int, scaling: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    import mhc_res_ops.kernels.hash_topk as kernels

    weights, ids = _empty_outputs(logits, table, shared)
    kernels.forward(logits, input_ids, table, weights, ids, 1 / scaling)
    return weights, ids


@backward_op(fake=lambda logits, **_: logits.new_empty(logits.shape))
def _hash_topk_backward(grad_weights: Tensor, logits: Tensor, input_ids: Tensor, table: Tensor) -> Tensor:
    import mhc_res_ops.kernels.hash_topk as kernels

    return kernels.backward(logits, input_ids, table, grad_weights)


_call = register(
    Definition(
        kernel=_hash_topk,
        reference=_reference,
        fake=_empty_outputs,
        gradients=lambda named: {"logits": _hash_topk_backward(named)},
        outputs=("weights", "ids"),
        item_dims={"logits": 1, "input_ids": 0},
        fixed_dims=True,
        public_names={"logits": "router_logits", "table": "tid2eid"},
    )
)
