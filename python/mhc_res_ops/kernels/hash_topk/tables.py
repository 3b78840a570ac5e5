"""What routing reads, and the check on its indices."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


class Tables(NamedTuple):
    logits: tl.tensor  # [tokens, experts]
    input_ids: tl.tensor  # [tokens]
    table: tl.tensor  # [vocabulary, K]
    logits_stride: tl.tensor
    table_stride: tl.tensor
    experts: tl.tensor
    vocabulary: tl.tensor


@dataclass(frozen=True)
class Tile:
    K: int  # slots that the table fills
    SLOTS: int
    GROUP: int  # tokens
    COLUMNS: int  # of the logits that are taken at a time, where whole rows move


@triton.jit
def checked_index(x: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """An integer as int32 (0 unless it is in [0, limit)), and 1.0 or 0.0 for whether it is.

    The comparisons are in float32, because Ascend orders integers one at a time.
    """
    rough, low = x.to(tl.float32), x.to(tl.int32)
    inside = tl.where((rough >= 0) & (rough < 2.0**31) & ((low - limit).to(tl.float32) < 0), 1.0, 0.0)
    return low * inside.to(tl.int32), inside
