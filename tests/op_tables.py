"""Facts about each op that several tests need. This asks for no device, so a process may still fork after it."""

from mhc_res_ops.cli.entries import ENTRIES

# How many leading arguments have an item for each token, where that is not one.
PER_TOKEN = {
    "hash_topk": 2,
    "hc_post": 4,
    "hc_post_pre": 4,
    "hc_collapse": 2,
    "hc_shifted_pre": 2,
    "hc_shifted_post_pre": 5,
}
# Few iterations, for Triton's interpreter.
FEW_ITERATIONS = {name: {"sinkhorn_iters": 2} for name in ENTRIES if name.endswith(("_pre", "_sinkhorn"))}
FEW_ITERATIONS["sinkhorn"] = {"iters": 2}
# Without oversampling, even the entry's small sample goes through the range finder.
FEW_ITERATIONS["svd_lowrank"] = {"oversample": 0, "iters": 0}
