"""What an op's file says about the op."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


@dataclass(frozen=True)
class Definition:
    """An op with a gradient. `reference` and `fake` get their arguments by name."""

    # Runs the op on the kernels. Its parameters are tensors, of which the first is never None, then options, among
    # them `backend`. Its name and signature are the op's schema, which exported programs store: so a new option comes
    # last, and has a default.
    kernel: Function
    # The same in plain PyTorch. It gets all arguments but `backend`.
    reference: Function
    # Gives empty outputs of the right shapes and dtypes.
    fake: Function
    # Finds the gradients on the kernels, and returns them by the names of their inputs. Its mapping has the arguments,
    # the `kept` outputs, and `grad_<name>` for each of `outputs`, which is None if the loss does not use that output.
    # Under "wanted" it has the names of the inputs that need a gradient.
    gradients: Callable[[dict[str, Any]], Mapping[str, Tensor | None]]
    # The outputs that the user gets.
    outputs: tuple[str, ...]
    # The inputs that have an item for each token, with the number of trailing dims of one item. The dims before those
    # count tokens, in these inputs and in all outputs. All other tensors are parameters, which the tokens share.
    item_dims: Mapping[str, int]
    # Further outputs, which only `gradients` reads.
    kept: tuple[str, ...] = ()
    # Says for a backend and a device whether `gradients` has less to do if it gets the first output too, under that
    # output's name. It must manage without: see `eager_node`.
    wants_output: Callable[[str | None, torch.device], bool] | None = None
    # Options that take these values whenever autograd records the call.
    when_recorded: Mapping[str, Any] = field(default_factory=dict)
    # Whether the op takes a fixed number of dims, so that `vmap` must merge its batch into dim 0.
    fixed_dims: bool = False
    # If dim 0 holds groups of rows that belong together: the parameter whose length is the size of a group.
    grouped_by: str | None = None
    # The public function's names for tensors, where they are not those of the schema. Errors use them.
    public_names: Mapping[str, str] = field(default_factory=dict)
    has_ascendc: bool = False

    # These follow from the above.
    name: str = field(init=False)
    arguments: tuple[str, ...] = field(init=False)
    tensors: tuple[str, ...] = field(init=False)
    grads: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(
            name=op_name(self.kernel),
            arguments=parameter_names(self.kernel),
            tensors=tensor_names(self.kernel),
            grads=tuple(f"grad_{name}" for name in self.outputs),
        )

    def named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.arguments, arguments, strict=True))

    def as_recorded(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple({**self.named(arguments), **self.when_recorded}.values()) if self.when_recorded else arguments

    def run_reference(self, named: Mapping[str, Any]) -> Any:
        return self.reference(**{name: named[name] for name in self.arguments if name != "backend"})

    def public_name(self, name: str) -> str:
        return self.public_names.get(name, name)


def op_name(function: Function) -> str:
    return function.__name__.removeprefix("_")


def parameter_names(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def tensor_names(function: Function) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.annotation in (Tensor, Tensor | None))
