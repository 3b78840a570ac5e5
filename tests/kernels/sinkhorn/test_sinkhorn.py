from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc_res_ops import reference, sinkhorn
from mhc_res_ops.cli.entries import ENTRIES
from support import (
    DEVICE,
    DTYPES,
    INTERPRETED,
    assert_accurate,
    assert_same_bits,
    forward_backward,
    need_memory,
    on_device,
)

ENTRY = ENTRIES["sinkhorn"]
# One of each way to hold a matrix: on a lane, on chip, in scratch memory, spread over the chip.
each_size = pytest.mark.parametrize("size", [(4, 4), (12, 20), (130, 140), (300, 3)], ids=str)
spread = pytest.mark.skipif(DEVICE.type == "cuda", reason="on NVIDIA, the reference serves a side over 256")
LONG_ROW = 600 if INTERPRETED else 8193  # of three spans


def test_reference_normalises_columns_then_rows():
    x = torch.randn(3, 5, dtype=torch.float64)
    columns = x.exp() / x.exp().sum(0)
    torch.testing.assert_close(reference.sinkhorn(x, 1), columns / columns.sum(1, keepdim=True))


@each_size
@pytest.mark.parametrize("std", [1, 4, 10, 30])
def test_exact_at_any_logit_spread(kernels, size, std):
    assert_accurate(ENTRY, ENTRY.sample(max(1, 400 // (size[0] * size[1])), torch.float32, *size, std))


@pytest.mark.sizes
@settings(max_examples=15)
@given(
    rows=st.sampled_from([1, 2, 5, 8, 9, 16, 33, 100, 256]),
    columns=st.sampled_from([2, 3, 6, 8, 9, 18, 64, 255]),
    iters=st.integers(1, 4),
    dtype=st.sampled_from(DTYPES),
)
def test_any_shape(kernels, rows, columns, iters, dtype):
    torch.manual_seed(0)
    (x,) = ENTRY.sample(3, dtype, rows, columns)
    if rows == 1:  # the result is constant, so the gradient has no relative error
        out, grad = forward_backward(sinkhorn, [*on_device(x), iters])
        torch.testing.assert_close((out, grad), (torch.full_like(out, 1 / columns), torch.zeros_like(out)))
    else:
        assert_accurate(ENTRY, (x, iters))


@pytest.mark.parametrize(
    ("size", "iters"), [((4, 4), 32), ((4, 4), 33), ((4, 4), 34), ((12, 20), 70), ((130, 140), 35)]
)
def test_iterations_past_one_segment(kernels, size, iters):
    assert_accurate(ENTRY, (*ENTRY.sample(2, torch.float32, *size, std=30), iters))


def test_most_iterations_on_a_rectangle(kernels):
    (x,) = ENTRY.sample(2, torch.float32, 2, 8)
    torch.testing.assert_close(sinkhorn(*on_device(x), 1000).cpu(), reference.sinkhorn(x.double(), 1000).float())


@each_size
@pytest.mark.parametrize("mask", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_masked_entries(backend, size, mask):
    (x,) = ENTRY.sample(2, torch.float32, *size)
    hidden = torch.rand(size) < 0.4
    hidden[0], hidden[:, 0] = False, False
    x[:, hidden] = mask
    assert_accurate(ENTRY, (x, 3))
    out, grad = forward_backward(sinkhorn, [*on_device(x), 3])
    assert not out.cpu()[:, hidden].any()
    assert not grad.cpu()[:, hidden].any()


@each_size
def test_large_offset_of_a_column(kernels, size):
    (x,) = ENTRY.sample(2, torch.float32, *size)
    x[:, :, 1] += 1e6
    assert_accurate(ENTRY, (x, 3))


@each_size
@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min])
def test_row_and_column_under_a_finite_mask(kernels, size, mask):
    """How low the mask is makes no difference, though past -1e9 even float64 loses the other logits."""
    (x,) = ENTRY.sample(2, torch.float32, *size)
    exact = x.double()
    x[0, 2], x[1, :, 2], exact[0, 2], exact[1, :, 2] = mask, mask, -1e9, -1e9
    torch.testing.assert_close(sinkhorn(*on_device(x), 3).cpu(), reference.sinkhorn(exact, 3).float())


@each_size
def test_a_wholly_masked_line_spoils_its_own_matrix_alone(backend, size):
    (x,) = ENTRY.sample(3, torch.float32, *size)
    x[0, 1], x[2, :, 1] = -torch.inf, -torch.inf
    out = sinkhorn(*on_device(x), 2)
    assert out[0::2].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize(("count", "side"), [(70001, 4), (2, 256)])
def test_zeros_give_a_uniform_matrix(kernels, count, side):
    out = sinkhorn(*on_device(torch.zeros(count, side, side)))
    torch.testing.assert_close(out, torch.full_like(out, 1 / side))


def test_programs_reuse_their_scratch_memory(kernels):
    assert_accurate(ENTRY, (*ENTRY.sample(9 if DEVICE.type == "cpu" else 600, torch.float32, 130, 140), 2))


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4, 3), (2, 0, 4), (2, 4, 0), (257, 3), (0, 257, 3)], ids=str)
def test_leading_dimensions_and_empty_matrices(backend, shape):
    assert_accurate(ENTRY, (torch.randn(shape), 3))


@pytest.mark.parametrize(("side", "launches"), [(256, 1), pytest.param(257, 23, marks=spread)])
def test_kernels_serve_any_side(kernels, side, launches):
    with mock.patch("mhc_res_ops.kernels.runtime.Launch.run") as launch:
        sinkhorn(*on_device(torch.zeros(1, side, 200)))
    assert launch.call_count == launches


@spread
def test_a_row_may_be_masked_in_all_but_one_span(kernels):
    (x,) = ENTRY.sample(1, torch.float32, 5, LONG_ROW, std=10)
    x[:, 1, :-2], x[:, 2, 3:] = -torch.inf, -1e9
    assert_accurate(ENTRY, (x, 2))


@spread
def test_a_spread_matrix_has_the_same_bits_in_any_batch_chunk_or_view(kernels):
    (x,) = ENTRY.sample(5, torch.float32, 300, 3)

    def results(x):
        out = sinkhorn(*(leaf := on_device(x)), 2)
        return [each[-1] for each in (out, *torch.autograd.grad(out, leaf, out))]

    alone = results(x[-1:])
    assert_same_bits(results(x.mT.contiguous().mT), alone)
    with mock.patch("mhc_res_ops.kernels.sinkhorn.spread.launches.CHUNK_VALUES", 2 * 4096):
        assert_same_bits(results(x), alone)


@pytest.mark.parametrize(("iters", "error"), [(0, ValueError), (1001, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_iters(iters, error):
    with pytest.raises(error, match=r"^iters must"):
        sinkhorn(torch.zeros(2, 2), iters)


@pytest.mark.accelerator
def test_memory_hardly_grows_with_iterations(kernels):
    (x,) = on_device(*ENTRY.sample(512, torch.float32, 64, 64))
    module = torch.get_device_module(DEVICE)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    out = sinkhorn(x, 1000)
    torch.autograd.grad(out, x, out)
    assert module.max_memory_allocated() - before <= 3.1 * x.nbytes


@pytest.mark.accelerator
@pytest.mark.parametrize("side", [4, 32])
def test_more_than_2_31_elements(kernels, side):
    need_memory(20)
    whole = torch.randn(2**31 // side**2 + 33, side, side, dtype=torch.bfloat16, device=DEVICE).requires_grad_()
    results = []
    for x in whole, *on_device(whole[-40:].clone()):
        out = sinkhorn(x, 2)
        results.append([y[-40:].clone() for y in (out, *torch.autograd.grad(out, x, out))])
    assert_same_bits(*results)
