import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhc_res_ops
from mhc_res_ops import mhc_res, mhc_res_einsum, reference
from mhc_res_ops.cli.compare import relative_error
from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, DTYPES, assert_accurate, assert_same_bits, forward_backward, need_memory, on_device

ENTRY = ENTRIES["mhc_res"]


def test_reference_and_einsum_follow_the_formula():
    x, h = torch.randn(6, 2, 5), torch.randn(3, 3)
    expected = torch.stack([sum(h[r, t] * x[b * 3 + r] for r in range(3)) for b in range(2) for t in range(3)])
    torch.testing.assert_close(reference.mhc_res(x, h), expected)
    torch.testing.assert_close(mhc_res_einsum(x, h), expected)


def test_float16_is_summed_in_float32(backend):
    x = torch.tensor([60000, 60000, -60000, -59008], dtype=torch.float16).view(4, 1, 1).repeat(1, 2, 9)
    assert (mhc_res(*on_device(x, torch.ones(4, 4, dtype=torch.float16))) == 992).all()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_rounds_once_to_nearest(backend, dtype):
    x, h = torch.randint(-200, 200, (4, 3, 300)).to(dtype), torch.randint(-200, 200, (4, 4)) / 64
    assert_same_bits(mhc_res(*on_device(x, h)).cpu(), reference.mhc_res(x.double(), h).to(dtype))


@pytest.mark.sizes
@given(
    n=st.integers(1, 16),
    batch=st.integers(1, 3),
    tokens=st.integers(1, 9),
    width=st.sampled_from([1, 2, 7, 16, 100, 1031]),
    dtype=st.sampled_from(DTYPES),
    narrow_h=st.booleans(),
)
def test_any_shape(kernels, n, batch, tokens, width, dtype, narrow_h):
    torch.manual_seed(0)
    x, h = ENTRY.sample(tokens, dtype, batch, n, width)
    assert_accurate(ENTRY, (x, h.to(dtype) if narrow_h else h))


@pytest.mark.parametrize(("batch", "tokens", "width"), [(2, 33, 1027), (70001, 1, 3)])
def test_long_and_many_streams(kernels, batch, tokens, width):
    assert_accurate(ENTRY, ENTRY.sample(tokens, torch.float32, batch, 4, width))


def test_the_reference_sums_a_long_gradient_accurately():
    with mhc_res_ops.backend("reference"):
        assert_accurate(ENTRY, ENTRY.sample(1500, torch.float32, 1, 4, 1024))


@pytest.mark.parametrize(("n", "width"), [(2, 1), (3, 5), (3, 33), (4, 101), (6, 16), (8, 3)])
def test_short_streams(kernels, n, width):
    """Enough items for a few packed tiles, and some left over."""
    values = 40000 if DEVICE.type == "cpu" else 3000000
    assert_accurate(ENTRY, ENTRY.sample(1, DTYPES[n % 3], values // (n * width) | 1, n, width))


@pytest.mark.parametrize("shape", [(0, 3, 5), (4, 3, 0)])
def test_empty_batch_or_width(backend, shape):
    out, grad_x, grad_h = forward_backward(mhc_res, on_device(torch.empty(shape), torch.ones(4, 4)))
    assert out.shape == grad_x.shape == shape
    assert not grad_h.any()


@pytest.mark.parametrize(("batch", "width"), [(1, 500), (1000, 3)])
def test_infinity_stays_in_its_own_column(kernels, batch, width):
    x = torch.randn(batch, 4, 2, width)
    x[0, 1, 1, 2] = x[-1, 0, 0, 0] = torch.inf
    finite = mhc_res(*on_device(x.flatten(0, 1), torch.rand(4, 4) + 1)).isfinite().cpu()
    assert_same_bits(finite.view_as(x), x.isfinite().all(1, keepdim=True).expand_as(x))


def test_autocast_admits_a_half_precision_matrix(backend):
    x, h = on_device(torch.randn(4, 3, 5), torch.randn(4, 4).bfloat16())
    with pytest.raises(TypeError, match=r"h_res must have dtype torch\.float32, got torch\.bfloat16"):
        mhc_res(x, h)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_bits(mhc_res(x, h), mhc_res(x, h.float()))


@pytest.mark.parametrize("function", [mhc_res, mhc_res_einsum])
@pytest.mark.parametrize(
    ("x", "h", "message"),
    [
        ((6, 2, 3), (4, 4), r"x must have shape \[B\*N, S, D\] with N = 4, got \[6, 2, 3\]"),
        ((4, 3), (4, 4), "x must have shape"),
        ((4, 2, 3), (4, 2), r"h_res must have shape \[N, N\]"),
        ((17, 2, 3), (17, 17), "N from 1 to 16"),
        ((4, 2, 3), (0, 0), "N from 1 to 16"),
    ],
)
def test_bad_shapes(function, x, h, message):
    with pytest.raises(ValueError, match=message):
        function(torch.zeros(x), torch.zeros(h))


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [(2, 2**16 + 1, 2**15), (2**21 + 2, 1, 1031)], ids=["long", "many"])
def test_more_than_2_31_elements(kernels, shape):
    need_memory(40)
    x, h = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE), torch.randn(2, 2, device=DEVICE)
    grad = torch.zeros_like(x)
    grad[-2:, -1] = x[-2:, -1]
    out = mhc_res(x.requires_grad_(), h.requires_grad_())
    grad_x, grad_h = torch.autograd.grad(out, (x, h), grad)
    last, h = on_device(x[-2:, -1:].clone(), h)
    alone = mhc_res(last, h)
    expected_x, expected_h = torch.autograd.grad(alone, (last, h), last)
    assert_same_bits((out[-2:, -1:], grad_x[-2:, -1:]), (alone, expected_x))
    assert relative_error(grad_h, expected_h) < 1e-5


@pytest.mark.accelerator
@pytest.mark.parametrize("width", [1024, 1001], ids=["contiguous", "sliced"])
def test_needs_no_memory_beyond_its_results(kernels, width):
    if kernels == "ascendc" and width < 1024:
        pytest.skip("the AscendC kernel copies a view first")
    x, h = on_device(torch.randn(16, 1024, 1024, dtype=torch.bfloat16, device=DEVICE)[..., :width], torch.randn(8, 8))
    grad = torch.randn_like(x)
    module = torch.get_device_module(DEVICE)
    module.reset_peak_memory_stats()
    before = module.memory_stats()["requested_bytes.all.current"]
    out = mhc_res(x, h)
    torch.autograd.grad(out, (x, h), grad)
    assert module.memory_stats()["requested_bytes.all.peak"] - before <= 1.01 * 2 * out.nbytes
