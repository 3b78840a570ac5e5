"""Every private name of PyTorch that the code outside kernels/ uses. tests/ops/test_internals.py checks each one.

A plain eager call skips PyTorch's dispatcher. That saves `hc_pre` 5 of 17 microseconds on the host, and 14 if autograd
records it (one x86 core, launches left out). The first three names say when that is safe.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

# How many `TorchDispatchMode`s are active. No public call says so.
dispatch_modes = torch._C._len_torch_dispatch_stack

# Whether the caller runs inside a transform of `torch.func`. No public call says so.
in_transform = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents. The public `unpack_dual` would add a microsecond, 8%, to `hc_pre`."""
    return forward_ad._current_level >= 0


# Inside this context, an op skips its autograd kernel. `torch.library.register_autograd` would do that for us, but its
# kernel silently drops tangents.
below_autograd = torch._C._AutoDispatchBelowAutograd

# The dispatch key that gets an op's calls before any transform of `torch.func` does. `torch.library` has a public way
# to support `vmap`, but none for `grad`.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of `module` would run a hook, its own or a global one. No public call says so."""
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


def change_count(x: torch.Tensor) -> int:
    """How often `x` or a view of it has been changed in place. No public call says so.

    With it, the backward of `hc_post_pre` on Ascend need not find x' again, which would add a quarter to its time.
    """
    return x._version


def saving_hooks() -> Any:
    """The innermost pair of hooks for saved tensors, or None. No public call says so."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def running_checkpoint() -> Any:
    """The innermost non-reentrant checkpoint whose forward is running in this thread, or None.

    Only its hooks for saved tensors know of it. No public call lets the code inside a checkpoint reach the rerun.
    """
    hooks = saving_hooks()
    if hooks is None:
        return None
    pack: Any = hooks[0]
    if getattr(pack, "__qualname__", None) != "_checkpoint_hook.__init__.<locals>.pack_hook":
        return None
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


def wrap_rerun(checkpoint: Any, decorator: Callable[[Any], Any]) -> None:
    """Decorate the function with which a `running_checkpoint` will rerun its forward during the backward."""
    checkpoint.recompute_fn = decorator(checkpoint.recompute_fn)
