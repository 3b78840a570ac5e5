"""The backward's launches.

hc_post alone: the inner products of its sources with the gradient, then the gradients of the sources.
With hc_pre: the inner products of the streams with dy, each token's factors, the gradient of fn, that of the streams.
"""

import torch
from torch import Tensor

from ...common.partials import sum_partials
from ...runtime import Launch, empty, plan, programs
from ..arguments import Gradients, Options, PackedGradients, Sources, Weights
from ..factors import find_factors
from ..shape import shape_of
from .fn_gradient import write_fn_gradient
from .forward import contiguous, post, post_itemsize
from .inner_products import post_weight_gradients
from .norm_products import token_products
from .post import post_arguments, post_backward_kernel
from .stream_gradients import write_stream_gradients

BACKWARD_READS_OUT = True  # the cube can only take x' from memory


@plan
def _plan_post(device: torch.device, tokens: int, n: int, width: int, itemsize: int) -> Launch:
    arguments = post_arguments(device, tokens, n, width, itemsize)
    return Launch(post_backward_kernel, programs(arguments["pieces"], device), **arguments)


def backward(
    grads: Gradients, sources: Sources, weights: Weights, options: Options, stats: Tensor | None, out: Tensor | None
) -> PackedGradients:
    given, inputs, weights = contiguous(grads), contiguous(sources), weights.contiguous()
    x, f, fn, norm_weight = inputs["x"], inputs["f"], weights.fn, weights.norm_weight
    grad_x = None if fn is None and sources.comb is None else empty(x, *x.shape, dtype=x.dtype)
    grad_f = empty(x, 0) if f is None else empty(x, *f.shape, dtype=f.dtype)
    inputs["x"] = x = x.view(-1, *x.shape[-2:])
    tokens, n, width = x.shape
    sources = Sources(**inputs)
    if fn is None or stats is None:  # hc_post alone
        of_tokens = post_weight_gradients(None if sources.comb is None else x, f, given["out"].view(x.shape))
        launch = _plan_post(x.device, tokens, n, width, post_itemsize(sources))
        launch.run(grad_out=given["out"], post=sources.post, comb=sources.comb, grad_x=grad_x, grad_f=grad_f)
        return PackedGradients(grad_x, grad_f, of_tokens, empty(x, 0), empty(x, 0))

    streams = x if f is None else post(sources) if out is None else out.contiguous().view(x.shape)
    grad_y = x.new_zeros(tokens, width) if grads.y is None else given["y"]
    shape = shape_of(n, width, len(fn), 1)  # alignment is nothing that these kernels are compiled for
    products, stride = token_products(streams, grad_y, norm_weight, stats, shape)
    factors, of_gates, of_pre = find_factors(products, stride, stats, Gradients(**given), weights, options, shape)

    of_weights = empty(x, fn.numel() + (0 if norm_weight is None else width))
    write_fn_gradient(of_weights, streams, factors, shape, len(fn))
    missing = shape.MIXES - len(fn)  # the cube takes a row for each mix that there is room for
    of_tokens, norm_shares = write_stream_gradients(
        sources,
        shape,
        streams=streams,
        grad_out=given["out"],
        grad_y=grad_y,
        fn=torch.nn.functional.pad(fn.float(), (0, 0, 0, missing)) if missing else fn.float(),
        norm_weight=norm_weight,
        stats=stats,
        factors=factors,
        grad_x=grad_x,
        grad_f=None if f is None else grad_f,
    )
    if norm_shares is not None:
        sum_partials(norm_shares, out=of_weights[fn.numel() :])
    return PackedGradients(grad_x, grad_f, of_tokens, of_weights, of_gates, of_pre)
