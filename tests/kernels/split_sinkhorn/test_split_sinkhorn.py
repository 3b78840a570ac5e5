import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc_res_ops import hc_split_sinkhorn, reference
from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, DTYPES, assert_accurate, assert_same_bits, forward_backward, need_memory, on_device

ENTRY = ENTRIES["hc_split_sinkhorn"]
each_convention = pytest.mark.parametrize("convention", ["deepseek", "mindspeed"])


@each_convention
def test_reference_follows_the_formula(convention):
    mixes, scale, base, _ = ENTRY.sample(1, torch.float64, n=2)
    x, eps = mixes[0] * scale.repeat_interleave(torch.tensor([2, 2, 4])) + base, 0.01
    e = (x[4:].view(2, 2) - x[4:].view(2, 2).max(1).values[:, None]).exp()
    c = e / e.sum(1)[:, None] + eps if convention == "deepseek" else e / (e.sum(1)[:, None] + eps)
    c = c / (c.sum(0) + eps)
    c = c / (c.sum(1)[:, None] + eps)
    expected = 1 / (1 + (-x[:2]).exp()) + eps, 2 / (1 + (-x[2:4]).exp()), c / (c.sum(0) + eps)
    torch.testing.assert_close(
        reference.hc_split_sinkhorn(mixes[0], scale, base, 2, 2, eps, convention=convention), expected
    )


@each_convention
@pytest.mark.parametrize("std", [1, 4, 10, 30])
def test_exact_at_any_logit_spread(backend, convention, std):
    assert_accurate(ENTRY, ENTRY.sample(100, torch.float32, std=std), convention=convention)


@pytest.mark.sizes
@pytest.mark.parametrize("n", range(1, 9))
def test_stream_counts(kernels, n):
    assert_accurate(ENTRY, ENTRY.sample(70, torch.float32, n))


@settings(max_examples=12)
@given(
    n=st.sampled_from([2, 3, 4]),
    iters=st.sampled_from([1, 2, 11, 12, 20, 21, 45]),
    eps=st.sampled_from([1e-6, 1e-2, 0.5]),
    convention=st.sampled_from(["deepseek", "mindspeed"]),
    std=st.sampled_from([1, 10]),
)
def test_any_options(kernels, n, iters, eps, convention, std):
    torch.manual_seed(0)
    assert_accurate(ENTRY, (*ENTRY.sample(20, torch.float32, n, std), iters, eps), convention=convention)


@each_convention
def test_zero_eps(kernels, convention):
    assert_accurate(ENTRY, (*ENTRY.sample(20, torch.float32), 5, 0), convention=convention)


def test_lanes_without_a_token_spoil_no_sum(kernels):
    """With `base` alone, as on those lanes, a whole column underflows and its sum is divided by 0."""
    mixes, scale, base, n = ENTRY.sample(5, torch.float32, std=1)
    base[8::4], mixes[:, 8::4] = -128, mixes[:, 8::4] + 128
    assert_accurate(ENTRY, (mixes, torch.ones_like(scale), base, n, 5, 0))


def test_entries_that_underflow_late_keep_their_gradient(kernels):
    """Three rows own column 0, so the fourth row's entry there shrinks ninefold in every iteration."""
    mixes, scale, base, n = ENTRY.sample(4, torch.float32, std=1)
    mixes[:, 8:].view(4, 4, 4)[:, :3, 1:] = -1000
    assert_accurate(ENTRY, (mixes, scale, base, n, 100), convention="mindspeed")


def test_equal_maxima_share_their_gradient(kernels):
    mixes = torch.randint(2, (30, 24)).float()
    assert_accurate(ENTRY, (mixes, torch.ones(3), torch.zeros(24), 4, 3, 0.5), convention="mindspeed")


@pytest.mark.parametrize("dtypes", [DTYPES, DTYPES[::-1]], ids=str)
def test_mixed_dtypes(backend, dtypes):
    assert_accurate(ENTRY, [x.to(dtype) for x, dtype in zip(ENTRY.sample(9, torch.float32), dtypes, strict=False)])


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions(backend, batch):
    _, scale, base, _ = ENTRY.sample(1, torch.float32)
    assert_accurate(ENTRY, (torch.randn(*batch, 24), scale, base))


def test_rows_of_a_wider_buffer(kernels):
    buffer, scale, base = on_device(torch.randn(9, 40), torch.rand(3), torch.randn(24))
    view, clean = on_device(buffer[:, 8:32], buffer[:, 8:32].contiguous())
    results = [forward_backward(hc_split_sinkhorn, (mixes, scale, base)) for mixes in (view, clean)]
    assert_same_bits(*results)


def test_more_tokens_than_a_grid_has_programs(kernels):
    comb = hc_split_sinkhorn(*on_device(torch.zeros(70001, 24), torch.ones(3), torch.zeros(24)))[2]
    torch.testing.assert_close(comb, torch.full_like(comb, 0.25))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hc_mult": 3}, ValueError, r"mixes must have shape \[\.\.\., 15\] with hc_mult = 3, got \[2, 24\]"),
        ({"hc_mult": 9}, ValueError, "hc_mult must be from 1 to 8, got 9"),
        ({"hc_mult": 4.0}, TypeError, "hc_mult must be an int, got float"),
        ({"sinkhorn_iters": 0}, ValueError, "sinkhorn_iters must be from 1 to 100, got 0"),
        ({"sinkhorn_iters": 101}, ValueError, "sinkhorn_iters must be from 1 to 100"),
        ({"eps": -1e-6}, ValueError, "eps must be finite and at least 0"),
        ({"eps": float("nan")}, ValueError, "eps must be finite"),
        ({"eps": "1e-6"}, TypeError, "eps must be a float, got str"),
        ({"convention": "huawei"}, ValueError, "convention must be one of .* got 'huawei'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        hc_split_sinkhorn(torch.zeros(2, 24), torch.ones(3), torch.zeros(24), **options)


@pytest.mark.accelerator
def test_more_than_2_31_elements(kernels):
    need_memory(30)
    mixes = torch.randn(2**31 // 16 + 33, 24, dtype=torch.bfloat16, device=DEVICE).requires_grad_()
    last, scale, base = on_device(mixes[-40:].clone(), torch.ones(3), torch.zeros(24))
    results = []
    for x in mixes, last:
        comb = hc_split_sinkhorn(x, scale, base)[2]
        results.append([y[-40:].clone() for y in (comb, *torch.autograd.grad(comb, x, comb))])
    assert_same_bits(*results)
