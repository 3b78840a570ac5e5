"""The backend that the user has asked for, in place of the one that the device would get."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .ops.internals import running_checkpoint, wrap_rerun

NAMES = ("ascendc", "triton", "reference")
VARIABLE = "MHC_RES_OPS_BACKEND"


class _Override(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.around: Any = None  # the checkpoint around the `with` block, whose rerun enters the block by itself


_override = _Override()
_extended: weakref.WeakSet[Any] = weakref.WeakSet()  # the checkpoints that know their backend


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward passes, on "ascendc", "triton" or "reference"."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    outer = _override.name, _override.around
    _override.name = name
    if not torch.compiler.is_dynamo_compiling():  # a compiled block's ops hold the name as a constant
        _override.around = running_checkpoint()
    try:
        yield
    finally:
        _override.name, _override.around = outer


def extend_to_checkpoint() -> None:
    """If a checkpoint inside a `with backend` block is running this op, make its rerun take the same backend.

    The rerun is part of the backward, so it may come in autograd's own thread, or after the block has ended.
    """
    checkpoint = running_checkpoint()
    if checkpoint is None or _override.name is None or checkpoint is _override.around or checkpoint in _extended:
        return
    _extended.add(checkpoint)
    wrap_rerun(checkpoint, backend(_override.name))


def requested() -> str | None:
    """The backend that the user asked for, if any. Ops take it as an argument, so that it reaches their backward."""
    return _override.name or os.environ.get(VARIABLE) or None
