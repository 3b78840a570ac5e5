"""Modules that give one's own model hyper-connections.

Their parameters have the names and shapes of DeepSeek-V4's in transformers. Freshly initialised, and fed copies of one
embedding as streams, they are close to plain residual connections.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .ops import require
from .ops.dtensor import assign
from .ops.layer import hc_head, hc_post_pre, hc_pre
from .ops.layer_checks import MAX_WIDTH
from .ops.shifted import hc_shifted_post_pre, hc_shifted_pre
from .ops.split_sinkhorn import MAX_STREAMS, check_sinkhorn

__all__ = ["HyperConnection", "HyperHead", "ShiftedHyperConnection"]

_INITIAL_SCALE = 0.01  # the input's share in the logits: small, but enough to let the streams grow apart
_OFF_DIAGONAL = -4.0  # each of 4 streams starts by keeping 95% of itself
_After = tuple[Tensor, Tensor, Tensor | None]  # a sublayer's output, and its post and comb


class _Streams(torch.nn.Module):
    """What all the modules share."""

    # A module that was pickled by release 0.1.0 has none of these, and takes them from its class.
    post_scale, post_eps, rms_eps_outside = 2.0, 0.0, False

    def __init__(self, hidden_size: int, hc_mult: int, eps: float, rms_eps: float, rms_eps_outside: bool) -> None:
        require.integer("hidden_size", hidden_size, 1, MAX_WIDTH)
        require.integer("hc_mult", hc_mult, 1, MAX_STREAMS)
        require.number("eps", eps)
        require.number("rms_eps", rms_eps)
        require.flag("rms_eps_outside", rms_eps_outside)
        super().__init__()
        self.hidden_size, self.hc_mult, self.eps, self.rms_eps = hidden_size, hc_mult, eps, rms_eps
        self.rms_eps_outside = rms_eps_outside

    def _allocate(
        self, mixes: int, scales: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> list[Parameter]:
        shapes = (mixes, self.hc_mult * self.hidden_size), (mixes,), (scales,)
        return [Parameter(torch.empty(shape, device=device, dtype=dtype)) for shape in shapes]

    def _initialise(self, fn: Tensor, base: Tensor, scale: Tensor, later_logits: list[float]) -> None:
        """Mixes of variance 1, and a gate `pre` that averages the streams. A lone stream's gate is 0.9."""
        torch.nn.init.normal_(fn, std=fn.shape[1] ** -0.5)
        torch.nn.init.constant_(scale, _INITIAL_SCALE)
        pre = -math.log(max(self.hc_mult - 1, 1 / 9))
        assign(base, torch.tensor([pre] * self.hc_mult + later_logits, dtype=base.dtype, device=base.device))

    def _check(self, x: Tensor) -> None:
        require.tensor("x", x)
        if x.shape[-2:] != (self.hc_mult, self.hidden_size):
            raise require.wrong_shape("x", x, f"[..., {self.hc_mult}, {self.hidden_size}]")

    def extra_repr(self) -> str:
        usual = f"{self.hidden_size}, hc_mult={self.hc_mult}, eps={self.eps}, rms_eps={self.rms_eps}"
        rare = {name: getattr(self, name) for name in ("post_scale", "post_eps", "rms_eps_outside")}
        return usual + "".join(f", {name}={value}" for name, value in rare.items() if value != getattr(_Streams, name))


class _Connection(_Streams):
    """The parameters `fn`, `base` and `scale` of one sublayer, and its options."""

    def __init__(
        self,
        hidden_size: int,
        hc_mult: int = 4,
        *,
        sinkhorn_iters: int = 20,
        eps: float = 1e-6,
        rms_eps: float = 1e-6,
        convention: str = "deepseek",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        post_scale: float = 2.0,
        post_eps: float = 0.0,
        rms_eps_outside: bool = False,
        matrix: bool = True,
    ) -> None:
        check_sinkhorn(sinkhorn_iters, convention)
        require.flag("matrix", matrix)
        super().__init__(hidden_size, hc_mult, eps, rms_eps, rms_eps_outside)
        self.post_scale, self.post_eps = require.numbers(("post_scale", "post_eps"), (post_scale, post_eps))
        self.sinkhorn_iters, self.convention = sinkhorn_iters, convention
        mixes, scales = ((2 + hc_mult) * hc_mult, 3) if matrix else (2 * hc_mult, 2)
        self.fn, self.base, self.scale = self._allocate(mixes, scales, device, dtype)
        self.reset_parameters()

    @property
    def matrix(self) -> bool:
        return len(self.base) > 2 * self.hc_mult

    def reset_parameters(self) -> None:
        """The sublayer reads the mean of the streams, `post` is in the middle of its range, and `comb` is near I."""
        streams = range(self.hc_mult)
        comb = [0.0 if i == j else _OFF_DIAGONAL for i in streams for j in streams] if self.matrix else []
        self._initialise(self.fn, self.base, self.scale, [0.0] * self.hc_mult + comb)

    def _options(self, norm_weight: Tensor | None, norm_eps: float) -> dict[str, Any]:
        return {
            "sinkhorn_iters": self.sinkhorn_iters,
            "eps": self.eps,
            "rms_eps": self.rms_eps,
            "convention": self.convention,
            "norm_weight": norm_weight,
            "norm_eps": norm_eps,
            "post_scale": self.post_scale,
            "post_eps": self.post_eps,
            "rms_eps_outside": self.rms_eps_outside,
        }

    def extra_repr(self) -> str:
        sinkhorn = f"sinkhorn_iters={self.sinkhorn_iters}, convention={self.convention!r}"
        return f"{super().extra_repr()}, {sinkhorn if self.matrix else 'matrix=False'}"


def _checked_after(after: _After) -> _After:
    if not isinstance(after, (tuple, list)) or len(after) != 3:
        raise TypeError(f"after must be the three tensors (output, post, comb), got {type(after).__name__}")
    return after


class HyperConnection(_Connection):
    """The hyper-connection of one sublayer: `hc_pre` and `hc_post_pre` with their parameters.

    y, post, comb = attn_hc(x)
    x, y, post, comb = ffn_hc(x, after=(attention(y), post, comb))
    x = mhc_res_ops.hc_post(mlp(y), x, post, comb)

    With `matrix=False` the streams are not mixed, and `comb` is None.
    """

    def forward(
        self, x: Tensor, *, after: _After | None = None, norm_weight: Tensor | None = None, norm_eps: float = 1e-6
    ) -> tuple[Any, ...]:
        """Collapse the streams `x` [..., hc_mult, hidden_size] into the sublayer's input. Returns (y, post, comb).

        `after` is the previous sublayer's (output, post, comb). They are applied to `x` first, and the result is
        (new x, y, post, comb). With `norm_weight` [hidden_size], `y` is RMS-normalised and multiplied by it.
        """
        self._check(x)
        options = self._options(norm_weight, norm_eps)
        if after is None:
            return hc_pre(x, self.fn, self.scale, self.base, **options)
        f, post, comb = _checked_after(after)
        return hc_post_pre(f, x, post, comb, self.fn, self.scale, self.base, **options)


class ShiftedHyperConnection(_Connection):
    """`HyperConnection` for the shifted layer: `hc_shifted_pre` and `hc_shifted_post_pre` with their parameters.

    y, pre, post, comb = attn_hc(x, pre)
    x, y, pre, post, comb = ffn_hc(x, pre, after=(attention(y), post, comb))
    out = mhc_res_ops.hc_collapse(mhc_res_ops.hc_post(mlp(y), x, post, comb), pre)
    """

    def __init__(self, hidden_size: int, hc_mult: int = 4, **options: Any) -> None:
        """The `options` are those of `HyperConnection`, but for `matrix`."""
        super().__init__(hidden_size, hc_mult, **options, matrix=True)

    def forward(
        self,
        x: Tensor,
        pre: Tensor,
        *,
        after: _After | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-6,
    ) -> tuple[Tensor, ...]:
        """As `HyperConnection`, but it collapses with the previous sublayer's `pre`, and returns its own after `y`."""
        self._check(x)
        options = self._options(norm_weight, norm_eps)
        if after is None:
            return hc_shifted_pre(x, pre, self.fn, self.scale, self.base, **options)
        f, post, comb = _checked_after(after)
        return hc_shifted_post_pre(f, x, pre, post, comb, self.fn, self.scale, self.base, **options)


class HyperHead(_Streams):
    """The collapse after the last sublayer: `hc_head` with its parameters `hc_fn`, `hc_base` and `hc_scale`."""

    def __init__(
        self,
        hidden_size: int,
        hc_mult: int = 4,
        *,
        eps: float = 1e-6,
        rms_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        rms_eps_outside: bool = False,
    ) -> None:
        super().__init__(hidden_size, hc_mult, eps, rms_eps, rms_eps_outside)
        self.hc_fn, self.hc_base, self.hc_scale = self._allocate(hc_mult, 1, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The result is the mean of the streams."""
        self._initialise(self.hc_fn, self.hc_base, self.hc_scale, [])

    def forward(self, x: Tensor) -> Tensor:
        """[..., hc_mult, hidden_size] -> [..., hidden_size]."""
        self._check(x)
        options: dict = {"eps": self.eps, "rms_eps": self.rms_eps, "rms_eps_outside": self.rms_eps_outside}
        return hc_head(x, self.hc_fn, self.hc_scale, self.hc_base, **options)
