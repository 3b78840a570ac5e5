"""Public calls at real and awkward sizes, from which the compile checks record the kernels to compile.

Nothing runs, so the tensors are never touched and take no memory.
"""

import collections

import torch

import mhc_res_ops as ops
from mhc_res_ops.ops.layer import hc_pre_through
from recording import record

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def empty(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def train(op, *args, **options):
    """Forward, then backward from every output to every input."""
    outputs = op(*args, **options)
    outputs = [y for y in (outputs if isinstance(outputs, tuple) else (outputs,)) if y.requires_grad]
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    torch.autograd.grad(outputs, inputs, [torch.empty_like(y) for y in outputs])


def train_sample(entry, tokens, dtype, **sizes):
    with torch.device("meta"):
        sample = entry.sample(tokens, dtype, **sizes)
    train(entry.function, *[empty(*x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in sample])


def assert_token_count_is_no_compile_key(entry, target, cores):
    with record(target, cores) as launches:
        for tokens in (1, 2, 3, 16, 37, 256, 1000, 1001, 8192, 8193):
            train_sample(entry, tokens, BF16)
        warm = set(launches)
        for tokens in (1, 7, 48, 129, 786, 896, 4097, 70001, 131072):
            train_sample(entry, tokens, BF16)
    assert [str(launch) for key, launch in launches.items() if key not in warm] == []
    assert max(collections.Counter(launch.name for launch in launches.values()).values()) <= 6


def mhc_res():
    for n, dtype in (1, F32), (3, F16), (4, BF16), (4, F32), (8, BF16), (16, BF16), (16, F32):
        train(ops.mhc_res, empty(2 * n, 4096, 4096, dtype=dtype), empty(n, n))
    train(ops.mhc_res, empty(4 * 70001, 1, 37, dtype=BF16), empty(4, 4, dtype=BF16))
    train(ops.mhc_res, empty(8, 100, 2000, dtype=BF16)[:, :, 1:1002], empty(4, 4).T)
    train(ops.mhc_res, empty(4, 2**16 + 1, 2**15, dtype=BF16), empty(4, 4))


def split_sinkhorn():
    for n in 1, 3, 4, 5, 8:
        width = (2 + n) * n
        train(ops.hc_split_sinkhorn, empty(70001, width), empty(3), empty(width), n)
    for dtype, convention in ((BF16, "mindspeed"),):
        parameters = empty(3, dtype=dtype), empty(24, dtype=dtype)
        train(ops.hc_split_sinkhorn, empty(262144, 24, dtype=dtype), *parameters, convention=convention)


def sinkhorn():
    for shape in (
        (70001, 4, 4),
        (9, 1, 1),
        (9, 5, 3),
        (9, 8, 8),
        (4096, 16, 16),
        (9, 9, 33),
        (1024, 64, 64),
        (2, 256, 256),
    ):
        train(ops.sinkhorn, empty(*shape))
    for shape in (70001, 4, 4), (9, 200, 3), (9, 100, 130):
        train(ops.sinkhorn, empty(*shape, dtype=BF16), 1000)


def hash_topk():
    for experts, k, shared, dtype, integer in [
        (256, 6, 1, F32, torch.int32),
        (384, 6, 0, BF16, torch.int64),
        (5, 1, 0, F16, torch.int32),
        (1001, 60, 4, F32, torch.int64),
    ]:
        tables = empty(131072, dtype=integer), empty(129280, k, dtype=integer)
        train(ops.hash_topk, empty(131072, experts, dtype=dtype), *tables, shared)


def svd():
    train(ops.svd, empty(70001, 4, 4))
    train(ops.svd, empty(1000, 29, 60, dtype=BF16))
    train(ops.svd, empty(2, 1024, 1024))
    ops.svdvals(empty(70001, 7, 1001, dtype=F16).detach())


def layer(tokens=8192, n=4, width=4096, dtype=BF16, norm=False, only=("pre", "post", "post_pre", "head")):
    mixes, x = (2 + n) * n, empty(tokens, n, width, dtype=dtype)
    sources = empty(tokens, width, dtype=dtype), x, empty(tokens, n), empty(tokens, n, n)
    weights = empty(mixes, n * width), empty(3), empty(mixes)
    options = {"norm_weight": empty(width, dtype=dtype)} if norm else {}
    if "pre" in only:
        train(ops.hc_pre, x, *weights, **options)
    if "through" in only:
        train(hc_pre_through, x, *weights, sinkhorn_iters=20, eps=1e-6, rms_eps=1e-6, **options)
    if "post" in only:
        train(ops.hc_post, *sources)
    if "post_pre" in only:
        train(ops.hc_post_pre, *sources, *weights, **options)
    if "head" in only:
        train(ops.hc_head, x, empty(n, n * width), empty(1), empty(n))


def layer_flash():
    layer()


def layer_pro_and_odd():
    layer(width=7168, norm=True, only=["through", "post_pre"])
    layer(tokens=32, width=1001, only=["post_pre", "post"])


def layer_other_streams():
    layer(n=8, width=2560, dtype=F32, norm=True, only=["post_pre"])
    layer(n=5, width=100, dtype=F16, only=["pre"])


WORKLOADS = [layer_flash, layer_pro_and_odd, layer_other_streams, split_sinkhorn, sinkhorn, mhc_res, hash_topk, svd]
