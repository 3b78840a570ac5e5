"""The mHC layer: hc_pre, hc_post, hc_post_pre and hc_head, the shifted layer, and the layer without a matrix.

formulas.py, gating.py and factors.py hold the maths. Each chip's folder has its own schedule of kernels around them.
"""
