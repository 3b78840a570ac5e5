"""hc_collapse, hc_shifted_pre and hc_shifted_post_pre."""

import random

import pytest
import torch

from mhc_res_ops import hc_collapse, hc_post, hc_pre, hc_shifted_post_pre, hc_shifted_pre, reference
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.ops.shifted import hc_shifted_pre_through
from support import DTYPES, assert_accurate, assert_close, assert_same_bits, forward_backward, on_device

COLLAPSE, PRE, POST_PRE = (ENTRIES[name] for name in ("hc_collapse", "hc_shifted_pre", "hc_shifted_post_pre"))


def test_reference_follows_the_formulas():
    x, pre, fn, scale, base = (t.double() for t in PRE.sample(2, torch.float32, 3, 5))
    mixes = x.flatten(1) @ fn.T / (x.square().mean((1, 2)) + 0.1).sqrt()[:, None]
    y, weight = torch.einsum("ti,tid->td", pre, x), torch.randn(5)
    expected = y / (y.square().mean(1, keepdim=True) + 0.2).sqrt() * weight
    outputs = reference.hc_shifted_pre(x, pre, fn, scale, base, rms_eps=0.1, norm_weight=weight, norm_eps=0.2)
    torch.testing.assert_close(outputs, (expected, *reference.hc_split_sinkhorn(mixes, scale, base, 3)))


@pytest.mark.parametrize("seed", range(6))
def test_any_options_with_a_norm(kernels, seed):
    pick = random.Random(seed).choice
    entry, n, width = (COLLAPSE, PRE, POST_PRE)[seed // 2], pick([2, 3, 4, 6]), pick([24, 131, 600])
    options = {"norm_weight": torch.randn(width), "norm_eps": pick([1e-6, 0.3])}
    if entry is not COLLAPSE:
        options |= {"eps": 0.1, "rms_eps": 0.2, "post_scale": 1.5, "post_eps": 0.3, "sinkhorn_iters": 3}
        options |= {"rms_eps_outside": seed % 2 == 0, "convention": pick(["deepseek", "mindspeed"])}
    assert_accurate(entry, entry.sample((3, 70)[seed % 2], DTYPES[seed % 3], n, width), **options)


def test_with_its_own_pre_it_is_hc_pre(backend):
    x, pre, *weights = on_device(*PRE.sample(9, torch.float32))
    _, own, *rest = hc_shifted_pre(x, pre, *weights)
    assert_close([hc_collapse(x, own), *rest], hc_pre(x, *weights))


def test_fused_is_post_then_pre(backend):
    f, x, pre, post, comb, *weights = arguments = on_device(*POST_PRE.sample(9, torch.bfloat16))
    streams, fused = hc_post(f, x, post, comb), hc_shifted_post_pre(*arguments)
    assert_same_bits(fused[0], streams)
    torch.testing.assert_close(fused[1:], hc_shifted_pre(streams, pre, *weights))


def test_a_models_first_sublayer(backend):
    """The streams are views of one embedding, and pre is one row for all tokens."""
    x, _, *weights = PRE.sample(5, torch.float32)
    assert_accurate(PRE, (x[:, :1].expand(-1, 4, -1), torch.tensor([1.0, 0, 0, 0]).expand(5, -1), *weights))


def test_a_zero_token_with_a_tiny_eps(backend):
    x, *others = PRE.sample(5, torch.float32)
    x[2] = 0
    assert_accurate(PRE, (x, *others), rms_eps=1e-20, norm_weight=torch.randn(100), norm_eps=1e-20)


def test_bfloat16_weights_under_autocast(backend):
    arguments = [x.bfloat16() for x in POST_PRE.sample(5, torch.float32)]
    with torch.autocast(on_device(arguments[0])[0].device.type, torch.bfloat16):
        assert_accurate(POST_PRE, arguments, norm_weight=torch.randn(100).bfloat16())


def test_streams_passed_through_get_one_gradient(backend):
    arguments, options = on_device(*PRE.sample(6, torch.float32)), {"sinkhorn_iters": 3, "eps": 1e-6, "rms_eps": 1e-6}
    expected = forward_backward(lambda x, *rest: (x.clone(), *hc_shifted_pre(x, *rest, **options)), arguments)
    assert_close(forward_backward(lambda *xs: hc_shifted_pre_through(*xs, **options), arguments), expected)


@pytest.mark.parametrize("entry", [COLLAPSE, PRE, POST_PRE], ids=lambda entry: entry.name)
def test_a_pre_for_other_tokens_is_refused(entry):
    arguments = dict(zip(entry.function.__code__.co_varnames, entry.sample(2, torch.float32), strict=False))
    with pytest.raises(ValueError, match=r"pre must have shape \[2, 4\], got \[4\]"):
        entry.function(**arguments | {"pre": torch.ones(4)})


def test_it_needs_a_matrix():
    x, *weights = ENTRIES["hc_pre"].sample(2, torch.float32, matrix=False)
    with pytest.raises(ValueError, match=r"fn must have shape \[24, 400\]"):
        hc_shifted_pre(x, torch.ones(2, 4), *weights)
