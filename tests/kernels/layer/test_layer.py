"""hc_pre, hc_post, hc_post_pre and hc_head."""

import random

import pytest
import torch

from mhc_res_ops import hc_head, hc_post, hc_post_pre, hc_pre, hc_split_sinkhorn, reference
from mhc_res_ops.cli.compare import as_tuple, relative_error
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.ops.layer import hc_pre_through
from op_tables import PER_TOKEN
from support import (
    DEVICE,
    DTYPES,
    assert_accurate,
    assert_same_bits,
    each_dtype,
    forward_backward,
    need_memory,
    on_device,
)

PRE, POST, POST_PRE, HEAD = (ENTRIES[name] for name in ("hc_pre", "hc_post", "hc_post_pre", "hc_head"))
TOKENS = 6 if DEVICE.type == "cpu" else 150  # past the decode schedule
LAYER = [entry for name, entry in ENTRIES.items() if name.startswith("hc_") and name != "hc_split_sinkhorn"]
each_op = pytest.mark.parametrize("entry", LAYER, ids=lambda entry: entry.name)


def test_reference_follows_the_formulas():
    f, x, post, comb, fn, scale, base = (t.double() for t in POST_PRE.sample(1, torch.float32, 3, 5))
    mixed = torch.stack([post[0, j] * f[0] + sum(comb[0, i, j] * x[0, i] for i in range(3)) for j in range(3)])
    mixes = fn @ mixed.flatten() / (mixed.square().mean() + 0.1).sqrt()
    pre, *weights = reference.hc_split_sinkhorn(mixes, scale, base, 3)
    y, norm_weight = pre @ mixed, torch.randn(5)
    normed = y / (y.square().mean() + 0.2).sqrt() * norm_weight
    options = {"rms_eps": 0.1, "norm_weight": norm_weight, "norm_eps": 0.2}
    outputs = reference.hc_post_pre(f[0], x[0], post[0], comb[0], fn, scale, base, **options)
    torch.testing.assert_close(outputs, (mixed, normed, *weights))
    torch.testing.assert_close(reference.hc_head(mixed, fn[:3], scale[:1], base[:3], rms_eps=0.1), y)


@pytest.mark.sizes
@pytest.mark.parametrize("n", [1, 2, 3, 5, 6, 8])
@pytest.mark.parametrize("entry", [PRE, POST, POST_PRE, HEAD], ids=lambda entry: entry.name)
def test_stream_counts(kernels, entry, n):
    assert_accurate(entry, entry.sample(TOKENS, torch.bfloat16 if n % 2 else torch.float32, n, 40))


@pytest.mark.sizes
@pytest.mark.parametrize("width", [1, 131, 2560, 3584])
def test_widths(kernels, width):
    arguments = POST_PRE.sample(5, torch.bfloat16, 4, width)
    assert_accurate(POST_PRE, arguments, **({"norm_weight": torch.randn(width)} if width > 1 else {}))


@pytest.mark.parametrize("seed", range(6))
def test_any_options_with_a_norm(kernels, seed):
    pick = random.Random(seed).choice
    entry, dtype, width = (PRE, POST_PRE)[seed % 2], DTYPES[seed % 3], pick([24, 300])
    options = {name: pick([1e-6, 0.3]) for name in ("eps", "rms_eps", "norm_eps")}
    options |= {"post_scale": pick([1, 2.5]), "post_eps": pick([0.0, 0.1]), "rms_eps_outside": seed > 2}
    options |= {"convention": pick(["deepseek", "mindspeed"]), "sinkhorn_iters": pick([1, 3, 25])}
    assert_accurate(
        entry, entry.sample(pick([2, 17, 130]), dtype, 4, width), norm_weight=torch.randn(width).to(dtype), **options
    )


def test_decode_spans_end_with_the_token(kernels):
    """The width is a whole number of tiles, which then have no mask, but not of the longest spans."""
    arguments = HEAD.sample(2, torch.float32, 4, 3072)
    assert relative_error(hc_head(*on_device(*arguments)), reference.hc_head(*arguments)) < 1e-5


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
def test_tokens_longer_than_a_piece_of_work_holds(kernels, norm):
    """They are divided into spans, which overshoot by a whole tile, or with a norm are partly read twice."""
    width = 2560 if DEVICE.type == "cpu" else 4608
    *arguments, weight = *PRE.sample(TOKENS, torch.float32, 4, width), torch.randn(width) if norm else None
    *placed, placed_weight = on_device(*arguments, weight)
    y = hc_pre(*placed, norm_weight=placed_weight)[0]
    assert relative_error(y, reference.hc_pre(*arguments, norm_weight=weight)[0]) < 1e-5


@pytest.mark.parametrize("n", [pytest.param(4, marks=pytest.mark.accelerator), 5])
def test_partial_sums_in_borrowed_memory(kernels, n):
    """With this many, the backward takes the tokens in parts, and keeps a part's sums in the next one's gradient."""
    tokens, width = (70, 64) if DEVICE.type == "cpu" else (20001, 2048)
    with DEVICE:
        arguments = on_device(*POST_PRE.sample(tokens, torch.float32, n, width))
    exact = forward_backward(reference.hc_post_pre, arguments)
    for actual, expected in zip(forward_backward(hc_post_pre, arguments), exact, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("tokens", [200, 201])
def test_borrowed_memory_at_an_odd_place(kernels, tokens):
    """An odd number of 16-bit values comes before the partial sums, which are float32."""
    tokens, width = (tokens, 63) if DEVICE.type == "cpu" else (100 * tokens, 1023)
    with DEVICE:
        arguments = on_device(*POST.sample(tokens, torch.bfloat16, 7, width))
    exact = forward_backward(reference.hc_post, arguments)
    for actual, expected in zip(forward_backward(hc_post, arguments), exact, strict=True):
        assert relative_error(actual, expected) < 2e-4


@pytest.mark.parametrize("outside", [False, True])
def test_head_options(backend, outside):
    assert_accurate(HEAD, HEAD.sample(5, torch.float32), eps=0.1, rms_eps=0.3, rms_eps_outside=outside)


def test_the_options_of_the_gates_follow_their_formulas(backend):
    x, fn, scale, base = PRE.sample(5, torch.float32)
    mixes = x.flatten(1) @ fn.T / (x.flatten(1).square().mean(1, keepdim=True).sqrt() + 0.3)
    post = 1.5 * (mixes[:, 4:8] * scale[1] + base[4:8]).sigmoid() + 0.1
    pre, _, comb = reference.hc_split_sinkhorn(mixes, scale, base)
    options = {"post_scale": 1.5, "post_eps": 0.1, "rms_eps": 0.3, "rms_eps_outside": True}
    outputs = [y.cpu() for y in hc_pre(*on_device(x, fn, scale, base), **options)]
    torch.testing.assert_close(outputs, [torch.einsum("ti,tid->td", pre, x), post, comb])


@pytest.mark.parametrize("factor", [0, 1e-15, 1e-12, 1e-9, 1e-6, 1e-3])
def test_streams_far_under_and_over_an_outer_eps(backend, factor):
    x, *weights = PRE.sample(5, torch.float32)
    assert_accurate(PRE, (x * factor, *weights), rms_eps_outside=True)


@pytest.mark.parametrize("outside", [False, True])
def test_a_zero_token_with_a_tiny_eps(backend, outside):
    x, *weights = PRE.sample(5, torch.float32)
    x[2] = 0
    assert_accurate(PRE, (x, *weights), rms_eps=1e-20, rms_eps_outside=outside)


@pytest.mark.parametrize("std", [10, 30])
def test_exact_at_any_logit_spread(kernels, std):
    x, fn, scale, base = PRE.sample(40, torch.float32)
    assert_accurate(PRE, (x, fn, scale * std / 1.5, base))


@pytest.mark.parametrize("factor", [0, 1e-10, 1e10])
def test_streams_of_any_size(kernels, factor):
    x, *weights = PRE.sample(5, torch.bfloat16)
    assert_accurate(PRE, (x * factor, *weights))


@pytest.mark.parametrize("tokens", [3, TOKENS])
@pytest.mark.parametrize("factor", [1e-20, 1e-24, 1e-30, 1e-40])
def test_a_float32_token_whose_squares_underflow(kernels, tokens, factor):
    x, *weights = PRE.sample(tokens, torch.float32)
    x[1] *= factor
    assert_accurate(PRE, (x, *weights))


@pytest.mark.parametrize("factor", [1e-15, 1, 1e15])
@pytest.mark.parametrize("entry", [PRE, POST_PRE], ids=lambda entry: entry.name)
def test_norm_without_eps_at_any_scale(backend, entry, factor):
    """Lanes without a token then have an infinite factor, and a real token's is too large or small to be cubed."""
    arguments = list(entry.sample(5, torch.float32))
    for index in range(1 if entry is PRE else 2):
        arguments[index] *= factor
    assert_accurate(entry, arguments, norm_weight=torch.randn(100), norm_eps=0.0, rms_eps=0.0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
def test_outliers(kernels, dtype, norm):
    """As real streams have them: a few columns 1e4 times the rest, with one sign in all streams of a token."""
    x, *weights = PRE.sample(TOKENS, torch.float32, 4, 256)
    x[..., [3, 77]] = 1e4 * (1 + x[..., [3, 77]].abs()) * torch.randn(TOKENS, 1, 2).sign()
    assert_accurate(PRE, (x.to(dtype), *weights), **({"norm_weight": torch.randn(256)} if norm else {}))


@pytest.mark.parametrize("tokens", [2, TOKENS])
@pytest.mark.parametrize(
    ("dtype", "of_x", "of_fn"),
    [
        (torch.float32, 1e15, 1e-25),
        (torch.float32, 1e-15, 1e25),
        (torch.float16, 1e4, 1e-25),
        (torch.float16, 1e-4, 1e25),
    ],
    ids=str,
)
def test_projection_keeps_float32_accuracy_at_any_scale(kernels, tokens, dtype, of_x, of_fn):
    """The matrix units get float16 parts. Columns and rows of very different sizes share a slice, and all count."""
    x, fn, scale, base = PRE.sample(tokens, torch.float32, 3, 40)
    columns = torch.logspace(-8 if dtype == torch.float32 else -2, 0, 40)
    fn = (fn.view(15, 3, 40) / columns).flatten(1) * of_fn
    fn[3:6] *= 1e-12
    arguments = (x * columns * of_x).to(dtype), fn, scale * torch.tensor([1, 1e12, 1]) / (of_fn * 6), base
    exact = reference.hc_pre(*[value.double() for value in arguments], rms_eps=0.0)
    for actual, expected in zip(hc_pre(*on_device(*arguments), rms_eps=0.0)[1:], exact[1:], strict=True):
        assert relative_error(actual, expected) < 2e-6


def test_streams_passed_through_pre_get_one_gradient(backend):
    def gradients(pre):
        def step(x, *weights):
            x, *rest = pre(x, *weights, sinkhorn_iters=3, eps=1e-6, rms_eps=1e-6)
            return x * 2, *rest

        return forward_backward(step, arguments)

    arguments = on_device(*PRE.sample(TOKENS, torch.float32, 4, 40))
    expected = gradients(lambda x, *weights, **options: (x, *hc_pre(x, *weights, **options)))
    torch.testing.assert_close(gradients(hc_pre_through), expected)
    x, y, _, _ = hc_pre_through(*arguments, sinkhorn_iters=3, eps=1e-6, rms_eps=1e-6)
    assert (x.grad_fn is y.grad_fn) == (backend != "reference")


def test_bfloat16_layer_rounds_as_float32_arithmetic_does(kernels):
    arguments = POST_PRE.sample(24, torch.bfloat16, 4, 1024)
    for actual, expected in zip(hc_post_pre(*on_device(*arguments)), reference.hc_post_pre(*arguments), strict=True):
        assert relative_error(actual, expected) < 2e-4


def test_fused_is_post_then_pre(backend):
    arguments = on_device(*POST_PRE.sample(20, torch.bfloat16))
    streams = hc_post(*arguments[:4])
    fused = hc_post_pre(*arguments)
    assert_same_bits(fused[0], streams)
    torch.testing.assert_close(fused[1:], hc_pre(streams, *arguments[4:]))


def test_mixed_dtypes(backend):
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.bfloat16, torch.bfloat16, torch.float16, torch.bfloat16
    arguments = [x.to(dtype) for x, dtype in zip(POST_PRE.sample(9, torch.float32), dtypes, strict=True)]
    assert_accurate(POST, arguments[:4])
    assert_accurate(PRE, [arguments[1], *arguments[4:]])
    outputs = hc_post_pre(*on_device(*arguments))
    assert [y.dtype for y in outputs] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_same_bits(outputs[0], hc_post(*on_device(*arguments[:4])))


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
@each_op
def test_leading_dimensions(backend, entry, batch):
    tokens = torch.Size(batch).numel()
    per_token = PER_TOKEN.get(entry.name, 1)
    arguments = entry.sample(tokens, torch.float32)
    assert_accurate(entry, [x.view(*batch, *x.shape[1:]) for x in arguments[:per_token]] + list(arguments[per_token:]))


def test_views_as_models_make_them(backend):
    """Streams expanded from an embedding, post sliced from a buffer, comb transposed, and a sum as the loss."""
    f, embedding, buffer, comb = on_device(*[torch.randn(7, *shape) for shape in ((32,), (1, 32), (24,), (4, 4))])
    views = f, embedding.expand(7, 4, 32), buffer[:, 4:8], comb.mT
    results = []
    for arguments in on_device(*views), on_device(*[view.contiguous() for view in views]):
        out = hc_post(*arguments)
        results.append([out, *torch.autograd.grad(out.sum(), arguments)])
    torch.testing.assert_close(*results)
    weights = PRE.sample(1, torch.float32, 4, 32)[1:]
    expected = forward_backward(hc_pre, on_device(views[1].contiguous(), *weights))
    torch.testing.assert_close(forward_backward(hc_pre, on_device(views[1], *weights)), expected)


@pytest.mark.parametrize("n", [4, 6, 8])
def test_a_bad_token_spoils_no_other(kernels, n):
    arguments = POST_PRE.sample(20, torch.bfloat16, n)
    clean = hc_post_pre(*on_device(*arguments))
    arguments[1][7, 2, 5] = torch.inf
    others = torch.arange(20) != 7
    for spoilt, expected in zip(hc_post_pre(*on_device(*arguments)), clean, strict=True):
        assert_same_bits(spoilt.cpu()[others], expected.cpu()[others])


def test_weights_are_those_of_hc_split_sinkhorn(kernels):
    x, fn, scale, base = PRE.sample(9, torch.float32)
    mixes = x.flatten(1) @ fn.T * (x.flatten(1).square().mean(1, keepdim=True) + 1e-6).rsqrt()
    expected = hc_split_sinkhorn(*on_device(mixes, scale, base))[1:]
    torch.testing.assert_close(hc_pre(*on_device(x, fn, scale, base))[1:], expected)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (hc_pre, {"x": torch.zeros(2, 9, 8)}, "x must have shape .* n from 1 to 8"),
        (hc_pre, {"x": torch.zeros(2, 4, 0)}, "D from 1"),
        (hc_pre, {"fn": torch.zeros(32, 24)}, r"fn must have shape \[24, 32\], got \[32, 24\]"),
        (hc_pre, {"norm_weight": torch.zeros(32)}, r"norm_weight must have shape \[8\]"),
        (hc_pre, {"sinkhorn_iters": 0}, "sinkhorn_iters must be from 1 to 100"),
        (hc_pre, {"rms_eps": -1.0}, "rms_eps must be finite"),
        (hc_post_pre, {"norm_eps": float("inf")}, "norm_eps must be finite"),
        (hc_post_pre, {"post_scale": -1.0}, "post_scale must be finite"),
        (hc_post_pre, {"convention": ""}, "convention must be one of"),
        (hc_post, {"post": torch.zeros(2, 4, 1)}, r"post must have shape \[2, 4\], got \[2, 4, 1\]"),
        (hc_head, {"scale": torch.zeros(3)}, r"scale must have shape \[1\]"),
    ],
)
def test_bad_arguments(function, change, message):
    sample = ENTRIES[function.__name__].sample(2, torch.float32, 4, 8)
    with pytest.raises(ValueError, match=message):
        function(**dict(zip(function.__code__.co_varnames, sample, strict=False)) | change)


@pytest.mark.accelerator
@pytest.mark.parametrize(("tokens", "width"), [(4097, 4096), (2500, 7168), (3001, 1001), (3001, 1100), (300, 20000)])
def test_real_sizes(kernels, tokens, width):
    """Here the two forward passes run at the same time, so a missing wait would show as changing bits."""
    with DEVICE:
        arguments = on_device(*POST_PRE.sample(tokens, torch.bfloat16, 4, width), torch.randn(width))

    def run(function, inputs):
        return forward_backward(
            lambda *xs: function(*xs[:-1], norm_weight=xs[-1]), inputs, lambda grad: grad.bfloat16()
        )

    first = run(hc_post_pre, arguments)
    exact = run(POST_PRE.exact(torch.bfloat16), on_device(*[x.float() for x in arguments]))
    for actual, expected in zip(first, exact, strict=True):
        assert relative_error(actual, expected.to(actual.dtype)) < 2e-4
    other = [x.detach().flip(0) for x in arguments[:-1]]
    for _ in range(10):
        hc_post_pre(*other)  # leaves other values in the memory that the next call gets
        assert_same_bits(hc_post_pre(*arguments[:-1], norm_weight=arguments[-1]), first[:4])


@pytest.mark.accelerator
@pytest.mark.parametrize("n", range(1, 9))
@each_dtype
def test_every_schedule_at_a_real_width(kernels, n, dtype):
    """Whole slices of fn, which must fit on chip, and more than one of them."""
    for entry in PRE, POST_PRE, HEAD:
        assert_accurate(entry, entry.sample(131, dtype, n, 1032))


@pytest.mark.accelerator
@each_op
def test_more_than_2_31_elements(kernels, entry):
    need_memory(50)
    per_token = PER_TOKEN.get(entry.name, 1)
    with DEVICE:
        whole = on_device(*entry.sample(74900, torch.bfloat16, 4, 7168))
    results = []
    for arguments in whole, on_device(*[x[-1:].clone() for x in whole[:per_token]], *whole[per_token:]):
        outputs = as_tuple(entry.function(*arguments))
        results.append(
            [y[-1].clone() for y in (*outputs, *torch.autograd.grad(outputs, arguments[:per_token], outputs))]
        )
    assert max(relative_error(a, b) for a, b in zip(*results, strict=True)) < 1e-3
