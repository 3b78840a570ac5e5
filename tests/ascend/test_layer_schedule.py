"""What the layer's schedule for Ascend must keep beyond right values on plain input, on compiled code."""

import weakref
from unittest import mock

import pytest
import torch
import triton
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import mhc_res_ops
from ascend.on_cpu import compiled_for_ascend
from mhc_res_ops import hc_post, hc_post_pre
from mhc_res_ops.cli.compare import errors, gradients, placed, random_grads, rounding
from mhc_res_ops.cli.entries import ENTRIES

pytestmark = pytest.mark.exhaustive

POST, POST_PRE = ENTRIES["hc_post"], ENTRIES["hc_post_pre"]
WIDTH = 1100  # three slices of the projection, and ragged tiles
PER_TOKEN = 4  # the first arguments, and the first gradients


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    with compiled_for_ascend(), mhc_res_ops.backend("triton"):
        yield


def sample(tokens, dtype=torch.bfloat16):
    """The arguments of `with_norm`."""
    torch.manual_seed(0)
    return [*POST_PRE.sample(tokens, dtype, 4, WIDTH), torch.randn(WIDTH)]


def with_norm(function):
    return lambda *arguments: function(*arguments[:-1], norm_weight=arguments[-1])


def assert_accurate(entry, function, exact, arguments):
    for group, limit in zip(errors(function, exact, arguments, "cpu"), entry.tolerance, strict=True):
        assert [index for index, (error, dtype) in enumerate(group) if error > limit + rounding(dtype)] == []


def _shifted(f, x, post, *rest, **options):
    return mhc_res_ops.hc_shifted_post_pre(f, x, post.flip(-1), post, *rest, **options)


@pytest.mark.parametrize("op", [hc_post_pre, _shifted])
def test_a_tokens_bits_depend_on_neither_its_place_nor_the_count(op):
    arguments, function = sample(131), with_norm(op)
    whole = function(*arguments)
    for part in slice(130, 131), slice(3, 40), slice(1, 131):  # the first two take the tiles of decoding
        outputs = function(*[x[part] for x in arguments[:PER_TOKEN]], *arguments[PER_TOKEN:])
        torch.testing.assert_close(outputs, [y[part] for y in whole], rtol=0, atol=0)


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
def test_a_bad_token_spoils_no_other_in_either_direction(norm):
    """The cube multiplies the tokens of a tile with each other."""

    def run(arguments):
        leaves = placed(arguments if norm else arguments[:-1], "cpu")
        outputs = (with_norm(hc_post_pre) if norm else hc_post_pre)(*leaves)
        return [*outputs, *gradients(outputs, leaves, random_grads(outputs))[:PER_TOKEN]]

    arguments, others = sample(21), torch.arange(21) % 13 != 7
    clean = run(arguments)
    arguments[1][7, 2, 5], arguments[0][20, 0] = torch.inf, torch.nan
    for spoilt, expected in zip(run(arguments), clean, strict=True):
        assert not spoilt[7].isfinite().all()
        torch.testing.assert_close(spoilt[others], expected[others], rtol=0, atol=0)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_float16_parts_take_weights_and_gradients_of_any_size(factor):
    """A large `fn` with a small `scale` gives the same gates, and so mixes and gradients outside float16's range."""
    *sources, fn, scale, base, _ = sample(21, torch.float16)
    arguments = *sources, fn * factor, scale / factor, base
    assert_accurate(POST_PRE, hc_post_pre, POST_PRE.exact(torch.float16), arguments)


@pytest.mark.parametrize(("of_x", "of_f"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_the_cube_gets_sources_of_two_dtypes(of_x, of_f):
    f, x, post, comb, *weights, _ = sample(21, torch.float32)
    sources = f.to(of_f), x.to(of_x), post.half(), comb.bfloat16()
    assert_accurate(POST, hc_post, POST.exact(of_x), sources)
    assert_accurate(POST_PRE, hc_post_pre, POST_PRE.exact(of_x), [*sources, *weights])


def _changed_in_place(*arguments):
    out, *others = hc_post_pre(*arguments)
    return out.mul_(2) / 2, *others


def _checkpointed(*arguments):
    return checkpoint(hc_post_pre, *arguments, use_reentrant=False)


@pytest.mark.parametrize(("function", "posts"), [(hc_post_pre, 0), (_changed_in_place, 1), (_checkpointed, 2)])
def test_the_backward_finds_the_streams_again_only_if_it_must(function, posts):
    """A checkpoint's rerun counts too. A second backward always finds them again, and must give the same bits."""
    leaves = placed(sample(21)[:-1], "cpu")
    outputs = function(*leaves)
    grads = random_grads(outputs)
    with mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as run:
        first = torch.autograd.grad(outputs, leaves, grads, retain_graph=True)
    assert [call.args[0].__name__ for call in run.call_args_list].count("post_kernel") == posts
    torch.testing.assert_close(first, torch.autograd.grad(outputs, leaves, grads), rtol=0, atol=0)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_of_the_streams_may_be_changed_in_place(mesh):
    """PyTorch does not count such a change on the local tensor."""
    leaves = placed(sample(21)[:-1], "cpu")
    outputs = [y.to_local() for y in _changed_in_place(*(DTensor.from_local(x, mesh) for x in leaves))]
    grads = random_grads(outputs)
    torch.testing.assert_close(gradients(outputs, leaves, grads), gradients(hc_post_pre(*leaves), leaves, grads))


@pytest.mark.parametrize("function", [hc_post_pre, _checkpointed])
def test_the_streams_are_freed_by_the_backward_or_by_a_checkpoint(function):
    out, y, _, _ = function(*placed(sample(21)[:-1], "cpu"))
    memory = weakref.ref(out.untyped_storage())
    del out
    assert (memory() is None) == (function is _checkpointed)
    y.sum().backward()
    assert memory() is None


def test_no_tokens_give_the_weights_zero_gradients():
    leaves = placed(sample(0), "cpu")
    outputs = with_norm(hc_post_pre)(*leaves)
    torch.testing.assert_close(gradients(outputs, leaves, random_grads(outputs)), [torch.zeros_like(x) for x in leaves])
