"""Hash routing. A tile is GROUP tokens by SLOTS, with a slot for each chosen expert."""

from .launches import backward, forward

__all__ = ["backward", "forward"]
