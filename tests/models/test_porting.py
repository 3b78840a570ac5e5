"""The porting guide's recipes compute what it says, and its table of mistakes holds."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import mhc_res_ops as ops
from support import ROOT

GUIDE = (ROOT / "docs" / "porting.md").read_text()
TOKENS, STREAMS, WIDTH = 5, 4, 8


@pytest.fixture(scope="module")
def recipes():
    (code,) = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
    names = {}
    exec(code, names)
    return SimpleNamespace(**names)


@pytest.fixture
def layer():
    """x, fn, scale and base."""
    return torch.randn(TOKENS, STREAMS, WIDTH), torch.randn(24, STREAMS * WIDTH) / 4, torch.rand(3) + 1, torch.randn(24)


def balanced(logits, iters, eps=1e-6):
    matrix = logits.softmax(-1) + eps
    for step in range(2 * iters - 1):
        matrix = matrix / (matrix.sum(-1 if step % 2 else -2, keepdim=True) + eps)
    return matrix


def gates(x, fn, scale, base, gamma=None, iters=20):
    """Both sigmoids, with no epsilon or multiplier, and the matrix."""
    normed = torch.nn.functional.rms_norm(x.flatten(1), [STREAMS * WIDTH], gamma, 1e-6)
    logits = normed @ fn.T * scale.repeat_interleave(torch.tensor([4, 4, 16])) + base
    return logits[:, :4].sigmoid(), logits[:, 4:8].sigmoid(), balanced(logits[:, 8:].unflatten(1, (4, 4)), iters)


def collapsed(pre, x):
    return torch.einsum("ti,tid->td", pre, x)


def test_a_weight_of_the_first_norm_goes_into_fn(layer):
    x, fn, scale, base = layer
    gamma = torch.rand(STREAMS * WIDTH) + 0.5
    pre, post, comb = gates(*layer, gamma, iters=3)
    expected = collapsed(pre + 1e-6, layer[0]), 1.5 * post, comb
    assert_close(ops.hc_pre(x, fn * gamma, scale, base, post_scale=1.5, sinkhorn_iters=3), expected)


@pytest.mark.parametrize("n", [3, 4])
def test_comb_alone(recipes, n):
    logits = 5 * torch.randn(2, TOKENS, n, n)
    assert_close(recipes.comb_alone(logits, 10, 1e-3), balanced(logits, 10, 1e-3))


def test_liger_layer_sums_over_the_second_index(recipes, layer):
    x, fn, scale, base = layer
    pre, post, comb = gates(*layer)
    expected = comb @ x + 2 * post[..., None] * collapsed(pre, x).tanh()[:, None]
    assert_close(recipes.liger_layer(torch.tanh, x, fn.T, base, *scale), expected, rtol=0, atol=5e-5)


def test_scaled_routing(recipes):
    logits, tokens, table = torch.randn(TOKENS, 16), torch.randint(9, (TOKENS,)), torch.randint(16, (9, 6))
    scores = logits.gather(1, table[tokens]).exp().log1p().sqrt()
    expected = 2.5 * scores / scores.sum(1, keepdim=True), table[tokens].int()
    assert_close(recipes.scaled_routing(logits, tokens, table, 2.5), expected)


def test_unfold_streams_turns_mhc_res_into_hc_post(recipes):
    x, h = torch.randn(2 * STREAMS, TOKENS, WIDTH), torch.rand(STREAMS, STREAMS)
    f, post, comb = torch.zeros(2, TOKENS, WIDTH), torch.zeros(2, TOKENS, STREAMS), h.expand(2, TOKENS, -1, -1)
    mixed = ops.hc_post(f, recipes.unfold_streams(x, STREAMS), post, comb)
    assert_close(mixed, recipes.unfold_streams(ops.mhc_res(x, h), STREAMS))


@pytest.mark.parametrize(("column", "std"), list(enumerate([1, 3, 10])))
def test_sizes_of_mistakes(recipes, column, std):
    logits = std * torch.randn(4096, 4, 4)
    mixes = torch.nn.functional.pad(logits.flatten(1), (8, 0))
    *_, other = ops.hc_split_sinkhorn(mixes, torch.ones(3), torch.zeros(24), convention="mindspeed")
    right = recipes.comb_alone(logits, 20)
    mistakes = {
        "`comb` the wrong way round": right.mT,
        "Transposing the logits instead of `comb`": recipes.comb_alone(logits.mT, 20).mT,
        "10 iterations for 20": recipes.comb_alone(logits, 10),
        "The other `convention`": other,
        "`sinkhorn` for `comb_alone`": ops.sinkhorn(logits),
    }
    for name, wrong in mistakes.items():
        stated = float(GUIDE.split(f"| {name} |")[1].split("|")[column])
        assert 0.5 < (wrong - right).norm() / right.norm() / stated < 2, name
