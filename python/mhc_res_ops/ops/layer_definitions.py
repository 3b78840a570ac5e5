"""The registered ops behind the functions of layer.py. All of them share one backward."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..backends import takes_reference
from ..kernels.layer.arguments import Gradients, Options, Sources, Weights, describe_outputs
from . import require
from .definition import Definition
from .library import backward_op, register, through_node

# The trailing dims of one token's item, in each of the `Sources`. DTensors are sharded as the first is.
ITEM_DIMS = {"x": 2, "f": 1, "post": 1, "comb": 2}
options_of = functools.lru_cache(maxsize=64)(Options)  # a look-up takes less time than making the tuple


@functools.cache
def kernels() -> ModuleType:
    """Imported on first use, since it imports Triton."""
    return importlib.import_module("mhc_res_ops.kernels.layer.target")


def _hc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    backend: str | None,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options = options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside)
    _, y, _, post, comb, stats = kernels().pre(Sources(x), Weights(fn, scale, base, norm_weight), options)
    return y, post, comb, stats


def _hc_post(f: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, backend: str | None) -> Tensor:
    return kernels().post(Sources(x, f, post, comb))


def _hc_post_pre(
    f: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    backend: str | None,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside)
    out, y, _, post, comb, stats = kernels().pre(
        Sources(x, f, post, comb), Weights(fn, scale, base, norm_weight), options
    )
    return out, y, post, comb, stats


def _hc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    eps: float,
    rms_eps: float,
    backend: str | None,
    rms_eps_outside: bool = False,
) -> tuple[Tensor, Tensor]:
    options = options_of(eps=eps, rms_eps=rms_eps, rms_eps_outside=rms_eps_outside)
    _, y, _, _, _, stats = kernels().pre(Sources(x), Weights(fn, scale, base), options)
    return y, stats


def no_stats(x: Tensor) -> Tensor:
    """The kernels keep statistics of each token for their backward. The reference needs none."""
    return x.new_empty(*x.shape[:-2], 0, dtype=torch.float32)


def _as_registered(x: Tensor, *outputs: Any) -> tuple[Tensor, ...]:
    """The reference's outputs, with an empty comb for None."""
    *others, comb = outputs
    return *others, x.new_empty(*x.shape[:-2], 0, 0, dtype=torch.float32) if comb is None else comb, no_stats(x)


def _reference_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return _as_registered(x, *reference.hc_pre(x, sinkhorn_iters=iters, **rest))


def _reference_post_pre(x: Tensor, iters: int, **rest: Any) -> tuple[Tensor, ...]:
    return _as_registered(x, *reference.hc_post_pre(x=x, sinkhorn_iters=iters, **rest))


def _reference_head(x: Tensor, **rest: Any) -> tuple[Tensor, ...]:
    return reference.hc_head(x, **rest), no_stats(x)


def fake(x: Tensor, fn: Tensor, backend: str | None, **rest: Any) -> tuple[Tensor, ...]:
    described = filter(None, describe_outputs(x.shape, x.dtype, fn.shape[0], "f" in rest, "pre" in rest))
    *outputs, stats = (x.new_empty(size, dtype=dtype) for size, dtype in described)
    return *outputs, no_stats(x) if takes_reference(backend, x.device) else stats


# After the gradients of x and f, the backward returns a flat float32 tensor for each of these pairs of inputs.
_PACKED = ("comb", "post"), ("fn", "norm_weight"), ("base", "scale")


def fake_backward(x: Tensor, f: Tensor | None, **named: Any) -> tuple[Tensor, ...]:
    def flat(*names: str) -> Tensor:
        return x.new_empty(sum(named[name].numel() for name in names if named[name] is not None), dtype=torch.float32)

    is_identity = named["fn"] is None and named["comb"] is None  # the gradient of x is then that of x'
    return (
        flat() if is_identity else x.new_empty(x.shape),
        flat() if f is None else f.new_empty(f.shape),
        *(flat(*pair) for pair in _PACKED),
    )


def wants_streams(backend: str | None, device: torch.device) -> bool:
    """Whether the backward of a fused op would read x'."""
    return not takes_reference(backend, device) and kernels().BACKWARD_READS_OUT


def kept_stats(stats: Tensor) -> Tensor:
    require.kept_by_kernels(stats)
    return stats.contiguous()  # `vmap` may have expanded it


@backward_op(fake_backward)
def _hc_layer_backward(
    grad_out: Tensor | None,
    grad_y: Tensor | None,
    grad_post: Tensor | None,
    grad_comb: Tensor | None,
    f: Tensor | None,
    x: Tensor,
    post: Tensor | None,
    comb: Tensor | None,
    fn: Tensor | None,
    scale: Tensor | None,
    base: Tensor | None,
    norm_weight: Tensor | None,
    stats: Tensor | None,
    iters: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    convention: str,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
    rms_eps_outside: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    found = kernels().backward(
        Gradients(grad_out, grad_y, grad_post, grad_comb),
        Sources(x, f, post, comb),
        Weights(fn, scale, base, norm_weight),
        options_of(iters, eps, rms_eps, norm_eps, convention, post_scale, post_eps, rms_eps_outside),
        None if stats is None else kept_stats(stats),
        out,
    )
    grad_x = x.new_empty(0, dtype=torch.float32) if found.x is None else found.x
    return grad_x, found.f, found.comb_and_post, found.fn_and_norm_weight, found.base_and_scale


# For the options that an op does not have. The schemas call one of them by a shorter name.
_UNUSED_OPTIONS = {**Options()._asdict(), "iters": Options().sinkhorn_iters}


def unpacked(named: dict[str, Any], grad_x: Tensor, grad_f: Tensor, *packed: Tensor) -> dict[str, Tensor | None]:
    """The gradients by the names of their inputs, from the results of a backward."""
    found: dict[str, Tensor | None] = {"x": grad_x, "f": grad_f}
    for flat, (first, second) in zip(packed, _PACKED, strict=True):
        one, other = named.get(first), named.get(second)
        of_one, of_other = (
            (flat, flat) if one is None or other is None else flat.split_with_sizes((one.numel(), other.numel()))
        )
        if one is not None:
            found[first] = of_one.view_as(one) if one.dim() > 1 else of_one
        if other is not None:
            found[second] = of_other.view_as(other) if other.dim() > 1 else of_other
    return found


def _gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    return unpacked(named, *_hc_layer_backward(_UNUSED_OPTIONS | named))


def _post_gradients(named: dict[str, Any]) -> dict[str, Tensor | None]:
    found = _gradients(named)
    return found | {"x": named["grad_out"]} if named["comb"] is None else found


_layer_op = functools.partial(Definition, gradients=_gradients, item_dims=ITEM_DIMS)
_PRE = _layer_op(_hc_pre, _reference_pre, fake, outputs=("y", "post", "comb"), kept=("stats",))

pre = register(_PRE)
post = register(
    _layer_op(
        _hc_post, reference.hc_post, lambda x, **_: x.new_empty(x.shape), outputs=("out",), gradients=_post_gradients
    )
)
post_pre = register(
    _layer_op(
        _hc_post_pre,
        _reference_post_pre,
        fake,
        outputs=("out", *_PRE.outputs),
        kept=_PRE.kept,
        wants_output=wants_streams,
    )
)
head = register(_layer_op(_hc_head, _reference_head, fake, outputs=("y",), kept=_PRE.kept))
pre_through = through_node(_PRE)
