"""How an op, or its backward, runs under `torch.func.vmap`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .definition import Definition, Function


def run_batched(
    definition: Definition,
    function: Function,
    named: Mapping[str, Any],
    batch_dims: Mapping[str, int | None],
    size: int,
    wanted: Collection[str] = (),
) -> Any:
    """`function(named)` for each of `size` members of a batch, which is dim 0 of each result.

    The batch becomes more tokens of one call. A kernel has one set of parameters, and sums their gradients over all its
    tokens. So each member gets a call of its own if it has its own parameters, or if their gradients are `wanted`.
    """
    batched = {name: named[name].movedim(dim, 0) for name, dim in batch_dims.items() if dim is not None}
    parameters = set(definition.tensors).difference(definition.item_dims)
    if parameters.intersection([*batched, *wanted]):
        members = [function({**named, **{name: x[i] for name, x in batched.items()}}) for i in range(size)]
        if isinstance(members[0], Tensor):
            return torch.stack(members)
        return tuple(None if results[0] is None else torch.stack(results) for results in zip(*members, strict=True))

    def as_tokens(name: str, x: Tensor) -> Tensor:
        x = batched[name] if name in batched else x.expand(size, *x.shape)
        return x.flatten(0, 1) if definition.fixed_dims else x

    def as_batch(y: Tensor | None) -> Tensor | None:
        return y.unflatten(0, (size, rows)) if definition.fixed_dims and y is not None else y

    lead = next(iter(definition.item_dims))
    rows = batched[lead].shape[1] if lead in batched else named[lead].shape[0]
    tokens = {name: as_tokens(name, x) for name, x in named.items() if isinstance(x, Tensor) and name not in parameters}
    results = function({**named, **tokens})
    return as_batch(results) if isinstance(results, Tensor) else tuple(map(as_batch, results))
