"""The public ops, extended to DTensors: each rank runs the plain op on its own tokens.

torch.distributed.tensor is slow to import, so nothing here imports it before it has seen a DTensor.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .ops import hash_topk as _hash_topk
from .ops import layer as _layer
from .ops import mhc_res as _mhc_res
from .ops import sinkhorn as _sinkhorn
from .ops import split_sinkhorn as _split_sinkhorn
from .ops import svd as _svd

P = ParamSpec("P")
R = TypeVar("R")


def _is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")


def assign(parameter: Any, values: Tensor) -> None:
    """Set a tensor, or this rank's part of a DTensor, to `values`."""
    if _is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    with torch.no_grad():
        parameter.copy_(values)


def _check(tensors: dict[str, Any], item_dims: dict[str, int]) -> None:
    """What the plain op cannot see in one rank's shards, or would find on some ranks only."""
    first = next(name for name, x in tensors.items() if _is_dtensor(x))
    mesh = tensors[first].device_mesh
    for name, x in tensors.items():
        if not _is_dtensor(x):
            raise TypeError(f"{name} must be a DTensor, as {first} is, got {type(x).__name__}")
        if x.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of {first}, {mesh}, got {x.device_mesh}")
    (lead, tokens), *others = ((name, tensors[name].shape[: -dims or None]) for name, dims in item_dims.items())
    for name, own in others:
        if own != tokens:
            raise ValueError(f"{name} must have the leading dims of {lead}, {list(tokens)}, got {list(own)}")


def _token_placements(x: Any, item_dims: int, group: int) -> list[Any]:
    """The placements of `x`, with Replicate for each that would split an item or a group, or is a partial sum."""
    from torch.distributed.tensor import Replicate, Shard

    dims = [placement.dim % x.dim() if type(placement) is Shard else x.dim() for placement in x.placements]
    parts = math.prod([x.device_mesh.size(axis) for axis, dim in enumerate(dims) if dim == 0])
    least = 1 if group > 1 and x.dim() and x.shape[0] % (group * parts) else 0
    return [Shard(dim) if least <= dim < x.dim() - item_dims else Replicate() for dim in dims]


def _on_shards(op: Callable[..., Any], arguments: dict[str, Any], item_dims: dict[str, int], groups: str | None) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    tensors: dict[str, Any] = {name: x for name, x in arguments.items() if name in item_dims or isinstance(x, Tensor)}
    _check(tensors, item_dims)
    lead = next(iter(item_dims))
    x, mesh = tensors[lead], tensors[lead].device_mesh
    group = tensors[groups].shape[0] if groups in tensors and tensors[groups].dim() else 1
    placements = _token_placements(x, item_dims[lead], group)
    sharded_dims = [placement.dim for placement in placements if placement.is_shard()]
    # Each rank finds its own tokens' part of a parameter's gradient.
    summed = [Partial() if placement.is_shard() else Replicate() for placement in placements]

    def local(name: str, tensor: Any) -> Tensor:
        if name in item_dims:
            return tensor.redistribute(mesh, placements).to_local()
        return tensor.redistribute(mesh, [Replicate()] * mesh.ndim).to_local(grad_placements=summed)

    def joined(shard: Tensor) -> Tensor:
        shape = torch.Size([x.shape[dim] if dim in sharded_dims else size for dim, size in enumerate(shard.shape)])
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape, stride=stride)

    results = op(**arguments | {name: local(name, tensor) for name, tensor in tensors.items()})
    return joined(results) if isinstance(results, Tensor) else tuple(joined(shard) for shard in results)


def over_tokens(op: Callable[P, R], groups: str | None = None, **item_dims: int) -> Callable[P, R]:
    """`op`, for DTensors too.

    `item_dims` names the arguments that have an item for each token, with the number of trailing dims of one item.
    The dims before those are shared with the results, and are sharded as in the first of these arguments. All other
    tensors are parameters. If dim 0 holds groups of rows that belong together, `groups` names the argument whose
    length is the size of a group.
    """

    def on_shards(**arguments: Any) -> Any:
        return _on_shards(op, arguments, item_dims, groups)

    # Written out from the op's signature, as dataclasses do it. With *args, all ops would share one code object, and
    # with it torch.compile's limit of eight graphs.
    parameters = inspect.signature(op).parameters.values()
    header = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]
    sharded = " or ".join(f"_is_dtensor({p.name})" for p in parameters if p.annotation in (Tensor, Tensor | None))
    passed = ", ".join(f"{p.name}={p.name}" for p in parameters)
    source = f"lambda op, on_shards: lambda {header}: (on_shards if {sharded} else op)({passed})"
    public = functools.update_wrapper(eval(compile(source, f"<{op.__name__}>", "eval"))(op, on_shards), op)
    public.__module__ = "mhc_res_ops"  # where pickle finds it
    return public


mhc_res = over_tokens(_mhc_res.mhc_res, groups="h_res", x=0)
hc_split_sinkhorn = over_tokens(_split_sinkhorn.hc_split_sinkhorn, mixes=1)
sinkhorn = over_tokens(_sinkhorn.sinkhorn, log_alpha=2)
hash_topk = over_tokens(_hash_topk.hash_topk, router_logits=1, input_ids=0)
hc_pre = over_tokens(_layer.hc_pre, x=2)
hc_pre_through = over_tokens(_layer.hc_pre_through, x=2)
hc_post = over_tokens(_layer.hc_post, x=2, f=1, post=1, comb=2)
hc_post_pre = over_tokens(_layer.hc_post_pre, x=2, f=1, post=1, comb=2)
hc_head = over_tokens(_layer.hc_head, x=2)
svd = over_tokens(_svd.svd, x=2)
svdvals = over_tokens(_svd.svdvals, x=2)
