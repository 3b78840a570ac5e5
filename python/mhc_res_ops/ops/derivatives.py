"""An op's node in autograd's graph. A derivative is right, or it raises."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..backends import takes_reference
from .batching import run_batched
from .definition import Definition, Function
from .internals import change_count, in_forward_mode, in_transform, saving_hooks


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"cannot {what}: the kernels of mhc_res_ops give first derivatives in reverse mode only. "
        'Run the op inside `with mhc_res_ops.backend("reference")`.'
    )


def refuse_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    _refuse("differentiate twice")


def _refuse_forward_mode(ctx: Any, *grad_inputs: Any) -> NoReturn:
    _refuse("differentiate in forward mode")


def _reference_gradients(definition: Definition, named: dict[str, Any], wanted: list[str]) -> Mapping[str, Any]:
    """Runs the reference again, and lets autograd differentiate that, to any order."""
    grads = [named[name] for name in definition.grads if named[name] is not None]

    def used_outputs(variables: dict[str, Tensor]) -> list[Tensor]:
        outputs = definition.run_reference(named | variables)
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        return [y for y, name in zip(outputs, definition.grads, strict=False) if named[name] is not None]

    with torch.autocast(grads[0].device.type, enabled=False):
        # Each of the two ways is barred somewhere: `vjp` under hooks for saved tensors, `grad` under a transform.
        if in_transform():
            return torch.func.vjp(used_outputs, {name: named[name] for name in wanted})[1](grads)[0]
        # An alias keeps apart two arguments that are one tensor, and stops autograd from going further back.
        aliases = {name: named[name].view_as(named[name]) for name in wanted}
        recording = torch.is_grad_enabled()
        linked = {name: x for name, x in aliases.items() if recording and x.requires_grad}
        variables = {name: x.detach().requires_grad_() for name, x in aliases.items()} | linked
        others = [*grads, *(named[name] for name in definition.tensors if name not in wanted)]
        again = recording and (bool(linked) or any(x is not None and x.requires_grad for x in others))
        with torch.enable_grad():
            pairs = [pair for pair in zip(used_outputs(variables), grads, strict=True) if pair[0].requires_grad]
        if not pairs:
            return {}
        outputs, grads = map(list, zip(*pairs, strict=True))
        found = torch.autograd.grad(outputs, [*variables.values()], grads, create_graph=again, allow_unused=True)
        return dict(zip(variables, found, strict=True))


class _KernelGradients(torch.autograd.Function):
    """The kernels' backward, for where it might itself be differentiated or batched.

    It takes every tensor that the gradients depend on, so no derivative of them can bypass it and come out as zero.
    """

    @staticmethod
    def forward(definition: Definition, wanted: str, names: str, *values: Any) -> tuple[Tensor | None, ...]:
        found = definition.gradients(dict(zip(names.split(), values, strict=True), wanted=wanted.split()))
        return tuple(found[name] for name in wanted.split())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is nothing to keep for a refusal."""

    backward = staticmethod(refuse_second_derivative)
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def vmap(info: Any, dims: Any, definition: Definition, wanted: str, names: str, *values: Any) -> tuple[Any, int]:
        def gradients(named: Mapping[str, Any]) -> Any:
            return _KernelGradients.apply(definition, wanted, names, *named.values())

        _, _, _, *value_dims = dims
        named, batch_dims = (dict(zip(names.split(), each, strict=True)) for each in (values, value_dims))
        return run_batched(definition, gradients, named, batch_dims, info.batch_size, wanted.split()), 0


def _kernel_gradients(definition: Definition, named: dict[str, Any], wanted: list[str]) -> Mapping[str, Any]:
    if not (torch.is_grad_enabled() or in_transform() or in_forward_mode()):
        named["wanted"] = wanted
        return definition.gradients(named)
    # The names travel as strings, since a transform takes any list apart.
    found = _KernelGradients.apply(definition, " ".join(wanted), " ".join(named), *named.values())
    return dict(zip(wanted, found, strict=True))


def _take_output(ctx: Any) -> Tensor | None:
    """The output that `eager_node` holds, unless its owner has changed it. The node lets go of it."""
    output, changes = vars(ctx).pop("held_output")
    return output if change_count(output) == changes else None


def _node_methods(definition: Definition) -> tuple[Function, Function]:
    """What saves a call, and the backward."""
    tensors, kept = len(definition.tensors), len(definition.kept)
    names = definition.grads + definition.tensors + definition.kept + definition.arguments[tensors:]
    lead = definition.tensors[0]

    def save(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        for_backward = output[-kept:] if kept else ()
        ctx.mark_non_differentiable(*for_backward)
        ctx.save_for_backward(*arguments[:tensors], *for_backward)
        ctx.options = arguments[tensors:]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = grads[:-kept] if kept else grads
        named = dict(zip(names, grads + ctx.saved_tensors + ctx.options, strict=True))
        if definition.wants_output and "held_output" in vars(ctx):
            named[definition.outputs[0]] = _take_output(ctx)
        wanted = [name for name, needed in zip(definition.tensors, ctx.needs_input_grad, strict=False) if needed]
        if all(grad is None for grad in grads):
            found: Mapping[str, Any] = {}
        elif takes_reference(named["backend"], named[lead].device):
            found = _reference_gradients(definition, named, wanted)
        else:
            found = _kernel_gradients(definition, named, wanted)
        # Autograd ignores a gradient that it did not ask for.
        return tuple(map(found.get, definition.arguments))

    return save, backward


def _subclass(name: str, **methods: Function) -> Any:
    """The name shows in `grad_fn` and in profiles."""
    return type(name, (torch.autograd.Function,), {key: staticmethod(method) for key, method in methods.items()})


def eager_node(definition: Definition, run: Function) -> Any:
    """The `autograd.Function` of a plain eager call. It has no `setup_context`, which would double its host time.

    It holds an output that the gradients want. Saving that would forbid its owner to change it in place. Under hooks
    for saved tensors, as in a checkpoint, it holds nothing, since they are there to free memory.
    """
    save, backward = _node_methods(definition)
    backend_at, wants_output = definition.arguments.index("backend"), definition.wants_output

    def forward(ctx: Any, *arguments: Any) -> Any:
        arguments = definition.as_recorded(arguments)
        output = run(*arguments)
        save(ctx, arguments, output)
        if wants_output and wants_output(arguments[backend_at], arguments[0].device) and saving_hooks() is None:
            ctx.held_output = output[0].detach(), change_count(output[0])
        return output

    return _subclass(definition.name, forward=forward, backward=backward, jvp=_refuse_forward_mode)


def dispatched_node(definition: Definition, op: Function, run: Function) -> Any:
    """The `autograd.Function` of the registered `op`, which `run` calls without autograd. Transforms can take it."""
    save, backward = _node_methods(definition)

    def vmap(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
        named, batch_dims = definition.named(arguments), definition.named(dims)
        return run_batched(definition, lambda each: op(*each.values()), named, batch_dims, info.batch_size), 0

    return _subclass(
        definition.name,
        forward=run,
        setup_context=save,
        backward=backward,
        jvp=_refuse_forward_mode,
        vmap=vmap,
    )
