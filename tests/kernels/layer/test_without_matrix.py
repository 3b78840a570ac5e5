"""The layer without a matrix: `fn` has rows for the two gates alone, and `comb` is None."""

import random

import pytest
import torch

from mhc_res_ops import hc_post, hc_post_pre, hc_pre
from mhc_res_ops.cli.compare import as_tuple
from mhc_res_ops.cli.entries import ENTRIES
from support import DTYPES, assert_accurate, assert_close, assert_same_bits, forward_backward, on_device

PRE, POST, POST_PRE = ALL = [ENTRIES[name] for name in ("hc_pre", "hc_post", "hc_post_pre")]


def test_it_follows_the_formulas(backend):
    f, x, post, _, fn, scale, base = arguments = POST_PRE.sample(5, torch.float32, matrix=False)
    out = x + post[..., None] * f[:, None]
    mixes = out.flatten(1) @ fn.T * (out.square().mean((1, 2))[:, None] + 1e-6).rsqrt()
    pre, post = (mixes[:, :4] * scale[0] + base[:4]).sigmoid() + 0.1, (mixes[:, 4:] * scale[1] + base[4:]).sigmoid()
    *outputs, comb = hc_post_pre(*on_device(*arguments), eps=0.1, post_scale=1.5, post_eps=0.2)
    assert comb is None
    torch.testing.assert_close(
        [y.cpu() for y in outputs], [out, torch.einsum("ti,tid->td", pre, out), 1.5 * post + 0.2]
    )


@pytest.mark.parametrize("seed", range(9))
def test_any_size(kernels, seed):
    pick = random.Random(seed).choice
    entry, n, width = ALL[seed % 3], pick([2, 3, 4, 7]), pick([24, 131])
    options = {"norm_weight": torch.randn(width)} if entry is not POST and seed % 2 else {}
    assert_accurate(entry, entry.sample(pick([3, 70]), DTYPES[seed // 3], n, width, matrix=False), **options)


@pytest.mark.parametrize("first_has_one", [False, True])
def test_it_may_meet_a_layer_with_a_matrix(backend, first_has_one):
    sources = POST.sample(6, torch.float32, matrix=first_has_one)
    assert_accurate(POST_PRE, [*sources, *PRE.sample(6, torch.float32, matrix=not first_has_one)[1:]])


def test_streams_stay_apart(backend):
    """A product with the identity would turn an infinity into NaN in the token's other streams."""
    f, x, post, _ = POST.sample(2, torch.float32)
    x[0, 1, 3] = torch.inf
    assert hc_post(*on_device(f, x, post), None).isfinite().logical_not().sum() == 1


def test_zero_tokens(backend):
    arguments = on_device(*POST_PRE.sample(0, torch.float32, matrix=False))
    assert_same_bits(forward_backward(hc_post_pre, arguments)[3:], [torch.zeros_like(x) for x in as_tuple(arguments)])


def two_sublayers(x, *weights):
    y, post, comb = hc_pre(x, *weights)
    x, y, post, comb = hc_post_pre(y.tanh(), x, post, comb, *weights)
    return hc_post(y.tanh(), x, post, comb)


def test_compiled(backend):
    torch.compiler.reset()
    arguments = on_device(*PRE.sample(3, torch.float32, matrix=False))
    compiled = torch.compile(two_sublayers, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(forward_backward(compiled, arguments), forward_backward(two_sublayers, arguments))


def test_gradients_under_vmap(backend):
    x, *weights = on_device(*PRE.sample(3, torch.float32, matrix=False))
    each = torch.func.vmap(torch.func.grad(lambda token: two_sublayers(token, *weights).sum()))(x)
    assert_close([each], torch.autograd.grad(two_sublayers(x, *weights).sum(), x))


def test_scale_must_fit_fn():
    x, fn, _, base = PRE.sample(2, torch.float32, matrix=False)
    with pytest.raises(ValueError, match=r"scale must have shape \[2\], got \[3\]"):
        hc_pre(x, fn, torch.ones(3), base)
