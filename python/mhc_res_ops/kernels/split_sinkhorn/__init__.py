"""hc_split_sinkhorn. Its maths is in common/mixing_weights.py, which the layer shares."""

from .launches import Options, backward, forward

__all__ = ["Options", "backward", "forward"]
