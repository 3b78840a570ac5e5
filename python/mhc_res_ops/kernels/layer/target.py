"""The layer's schedule for the installed chip.

post(sources) -> x'                                  hc_post alone
collapse(x, given_pre, norm_weight, norm_eps) -> y   hc_collapse
pre(sources, weights, options, given_pre=None)       hc_pre or hc_head, after hc_post if the sources have an f. It gives
                                                     the Outputs as a plain tuple, which costs the host less.
backward(grads, sources, weights, options, stats, out)            PackedGradients, for `post` or `pre`
collapse_backward(grad_y, x, given_pre, norm_weight, norm_eps)    The gradients of those three tensors
BACKWARD_READS_OUT                                   Whether `backward` has a use for `out`, which is x' or None
"""

from ..runtime import ASCEND

if ASCEND:
    from .ascend.backward import BACKWARD_READS_OUT, backward
    from .ascend.collapse_alone import collapse, collapse_backward
    from .ascend.forward import post, pre
else:
    from .nvidia.backward import BACKWARD_READS_OUT, backward
    from .nvidia.collapse_alone import collapse, collapse_backward
    from .nvidia.forward import post, pre

__all__ = ["BACKWARD_READS_OUT", "backward", "collapse", "collapse_backward", "post", "pre"]
