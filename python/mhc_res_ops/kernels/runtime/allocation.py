"""Allocation of results and working memory. For a few tokens it takes the host longer than the launches do."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.accelerator import current_device_index

from .private import bare_allocator, dispatch_modes

Buffer = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes, strides and dtype


@functools.lru_cache(maxsize=4096)
def buffer(size: tuple[int, ...], dtype: torch.dtype) -> Buffer:
    """A contiguous tensor, for `allocate`. The bare allocator takes a plain tuple, and no `torch.Size`."""
    return tuple(size), tuple(math.prod(max(n, 1) for n in size[dim + 1 :]) for dim in range(len(size))), dtype


def _allocator_for(beside: Tensor) -> Callable[..., Tensor] | None:
    """The bare allocator, if it would do just what `beside.new_empty` does."""
    index = beside.get_device()
    return bare_allocator() if index >= 0 and index == current_device_index() and not dispatch_modes() else None


def allocate(beside: Tensor, buffers: Sequence[Buffer | None]) -> list[Any]:
    """Uninitialised tensors on the device of `beside`, and None for None."""
    if create := _allocator_for(beside):
        return [each and create(*each) for each in buffers]
    return [each and beside.new_empty(each[0], dtype=each[2]) for each in buffers]


def empty(beside: Tensor, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """One contiguous tensor."""
    create = _allocator_for(beside)
    return create(*buffer(size, dtype)) if create else beside.new_empty(size, dtype=dtype)
