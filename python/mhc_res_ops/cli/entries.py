"""One entry per op: sample inputs, a known answer, its accuracy and the size that it is timed at."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mhc_res_ops

from ..backends import requested, resolve

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Entry:
    name: str
    # (tokens, dtype, **sizes) -> random arguments on the default device
    sample: Callable[..., Arguments]
    # () -> arguments, which output to look at, and its values
    known: Callable[[], tuple[Arguments, int, Tensor]]
    # relative error of float32 values and gradients against float64
    tolerance: tuple[float, float]
    # arguments of `sample` for the bench command
    timed: dict[str, Any]
    # (arguments) -> bytes that must be read, where that is not all of them
    bytes_read: Callable[..., int] | None = None
    has_ascendc: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(mhc_res_ops, self.name)

    @property
    def reference(self) -> Callable[..., Any]:
        return getattr(mhc_res_ops.reference, self.name)

    def backend(self, device: torch.device) -> str:
        return resolve(requested(), device, self.has_ascendc)


def _mhc_res_sample(tokens: int, dtype: torch.dtype, batch: int = 2, n: int = 4, width: int = 100) -> Arguments:
    return torch.randn(batch * n, tokens, width).to(dtype), torch.randn(n, n)


def _mhc_res_known() -> tuple[Arguments, int, Tensor]:
    """Stream i moves to stream i + 1. A transposed matrix would move it the other way."""
    streams = torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1).repeat(1, 3, 5)
    return (streams, torch.eye(4).roll(1, 1)), 0, streams.roll(1, 0)


ENTRIES = {
    entry.name: entry
    for entry in (
        Entry(
            "mhc_res",
            _mhc_res_sample,
            _mhc_res_known,
            tolerance=(1e-6, 1e-5),
            timed={"tokens": 4096, "dtype": torch.bfloat16, "width": 4096},
            has_ascendc=True,
        ),
    )
}
