"""Log-domain Sinkhorn and its exact gradient."""

from .launches import backward, forward

__all__ = ["backward", "forward"]
