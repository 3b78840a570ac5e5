"""Triton kernels for hc_post whose times on a 910C are published, to calibrate the estimator on.

The times are those of pull requests 87 and 88 of github.com/flagos-ai/FlagGems-vllm, for four bfloat16 streams. The
kernels here follow those two in grid, tiles and order of work. Theirs are autotuned, so each of its choices is tried
and the fastest counts. Sizes that take them under 250 microseconds are left out, as the host's 64 bound or blur those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mhc_res_ops.kernels.common.streams import weighted_sum

N = tl.constexpr(4)


@triton.jit
def _weights(post: tl.tensor, comb: tl.tensor, token: tl.tensor) -> tl.tuple:
    """For each source, its weight in each stream. The scalar unit reads them one by one."""
    rows = ()
    for i in tl.static_range(N + 1):
        first, row = comb + (token * N + i) * N if i < N else post + token * N, ()
        for j in tl.static_range(N):
            row += (tl.load(first + j),)
        rows += (row,)
    return rows


@triton.jit
def _streams(
    x: tl.tensor, token: tl.tensor, column: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, D: tl.constexpr
) -> tl.tuple:
    streams = ()
    for i in tl.static_range(COUNT):
        at = x + (token * COUNT + i) * D + column
        streams += ((tl.load(at) if mask is None else tl.load(at, mask=mask, other=0.0)).to(tl.float32),)
    return streams


@triton.jit
def _post(
    x: tl.tensor, f: tl.tensor, post: tl.tensor, comb: tl.tensor, out: tl.tensor, D: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    """A program takes TOKENS tokens, each as one tile, and finishes one stream's sum before it starts the next."""
    column = tl.arange(0, D)
    for step in range(TOKENS):
        token = tl.program_id(0) * TOKENS + step
        weights, sums = _weights(post, comb, token), ()
        sources = _streams(x, token, column, None, N, D) + _streams(f, token, column, None, 1, D)
        for j in tl.static_range(N):
            sums += (weighted_sum(sources, [row[j] for row in weights]),)
        for j in tl.static_range(N):
            tl.store(out + (token * N + j) * D + column, sums[j].to(tl.bfloat16))


@triton.jit
def _post_backward(
    grad_out: tl.tensor,
    x: tl.tensor,
    f: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    grad_x: tl.tensor,
    grad_f: tl.tensor,
    grad_weights: tl.tensor,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes one token, and reduces each of a tile's twenty inner products to a scalar."""
    token = tl.program_id(0)
    weights, totals = _weights(post, comb, token), ()
    for _ in tl.static_range((N + 1) * N):
        totals += (tl.zeros((), tl.float32),)
    for first in range(0, D, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        grads = _streams(grad_out, token, column, column < D, N, D)
        of_sources = [weighted_sum(grads, row) for row in weights]
        for i in tl.static_range(N + 1):
            at = grad_x + (token * N + i) * D if i < N else grad_f + token * D
            tl.store(at + column, of_sources[i].to(tl.bfloat16), mask=column < D)
        sources, sums = _streams(x, token, column, column < D, N, D) + _streams(f, token, column, column < D, 1, D), ()
        for k in tl.static_range(len(totals)):
            sums += (totals[k] + tl.sum(sources[k // N] * grads[k % N]),)
        totals = sums
    for k in tl.static_range(len(totals)):
        tl.store(grad_weights + token * len(totals) + k, totals[k])


def _inputs(tokens: int, width: int) -> list[torch.Tensor]:
    x, f = torch.empty(tokens, 4, width, dtype=torch.bfloat16), torch.empty(tokens, width, dtype=torch.bfloat16)
    return [x, f, torch.empty(tokens, 4), torch.empty(tokens, 4, 4)]


def post(tokens: int, width: int, choice: int) -> None:
    x, *rest = _inputs(tokens, width)
    _post[(tokens // choice,)](x, *rest, torch.empty_like(x), D=width, TOKENS=choice)


def post_backward(tokens: int, width: int, choice: int) -> None:
    x, f, *weights = _inputs(tokens, width)
    grads = torch.empty_like(x), torch.empty_like(f), torch.empty(tokens, 20)
    _post_backward[(tokens,)](torch.empty_like(x), x, f, *weights, *grads, D=width, COLUMNS=choice)


class Published(NamedTuple):
    launch: Callable[[int, int, int], None]
    choices: tuple[int, ...]
    microseconds: dict[tuple[int, int], float]  # by tokens and width


PUBLISHED = [
    Published(post, (4, 8, 16), {(4096, 3584): 274, (8192, 2560): 435, (16384, 3584): 1056}),
    Published(
        post_backward,
        (1792, 3584),
        {(1024, 2560): 363, (4096, 1280): 1226, (4096, 3584): 1295, (8192, 2560): 3040, (16384, 3584): 5120},
    ),
]
