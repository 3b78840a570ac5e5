"""The implementations that we are timed beside, each behind our own signature. docs/performance.md installs them."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mhc_res_ops
from mhc_res_ops import reference

Function = Callable[..., Any]


class Layer(NamedTuple):
    pre: Function
    post: Function
    fused: Function | None = None

    def post_pre(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        if self.fused:
            return self.fused(*arguments)
        x = self.post(*arguments[:4])
        return x, *self.pre(x, *arguments[4:])


def compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False)


def matmul_mhc_res(x: Tensor, h_res: Tensor) -> Tensor:
    """The fastest plain PyTorch form. It rounds h_res to x's dtype."""
    return (h_res.T.to(x.dtype) @ x.view(-1, len(h_res), x[0].numel())).view(x.shape)


def flag_gems_split_sinkhorn() -> Function:
    """Loaded from its own file, which needs none of the package's pinned dependencies."""
    package: Any = importlib.util.find_spec("flag_gems")
    spec: Any = importlib.util.spec_from_file_location(
        "flag_gems_sinkhorn", Path(package.origin).parent / "fused" / "mhc" / "hc_split_sinkhorn.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.hc_split_sinkhorn


def tile_kernels_split_sinkhorn(mixes: Tensor, scale: Tensor, base: Tensor, n: int) -> tuple[Tensor, ...]:
    from tile_kernels.modeling.mhc import ops

    pre, post, logits = ops.mhc_pre_split_mixes(mixes[None], scale, base, n, 2.0, 1e-6)
    return pre, post, ops.sinkhorn_normalize(logits, repeat=20)


def hyper_connections_sinkhorn(log_alpha: Tensor) -> Tensor:
    from hyper_connections.triton_sinkhorn import TritonSinkhornFunction

    return TritonSinkhornFunction.apply(log_alpha, 20)


SVDS: dict[str, Function] = {
    "ours": mhc_res_ops.svd,
    "gesvda": functools.partial(torch.linalg.svd, full_matrices=False, driver="gesvda"),
    "default driver": functools.partial(torch.linalg.svd, full_matrices=False),
}


def _tile_kernels_pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, ...]:
    from tile_kernels.modeling.mhc.functional import mhc_pre

    y, (post, comb) = mhc_pre(x, fn, scale, base, post_mult_value=2.0, sinkhorn_repeat=20)
    return y, post, comb


def _tile_kernels_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    from tile_kernels.modeling.mhc.functional import mhc_post

    return mhc_post(f, x, post.view(*x.shape[:-1], 1), comb)


def _liger_pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, ...]:
    from liger_kernel.transformers.functional import liger_mhc_coeffs, liger_mhc_pre

    pre, post, comb = liger_mhc_coeffs(x, fn.T.to(x.dtype).contiguous(), base, *scale, pre_eps=1e-6)
    return liger_mhc_pre(x, pre).to(x.dtype), post, comb


def _liger_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_mhc_post_res

    return liger_mhc_post_res(x, f, post, comb).to(x.dtype)


def _elementwise_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """The form that torch.compile fuses into one kernel."""
    mixed = x if comb is None else (comb[..., None] * x[..., None, :]).sum(-3)
    return (post[..., None] * f[..., None, :] + mixed).to(x.dtype)


# Streams are [1, tokens, 4, D], as TileKernels and Liger want them.
LAYERS = {
    "ours": Layer(mhc_res_ops.hc_pre, mhc_res_ops.hc_post, mhc_res_ops.hc_post_pre),
    "TileKernels": Layer(_tile_kernels_pre, _tile_kernels_post),
    "Liger": Layer(_liger_pre, _liger_post),
    "torch.compile": Layer(compiled(reference.hc_pre), compiled(_elementwise_post)),
}


def _vllm_shifted_post_pre(f: Tensor, x: Tensor, pre: Tensor, post: Tensor, comb: Tensor, *weights: Tensor) -> Any:
    from vllm.model_executor.kernels.mhc.tilelang import mhc_fused_post_pre_delayed_tilelang

    *gates, norm_weight = weights
    return mhc_fused_post_pre_delayed_tilelang(f, x, post, comb, *gates, 1e-6, 1e-6, 1e-6, 2.0, 20, pre, norm_weight)


def normed_layer(who: str, shifted: bool) -> Layer:
    """A layer whose functions take the weight of a norm last. vLLM's is the shifted fused op alone."""

    def normed(op: Function) -> Function:
        return lambda *arguments: op(*arguments[:-1], norm_weight=arguments[-1])

    def plain_post_pre(f: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *given_pre, post, comb, fn, scale, base, norm_weight = arguments
        x = _elementwise_post(f, x, post, comb)
        return x, *plain_pre(x, *given_pre, fn, scale, base, norm_weight=norm_weight)

    plain_pre: Function = reference.hc_shifted_pre if shifted else reference.hc_pre
    if who == "torch.compile":
        return Layer(compiled(normed(plain_pre)), compiled(_elementwise_post), compiled(plain_post_pre))
    pre, fused = (getattr(mhc_res_ops, ("hc_shifted_" if shifted else "hc_") + name) for name in ("pre", "post_pre"))
    return Layer(normed(pre), mhc_res_ops.hc_post, _vllm_shifted_post_pre if who == "vLLM" else normed(fused))
