"""The backend that the user has asked for, in place of the one that the device would get."""

import contextlib
import os
import threading
from collections.abc import Iterator

NAMES = ("ascendc", "triton", "reference")
VARIABLE = "MHC_RES_OPS_BACKEND"


class _Override(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_override = _Override()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward passes, on "ascendc", "triton" or "reference"."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    outer, _override.name = _override.name, name
    try:
        yield
    finally:
        _override.name = outer


def requested() -> str | None:
    """The backend that the user asked for, if any. Ops take it as an argument, so that it reaches their backward."""
    return _override.name or os.environ.get(VARIABLE) or None
