"""Tests that need torch_npu running on the stand-in. test_on_stand_in.py starts them in a process set up for it.

The stand-in has none of CANN's built-in kernels, so every cast, copy and comparison happens on the CPU.
"""

import contextlib

import pytest
import torch
import torch_npu
from host_npu import acl, launches

import mhc_res_ops
from mhc_res_ops import _ascendc, mhc_res
from support import captured

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FRACTAL_NZ = 29


@contextlib.contextmanager
def slow_producer(values):
    """An NPU tensor of zeros, with a copy of `values` into it stuck in the task queue until the block ends."""
    # The zeros go through the queue as well: torch_npu waits for the first task in a process, so it cannot be held.
    tensor, pinned = torch.zeros_like(values).pin_memory().npu(non_blocking=True), values.pin_memory()
    torch.npu.synchronize()
    acl.stand_in_hold_copies(True)
    try:
        yield tensor.copy_(pinned, non_blocking=True)
    finally:
        acl.stand_in_hold_copies(False)
        torch.npu.synchronize()


def integers(*shape, dtype=torch.float32):
    """Small enough that every sum is exact in every dtype."""
    return torch.randint(-3, 4, shape).to(dtype)


def assert_mixed(out, x, h):
    assert out.device.type == "npu"
    torch.testing.assert_close(out.cpu(), mhc_res_ops.mhc_res_einsum(x, h), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _seed():
    torch.default_generator.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("b", "s", "d", "n"), [(2, 16, 32, 4), (1, 129, 257, 3), (300, 1, 5, 16), (3, 7, 9, 1)])
def test_equals_einsum_in_one_launch(b, s, d, n, dtype):
    for h_dtype in {torch.float32, dtype}:
        x, h = integers(b * n, s, d, dtype=dtype), integers(n, n, dtype=h_dtype)
        before = launches("count")
        assert_mixed(mhc_res(x.npu(), h.npu()), x, h)
        assert launches("count") == before + 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradient_of_x(dtype):
    x, h, grad = integers(8, 5, 33, dtype=dtype), integers(4, 4), integers(8, 5, 33, dtype=dtype)
    leaf = x.npu().requires_grad_()
    (x_grad,) = torch.autograd.grad(mhc_res(leaf, h.npu()), leaf, grad.npu())
    assert_mixed(x_grad, grad, h.T)


def test_views_are_read_in_place():
    def views(x, h):
        return x[3:].view(8, 5, 7), h[1::2, 2:].T

    x, h = integers(283, dtype=torch.bfloat16), integers(8, 6, dtype=torch.bfloat16)
    assert_mixed(mhc_res(*views(x.npu(), h.npu())), *views(x, h))


@pytest.mark.parametrize("shape", [(0, 3, 5), (4, 0, 5), (4, 3, 0)])
def test_no_elements_means_no_launch(shape):
    before = launches("count")
    out = mhc_res(torch.empty(shape, device="npu"), integers(4, 4).npu())
    assert (out.shape, out.device.type, launches("count")) == (shape, "npu", before)


def test_keeps_its_place_behind_a_slow_producer():
    x, h = integers(8, 16, 32), integers(4, 4)
    h_npu = h.npu()
    with slow_producer(x) as x_npu:
        out = mhc_res(x_npu, h_npu)
    assert_mixed(out, x, h)


def test_memory_freed_while_queued_is_not_overwritten_early():
    x, h = integers(8, 16, 32), integers(4, 4)
    h_npu, sevens = h.npu(), torch.full_like(x, 7).pin_memory()
    with slow_producer(x) as x_npu:
        between = mhc_res(x_npu, h_npu)
        out, address = mhc_res(between, h_npu), between.data_ptr()
        del between
        reused = torch.empty_like(x_npu).copy_(sevens, non_blocking=True)
    assert reused.data_ptr() == address
    assert_mixed(out, mhc_res_ops.mhc_res_einsum(x, h), h)


def test_runs_on_the_current_stream():
    x, h, stream = integers(4, 2, 8).npu(), integers(4, 4).npu(), torch.npu.Stream()
    with torch.npu.stream(stream):
        mhc_res(x, h)
    assert launches("stream") == stream.npu_stream
    mhc_res(x, h)
    assert launches("stream") == torch.npu.current_stream().npu_stream != stream.npu_stream


def test_runs_on_the_tensors_device():
    x, h = integers(4, 2, 8), integers(4, 4)
    out = mhc_res(x.to("npu:1"), h.to("npu:1"))
    assert_mixed(out, x, h)
    assert (out.device.index, launches("device"), torch.npu.current_device()) == (1, 1, 0)
    assert launches("stream") == torch.npu.current_stream(1).npu_stream


def test_a_graph_replays_on_new_values():
    x, h = integers(8, 16, 32), integers(4, 4)
    x_npu, h_npu = torch.zeros_like(x).npu(), h.npu()
    graph, out = captured(lambda: mhc_res(x_npu, h_npu))
    x_npu.copy_(x)
    graph.replay()
    assert_mixed(out, x, h)


@pytest.fixture
def set_chip():
    yield acl.stand_in_set_chip
    acl.stand_in_set_chip(48, 192 * 1024)


@pytest.mark.parametrize(("cores", "ub_kib"), [(40, 192), (72, 248), (2, 64)])
def test_plans_for_the_chip_that_cann_reports(set_chip, cores, ub_kib):
    set_chip(cores, ub_kib * 1024)
    x, h = integers(4, 300, 256), integers(4, 4)
    assert_mixed(mhc_res(x.npu(), h.npu()), x, h)
    assert launches("cores") == cores


def test_refuses_a_chip_that_cann_cannot_describe(set_chip):
    set_chip(0, 0)
    with pytest.raises(RuntimeError, match="CANN reports 0 with 0"):
        mhc_res(integers(4, 2, 8).npu(), integers(4, 4).npu())


def npu(*shape, dtype=torch.float32, device="npu"):
    return torch.empty(shape, dtype=dtype, device=device)


def blocked(*shape):
    torch.npu.config.allow_internal_format = True
    return torch_npu.empty_with_format(shape, dtype=torch.float32, device="npu", acl_format=FRACTAL_NZ)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (npu(4, 2, 8, dtype=torch.int32), npu(4, 4)), TypeError, "x must be float32, .* got Int"),
        (lambda: (npu(4, 2, 8), npu(4, 4, dtype=torch.float16)), TypeError, "h_res must be float32 or .* got Half"),
        (lambda: (torch.empty(4, 2, 8), npu(4, 4)), ValueError, "x must be on an NPU, got cpu"),
        (lambda: (npu(4, 2, 8), torch.empty(4, 4)), ValueError, r"h_res must be on x's device \(npu:0\), got cpu"),
        (lambda: (npu(4, 2, 8), npu(4, 4, device="npu:1")), ValueError, "h_res must be on x's device .* got npu:1"),
        (lambda: (npu(4, 16), npu(4, 4)), ValueError, r"x must be \[B\*N, S, D\], got \[4, 16\]"),
        (lambda: (npu(6, 2, 8), npu(4, 4)), ValueError, r"x must be .* N = 4, got \[6, 2, 8\]"),
        (lambda: (npu(4, 2, 8), npu(4)), ValueError, r"h_res must be \[N, N\] .* got \[4\]"),
        (lambda: (npu(4, 2, 8), npu(4, 2)), ValueError, r"h_res must be \[N, N\] .* got \[4, 2\]"),
        (lambda: (npu(4, 2, 8), npu(0, 0)), ValueError, r"N from 1 to 16, got \[0, 0\]"),
        (lambda: (npu(17, 2, 8), npu(17, 17)), ValueError, r"N from 1 to 16, got \[17, 17\]"),
        (lambda: (npu(4, 2, 8).mT, npu(4, 4)), ValueError, r"x must be contiguous, got strides \[16, 1, 8\]"),
        (lambda: (blocked(4, 16, 16), npu(4, 4)), ValueError, "x must be stored in the ND format, got NPU format 29"),
        (lambda: (npu(16, 2, 8), blocked(16, 16)), ValueError, "h_res must be stored in the ND format"),
    ],
)
def test_binding_rejects_before_any_launch(arguments, error, message):
    x, h = arguments()
    before = launches("count")
    with pytest.raises(error, match=message):
        _ascendc.mhc_res(x, h)
    assert launches("count") == before


def test_triton_ops_reject_a_blocked_format():
    with pytest.raises(ValueError, match="fn must be stored in the ND format, got NPU format 29"):
        mhc_res_ops.hc_pre(npu(2, 4, 8), blocked(24, 32), npu(3), npu(24))
