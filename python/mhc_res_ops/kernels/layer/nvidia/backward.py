"""Runs the backward: each token's inner products, its factors, the pass over the streams, and the partials' sums."""

import torch
from torch import Tensor

from ...common.partials import sum_partials
from ...runtime import allocate, buffer, empty
from ..arguments import Gradients, Options, PackedGradients, Sources, Weights
from ..factors import find_factors
from .backward_plan import plan_streams
from .inner_products import plan_inner_products
from .inputs import GradientStrides, as_streams, readable

BACKWARD_READS_OUT = False  # the kernels find x' again in registers
_NOTHING = buffer((0,), torch.float32)


def _joined(of_runs: list[Tensor], n: int) -> Tensor:
    """The gradients of comb, then post, for all tokens, from those for each run."""
    if len(of_runs) == 1:
        return of_runs[0]
    of_comb, of_post = zip(*[both.tensor_split([len(both) // (n + 1) * n]) for both in of_runs], strict=True)
    return torch.cat(of_comb + of_post)


def backward(
    grads: Gradients, sources: Sources, weights: Weights, options: Options, stats: Tensor | None, out: Tensor | None
) -> PackedGradients:
    x, f, x_shape = sources.x, sources.f, sources.x.shape
    weights = weights.contiguous()
    fn, norm_weight = weights.fn, weights.norm_weight
    tokens, n, width = x_shape[:-2].numel(), x_shape[-2], x_shape[-1]
    sources, strides = readable(sources, n, width)
    inputs = {"x": sources.x, "f": sources.f, "post": sources.post, "comb": sources.comb}
    grad_y = x.new_zeros(width).expand(tokens, width) if grads.y is None and fn is not None else grads.y
    grad_y, y_stride, _ = as_streams(grad_y, 1, width)
    grad_out, token_stride, stream_stride = as_streams(grads.out, n, width)
    grad_strides = GradientStrides(y_stride, token_stride, stream_stride)
    fn_rows, post_values = (
        0 if fn is None else fn.shape[0],
        0 if f is None else n if sources.comb is None else n * n + n,
    )
    shape = strides.shape(n, width, fn_rows, *grad_strides)

    if stats is None:  # hc_post alone
        factors, of_gates, of_pre = None, empty(x, 0), None
    else:
        products = empty(x, tokens, 2 * n)
        plan_inner_products(x.device, tokens, shape, strides, y_stride).run(
            grad_y=grad_y, norm_weight=norm_weight, stats=stats, products=products, **inputs
        )
        factors, of_gates, of_pre = find_factors(products, 2 * n, stats, grads, weights, options, shape)

    pre_alone = grad_out is None and norm_weight is None
    launches = plan_streams(x.device, tokens, shape, x.dtype, strides, grad_strides, fn_rows, post_values, pre_alone)
    prepared = launches.prepare.run(x, fn) if launches.prepare else None
    of_f = _NOTHING if f is None else buffer(f.shape, f.dtype)
    of_x = None if fn is None and sources.comb is None else buffer(x_shape, x.dtype)
    grad_x, grad_f, through_fn = allocate(x, (of_x, of_f, launches.through_fn))
    given = {"grad_out": grad_out, **inputs}
    if fn is not None:
        given.update(grad_y=grad_y, fn=fn, norm_weight=norm_weight, stats=stats, factors=factors)
    weight_values = (fn_rows * n + (norm_weight is not None)) * width

    of_runs, of_weights = [], None
    for run in launches.runs:
        if run.borrowed:
            token_partials = grad_x.view(-1)[run.borrowed].view(torch.float32).view(launches.slices, -1)
        else:
            token_partials = empty(x, launches.slices, run.tokens * post_values)
        weight_partials = empty(x, run.groups, weight_values)
        written = {"grad_x": grad_x, "grad_f": grad_f, "token_partials": token_partials}
        for chunk in run.chunks:
            if chunk.through_fn:
                chunk.through_fn.run(x=sources.x, fn=fn, prepared=prepared, factors=factors, through_fn=through_fn)
                chunk.sources.run(through_fn=through_fn, **given, **written)
            elif fn is None:
                chunk.sources.run(**given, **written)
            else:
                chunk.sources.run(prepared=prepared, weight_partials=weight_partials, **given, **written)
        if run.weights:
            run.weights.run(weight_partials=weight_partials, **given)
        of_runs.append(empty(x, 0) if f is None else sum_partials(token_partials))
        share = sum_partials(weight_partials)
        of_weights = share if of_weights is None else of_weights.add_(share)
        del token_partials, weight_partials, written, share  # before the next run allocates its own
    assert of_weights is not None
    return PackedGradients(grad_x, grad_f, _joined(of_runs, n), of_weights, of_gates, of_pre)
