"""What two ranks check together. Run as: distributed_cases.py STORE_FILE BACKEND..."""

import copy
import datetime
import functools
import inspect
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers.models.deepseek_v4 import modeling_deepseek_v4  # noqa: F401  (slow, so done before the fork)

import mhc_res_ops
from mhc_res_ops.cli.compare import as_tuple, gradients, placed, random_grads, relative_error
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.nn import HyperConnection, HyperHead
from op_tables import FEW_ITERATIONS, PER_TOKEN
from tiny_models import VOCABULARY, deepseek_v4, shaken

CASES = []


def case(function):
    CASES.append(function)


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (2,))


def spread(x, *placements, on=None):
    """A new DTensor leaf with the value `x`."""
    placements = placements or [Replicate()]
    return distribute_tensor(x.detach(), on or mesh(), placements).requires_grad_(x.requires_grad)


def by_tokens(name, arguments):
    which, dim = range(PER_TOKEN.get(name, 1)), 1 if name == "mhc_res" else 0
    return [
        (spread(x, Shard(dim)) if index in which else spread(x)) if isinstance(x, torch.Tensor) else x
        for index, x in enumerate(arguments)
    ]


def sample(name, tokens, **sizes):
    if "width" in inspect.signature(ENTRIES[name].sample).parameters:
        sizes = {"n": 2, "width": 8} | sizes
    return placed(ENTRIES[name].sample(tokens, torch.float32, **sizes), "cpu")


def assert_as_on_one_device(function, plain, sharded, backend="reference", sharded_function=None):
    """All results and gradients are those of the reference on the whole tensors. Returns the results."""
    expected = as_tuple(function(*plain))
    grads = random_grads(expected)
    with mhc_res_ops.backend(backend):
        outputs = as_tuple((sharded_function or function)(*sharded))
    whole = [y.full_tensor() for y in outputs]
    actual = [*whole, *(grad.full_tensor() for grad in gradients(whole, sharded, grads))]
    for index, pair in enumerate(zip(actual, [*expected, *gradients(expected, plain, grads)], strict=True)):
        assert relative_error(*pair) < 1e-4, index
    return outputs


def uneven_token_shards(name, backend):
    """With one token, the second rank has none."""
    for tokens in 3, 1:
        plain = sample(name, tokens)
        sharded = by_tokens(name, plain)
        function = functools.partial(ENTRIES[name].function, **FEW_ITERATIONS.get(name, {}))
        for output in assert_as_on_one_device(function, plain, sharded, backend):
            assert output.placements == sharded[0].placements


@case
def other_placements_are_gathered():
    f, x, post, comb, *weights = sample("hc_post_pre", 3)
    plain = [f, x, post, comb, *weights, torch.randn(8, requires_grad=True)]

    def function(*arguments):
        return mhc_res_ops.hc_post_pre(*arguments[:-1], norm_weight=arguments[-1])

    for of_x in Shard(0), Shard(1), Shard(-1), Replicate():
        placements = Shard(1), of_x, Replicate(), Shard(0), Shard(1), Shard(0), Shard(0), Shard(0)
        assert_as_on_one_device(function, plain, [spread(*pair) for pair in zip(plain, placements, strict=True)])


@case
def a_partial_sum_is_reduced_first():
    (x,) = sample("sinkhorn", 3)
    partial = DTensor.from_local(x * (0.25, 0.75)[dist.get_rank()], mesh(), [Partial()])
    torch.testing.assert_close(mhc_res_ops.sinkhorn(partial).full_tensor(), mhc_res_ops.sinkhorn(x))


@case
def mhc_res_keeps_shards_of_whole_batch_items():
    for batch, dim, kept in (2, 0, True), (3, 0, False), (3, 2, True):
        x, h_res = plain = sample("mhc_res", 3, batch=batch, width=5)
        (out,) = assert_as_on_one_device(mhc_res_ops.mhc_res, plain, [spread(x, Shard(dim)), spread(h_res)])
        assert out.placements[0].is_shard(dim) == kept


@case
def batch_and_sequence_on_a_mesh_of_two_dims():
    replicas = [Replicate()] * 2
    x, *weights = sample("hc_pre", 6)
    plain = [x.detach().unflatten(0, (2, 3)).requires_grad_(), *weights]
    sharded = [
        spread(plain[0], Shard(0), Shard(1), on=mesh(1, 2)),
        *(spread(w, *replicas, on=mesh(1, 2)) for w in weights),
    ]
    for output in assert_as_on_one_device(mhc_res_ops.hc_pre, plain, sharded):
        assert output.placements == (Shard(0), Shard(1))


@case
def compiled():
    plain = sample("hc_post", 3)
    function = torch.compile(lambda *xs: mhc_res_ops.hc_post(*xs), fullgraph=True, backend="aot_eager")
    assert_as_on_one_device(mhc_res_ops.hc_post, plain, by_tokens("hc_post", plain), sharded_function=function)


@case
def errors_are_raised_on_every_rank():
    plain = sample("hc_post_pre", 4)
    f, x, post, comb, fn, scale, base = by_tokens("hc_post_pre", plain)
    with pytest.raises(TypeError, match="fn must be a DTensor, as x is, got Tensor"):
        mhc_res_ops.hc_pre(x, plain[4], scale, base)
    with pytest.raises(TypeError, match="x must be a DTensor, as fn is, got Tensor"):
        mhc_res_ops.hc_pre(plain[1], fn, scale, base)
    with pytest.raises(ValueError, match=r"f must have shape \[4, 8\], got \[3, 8\]"):
        mhc_res_ops.hc_post(spread(plain[0][:3], *f.placements), x, post, comb)
    with pytest.raises(ValueError, match="base must be on the mesh of x"):
        mhc_res_ops.hc_pre(x, fn, scale, spread(plain[6], *[Replicate()] * 2, on=mesh(1, 2)))
    with pytest.raises(ValueError, match="sinkhorn_iters must be from 1 to 100"):
        mhc_res_ops.hc_pre(x, fn, scale, base, sinkhorn_iters=0)


class EveryOp(torch.nn.Module):
    """The layer's ops through the modules, and the others on parameters of their own."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (HyperConnection(8, 2, sinkhorn_iters=2) for _ in range(2))
        self.head = HyperHead(8, 2)
        self.h_res, self.scale, self.base = (torch.nn.Parameter(torch.randn(shape)) for shape in [(2, 2), 3, 8])

    def forward(self, x):
        x = mhc_res_ops.mhc_res(x.flatten(0, 1)[:, None], self.h_res).view(x.shape)
        y, post, comb = self.first(x)
        x, y, post, comb = self.second(x, after=(y.tanh(), post, comb))
        y = self.head(mhc_res_ops.hc_post(y.tanh(), x, post, comb))
        pre, post, comb = mhc_res_ops.hc_split_sinkhorn(y, self.scale, self.base, 2, 2)
        weights, _ = mhc_res_ops.hash_topk(y, torch.zeros(len(y), dtype=torch.int32), torch.tensor([[1, 5]]))
        return (pre * post * weights * mhc_res_ops.sinkhorn(4 * comb, 2)[:, 0]).sum(-1).mean()


def assert_same_gradients(wrapped, whole):
    for ours, (name, expected) in zip(wrapped.parameters(), whole.named_parameters(), strict=True):
        if expected.grad is not None:
            grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            assert relative_error(grad, expected.grad) < 1e-3, name


def fully_sharded(model, parts):
    for module in *parts, model:
        fully_shard(module, mesh=mesh())
    return model


def data_parallel(wrap, backend):
    whole, x = EveryOp(), torch.randn(2, 2, 8)
    for parameter in whole.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    wrapped = wrap(copy.deepcopy(whole))
    whole(x).backward()
    with mhc_res_ops.backend(backend):
        wrapped(x.chunk(2)[dist.get_rank()]).backward()
    assert_same_gradients(wrapped, whole)


@case
def reset_parameters_after_sharding_on_meta():
    for kind in HyperConnection, HyperHead:
        module, expected = fully_sharded(kind(64, 3, device="meta"), []), kind(64, 3)
        module.to_empty(device="cpu").reset_parameters()
        (fn, *others), (expected_fn, *expected_others) = (
            (p.full_tensor() for p in module.parameters()),
            expected.parameters(),
        )
        torch.testing.assert_close(others, expected_others)
        torch.testing.assert_close(fn.std(), expected_fn.std(), rtol=0.2, atol=0)


@case
def patched_deepseek_under_fsdp2():
    whole, ids = shaken(deepseek_v4()), torch.randint(VOCABULARY, (2, 6))
    early, late = mhc_res_ops.patch(copy.deepcopy(whole)), copy.deepcopy(whole)
    whole(ids, labels=ids).loss.backward()
    own = ids.chunk(2)[dist.get_rank()]
    for model in early, late:
        first, second = model.model.layers
        mhc_res_ops.patch(fully_sharded(model, [first.ffn_hc, first.input_layernorm, first, second]))
        assert "patched" in second.extra_repr()
        model(own, labels=own).loss.backward()
        assert_same_gradients(model, whole)


def run_rank(rank, store, backends):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), world_size=2, rank=rank)
    per_backend = [
        *(functools.partial(uneven_token_shards, name) for name in ENTRIES),
        functools.partial(data_parallel, DistributedDataParallel),
        functools.partial(data_parallel, lambda model: fully_sharded(model, [model.second])),
    ]
    for check in *(functools.partial(check, backend) for check in per_backend for backend in backends), *CASES:
        print(f"rank {rank}: {check}", flush=True)
        torch.manual_seed(0)
        check()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "triton" in sys.argv:
        import conftest  # noqa: F401  (speeds the interpreter up)
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1], sys.argv[2:]), nprocs=2, start_method="fork")
