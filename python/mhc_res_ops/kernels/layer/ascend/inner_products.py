"""Inner products among the rows of one token, on the cube.

The cube multiplies every row of a tile of tokens with every other, and each token's own products are a block on the
diagonal. The tiles are stored a little further apart than their size, so that these blocks lie at even distances and
can be read as rows. A NaN reaches other tokens only off those blocks.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common.ranges import Range, tile_range
from ...runtime import Launch, cdiv, empty, plan, programs
from ...target import dot, fresh
from .tiles import BLOCK, cut, load_operand, step_size, zeros

# Tokens whose blocks a vector core gathers at a time.
GATHERED = tl.constexpr(32)


@dataclass(frozen=True)
class Pairing:
    """Where the products of a token's LEFT rows with its RIGHT rows lie, for tiles of TOKENS."""

    TOKENS: int
    LEFT: int
    RIGHT: int

    @property
    def pitch(self) -> int:
        """From one left row's products to the next one's."""
        return self.TOKENS * self.RIGHT

    @property
    def stride(self) -> int:
        """From one token's products to the next one's."""
        return self.LEFT * self.pitch + self.RIGHT

    def room(self, beside: Tensor, tokens: int) -> Tensor:
        """Memory for the products of whole groups, which are whole tiles too."""
        return empty(beside, cdiv(tokens, GATHERED.value) * GATHERED.value * self.stride)


def source_pairings(n: int, right: int) -> tuple[Pairing, Pairing]:
    """For x and for f. The cube's work grows with the square of a tile's rows, so many streams get fewer tokens."""
    tokens = 16 if n <= 4 else 8
    return Pairing(tokens, n, right), Pairing(tokens, 1, right)


@triton.jit
def load_rows(
    x: tl.tensor, rows: Range, tile: tl.tensor, TOKENS: tl.constexpr, ROWS: tl.constexpr, CUT: tl.constexpr
) -> tl.tensor:
    """A tile of the tokens `rows` of x [tokens, ROWS, CUT.LENGTH], as an operand."""
    first, count = rows
    return load_operand(x, Range(first * ROWS, count * ROWS), tile, TOKENS * ROWS, CUT)


@triton.jit
def store_products(products: tl.tensor, first_token: tl.tensor, tile: tl.tensor, PAIRING: tl.constexpr) -> None:
    """Write a whole tile's products, as PAIRING says."""
    row, column = tl.arange(0, PAIRING.TOKENS * PAIRING.LEFT)[:, None], tl.arange(0, PAIRING.pitch)[None, :]
    tl.store(products + first_token * PAIRING.stride + row * PAIRING.pitch + column, tile)


@triton.jit(do_not_specialize=["tokens"])
def inner_products_kernel(
    left: tl.tensor,
    f: tl.tensor,
    right: tl.tensor,
    of_left: tl.tensor,
    of_f: tl.tensor,
    tokens: tl.tensor,
    OF_LEFT: tl.constexpr,
    OF_F: tl.constexpr,
    CUT: tl.constexpr,
) -> None:
    """of_left[token, i, j] = <left[token, i], right[token, j]>, and the same for f. Either of the two may be None.

    The Pairings say where these lie. left is [tokens, LEFT, D], f is [tokens, D] and right is [tokens, RIGHT, D], all
    of one dtype. A program takes a tile of tokens through all its columns, so each input is read once.
    """
    for tile in range(tl.program_id(0), tl.cdiv(tokens, OF_LEFT.TOKENS), tl.num_programs(0)):
        rows = tile_range(tile, tokens, OF_LEFT.TOKENS)
        with_left, with_f = zeros(OF_LEFT.TOKENS * OF_LEFT.LEFT, OF_LEFT.pitch), zeros(OF_LEFT.TOKENS, OF_LEFT.pitch)
        for step in range(CUT.TILES):
            other = load_rows(right, rows, step, OF_LEFT.TOKENS, OF_LEFT.RIGHT, CUT).T
            if left is not None:
                with_left = dot(load_rows(left, rows, step, OF_LEFT.TOKENS, OF_LEFT.LEFT, CUT), other, with_left)
            if OF_F is not None:
                with_f = dot(load_rows(f, rows, step, OF_LEFT.TOKENS, 1, CUT), other, with_f)
        if left is not None:
            store_products(of_left, rows.first, with_left, OF_LEFT)
        if OF_F is not None:
            store_products(of_f, rows.first, with_f, OF_F)


@triton.jit
def _gather(
    products: tl.tensor,
    out: tl.tensor,
    rows: Range,
    slice_tokens: tl.tensor,
    slices: tl.tensor,
    N: tl.constexpr,
    PAIRING: tl.constexpr,
) -> None:
    """Whole blocks are read for a whole group, since a load without a mask can run ahead."""
    LEFT: tl.constexpr = PAIRING.LEFT
    token, left = tl.arange(0, GATHERED)[:, None, None], tl.arange(0, LEFT)[None, :, None]
    right = tl.arange(0, BLOCK)[None, None, :]
    total = zeros(GATHERED * LEFT * BLOCK).reshape(GATHERED, LEFT, BLOCK)
    for piece in range(slices):
        first = tl.cast(piece, tl.int64) * slice_tokens + rows.first
        for part in tl.static_range(PAIRING.RIGHT // N):
            total += tl.load(products + (first + token) * PAIRING.stride + left * PAIRING.pitch + part * N + right)
    mask = (token < rows.length) & (right < N) if N < BLOCK else token < rows.length
    tl.store(out + ((rows.first + token) * LEFT + left) * N + right, fresh(total), mask=mask)


@triton.jit(do_not_specialize=["tokens", "slice_tokens", "slices"])
def gather_products_kernel(
    of_x: tl.tensor,
    of_f: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    slice_tokens: tl.tensor,
    slices: tl.tensor,
    OF_X: tl.constexpr,
    OF_F: tl.constexpr,
) -> None:
    """The blocks on the diagonals, on the vector cores: out is those of x [tokens, N, N], then those of f [tokens, N].

    Without comb, of_x is None and those of f come first.
    They are summed over `slices` of the columns, which lie `slice_tokens` apart, and over the parts of the right rows.
    """
    N: tl.constexpr = OF_X.LEFT
    for group in range(tl.program_id(0), tl.cdiv(tokens, GATHERED), tl.num_programs(0)):
        rows = tile_range(group, tokens, GATHERED)
        if of_x is not None:
            _gather(of_x, out, rows, slice_tokens, slices, N, OF_X)
        _gather(
            of_f, out + tl.cast(tokens, tl.int64) * (0 if of_x is None else N * N), rows, slice_tokens, slices, N, OF_F
        )


@plan
def _plan_products(
    device: torch.device, tokens: int, width: int, itemsize: int, left: Pairing, f: Pairing | None
) -> Launch:
    rows = left.TOKENS * (left.LEFT + left.RIGHT + (f is not None))
    steps = cut(width, step_size(rows, itemsize))
    grid = programs(cdiv(tokens, left.TOKENS), device, cube=True)
    return Launch(inner_products_kernel, grid, tokens=tokens, OF_LEFT=left, OF_F=f, CUT=steps)


@plan
def _plan_gather(device: torch.device, tokens: int, slice_tokens: int, slices: int, x: Pairing, f: Pairing) -> Launch:
    grid = programs(cdiv(tokens, GATHERED.value), device)
    return Launch(gather_products_kernel, grid, tokens=tokens, slice_tokens=slice_tokens, slices=slices, OF_X=x, OF_F=f)


def gather_products(
    of_x: Tensor | None,
    of_f: Tensor,
    pairings: tuple[Pairing, Pairing],
    tokens: int,
    slices: int = 1,
    slice_tokens: int = 0,
) -> Tensor:
    """The gradient of comb, unless of_x is None, then that of post, in one vector."""
    n = pairings[0].LEFT
    out = empty(of_f, tokens * (n if of_x is None else n * n + n))
    _plan_gather(out.device, tokens, slice_tokens, slices, *pairings).run(of_x=of_x, of_f=of_f, out=out)
    return out


def post_weight_gradients(x: Tensor | None, f: Tensor, grad_out: Tensor) -> Tensor:
    """Of hc_post alone, as `gather_products` gives them. grad_out is [tokens, n, D], and x is None without comb."""
    tokens, n, width = grad_out.shape
    if f.dtype != grad_out.dtype:
        x, f, grad_out = None if x is None else x.float(), f.float(), grad_out.float()
    pairings = source_pairings(n, n)
    of_x, of_f = None if x is None else pairings[0].room(f, tokens), pairings[1].room(f, tokens)
    launch = _plan_products(f.device, tokens, width, f.element_size(), *pairings)
    launch.run(left=x, f=f, right=grad_out, of_left=of_x, of_f=of_f)
    return gather_products(of_x, of_f, pairings, tokens)


def products_with_grad_y(streams: Tensor, grad_y: Tensor) -> tuple[Tensor, int]:
    """A row for each token that starts with <streams[i], grad_y> for each i, and the stride of those rows."""
    tokens, n, width = streams.shape
    pairing = Pairing(16, 1, n)  # the cube takes 16 rows at the least
    products = pairing.room(streams, tokens)
    launch = _plan_products(streams.device, tokens, width, streams.element_size(), pairing, None)
    launch.run(left=grad_y, right=streams, of_left=products)
    return products, pairing.stride
