"""The three groups in which a token's (2 + N) * N mixes come."""

from typing import NamedTuple

import triton.language as tl


class Mixes(NamedTuple):
    """Blocks of a token's mixes, or of anything that follows their order, such as logits and gradients."""

    pre: tl.tensor  # [1, N]
    post: tl.tensor  # [1, N]
    comb: tl.tensor  # [N, N]
