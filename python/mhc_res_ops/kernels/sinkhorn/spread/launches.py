"""Plans and launches the Sinkhorn of large matrices."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.partials import WIDE, plan_sum
from ...runtime import Launch, cdiv, cores, empty, floor_pow2, per_chip, plan, programs
from .gradient import sinkhorn_add_up_kernel, sinkhorn_walk_back_kernel
from .iterations import (
    sinkhorn_centre_kernel,
    sinkhorn_iterate_kernel,
    sinkhorn_result_kernel,
    sinkhorn_row_tops_kernel,
)
from .panels import LINE_UNIT, Panel

_POWERS = [2**exponent for exponent in range(3, 13)]
# Of a panel, in ascending order. NVIDIA's Triton takes only powers of two.
WIDTHS = per_chip(
    nvidia=_POWERS, ascend=sorted([*_POWERS, *(power * 3 // 2 for power in _POWERS[1:-1])]), interpreter=_POWERS[:6]
)
# In a panel, at most. The backward keeps about ten tiles of this size in the Unified Buffer.
PANEL_VALUES = 4096
# Adding a share of the column sums takes about this part of the time that a row of the matrix does.
SHARE_COST = 0.25
# A batch is taken in chunks of about this many values with their padding, which bounds the working memory.
CHUNK_VALUES = 2**24


class _Cut(NamedTuple):
    panel: Panel
    spans: int
    panels: int
    band: int
    bands: int

    @property
    def values(self) -> int:
        """Of a matrix with its padding."""
        return self.spans * self.panels * self.panel.ROWS * self.panel.COLUMNS


class _Plan(NamedTuple):
    row_tops: Launch
    centre: Launch
    iterate: list[Launch]  # for both sums; or for the rows, then for the columns
    result: Launch
    last_back: list[Launch]
    walk_back: list[Launch]
    add_up: Launch
    sum_spans: Launch
    spans: int
    # The lengths of the buffers in panels.py.
    logits: int
    row_line: int
    column_line: int
    column_shares: int


class _Potentials(NamedTuple):
    """Iteration k leaves its f and g in line k, modulo the number of lines."""

    logits: Tensor
    row_tops: Tensor
    f: Tensor
    g: Tensor


@plan
def _cut(device: torch.device, rows: int, columns: int) -> _Cut:
    least = cdiv(columns, cdiv(columns, WIDTHS[-1]))
    width = next(width for width in WIDTHS if width >= least)
    panel = Panel(floor_pow2(PANEL_VALUES // width), width)
    spans, panels = cdiv(columns, width), cdiv(rows, panel.ROWS)
    # A band for each core, unless adding all their shares would take a program longer than its own rows.
    band = cdiv(panels, max(min(cores(device) // spans, int(math.sqrt(rows / SHARE_COST))), 1))
    return _Cut(panel, spans, panels, band, cdiv(panels, band))


@plan
def _plan(device: torch.device, shape: torch.Size, iters: int) -> _Plan:
    matrices, rows, columns = shape
    cut = _cut(device, rows, columns)
    strips = matrices * cut.spans

    def busiest_core(run: int) -> float:
        waves = cdiv(strips * cdiv(cut.bands, run), cores(device))
        return waves * (run * cut.band * cut.panel.ROWS + cut.bands * SHARE_COST)

    run = min(range(1, cut.bands + 1), key=busiest_core)
    sizes: dict[str, Any] = {"matrices": matrices, "rows": rows, "columns": columns, "band": cut.band, "run": run}
    launch = functools.partial(Launch, grid=programs(strips * cdiv(cut.bands, run), device), **sizes, PANEL=cut.panel)
    stages = ["both"] if cut.spans == 1 else ["rows", "columns"]
    row_line = cdiv(matrices * cut.panels * cut.panel.ROWS, LINE_UNIT.value) * LINE_UNIT.value
    return _Plan(
        row_tops=launch(sinkhorn_row_tops_kernel),
        centre=launch(sinkhorn_centre_kernel),
        iterate=[launch(sinkhorn_iterate_kernel, SUMS=sums) for sums in stages],
        result=launch(sinkhorn_result_kernel),
        last_back=[launch(sinkhorn_walk_back_kernel, SUMS=sums, LAST=True) for sums in stages],
        walk_back=[launch(sinkhorn_walk_back_kernel, SUMS=sums, LAST=False) for sums in stages],
        add_up=launch(sinkhorn_add_up_kernel, iters=iters),
        sum_spans=plan_sum(device, cut.spans, row_line, WIDE),
        spans=cut.spans,
        logits=matrices * cut.values,
        row_line=row_line,
        column_line=strips * cut.panel.COLUMNS,
        column_shares=strips * cut.bands * cut.panel.COLUMNS,
    )


def _run_stages(chosen: _Plan, stages: list[Launch], name: str, row_sums: Tensor | None, **tensors: Any) -> None:
    """One iteration, forward or back. `name` is the kernel's for the row line `row_sums`."""
    if chosen.spans > 1:
        shares = empty(tensors["logits"], chosen.spans, chosen.row_line)
        stages[0].run(**tensors, **{name: shares})
        chosen.sum_spans.run(partials=shares, out=row_sums)
    stages[-1].run(**tensors, **{name: row_sums})


def _iterate(x: Tensor, chosen: _Plan, iters: int, lines: int) -> _Potentials:
    tops, one_span = x.amax(1), chosen.spans == 1
    logits, row_tops = empty(x, chosen.logits), empty(x, chosen.spans, chosen.row_line)
    chosen.row_tops.run(x=x, tops=tops, row_shares=row_tops)
    row_tops = row_tops if one_span else row_tops.amax(0)

    f, g = empty(x, lines, chosen.row_line), empty(x, lines, chosen.column_line)
    f_lines, g_lines, shares = f.unbind(), g.unbind(), empty(x, 2, chosen.column_shares).unbind()
    first_f = empty(x, chosen.spans, chosen.row_line)
    chosen.centre.run(x=x, tops=tops, row_tops=row_tops, logits=logits, row_shares=first_f, column_shares=shares[0])
    first_f = first_f if one_span else first_f.amin(0)
    g_lines[0].zero_()

    row_sums = None if one_span else empty(x, chosen.row_line)
    for step in range(iters):
        old, new = step % lines, (step + 1) % lines
        before = {"f": f_lines[old] if step else first_f, "g": g_lines[old], "column_shares": shares[step % 2]}
        after = {"next_f": f_lines[new], "next_g": g_lines[new], "next_shares": shares[1 - step % 2]}
        _run_stages(chosen, chosen.iterate, "row_sums", row_sums, logits=logits, **before, **after)
    return _Potentials(logits, row_tops, f, g)


def _write_result(x: Tensor, out: Tensor, iters: int) -> None:
    chosen = _plan(x.device, x.shape, iters)
    logits, _, f, g = _iterate(x, chosen, iters, lines=2)
    chosen.result.run(logits=logits, f=f[iters % 2], g=g[iters % 2], out=out)


def _write_gradient(x: Tensor, grad: Tensor, grad_x: Tensor, iters: int) -> None:
    chosen = _plan(x.device, x.shape, iters)
    found = _iterate(x, chosen, iters, lines=iters + 1)
    weights, grad_f = empty(x, iters, chosen.column_line), empty(x, iters + 1, chosen.row_line)
    shares = empty(x, 2, chosen.column_shares).unbind()
    for step in range(iters, 0, -1):
        if step == iters:
            stages, given = chosen.last_back, {"grad": grad}
        else:
            stages, given = chosen.walk_back, {"later_shares": shares[1 - step % 2], "weights": weights[step]}
        own = {"f": found.f[step], "g": found.g[step], "shares": shares[step % 2]}
        _run_stages(chosen, stages, "grad_f", grad_f[step], logits=found.logits, **own, **given)
    chosen.add_up.run(
        **found._asdict(), grad=grad, first_shares=shares[1], weights=weights, grad_f=grad_f, grad_x=grad_x
    )


def _in_chunks(write: Callable[..., None], iters: int, *inputs: Tensor) -> Tensor:
    """A result like the first input. `write` gets a chunk of each input and of that, as [matrices, rows, columns]."""
    x = inputs[0]
    out, (rows, columns) = empty(x, *x.shape, dtype=x.dtype), x.shape[-2:]
    count = max(CHUNK_VALUES // _cut(x.device, rows, columns).values, 1)
    batches = [each.contiguous().view(-1, rows, columns) for each in (*inputs, out)]
    for first in range(0, len(batches[0]), count):
        write(*(batch[first : first + count] for batch in batches), iters)
    return out


def forward(log_alpha: Tensor, iters: int) -> Tensor:
    return _in_chunks(_write_result, iters, log_alpha)


def backward(grad: Tensor, log_alpha: Tensor, iters: int) -> Tensor:
    return _in_chunks(_write_gradient, iters, log_alpha, grad)
