"""The forward's launches: hc_post or `split_fn` or both, then the projection, then the collapse."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime import Buffer, Launch, allocate, buffer, cdiv, cores, empty, plan, programs
from ..arguments import Gradients, Options, Sources, Weights, describe_outputs, has_matrix
from ..gating import gating_arguments
from ..shape import shape_of
from . import shifted
from .collapse import collapse_cut, collapse_kernel
from .operands import parts_beside, split_fn_kernel
from .post import post_arguments, post_kernel
from .project import project_kernel, slicing_of
from .tiles import FN_TILE, cut, share_of

# Up to this many tokens, a call takes the small tiles of decoding. They change no bit of its results.
MOST_DECODED = 128


def _lanes(n: int, decode: bool) -> int:
    """Tokens whose weights a core finds together: a 32-byte block, a whole vector, or what the buffer holds."""
    return 8 if decode else 64 if n <= 4 else 32


class _Plan(NamedTuple):
    buffers: list[Buffer | None]  # the outputs, then fn_parts, units, products and squares
    first: Launch  # `split_fn`, with hc_post if the call has it
    project: Launch
    collapse: Launch
    has_matrix: bool
    early_y: bool  # whether `project` finds y, and leaves only the weights to `collapse`


def contiguous(tensors: Sources | Gradients) -> dict[str, Any]:
    """By name. The cube takes the streams of several tokens as one matrix, so views are copied."""
    named = zip(tensors._fields, tensors, strict=True)
    return {name: None if tensor is None else tensor.contiguous() for name, tensor in named}


def post_itemsize(sources: Sources) -> int:
    """Of the wider of x and f, or 0 without hc_post."""
    return 0 if sources.f is None else max(sources.x.element_size(), sources.f.element_size())


@plan
def _plan_post(device: torch.device, tokens: int, n: int, width: int, itemsize: int) -> Launch:
    arguments = post_arguments(device, tokens, n, width, itemsize)
    return Launch(post_kernel, programs(arguments["pieces"], device), **arguments, fn_rows=0, PARTS=None, FN_CUT=None)


@plan
def _plan_pre(
    device: torch.device,
    dtype: torch.dtype,
    x_shape: torch.Size,
    fn_rows: int,
    itemsize: int,
    norm: bool,
    options: Options,
) -> _Plan:
    """`itemsize` is from `post_itemsize`."""
    tokens, n, width = x_shape[:-2].numel(), x_shape[-2], x_shape[-1]
    shape = shape_of(n, width, fn_rows, 1)
    parts, fn_tiles = parts_beside(dtype, shape.MIXES, torch.float32.itemsize), cut(n * width, FN_TILE)
    decode = tokens <= MOST_DECODED
    (slicing, steps), group = slicing_of(n * width, dtype, parts, decode), _lanes(n, decode)

    everywhere = cores(device) if tokens else 0
    if not itemsize:
        first = Launch(split_fn_kernel, everywhere, fn_rows=fn_rows, PARTS=parts, CUT=fn_tiles)
    else:
        arguments = post_arguments(device, tokens, n, width, itemsize)
        first = Launch(post_kernel, everywhere, **arguments, fn_rows=fn_rows, PARTS=parts, FN_CUT=fn_tiles)

    token_tiles = cdiv(tokens, slicing.TOKENS)
    slice_rows = token_tiles * slicing.TOKENS + group  # whole tiles are written, and whole groups are read
    grid = programs(token_tiles * slicing.SLICES, device, cube=True)
    projection: dict[str, Any] = {
        "tokens": tokens,
        "slice_rows": slice_rows,
        "PARTS": parts,
        "SLICING": slicing,
        "CUT": steps,
    }
    y_tiles = collapse_cut(n, width, dtype.itemsize, norm)
    # In decoding, the collapse is already hidden behind Sinkhorn.
    if early_y := options.shifted and not decode:
        share = share_of(tokens, cores(device), shifted.SHARE.value)
        collapsing: dict[str, Any] = {"share": share, "norm_eps": float(options.norm_eps), "N": n, "Y_CUT": y_tiles}
        project = Launch(shifted.project_and_collapse_kernel, cores(device) // 2, **projection, **collapsing)
    else:
        project = Launch(project_kernel, grid, **projection)

    helpers = cdiv(tokens, group) if (apart := decode and has_matrix(n, fn_rows)) else 0
    share = share_of(tokens, max(cores(device) - helpers, 1), group)
    collapse = Launch(
        collapse_kernel,
        programs(helpers + cdiv(tokens, share), device),
        tokens=tokens,
        share=share,
        slice_rows=slice_rows,
        iters=options.sinkhorn_iters,
        **gating_arguments(options),
        norm_eps=float(options.norm_eps),
        SHAPE=shape,
        PARTS=parts,
        SLICING=slicing,
        CUT=None if early_y else y_tiles,
        GROUP=group,
        APART=apart,
        DEEPSEEK=options.convention == "deepseek",
    )

    described = (
        *describe_outputs(x_shape, dtype, fn_rows, itemsize > 0, options.shifted),
        ((parts.lines, n * width), dtype),
        ((parts.LINES,), torch.float32) if parts.SCALED else None,
        ((slicing.SLICES, slice_rows, parts.lines), torch.float32),
        ((slicing.SLICES, slice_rows, slicing.squares_stride), torch.float32),
    )
    return _Plan(
        [each and buffer(*each) for each in described], first, project, collapse, has_matrix(n, fn_rows), early_y
    )


def post(sources: Sources) -> Tensor:
    x = sources.x
    *_, n, width = shape = x.shape
    out = empty(x, *shape, dtype=x.dtype)
    _plan_post(x.device, x.numel() // (n * width), n, width, post_itemsize(sources)).run(out=out, **contiguous(sources))
    return out


def pre(sources: Sources, weights: Weights, options: Options, given_pre: Tensor | None = None) -> tuple[Any, ...]:
    x, inputs = sources.x, contiguous(sources)
    fn, scale, base, norm_weight = weights.contiguous()
    assert fn is not None
    launches = _plan_pre(x.device, x.dtype, x.shape, len(fn), post_itemsize(sources), norm_weight is not None, options)
    out, y, next_pre, next_post, next_comb, stats, fn_parts, units, products, squares = allocate(x, launches.buffers)
    if sources.f is None:
        launches.first.run(fn=fn, fn_parts=fn_parts, units=units)
    else:
        launches.first.run(out=out, fn=fn, fn_parts=fn_parts, units=units, **inputs)
    streams = inputs["x"] if sources.f is None else out
    for_y = {"x": streams, "norm_weight": norm_weight, "y": y}
    early, late = ({**for_y, "given_pre": given_pre}, {}) if launches.early_y else ({"x": streams}, for_y)
    launches.project.run(fn_parts=fn_parts, products=products, squares=squares, **early)
    launches.collapse.run(
        **late,
        given_pre=given_pre,
        products=products,
        squares=squares,
        units=units,
        scale=scale,
        base=base,
        stats=stats,
        next_pre=next_pre,
        post=next_post,
        comb=next_comb if launches.has_matrix else None,
    )
    return out, y, next_pre, next_post, next_comb, stats
