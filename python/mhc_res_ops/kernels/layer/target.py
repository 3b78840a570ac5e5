"""The layer's schedule for the installed chip.

post(sources) -> x'                                      hc_post alone
pre(sources, weights, options)                           hc_pre or hc_head, after hc_post if the sources have an f. It
                                                         gives the Outputs as a plain tuple, which costs the host less.
backward(grads, sources, weights, options, stats)        PackedGradients, for any of them
"""

from ..runtime import ASCEND

if ASCEND:
    from .ascend.backward import backward
    from .ascend.forward import post, pre
else:
    from .nvidia.backward import backward
    from .nvidia.forward import post, pre

__all__ = ["backward", "post", "pre"]
