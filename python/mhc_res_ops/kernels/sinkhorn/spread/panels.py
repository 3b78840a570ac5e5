"""How a large matrix is cut, and the loads and stores of its pieces.

Its columns form *spans*, usually just one, and a *panel* is some rows of a span. Adjacent panels form a *band*, which
has one share of the column sums. All that depends on the matrix's size alone, and so its bits do not depend on the
batch. A *piece* of work is some adjacent bands.

The float32 working memory is padded to whole panels, so that the iterations need no masks:

    logits          [matrices, spans, panels, ROWS, COLUMNS], with -inf as padding
    row line        [matrices, panels, ROWS]: a value for each row. Shares of row sums are such a line for each span.
    column line     [matrices, spans, COLUMNS]: a value for each column
    column shares   [matrices, spans, bands, COLUMNS]
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ...common.ranges import tile_range
from ...target import fresh, store

# The sizes that every kernel gets, which no kernel is compiled for.
SIZES = ["matrices", "rows", "columns", "band", "run"]
# A line's length is a multiple of this, so that every line of a buffer is aligned.
LINE_UNIT = tl.constexpr(8)


@dataclass(frozen=True)
class Panel:
    ROWS: int
    COLUMNS: int


class Cut(NamedTuple):
    matrices: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    spans: tl.tensor
    panels: tl.tensor  # of a span
    band: tl.tensor  # panels in one
    bands: tl.tensor  # of a span
    run: tl.tensor  # bands in a piece
    pieces: tl.tensor  # of all matrices


class Piece(NamedTuple):
    cut: Cut
    matrix: tl.tensor
    span: tl.tensor
    first_band: tl.tensor
    end_band: tl.tensor


@triton.jit
def cut_of(
    matrices: tl.tensor, rows: tl.tensor, columns: tl.tensor, band: tl.tensor, run: tl.tensor, PANEL: tl.constexpr
) -> Cut:
    spans, panels = ((columns - 1) // PANEL.COLUMNS + 1).to(tl.int32), ((rows - 1) // PANEL.ROWS + 1).to(tl.int32)
    bands = tl.cdiv(panels, band)
    return Cut(matrices, rows, columns, spans, panels, band, bands, run, matrices * spans * tl.cdiv(bands, run))


@triton.jit
def piece_of(number: tl.tensor, cut: Cut) -> Piece:
    runs = tl.cdiv(cut.bands, cut.run)
    first, span, matrix = number % runs * cut.run, number // runs % cut.spans, number // runs // cut.spans
    return Piece(cut, tl.cast(matrix, tl.int64), span, first, tl.minimum(first + cut.run, cut.bands))


@triton.jit
def first_panel(piece: Piece, band: tl.tensor) -> tl.tensor:
    """Of a band, or the end of the panels if that is past the last."""
    return tl.minimum(band * piece.cut.band, piece.cut.panels)


@triton.jit
def row_line_length(cut: Cut, PANEL: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.cast(cut.matrices, tl.int64) * cut.panels * PANEL.ROWS, LINE_UNIT) * LINE_UNIT


@triton.jit
def column_line_length(cut: Cut, PANEL: tl.constexpr) -> tl.tensor:
    return tl.cast(cut.matrices, tl.int64) * cut.spans * PANEL.COLUMNS


@triton.jit
def _strip(piece: Piece) -> tl.tensor:
    """The number of the piece's span, among those of all matrices."""
    return piece.matrix * piece.cut.spans + piece.span


@triton.jit
def _in_matrix(x: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tuple:
    cut = piece.cut
    rows, columns = tile_range(panel, cut.rows, PANEL.ROWS), tile_range(piece.span, cut.columns, PANEL.COLUMNS)
    row, column = tl.arange(0, PANEL.ROWS)[:, None], tl.arange(0, PANEL.COLUMNS)[None, :]
    at = x + (piece.matrix * cut.rows + rows.first + row) * cut.columns + columns.first + column
    return at, (row < rows.length) & (column < columns.length)


@triton.jit
def read_matrix(x: tl.tensor, piece: Piece, panel: tl.tensor, PADDING: tl.constexpr, PANEL: tl.constexpr) -> tl.tensor:
    """A panel of x [matrices, rows, columns], as float32."""
    at, mask = _in_matrix(x, piece, panel, PANEL)
    return tl.load(at, mask=mask, other=PADDING).to(tl.float32)


@triton.jit
def write_matrix(x: tl.tensor, piece: Piece, panel: tl.tensor, values: tl.tensor, PANEL: tl.constexpr) -> None:
    at, mask = _in_matrix(x, piece, panel, PANEL)
    store(at, values, mask)


@triton.jit
def read_tops(tops: tl.tensor, piece: Piece, PANEL: tl.constexpr) -> tl.tensor:
    """A span of tops [matrices, columns], which has no padding, as float32 [1, COLUMNS]."""
    first, count = tile_range(piece.span, piece.cut.columns, PANEL.COLUMNS)
    column = tl.arange(0, PANEL.COLUMNS)
    at = tops + piece.matrix * piece.cut.columns + first + column
    return tl.load(at, mask=column < count, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _in_logits(logits: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    VALUES: tl.constexpr = PANEL.ROWS * PANEL.COLUMNS
    return logits + (_strip(piece) * piece.cut.panels + panel) * VALUES + tl.arange(0, VALUES)


@triton.jit
def read_logits(logits: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    return tl.load(_in_logits(logits, piece, panel, PANEL)).reshape(PANEL.ROWS, PANEL.COLUMNS)


@triton.jit
def write_logits(logits: tl.tensor, piece: Piece, panel: tl.tensor, values: tl.tensor, PANEL: tl.constexpr) -> None:
    tl.store(_in_logits(logits, piece, panel, PANEL), values.reshape(values.numel))


@triton.jit
def _in_rows(line: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    return line + (piece.matrix * piece.cut.panels + panel) * PANEL.ROWS + tl.arange(0, PANEL.ROWS)


@triton.jit
def read_rows(line: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    """A panel's part of a row line, as [ROWS, 1]."""
    return tl.load(_in_rows(line, piece, panel, PANEL))[:, None]


@triton.jit
def read_real_rows(line: tl.tensor, piece: Piece, panel: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    """The same, with 0 for padding."""
    real = tl.arange(0, PANEL.ROWS) < tile_range(panel, piece.cut.rows, PANEL.ROWS).length
    return tl.load(_in_rows(line, piece, panel, PANEL), mask=real, other=0.0)[:, None]


@triton.jit
def write_rows(line: tl.tensor, piece: Piece, panel: tl.tensor, values: tl.tensor, PANEL: tl.constexpr) -> None:
    tl.store(_in_rows(line, piece, panel, PANEL), values.reshape(PANEL.ROWS))


@triton.jit
def write_row_share(shares: tl.tensor, piece: Piece, panel: tl.tensor, values: tl.tensor, PANEL: tl.constexpr) -> None:
    """With one span, the shares are the row line of the totals."""
    write_rows(shares + piece.span * row_line_length(piece.cut, PANEL), piece, panel, values, PANEL)


@triton.jit
def read_columns(line: tl.tensor, piece: Piece, PANEL: tl.constexpr) -> tl.tensor:
    """A span's part of a column line, as [1, COLUMNS]."""
    return tl.load(line + _strip(piece) * PANEL.COLUMNS + tl.arange(0, PANEL.COLUMNS))[None, :]


@triton.jit
def write_columns(line: tl.tensor, piece: Piece, values: tl.tensor, PANEL: tl.constexpr) -> None:
    """All pieces of a span find the same values, and the first writes them."""
    if piece.first_band == 0:
        tl.store(line + _strip(piece) * PANEL.COLUMNS + tl.arange(0, PANEL.COLUMNS), values.reshape(PANEL.COLUMNS))


@triton.jit
def zero_panel(PANEL: tl.constexpr) -> tl.tensor:
    return tl.full((PANEL.ROWS, PANEL.COLUMNS), 0.0, tl.float32)


@triton.jit
def write_column_share(shares: tl.tensor, piece: Piece, band: tl.tensor, terms: tl.tensor, PANEL: tl.constexpr) -> None:
    """`terms` is the sum of the band's panels."""
    at = shares + (_strip(piece) * piece.cut.bands + band) * PANEL.COLUMNS + tl.arange(0, PANEL.COLUMNS)
    tl.store(at, fresh(tl.sum(terms, 0)))


@triton.jit
def sum_column_shares(shares: tl.tensor, piece: Piece, PANEL: tl.constexpr) -> tl.tensor:
    """A span's column sums, as [1, COLUMNS]."""
    VALUES: tl.constexpr = PANEL.ROWS * PANEL.COLUMNS
    count, place = piece.cut.bands * PANEL.COLUMNS, tl.arange(0, VALUES)
    total = tl.full((VALUES,), 0.0, tl.float32)
    for first in range(0, count, VALUES):
        total += tl.load(shares + _strip(piece) * count + first + place, mask=place < count - first, other=0.0)
    return tl.sum(total.reshape(PANEL.ROWS, PANEL.COLUMNS), 0)[None, :]
