"""The sizes at which `check` tries each op. Between them they reach every schedule of each chip."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..ops.require import FLOATS
from .compare import as_tuple

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    dtype: torch.dtype
    sizes: dict[str, int] = field(default_factory=dict)  # for the op's `sample`
    options: dict[str, Any] = field(default_factory=dict)  # for the op
    norm: bool = False
    # The kernels get the tokens this many times over, so that the CPU need not do a training batch in float64.
    # It is a power of two, which makes the mean of equal results exact.
    copies: int = 1

    def arguments(self, sample: Function) -> tuple[Any, ...]:
        arguments = sample(self.tokens, self.dtype, **self.sizes)
        return (*arguments, 0.5 + torch.rand(arguments[0].shape[-1])) if self.norm else arguments

    def bound(self, op: Function) -> Function:
        """The op as a function of `arguments`."""
        op = functools.partial(op, **self.options)
        return (lambda *xs: op(*xs[:-1], norm_weight=xs[-1])) if self.norm else op

    def on_copies(self, op: Function) -> Function:
        """The same function as `bound`, found as the mean over the copies."""

        def copied(x: Tensor | None) -> Tensor | None:
            return torch.cat([x.float()] * self.copies).to(x.dtype) if x is not None and len(x) == self.tokens else x

        def mean(*arguments: Tensor) -> list[Tensor]:
            outputs = as_tuple(self.bound(op)(*map(copied, arguments)))
            return [y.float().unflatten(0, (self.copies, -1)).mean(0).to(y.dtype) for y in outputs]

        return mean if self.copies > 1 else self.bound(op)


EACH_DTYPE = [Case(str(dtype).removeprefix("torch."), 37, dtype) for dtype in FLOATS]

_BF16, _F32 = torch.bfloat16, torch.float32
_PRIME = 67  # tokens: no tile or chunk holds a whole number of copies, and no weight has this many rows
_STREAMS = [
    Case("decode", 3, _BF16, {"width": 4096}),
    Case("training batch", _PRIME, _BF16, {"width": 4096}, copies=128),
    Case("odd width", _PRIME, _BF16, {"width": 4095}, copies=128),
    Case("6 streams, decode", 5, _F32, {"n": 6, "width": 256}),
    Case("8 streams", _PRIME, _BF16, {"n": 8, "width": 5120}, copies=32),
]
_MINDSPEED = Case("mindspeed", 37, _F32, options={"convention": "mindspeed"})
_NORMS = [
    Case("norm, decode", 3, _BF16, {"width": 7168}, norm=True),
    Case("norm", _PRIME, _F32, {"width": 2560}, norm=True, copies=4),
    Case("norm, 3 streams, odd width", _PRIME, _F32, {"n": 3, "width": 1001}, norm=True, copies=4),
]
_NO_MATRIX = Case("no matrix", _PRIME, _BF16, {"width": 2816, "matrix": False}, copies=4)
_PRE = [*_STREAMS, _MINDSPEED, *_NORMS, _NO_MATRIX]
_SHIFTED = _NORMS[:2]  # its schedules are those of the ops above
_MATRICES = [
    Case("wide", 701, _F32, {"rows": 12, "columns": 29, "spaced": True}),
    Case("square", 3, _F32, {"rows": 16, "columns": 16, "spaced": True}),
    Case("long", 2, _F32, {"rows": 8200, "columns": 20, "spaced": True}),
    Case("in blocks", 2, _F32, {"rows": 70, "columns": 150, "spaced": True}),
]

SCHEDULES = {
    "mhc_res": [
        Case("long streams", 33, _BF16, {"width": 1024}),
        Case("short streams", 1, _BF16, {"batch": 3001, "width": 37}),
        Case("3 streams, odd", 129, _F32, {"n": 3, "width": 257}),
        Case("16 streams", 33, _BF16, {"n": 16, "width": 512}),
    ],
    "hc_split_sinkhorn": [
        _MINDSPEED,
        Case("many tokens", 20011, _F32),
        Case("3 streams", 301, _F32, {"n": 3}),
        Case("8 streams", 301, _F32, {"n": 8}),
    ],
    "hc_pre": _PRE,
    "hc_post": [*_STREAMS, _NO_MATRIX, Case("many tokens", _PRIME, _BF16, {"n": 8, "width": 64}, copies=2048)],
    "hc_post_pre": _PRE,
    "hc_head": _STREAMS,
    "hc_collapse": _NORMS,
    "hc_shifted_pre": _SHIFTED,
    "hc_shifted_post_pre": _SHIFTED,
    "sinkhorn": [
        Case("a lane each", 20011, _F32, {"rows": 4, "columns": 4}),
        Case("several to a tile", 301, _F32, {"rows": 9, "columns": 12}),
        Case("on chip", 5, _F32, {"rows": 32, "columns": 64}),
        Case("in panels", 3, _F32, {"rows": 250, "columns": 201}),
        Case("spread", 2, _F32, {"rows": 300, "columns": 260}),
        Case("spread, long rows", 1, _F32, {"rows": 9, "columns": 4500}),
        Case("spread, in chunks", 4099, _F32, {"rows": 257, "columns": 2}, {"iters": 2}),
    ],
    "hash_topk": [
        Case("many tokens", 20011, _F32),
        Case("many experts", 301, _BF16, {"experts": 1001, "k": 60}),
    ],
    "svd": _MATRICES,
    "svdvals": [*_MATRICES, Case("in large blocks", 2, _F32, {"rows": 200, "columns": 120, "spaced": True})],
    "svd_lowrank": [Case("range finder", 2, _F32, {"rows": 800, "columns": 24, "spaced": True, "rank": 4})],
}
