"""The backend that the user has asked for, in place of the one that the device would get."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .ops.internals import running_checkpoint, wrap_rerun

NAMES = ("ascendc", "triton", "reference")
VARIABLE = "MHC_RES_OPS_BACKEND"


class _Override(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        # The checkpoints that need no telling: the one around the `with` block, which will rerun the block, and the
        # last that was told.
        self.around: Any = None
        self.told: Any = None


_override = _Override()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward passes, on "ascendc", "triton" or "reference"."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    outer = _override.name, _override.around, _override.told
    _override.name = name
    if not torch.compiler.is_dynamo_compiling():  # a compiled block's ops hold the name as a constant
        _override.around = running_checkpoint()
    try:
        yield
    finally:
        _override.name, _override.around, _override.told = outer


def extend_to_checkpoint() -> None:
    """If a checkpoint inside a `with backend` block is running this op, make its rerun take the same backend.

    The rerun is part of the backward, so it may come in autograd's own thread, or after the block has ended.
    """
    checkpoint = running_checkpoint()
    if checkpoint is None or _override.name is None or checkpoint in (_override.around, _override.told):
        return
    _override.told = checkpoint
    wrap_rerun(checkpoint, backend(_override.name))


def requested() -> str | None:
    """The backend that the user asked for, if any. Ops take it as an argument, so that it reaches their backward."""
    return _override.name or os.environ.get(VARIABLE) or None
