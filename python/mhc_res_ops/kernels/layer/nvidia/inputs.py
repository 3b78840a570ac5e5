"""The layer's inputs as its kernels read them: in place wherever the columns are adjacent."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...common.blocks import as_rows
from ...runtime import plan
from ..arguments import Sources
from ..shape import Shape, shape_of


class StreamStrides(NamedTuple):
    token: int
    stream: int


class SourceStrides(NamedTuple):
    """From one token to the next, and for `stream` from one stream to the next."""

    token: int
    stream: int
    f: int = 0
    post: int = 0
    comb: int = 0

    def shape(self, n: int, width: int, fn_rows: int, *other_strides: int) -> Shape:
        return shape_of(n, width, fn_rows, self.token, self.stream, self.f, *other_strides)


class GradientStrides(NamedTuple):
    """Of the gradient of y, and of that of x'."""

    y: int
    token: int
    stream: int


def as_streams(x: Tensor | None, n: int, width: int) -> tuple[Tensor | None, int, int]:
    """`x` as [tokens, n, width] with adjacent columns, copied only if need be, and its first two strides."""
    if x is None or x.is_contiguous():
        return x, n * width, width
    x = x.reshape(-1, n, width)
    token, stream, column = x.stride()
    if column == 1:
        return x, token, stream if n > 1 else width
    return x.clone(memory_format=torch.contiguous_format), n * width, width


@plan
def _contiguous_strides(n: int, width: int, with_post: bool) -> SourceStrides:
    return SourceStrides(n * width, width, width, n, n * n) if with_post else SourceStrides(n * width, width)


def readable(sources: Sources, n: int, width: int) -> tuple[Sources, SourceStrides]:
    """The sources, copied where need be, and their strides."""
    x, f, post, comb = sources
    if f is None or post is None:
        if x.is_contiguous():  # the usual case, in the least time
            return sources, _contiguous_strides(n, width, False)
        x, token, stream = as_streams(x, n, width)
        return Sources(x), SourceStrides(token, stream)
    if x.is_contiguous() and f.is_contiguous() and post.is_contiguous() and (comb is None or comb.is_contiguous()):
        return sources, _contiguous_strides(n, width, True)
    (x, token, stream), (f, f_stride, _) = as_streams(x, n, width), as_streams(f, 1, width)
    (post, post_stride), (comb, comb_stride) = as_rows(post, n), as_rows(comb, n * n)
    return Sources(x, f, post, comb), SourceStrides(token, stream, f_stride, post_stride, comb_stride)
