"""The ops on DTensors: each rank runs the plain op on its own tokens.

torch.distributed.tensor is slow to import, so nothing here imports it before it has seen a DTensor.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .definition import Definition, Function


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")


def assign(parameter: Any, values: Tensor) -> None:
    """Set a tensor, or this rank's part of a DTensor, to `values`."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    with torch.no_grad():
        parameter.copy_(values)


def _check_meshes(tensors: dict[str, Any]) -> None:
    first = next(name for name, x in tensors.items() if is_dtensor(x))
    mesh = tensors[first].device_mesh
    for name, x in tensors.items():
        if not is_dtensor(x):
            raise TypeError(f"{name} must be a DTensor, as {first} is, got {type(x).__name__}")
        if x.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh of {first}, {mesh}, got {x.device_mesh}")


def _token_placements(x: Any, item_dims: int, group: int) -> list[Any]:
    """The placements of `x`, with Replicate for each that would split an item or a group, or is a partial sum."""
    from torch.distributed.tensor import Replicate, Shard

    dims = [placement.dim % x.dim() if type(placement) is Shard else x.dim() for placement in x.placements]
    parts = math.prod([x.device_mesh.size(axis) for axis, dim in enumerate(dims) if dim == 0])
    least = 1 if group > 1 and x.shape[0] % (group * parts) else 0
    return [Shard(dim) if least <= dim < x.dim() - item_dims else Replicate() for dim in dims]


def on_shards(definition: Definition, call: Function, named: dict[str, Any]) -> Any:
    """`call` on this rank's tokens, with the results as DTensors. The `kept` outputs are None.

    The public function has checked the whole tensors' shapes, so all ranks have raised or none has. The tokens are
    sharded as in the first tensor of `item_dims`.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    tensors = {name: named[name] for name in definition.tensors if named[name] is not None}
    _check_meshes({definition.public_name(name): x for name, x in tensors.items()})
    lead = next(iter(definition.item_dims))
    x, mesh = tensors[lead], tensors[lead].device_mesh
    group = tensors[definition.grouped_by].shape[0] if definition.grouped_by else 1
    placements = _token_placements(x, definition.item_dims[lead], group)
    sharded_dims = [placement.dim for placement in placements if placement.is_shard()]
    # Each rank finds its own tokens' part of a parameter's gradient.
    summed = [Partial() if placement.is_shard() else Replicate() for placement in placements]

    def local(name: str, tensor: Any) -> Tensor:
        if name in definition.item_dims:
            return tensor.redistribute(mesh, placements).to_local()
        return tensor.redistribute(mesh, [Replicate()] * mesh.ndim).to_local(grad_placements=summed)

    def joined(shard: Tensor) -> Tensor:
        shape = torch.Size([x.shape[dim] if dim in sharded_dims else size for dim, size in enumerate(shard.shape)])
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape, stride=stride)

    results = call(*[local(name, value) if name in tensors else value for name, value in named.items()])
    if isinstance(results, Tensor):
        return joined(results)
    return tuple(joined(shard) if i < len(definition.outputs) else None for i, shard in enumerate(results))
