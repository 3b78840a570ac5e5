"""Our layer's ops, as torch_npu's own mHC ops compute them. They need a CANN and a chip that have those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def hc_pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keep = int(torch.is_grad_enabled())  # what their backward needs
    y, post, mixes, *_ = torch.ops.npu.npu_mhc_pre(x, fn, scale, base, out_flag=keep)
    return y, post, torch.ops.npu.npu_mhc_sinkhorn(mixes, out_flag=keep)[0]


def hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return torch.ops.npu.npu_mhc_post(x, comb, f, post)


def hc_post_pre(f: Tensor, x: Tensor, post: Tensor, comb: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    x = hc_post(f, x, post, comb)
    return x, *hc_pre(x, *weights)


OPS: dict[str, Callable[..., Any]] = {"hc_pre": hc_pre, "hc_post": hc_post, "hc_post_pre": hc_post_pre}
