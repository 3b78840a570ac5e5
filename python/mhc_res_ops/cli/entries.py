"""One entry per op: sample inputs, a known answer, its accuracy and the size that it is timed at."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mhc_res_ops

from ..backends import resolve
from ..override import requested
from .cases import EACH_DTYPE, SCHEDULES, Case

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
    # arguments of `sample` for one more check, where large inputs take other kernels
    large: dict[str, int] | None = None
    # (dtype of the samples) -> the reference, where a float64 run must round as that dtype does
    rounding_reference: Callable[[torch.dtype], Callable[..., Any]] | None = None

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(mhc_res_ops, self.name)

    @property
    def reference(self) -> Callable[..., Any]:
        return getattr(mhc_res_ops.reference, self.name)

    @property
    def cases(self) -> list[Case]:
        """What `check` tries, besides the known answer."""
        sizes = dict(self.large or {})
        large = [Case("large", sizes.pop("tokens"), torch.float32, sizes)] if sizes else []
        return EACH_DTYPE + large + SCHEDULES.get(self.name, [])

    def exact(self, dtype: torch.dtype) -> Callable[..., Any]:
        """The function that samples of `dtype` are held to, once they are widened to float64."""
        return self.rounding_reference(dtype) if self.rounding_reference else self.reference

    def backend(self, device: torch.device) -> str:
        return resolve(requested(), device, self.has_ascendc)


def _mhc_res_sample(tokens: int, dtype: torch.dtype, batch: int = 2, n: int = 4, width: int = 100) -> Arguments:
    return torch.randn(batch * n, tokens, width).to(dtype), torch.randn(n, n)


def _mhc_res_known() -> tuple[Arguments, int, Tensor]:
    """Stream i moves to stream i + 1. A transposed matrix would move it the other way."""
    streams = torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1).repeat(1, 3, 5)
    return (streams, torch.eye(4).roll(1, 1)), 0, streams.roll(1, 0)


def _split_sinkhorn_sample(tokens: int, dtype: torch.dtype, n: int = 4, std: float = 4.0) -> Arguments:
    width = (2 + n) * n
    return (std * torch.randn(tokens, width)).to(dtype), 0.9 + 0.2 * torch.rand(3), torch.randn(width), n


def _split_sinkhorn_known() -> tuple[Arguments, int, Tensor]:
    """A column far below the others comes back, where a softmax without eps would lose it."""
    mixes = torch.zeros(3, 24)
    mixes[:, 8::4] = -200
    return (mixes, torch.ones(3), torch.zeros(24)), 2, torch.full((3, 4, 4), 0.25)


def _sinkhorn_sample(tokens: int, dtype: torch.dtype, rows: int = 4, columns: int = 3, std: float = 4.0) -> Arguments:
    return ((std * torch.randn(tokens, rows, columns)).to(dtype),)


def _sinkhorn_known() -> tuple[Arguments, int, Tensor]:
    """Scaling keeps the cross ratio of a 2 x 2 matrix, here 4."""
    return (torch.tensor([[8.0, 1], [6, 3]]).log(),), 0, torch.tensor([[2.0, 1], [1, 2]]) / 3


def _hash_topk_sample(
    tokens: int, dtype: torch.dtype, experts: int = 256, k: int = 6, vocabulary: int = 1000, std: float = 4.0
) -> Arguments:
    table = torch.randint(experts, (vocabulary, k), dtype=torch.int32)
    return (std * torch.randn(tokens, experts)).to(dtype), torch.randint(vocabulary, (tokens,)), table, 1, 1.5


def _hash_topk_known() -> tuple[Arguments, int, Tensor]:
    """log(1 + exp(x)) would be 0 for all of these."""
    arguments = torch.tensor([[-20.0, -18, -22, -20, -20, -20]]), torch.tensor([0]), torch.arange(6)[None]
    return arguments, 0, torch.tensor([[0.14112, 0.383604, 0.051915, 0.14112, 0.14112, 0.14112]])


def _layer_weights(n: int, width: int, mixes: int, scales: int) -> Arguments:
    return torch.randn(mixes, n * width) / (n * width) ** 0.5, 1 + torch.rand(scales), torch.randn(mixes)


def _gate_weights(n: int, width: int, matrix: bool) -> Arguments:
    return _layer_weights(n, width, (2 + n) * n, 3) if matrix else _layer_weights(n, width, 2 * n, 2)


def _pre_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100, matrix: bool = True) -> Arguments:
    return torch.randn(tokens, n, width).to(dtype), *_gate_weights(n, width, matrix)


def _head_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100) -> Arguments:
    return torch.randn(tokens, n, width).to(dtype), *_layer_weights(n, width, n, 1)


def _post_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100, matrix: bool = True) -> Arguments:
    f, x = torch.randn(tokens, width).to(dtype), torch.randn(tokens, n, width).to(dtype)
    return f, x, 2 * torch.rand(tokens, n), torch.rand(tokens, n, n) * 2 / n if matrix else None


def _post_pre_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100, matrix: bool = True) -> Arguments:
    return *_post_sample(tokens, dtype, n, width, matrix), *_gate_weights(n, width, matrix)


def _collapse_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100) -> Arguments:
    return torch.randn(tokens, n, width).to(dtype), 0.1 + torch.rand(tokens, n)


def _shifted_pre_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100) -> Arguments:
    return *_collapse_sample(tokens, dtype, n, width), *_gate_weights(n, width, matrix=True)


def _shifted_post_pre_sample(tokens: int, dtype: torch.dtype, n: int = 4, width: int = 100) -> Arguments:
    f, x, *rest = _post_pre_sample(tokens, dtype, n, width)
    return f, x, 0.1 + torch.rand(tokens, n), *rest


def _counting_streams() -> Tensor:
    return torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1).repeat(3, 1, 5)


def _pre_known(mixes: int = 24, scales: int = 3) -> tuple[Arguments, int, Tensor]:
    """Only the first gate depends on the streams: it is 3/4, and the others are 1/2."""
    fn = torch.zeros(mixes, 20)
    fn[0, 7] = math.log(3) * 7.5**0.5 / 2
    return (_counting_streams(), fn, torch.ones(scales), torch.zeros(mixes)), 0, torch.full((3, 5), 5.25001)


def _post_known() -> tuple[Arguments, int, Tensor]:
    """Stream i moves to stream i + 1. A transposed matrix would move it the other way."""
    x = _counting_streams()
    return (torch.ones(3, 5), x, torch.zeros(3, 4), torch.eye(4).roll(1, 1).repeat(3, 1, 1)), 0, x.roll(1, 1)


def _post_pre_known() -> tuple[Arguments, int, Tensor]:
    (f, x, post, comb), ((_, *weights), _, y) = _post_known()[0], _pre_known()
    return (f, x.roll(-1, 1), post, comb, *weights), 1, y


def _collapse_known() -> tuple[Arguments, int, Tensor]:
    return (_counting_streams(), torch.tensor([1.0, 0, 0, 2]).repeat(3, 1)), 0, torch.full((3, 5), 9.0)


def _shifted_pre_known() -> tuple[Arguments, int, Tensor]:
    """The gates that the streams give would make y 5.25."""
    (x, pre), _, y = _collapse_known()
    return (x, pre, *_pre_known()[0][1:]), 0, y


def _shifted_post_pre_known() -> tuple[Arguments, int, Tensor]:
    (f, x, *rest), ((_, pre), _, y) = _post_pre_known()[0], _collapse_known()
    return (f, x, pre, *rest), 1, y


def _post_pre_rounding(dtype: torch.dtype, pre_op: str = "hc_pre") -> Callable[..., Any]:
    def post_pre(f: Tensor, x: Tensor, *arguments: Tensor, **options: Any) -> tuple[Tensor, ...]:
        *given_pre, post, comb, fn, scale, base = arguments
        x = mhc_res_ops.reference.hc_post(f, x, post, comb)
        rounded = x + (x.to(dtype) - x).detach()
        return x, *getattr(mhc_res_ops.reference, pre_op)(rounded, *given_pre, fn, scale, base, **options)

    return post_pre


def _svd_sample(tokens: int, dtype: torch.dtype, rows: int = 5, columns: int = 3, spaced: bool = False) -> Arguments:
    """`spaced` spreads the singular values evenly. Close ones leave their vectors to the rounding errors."""
    x = torch.randn(tokens, rows, columns)
    if spaced:
        u, s, vh = torch.linalg.svd(x, full_matrices=False)
        x = u * torch.arange(s.shape[-1], 0, -1) @ vh
    return (x.to(dtype),)


def _svd_known(index: int) -> tuple[Arguments, int, Tensor]:
    """A matrix of rank one."""
    return (torch.ones(8, 4),), index, torch.tensor([32**0.5, 0, 0, 0])


def _lowrank_sample(
    tokens: int, dtype: torch.dtype, rows: int = 5, columns: int = 3, rank: int = 2, spaced: bool = False
) -> Arguments:
    return *_svd_sample(tokens, dtype, rows, columns, spaced), rank


def _lowrank_known() -> tuple[Arguments, int, Tensor]:
    """A matrix of rank one, and so large that its range is searched for."""
    return (torch.ones(10, 40), 1), 1, torch.tensor([20.0])


_SVD: dict[str, Any] = {
    "tolerance": (2e-5, 3e-4),
    "timed": {"tokens": 64, "dtype": torch.float32, "rows": 512, "columns": 256},
}
_LAYER: dict[str, Any] = {"tolerance": (1e-4, 1e-3), "timed": {"tokens": 8192, "dtype": torch.bfloat16, "width": 4096}}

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
        Entry(
            "hc_split_sinkhorn",
            _split_sinkhorn_sample,
            _split_sinkhorn_known,
            tolerance=(2e-5, 3e-4),
            timed={"tokens": 262144, "dtype": torch.float32},
        ),
        Entry("hc_pre", _pre_sample, _pre_known, **_LAYER),
        Entry("hc_post", _post_sample, _post_known, **_LAYER),
        Entry("hc_post_pre", _post_pre_sample, _post_pre_known, **_LAYER, rounding_reference=_post_pre_rounding),
        Entry("hc_head", _head_sample, lambda: _pre_known(4, 1), **_LAYER),
        Entry("hc_collapse", _collapse_sample, _collapse_known, **_LAYER),
        Entry("hc_shifted_pre", _shifted_pre_sample, _shifted_pre_known, **_LAYER),
        Entry(
            "hc_shifted_post_pre",
            _shifted_post_pre_sample,
            _shifted_post_pre_known,
            **_LAYER,
            rounding_reference=lambda dtype: _post_pre_rounding(dtype, "hc_shifted_pre"),
        ),
        Entry(
            "sinkhorn",
            _sinkhorn_sample,
            _sinkhorn_known,
            tolerance=(1e-4, 1e-3),
            timed={"tokens": 1024, "dtype": torch.float32, "rows": 64, "columns": 64},
        ),
        Entry(
            "hash_topk",
            _hash_topk_sample,
            _hash_topk_known,
            tolerance=(2e-5, 3e-4),
            timed={"tokens": 131072, "dtype": torch.float32, "vocabulary": 129280},
            bytes_read=lambda logits, ids, table, *_: ids.nbytes + len(ids) * table.shape[1] * (4 + logits.itemsize),
        ),
        Entry("svd", _svd_sample, lambda: _svd_known(1), **_SVD),
        Entry("svdvals", _svd_sample, lambda: _svd_known(0), **_SVD, large={"tokens": 2, "rows": 150, "columns": 70}),
        Entry(
            "svd_lowrank",
            _lowrank_sample,
            _lowrank_known,
            tolerance=_SVD["tolerance"],
            timed={"tokens": 64, "dtype": torch.float32, "rows": 1024, "columns": 1024, "rank": 24},
        ),
    )
}
