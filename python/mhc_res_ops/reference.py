"""Every op in plain PyTorch: the definition that the kernels are held to, and the CPU backend.

Arithmetic is float32, or float64 for float64 input, and is rounded once on the way out.
"""

from typing import Any

import torch
from torch import Tensor

from . import range_finder
from .svd_gradient import with_gradient


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mhc_res(x: Tensor, h_res: Tensor) -> Tensor:
    """out[b*N + t] = sum_r h_res[r, t] * x[b*N + r]."""
    tokens = _wide(x).unflatten(0, (-1, len(h_res))).transpose(1, 2)
    # A product for each token. With one for all, the gradient of h_res would be a running sum too long for float32.
    matrices = h_res.to(tokens.dtype).T.expand(*tokens.shape[:2], -1, -1)
    with torch.autocast(x.device.type, enabled=False):
        return (matrices @ tokens).transpose(1, 2).reshape(x.shape).to(x.dtype).contiguous()


def hc_split_sinkhorn(
    mixes: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int = 4,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    *,
    convention: str = "deepseek",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split each token's mixes into two gates and a matrix, and make the matrix doubly stochastic."""
    n, wide = hc_mult, _wide(mixes)
    parts, bases = wide.split([n, n, n * n], -1), hc_base.to(wide.dtype).split([n, n, n * n])
    pre, post, logits = (x * scale + base for x, scale, base in zip(parts, hc_scale.to(wide.dtype), bases, strict=True))
    logits = logits.unflatten(-1, (n, n))
    if convention == "deepseek":
        comb = logits.softmax(-1) + eps
    else:
        comb = (logits - logits.amax(-1, keepdim=True)).exp()
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
    for dim in [-2] + [-1, -2] * (sinkhorn_iters - 1):
        comb = comb / (comb.sum(dim, keepdim=True) + eps)
    pre, post, comb = (x.to(mixes.dtype).contiguous() for x in (pre.sigmoid() + eps, 2 * post.sigmoid(), comb))
    return pre, post, comb


def _rms_factor(x: Tensor, eps: float) -> Tensor:
    """Not by rsqrt, whose gradient cubes the result: that leaves float32's range for values of 1e15 or 1e-15."""
    return (x.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal()


def _mixes(x: Tensor, fn: Tensor, rms_eps: float, rms_eps_outside: bool) -> Tensor:
    flat = _wide(x).flatten(-2)
    with torch.autocast(x.device.type, enabled=False):
        projection = flat @ fn.to(flat.dtype).T
    if rms_eps_outside:  # unlike a root, a norm has a gradient at zero
        return projection / (torch.linalg.vector_norm(flat, dim=-1, keepdim=True) / flat.shape[-1] ** 0.5 + rms_eps)
    return projection * _rms_factor(flat, rms_eps)


def _gates(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    convention: str = "deepseek",
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """pre, post and comb from the streams. comb is None if `fn` has rows for the two gates alone."""
    n, mixes, comb = x.shape[-2], _mixes(x, fn, rms_eps, rms_eps_outside), None
    if len(fn) == 2 * n:
        logits = mixes * scale.to(mixes.dtype).repeat_interleave(n) + base.to(mixes.dtype)
        pre, post = logits[..., :n].sigmoid() + eps, 2 * logits[..., n:].sigmoid()
    else:
        pre, post, comb = hc_split_sinkhorn(mixes, scale, base, n, sinkhorn_iters, eps, convention=convention)
    return pre, post * (post_scale / 2) + post_eps, comb


def hc_collapse(x: Tensor, pre: Tensor, *, norm_weight: Tensor | None = None, norm_eps: float = 1e-6) -> Tensor:
    """y = sum_i pre[i] * x[i], then an RMSNorm if it has a weight."""
    wide = _wide(x)
    y = (pre.to(wide.dtype)[..., None] * wide).sum(-2)
    if norm_weight is not None:
        y = y * _rms_factor(y, norm_eps) * norm_weight.to(y.dtype)
    return y.to(x.dtype).contiguous()


def hc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    convention: str = "deepseek",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Collapse the streams [..., n, D] into a sublayer's input, and give the weights for `hc_post`."""
    wide, options = _wide(x), (sinkhorn_iters, eps, rms_eps, convention, post_scale, post_eps, rms_eps_outside)
    pre, post, comb = _gates(wide, fn, scale, base, *options)
    return hc_collapse(wide, pre, norm_weight=norm_weight, norm_eps=norm_eps).to(x.dtype), post, comb


def hc_shifted_pre(
    x: Tensor,
    pre: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Collapse the streams with the previous sublayer's `pre`, and give all three weights that they lead to."""
    wide = _wide(x)
    y = hc_collapse(wide, pre, norm_weight=norm_weight, norm_eps=norm_eps)
    return y.to(x.dtype), *_gates(wide, fn, scale, base, **options)


def hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """x'[j] = post[j] * f + sum_i comb[i, j] * x[i]. A `comb` of None is the identity."""
    wide = _wide(x)
    with torch.autocast(x.device.type, enabled=False):
        mixed = wide if comb is None else comb.to(wide.dtype).mT @ wide
    return (post.to(wide.dtype)[..., None] * f.to(wide.dtype)[..., None, :] + mixed).to(x.dtype).contiguous()


def _rounded_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> tuple[Tensor, Tensor]:
    """x', and the same values in the wide dtype, whose gradient is not rounded."""
    wide = hc_post(f, _wide(x), post, comb)
    return wide.to(x.dtype), wide + (wide.to(x.dtype) - wide).detach()


def hc_post_pre(
    f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, fn: Tensor, scale: Tensor, base: Tensor, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`hc_post`, then the next sublayer's `hc_pre` on the rounded streams."""
    out, rounded = _rounded_post(f, x, post, comb)
    y, post, comb = hc_pre(rounded, fn, scale, base, **options)
    return out, y.to(x.dtype), post, comb


def hc_shifted_post_pre(
    f: Tensor,
    x: Tensor,
    pre: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`hc_post`, then the next sublayer's `hc_shifted_pre` on the rounded streams."""
    out, rounded = _rounded_post(f, x, post, comb)
    y, pre, post, comb = hc_shifted_pre(rounded, pre, fn, scale, base, **options)
    return out, y.to(x.dtype), pre, post, comb


def hc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    eps: float = 1e-6,
    rms_eps: float = 1e-6,
    rms_eps_outside: bool = False,
) -> Tensor:
    """The last collapse of the streams: `hc_pre` with the gate `pre` alone."""
    wide = _wide(x)
    mixes = _mixes(wide, fn, rms_eps, rms_eps_outside)
    pre = (mixes * scale.to(wide.dtype) + base.to(wide.dtype)).sigmoid() + eps
    return hc_collapse(wide, pre).to(x.dtype)


def sinkhorn(log_alpha: Tensor, iters: int = 20) -> Tensor:
    """Normalise columns, then rows, `iters` times in the log domain."""
    x = _wide(log_alpha)
    for _ in range(iters):
        x = x.log_softmax(-2).log_softmax(-1)
    return x.exp().to(log_alpha.dtype).contiguous()


def hash_topk(
    router_logits: Tensor,
    input_ids: Tensor,
    tid2eid: Tensor,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 1.0,
    scoring_func: str = "sqrtsoftplus",
) -> tuple[Tensor, Tensor]:
    """Each token's experts come from a table; their weights are sqrt(softplus(logit)), normalised."""
    tokens, experts = router_logits.shape
    known = (input_ids >= 0) & (input_ids < len(tid2eid))
    ids = tid2eid[input_ids.where(known, 0)]
    exists = (ids >= 0) & (ids < experts)
    ids, routed = ids.where(exists, 0), (known & exists.all(-1))[:, None]
    logits = _wide(router_logits).gather(1, ids.long()).where(routed, 0)
    # Softplus underflows long before its logarithm does, which below -40 is the logit itself.
    log_softplus = torch.nn.functional.softplus(logits.clamp(min=-40), threshold=40).log().where(logits > -40, logits)
    weights = (log_softplus / 2).softmax(-1).where(routed, torch.nan)
    shared = torch.arange(experts, experts + num_fused_shared_experts, device=ids.device).expand(tokens, -1)
    weights = torch.cat([weights, weights.new_full(shared.shape, 1 / routed_scaling_factor)], 1)
    return weights.where(input_ids[:, None] >= 0, 0), torch.cat([ids.int(), shared.int()], 1)


def _decomposable(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with zeros for each matrix that is not finite, and a factor [..., 1]: NaN for those, 1 for the rest.

    On NVIDIA it is float64, as cuSOLVER's float32 is off by more than 2e-5 and overflows for large entries.
    """
    finite = x.isfinite().flatten(-2).all(-1, keepdim=True)
    wide, valid = x.double() if x.device.type == "cuda" else _wide(x), torch.where(finite, 1.0, torch.nan)
    return (wide * valid[..., None]).where(finite[..., None], 0), valid  # the product makes their gradient NaN too


def svd_factors(x: Tensor, rank: int | None, lift: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`svd`. With `lift`, S is as it would be if `x` required grad: see svd_gradient.py."""
    wide, valid = _decomposable(x)
    u, s, vh = torch.linalg.svd(wide, full_matrices=False)
    short = u if x.shape[-2] < x.shape[-1] else vh.mT
    signs = valid * range_finder.signs_of(short)[..., 0, :] if short.numel() else valid
    u, s, vh = u * signs[..., None, :], s * valid, vh * signs[..., None]
    u, s, vh = with_gradient(_wide(x), u, s, vh, lift, float16=x.dtype == torch.float16)
    factors = u[..., :rank], s[..., :rank], vh[..., :rank, :]
    u, s, vh = (factor.to(x.dtype, copy=True, memory_format=torch.contiguous_format) for factor in factors)
    return u, s, vh


def svd(x: Tensor, *, rank: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """x = U S Vh. Each singular vector of the shorter side has its largest entry positive."""
    return svd_factors(x, rank, lift=False)


def svdvals(x: Tensor) -> Tensor:
    """S of `svd`."""
    wide, valid = _decomposable(x)
    return (torch.linalg.svdvals(wide) * valid).to(x.dtype)


def svd_lowrank(
    x: Tensor, rank: int, *, oversample: int = 8, iters: int = 2, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd` of the part of x that lies in `rank + oversample` directions. range_finder.py says how those are found."""
    if rank + oversample >= min(x.shape[-2:]):
        return svd(x, rank=rank)
    wide, valid = _decomposable(x)
    a, peak = range_finder.normalised(wide, wide.dtype)
    basis = range_finder.sketch(a, rank + oversample, seed)
    with torch.autocast(x.device.type, enabled=False):
        for step in range(2 * iters + 1):
            y = (a.mT if step % 2 else a) @ basis
            u, s, vh = torch.linalg.svd(y.detach(), full_matrices=False)
            # The sum is u, and its span follows that of y. Unlike y it is well conditioned, even at short rank.
            turning = (y - y.detach()) @ (vh.mT * range_finder.inverse_values(s, rank, iters)[..., None, :])
            basis = torch.linalg.qr(u + turning).Q
        u, s, vh = svd_factors(basis.mT @ a, rank, lift=False)
        return range_finder.results(x, basis @ u * valid[..., None], s * valid, vh * valid[..., None], peak)
