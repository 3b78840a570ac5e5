"""Every op in plain PyTorch: the definition that the kernels are held to, and the CPU backend.

Arithmetic is float32, or float64 for float64 input, and is rounded once on the way out.
"""

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mhc_res(x: Tensor, h_res: Tensor) -> Tensor:
    """out[b*N + t] = sum_r h_res[r, t] * x[b*N + r]."""
    streams = _wide(x).unflatten(0, (-1, len(h_res))).flatten(2)
    with torch.autocast(x.device.type, enabled=False):
        return (h_res.to(streams.dtype).T @ streams).reshape(x.shape).to(x.dtype)
