"""Switches the models of transformers, torchtitan, Megatron-Core and NeMo Automodel to the ops.

Each model family has a file here with subclasses of its stock modules, and `patch` gives a model's modules those
classes. A subclass keeps the stock name, by which device maps and FSDP policies find a layer. It holds no state of its
own, so parameters, hooks, copies and checkpoints are as before.
"""

import importlib
import inspect
from typing import Any, TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)

# The module that defines a family's stock classes, and the file here that replaces them.
FAMILIES = {
    "transformers.models.deepseek_v4.modeling_deepseek_v4": "deepseek_v4",
    "transformers.models.glm5_next.modeling_glm5_next": "glm5_next",
    "transformers.models.hy_v4.modeling_hy_v4": "hy_v4",
    "transformers.models.hy_v4_vl.modeling_hy_v4_vl": "hy_v4_vl",
    "nemo_automodel.components.models.deepseek_v41.layers": "nemo",
    "torchtitan.models.deepseek_v4.mhc": "torchtitan",
    "megatron.core.transformer.hyper_connection": "megatron",
}
_KNOWN = (
    "a DeepSeek-V4, GLM5-Next or Hy4 from transformers, "
    "or have the hyper-connections of torchtitan, Megatron-Core or NeMo Automodel"
)


def patch(model: Model) -> Model:
    """Switch a model's hyper-connections to these ops, in place, and return it.

    It takes transformers' DeepSeek-V4, GLM5-Next and Hy4, torchtitan's DeepSeek-V4, Megatron-Core's models with mHC,
    and NeMo Automodel's DeepSeek-V4.1. Only this instance changes, and its `state_dict` does not. A second call does
    nothing. On an error nothing changes.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    replacements = _replacements(model)
    found: list[tuple[str, Any, Any, Any]] = [
        (name, module, stock, ours)
        for name, module in model.named_modules()
        for stock, ours in replacements.items()
        if isinstance(module, stock)
    ]
    if not found:
        raise TypeError(f"model must be {_KNOWN}, got {type(model).__name__}")
    changes = []
    for name, module, stock, ours in found:
        try:
            ours.check(module)
            if isinstance(module, ours):
                continue
            if _has_forward_of(stock, module):
                changes.append((module, stock, ours))
            elif not ours.optional:
                raise ValueError(f"its forward must be that of the stock {stock.__name__}, but has been replaced")
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot patch {name or 'model'}: {error}") from None
    for change in changes:
        _switch(*change)
    return model


def _replacements(model: torch.nn.Module) -> dict[type, Any]:
    """Our class for each stock class of the families that `model` draws on. Only their stacks are imported."""
    sources = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
    return {
        stock: ours
        for source, family in FAMILIES.items()
        if source in sources
        for stock, ours in importlib.import_module(f"{__name__}.{family}").REPLACEMENTS.items()
    }


def _forward_slot(module: torch.nn.Module) -> str:
    """The attribute that holds the module's own forward. A device map's hook sits in `forward`, and calls it."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _has_forward_of(stock: Any, module: torch.nn.Module) -> bool:
    forward = getattr(module, _forward_slot(module))
    return inspect.ismethod(forward) and inspect.unwrap(forward.__func__) is inspect.unwrap(stock.forward)


def _switch(module: torch.nn.Module, stock: type, ours: type) -> None:
    current = type(module)
    # FSDP2 and parametrizations work by giving a module a subclass, which has to stay.
    module.__class__ = ours if current is stock else type(current.__name__, (ours, current), {})
    if _forward_slot(module) == "forward":
        vars(module).pop("forward", None)  # a hook that was removed leaves the stock method here
    else:
        vars(module)["_old_forward"] = type(module).forward.__get__(module)
