"""Registration of the ops with torch.library, and their autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import takes_reference
from . import require

_library = torch.library.Library("mhc_res_ops", "DEF")

Function = Callable[..., Any]
_PLAIN = (Tensor, torch.nn.Parameter)


def _define(function: Function, fake: Function) -> Any:
    """Turn the function `_name` into the op mhc_res_ops::name, whose results `fake` describes.

    This does the work of torch.library.custom_op without its wrappers, which cost more than a small kernel takes.
    """
    name = function.__name__.removeprefix("_")
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mhc_res_ops::{name}", fake, lib=_library)
    return getattr(torch.ops.mhc_res_ops, name).default


def operator(fake: Function, tensors: int) -> Callable[[Function], Function]:
    """An op without a backward of its own, for a function whose first `tensors` arguments are its tensors."""

    def register(function: Function) -> Function:
        op = _define(function, fake)

        def call(*arguments: Any) -> Any:
            given = tuple(x for x in arguments[:tensors] if x is not None)
            # Batched gradients, as of a vectorised Jacobian, look plain but have no storage.
            plain = is_plain_eager(given) and all(map(torch._C._has_storage, given))
            return (function if plain else op)(*arguments)

        return call

    return register


def _pull_back(reference: Function, inputs: list[Any], grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """The gradients of `reference(*inputs)`, with None for each input that is not a floating tensor."""
    floating = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_floating_point()}
    given = {i: grad for i, grad in enumerate(grads) if grad is not None}

    def used_outputs(variables: dict[int, Tensor]) -> dict[int, Tensor]:
        outputs = reference(*(variables.get(i, x) for i, x in enumerate(inputs)))
        return {i: outputs[i] if isinstance(outputs, tuple) else outputs for i in given}

    with torch.autocast(inputs[0].device.type, enabled=False):
        (results,) = torch.func.vjp(used_outputs, floating)[1](given)
    return [results.get(i) for i in range(len(inputs))]


def is_plain_eager(tensors: tuple[Any, ...]) -> bool:
    """Whether nothing traces, transforms or subclasses this call, so that the dispatcher would only pass it on.

    Such calls skip the dispatcher, whose two trips into Python would double their cost.
    """
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if x is not None:
            if type(x) not in _PLAIN or x.is_neg():
                return False
            last = x  # all are on one device
    return not (
        last.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _check_npu_formats(function: Function, tensors: tuple[Tensor | None, ...]) -> None:
    for name, x in zip(function.__code__.co_varnames, tensors, strict=False):
        if x is not None and x.device.type == "npu":
            require.plain_format(name, x)


def differentiable(
    fake: Function, reference: Function, kernel_backward: Function, tensors: int, extras: int = 0
) -> Callable[[Function], Function]:
    """An op with a backward, for a function of `tensors` tensors, then its options, then the backend.

    The reference backend differentiates `reference(*tensors, *options)`. The others call
    `kernel_backward(ctx, *output gradients, *tensors, *options)`, which returns the leading inputs' gradient(s).
    An output that the loss does not use has the gradient None. The function's last `extras` outputs are for
    `kernel_backward` alone, which gets them after the options.
    """
    recorded_backward = once_differentiable(kernel_backward)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        kept = output[-extras:] if extras else ()
        ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*inputs[:tensors], *kept)
        ctx.options, ctx.backend = inputs[tensors:-1], inputs[-1]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, grads = ctx.saved_tensors, grads[: len(grads) - extras]
        inputs = [*saved[:tensors], *ctx.options]
        if all(grad is None for grad in grads):
            results = []
        elif takes_reference(ctx.backend, next(x for x in saved if x is not None).device):
            results = _pull_back(reference, inputs, grads)
        else:
            run = recorded_backward if torch.is_grad_enabled() else kernel_backward
            results = run(ctx, *grads, *inputs, *saved[tensors:])
            results = [results] if isinstance(results, Tensor) else results
        return tuple(
            results[i] if wanted and i < len(results) else None for i, wanted in enumerate(ctx.needs_input_grad)
        )

    def register(unchecked: Function) -> Function:
        @functools.wraps(unchecked)
        def function(*arguments: Any) -> Any:
            first = arguments[0] if arguments[0] is not None else arguments[1]
            if not (first.is_cuda or first.is_cpu or arguments[-1] == "reference"):
                _check_npu_formats(unchecked, arguments[:tensors])
            return unchecked(*arguments)

        op = _define(function, fake)
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = function(*arguments)
            setup_context(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        recorded: Any = type(function.__name__.removeprefix("_"), (torch.autograd.Function,), methods)

        def call(*arguments: Any) -> Any:
            inputs = arguments[:tensors]
            if not is_plain_eager(inputs):
                return op(*arguments)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
                return recorded.apply(*arguments)
            return function(*arguments)

        return call

    return register
