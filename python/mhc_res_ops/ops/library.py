"""Registers the ops with torch.library, and picks the way that each call takes."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function_unary

from ..backends import resolve, takes_reference
from ..override import extend_to_checkpoint
from . import derivatives, dtensor, npu_format
from .definition import Definition, Function, op_name, parameter_names, tensor_names
from .internals import BEFORE_TRANSFORMS, below_autograd, dispatch_modes, in_forward_mode, in_transform

_library = torch.library.Library("mhc_res_ops", "DEF")

_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing traces, transforms or subclasses this call, so that the dispatcher would only pass it on.

    Such calls skip the dispatcher: see internals.py.
    """
    if is_compiling():
        return False
    for x in tensors:
        if x is not None:
            if type(x) not in _PLAIN or x.is_neg():
                return False
            last = x  # all are on one device
    return not (
        last.is_meta
        or dispatch_modes()
        or has_torch_function_unary(last)  # for a plain tensor, whether a TorchFunctionMode is active
        or in_transform()
        or in_forward_mode()
        or is_tracing()
    )


def passes_through(tensors: Sequence[Any], backend: str | None) -> bool:
    """Whether a `through_node` can take this call, and would save work."""
    return tensors[0].requires_grad and is_plain_eager(tensors) and not takes_reference(backend, tensors[0].device)


def _needs_node(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def _has_tangent(x: Tensor | None) -> bool:
    return x is not None and forward_ad.unpack_dual(x).tangent is not None


def _layers(x: Tensor) -> list[Tensor]:
    """`x` and the tensors inside it. Each transform wraps one, and hides whether that requires grad."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return [x] if inner is x else [x, *_layers(inner)]


def _completed(schema_of: Function) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """The dispatcher leaves out the last arguments if they have their defaults. The result puts them back."""
    defaults = tuple(parameter.default for parameter in inspect.signature(schema_of).parameters.values())
    return lambda arguments: arguments + defaults[len(arguments) :]


def _implement(schema_of: Function, function: Function, dispatch_key: str) -> None:
    """Where torch.compile gives up on a caller, it tries each function that the caller runs. It must not try these."""
    hidden = functools.cache(lambda: torch.compiler.disable(function))  # on first use, as it imports Dynamo
    completed = _completed(schema_of)
    _library.impl(op_name(schema_of), lambda *arguments: hidden()(*completed(arguments)), dispatch_key)


def _define(schema_of: Function, run: Function, fake: Function) -> Any:
    """The op mhc_res_ops::name, with the signature of the function `_name`.

    This does the work of torch.library.custom_op without its wrappers, which cost more than a small kernel takes.
    """
    name, names, completed = op_name(schema_of), parameter_names(schema_of), _completed(schema_of)

    def fake_by_name(*arguments: Any) -> Any:
        return fake(**dict(zip(names, completed(arguments), strict=True)))

    _library.define(name + torch.library.infer_schema(schema_of, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    _implement(schema_of, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mhc_res_ops::{name}", fake_by_name, lib=_library)
    return getattr(torch.ops.mhc_res_ops, name).default


def on_backend(definition: Definition) -> Function:
    """The op as a function of plain tensors, without autograd."""
    backend_at = definition.arguments.index("backend")

    def run(*arguments: Any) -> Any:
        device, backend = arguments[0].device, arguments[backend_at]
        if backend is not None:
            extend_to_checkpoint()
        if resolve(backend, device, definition.has_ascendc) == "reference":
            output = definition.run_reference(definition.named(arguments))
            # Autograd lets nobody change a view in place if an op returned it.
            return output.detach() if isinstance(output, Tensor) else output
        if npu_format.applies(device):
            for name, x in zip(definition.tensors, arguments, strict=False):
                npu_format.require_plain(definition.public_name(name), x)
        return definition.kernel(*arguments)

    return run


def through_node(definition: Definition) -> Function:
    """The op with its first input as a further, first output, whose gradient arrives as `grad_out`.

    A registered op cannot return its input, so this is only a node, for calls that `passes_through` allows.
    """
    run, longer = on_backend(definition), dataclasses.replace(definition, outputs=("out", *definition.outputs))
    return derivatives.eager_node(longer, lambda x, *rest: (x, *run(x, *rest))).apply


def register(definition: Definition) -> Function:
    """Register the op. Returns the function to call with its checked arguments, in the order of its schema."""
    tensors, run = len(definition.tensors), on_backend(definition)
    op = _define(definition.kernel, run, definition.fake)

    def without_autograd(*arguments: Any) -> Any:
        with below_autograd():
            return op(*arguments)

    eager = derivatives.eager_node(definition, run)
    dispatched = derivatives.dispatched_node(definition, op, without_autograd)

    def is_left_to_pytorch(arguments: tuple[Any, ...]) -> bool:
        """To find tangents, PyTorch must see the reference's steps. Our nodes refuse them."""
        if not (in_forward_mode() and takes_reference(definition.named(arguments)["backend"], arguments[0].device)):
            return False
        return in_transform() or any(_has_tangent(x) for x in arguments[:tensors])

    def with_node(*arguments: Any) -> Any:
        if is_left_to_pytorch(arguments):
            return definition.run_reference(definition.named(arguments))
        layers = [layer for x in arguments[:tensors] if x is not None for layer in _layers(x)]
        return dispatched.apply(*definition.as_recorded(arguments) if _needs_node(layers) else arguments)

    def with_autograd(*arguments: Any) -> Any:
        # A graph that is being traced may hold tangents that only a node would notice.
        traced = is_compiling() or dispatch_modes()
        differentiated = traced or in_forward_mode() or _needs_node(arguments[:tensors])
        return (with_node if differentiated else without_autograd)(*arguments)

    # Compiled and exported programs call the op itself, so it must know all of this.
    _implement(definition.kernel, with_autograd, "Autograd")
    _implement(definition.kernel, with_node, BEFORE_TRANSFORMS)

    def through_dispatcher(*arguments: Any) -> Any:
        if is_left_to_pytorch(arguments):  # a compiled graph's own tangents show only here, while Dynamo traces it
            return definition.run_reference(definition.named(arguments))
        return op(*arguments)

    def call(*arguments: Any) -> Any:
        inputs = arguments[:tensors]
        if is_plain_eager(inputs):
            return eager.apply(*arguments) if _needs_node(inputs) else run(*arguments)
        if any(dtensor.is_dtensor(x) for x in inputs):
            # An eager node may hold an output, and would not notice a change that is made through a DTensor.
            return dtensor.on_shards(definition, through_dispatcher, definition.named(arguments))
        return through_dispatcher(*arguments)

    return call


def _have_memory(tensors: Sequence[Tensor | None]) -> bool:
    """The batched gradients of a vectorised Jacobian look plain, but only the dispatcher can take them apart."""
    try:
        for x in tensors:
            if x is not None:
                x.data_ptr()
    except RuntimeError:
        return False
    return True


def backward_op(fake: Function) -> Callable[[Function], Callable[[Mapping[str, Any]], Any]]:
    """Register a function that launches an op's backward kernels. It has several tensors, and `fake` gets names.

    The result takes a mapping, and picks the function's arguments from it. Those that it lacks are None.
    """

    def decorate(function: Function) -> Callable[[Mapping[str, Any]], Any]:
        names = parameter_names(function)
        tensors_among = operator.itemgetter(*map(names.index, tensor_names(function)))

        def run(*arguments: Any) -> Any:
            for x in arguments:
                if x is not None:
                    break
            return function(*map(npu_format.as_plain, arguments) if npu_format.applies(x.device) else arguments)

        op = _define(function, run, fake)
        torch.library.register_autograd(op, derivatives.refuse_second_derivative, lib=_library)

        def call(named: Mapping[str, Any]) -> Any:
            arguments = tuple(map(named.get, names))
            inputs = tensors_among(arguments)
            return (run if is_plain_eager(inputs) and _have_memory(inputs) else op)(*arguments)

        return call

    return decorate
