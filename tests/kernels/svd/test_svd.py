"""svd and svdvals. A small error in U S Vh proves little, so S is held to float64 and both factors to orthogonality."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mhc_res_ops as ops
from matrices import KINDS, batch, graded, noise, of_rank, with_spectrum
from mhc_res_ops.cli.compare import relative_error
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.kernels.runtime import ASCEND, Launch
from mhc_res_ops.kernels.svd import blocks as svd_blocks
from mhc_res_ops.kernels.svd import gradient as svd_backward
from mhc_res_ops.kernels.svd import launches as svd_launches
from mhc_res_ops.kernels.svd import on_chip as svd_on_chip
from mhc_res_ops.kernels.svd.target import schedule
from support import (
    DEVICE,
    assert_accurate,
    assert_same_bits,
    captured,
    forward_backward,
    need_memory,
    on_device,
    python,
)

ON_CPU = DEVICE.type == "cpu"
LIMITS = schedule().LIMITS if ASCEND else schedule().USUAL.limits
# Shapes that take each path: on chip, as one pair of blocks that two programs share, and as several pairs.
SMALL, LONG = (6, 4), (max(2 * LIMITS.least_share, 512) + 9, 3)
SQUARE = (2 * LIMITS.widest.WIDTH + 2, 2 * LIMITS.widest.WIDTH + 1)


def assert_decomposes(x, values_alone=False):
    """The documented accuracy, for each matrix."""
    u, s, vh = (factor.cpu().double() for factor in ops.svd(x))
    exact = x.cpu().double()
    expected = torch.linalg.svdvals(exact)
    allowed = 2e-5 * expected.norm(dim=-1)
    assert (s.diff() <= 0).all()
    assert (s >= 0).all()
    for values in [s, ops.svdvals(x).cpu().double()] if values_alone else [s]:
        assert ((values - expected).norm(dim=-1) <= allowed).all()
    assert ((u * s[..., None, :] @ vh - exact).norm(dim=(-2, -1)) <= allowed).all()
    for gram in u.mT @ u, vh @ vh.mT:
        assert (gram - torch.eye(s.shape[-1])).abs().max() <= 5e-5
    short = u.mT if x.shape[-2] < x.shape[-1] else vh
    assert (short.amax(-1) >= -short.amin(-1)).all()


@pytest.mark.parametrize(
    ("x", "expected"),
    [(torch.zeros(3, 3), [0.0, 0, 0]), (torch.ones(8, 4), [5.656854, 0, 0, 0])],
    ids=["zeros", "ones"],
)
def test_short_rank_has_a_whole_basis(backend, x, expected):
    assert_decomposes(x.to(DEVICE), values_alone=True)
    torch.testing.assert_close(ops.svdvals(x.to(DEVICE)).cpu(), torch.tensor(expected), rtol=1e-6, atol=1e-6)


def test_ill_conditioned_and_random_tall_matrices(backend):
    """A float32 Gram matrix loses U's orthogonality at this condition, and power iterations leave S unconverged."""
    m, n = (16, 8) if ON_CPU and backend == "triton" else (512, 256)
    assert_decomposes(torch.stack([graded(m, n, 4), noise(m, n)]).float().to(DEVICE))


SCALES = st.lists(st.sampled_from([1.0, 3e-4, 7e5, 1e-30, 1e30]), min_size=1, max_size=3)


@pytest.mark.sizes
@settings(max_examples=5)
@given(m=st.integers(1, 12), n=st.integers(1, 7), wide=st.booleans(), scales=SCALES)
def test_any_small_matrix(kernels, m, n, wide, scales):
    x = batch(KINDS, m, n, scales)
    assert_decomposes(x.mT if wide else x)


@pytest.mark.parametrize("wide", [False, True], ids=["tall", "wide"])
def test_long_matrices(kernels, wide):
    x = batch(["graded", "equal columns"] if wide else ["zero", "zero rows"], *LONG, scales=(1e-30, 1e30))
    assert_decomposes(x.mT.contiguous() if wide else x, values_alone=wide)


def test_several_pairs_of_blocks(kernels):
    """The interpreter takes milliseconds a rotation, so few columns are far from orthogonal."""
    x = torch.eye(*SQUARE) * torch.linspace(1, 2, SQUARE[1])
    x[:, [0, 5, -1]] += torch.randn(SQUARE[0], 1) * 1e-2
    assert_decomposes(x.to(DEVICE))


def test_lost_columns_are_replaced_in_blocks(kernels):
    """The noise that every entry starts with makes these rare, so here a column is zeroed after it."""
    run = Launch.run

    def zero_a_column(launch, **tensors):
        run(launch, **tensors)
        if launch.kernel.fn.__name__ == "svd_start_kernel":
            tensors["columns"][:, 1, : LONG[0]] = 0

    x = torch.randn(LONG) * torch.tensor([1, 0, 1])
    with mock.patch.object(Launch, "run", zero_a_column):
        assert_decomposes(x.to(DEVICE))


@pytest.mark.parametrize("side", [32, 33, 65])
def test_no_loop_over_the_batch(kernels, side):
    def launches(count):
        with mock.patch.object(Launch, "run") as launch:
            ops.svd(torch.empty(count, side, side, device=DEVICE))
        return launch.call_count

    assert launches(1000) == launches(1) > 0


@pytest.mark.accelerator
@pytest.mark.parametrize("seed", range(30))
def test_sweep_of_sizes(kernels, seed):
    torch.manual_seed(seed)
    short = round(2 ** (10 * seed / 29))
    long = short + int(torch.randint(min(3 * short, 4096 // short + 200), ())) * (seed % 3 > 0)
    x = batch(KINDS, long, short, scales=(1.0, 1e-30, 7e5, 1e30, 3e-4))
    assert_decomposes(x.mT.contiguous() if seed % 2 else x, values_alone=True)


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [(70001, 4, 4), (1000, 33, 33), (700, 65, 65), (2, 3, 3_000_001), (300, 40000, 2)])
def test_many_and_very_long_matrices(kernels, shape):
    assert_decomposes(torch.randn(shape, device=DEVICE) + 1)


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [(2**26 + 1, 8, 4), (2**13 + 1, 2**16, 4)], ids=["on chip", "blocks"])
def test_over_2_31_elements(kernels, shape):
    need_memory(40)
    x = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    last = [factor[-1].clone() for factor in ops.svd(x)]
    torch.testing.assert_close(last, ops.reference.svd(x[-1].cpu()), check_device=False, rtol=0.02, atol=0.01)


@pytest.mark.accelerator
def test_gradient_over_2_31_elements(kernels):
    """The gradient of half the sum of S squared is x."""
    need_memory(50)
    x = torch.randn(2**13 + 1, 2**16, 4, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    s = ops.svdvals(x)
    assert relative_error(torch.autograd.grad(s, x, s)[0][-1], x[-1]) < 0.01


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [(64, 512, 256), (100, 65, 65), (1, 1024, 1024), (2, 200, 3000), (99, 60, 33)])
@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, 1), (torch.bfloat16, None)], ids=str)
def test_working_memory(kernels, shape, dtype, rank):
    x = torch.randn(shape, dtype=dtype, device=DEVICE)
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    results = ops.svd(x, rank=rank)
    assert torch.accelerator.max_memory_allocated() - before <= 16 * x.numel() + sum(y.nbytes for y in results)


@pytest.mark.accelerator
@pytest.mark.parametrize("shape", [(3, 200, 130), (300, 70, 100), (2, 5000, 20)])
def test_blocks_give_the_same_bits_every_run_and_in_a_graph(kernels, shape):
    x = torch.randn(shape, device=DEVICE)
    expected = ops.svd(x)
    graph, results = captured(lambda: ops.svd(x))
    for _ in range(10):
        graph.replay()
        assert_same_bits(results, expected)


@pytest.mark.parametrize("shape", [SMALL, LONG], ids=["on chip", "blocks"])
def test_a_matrix_that_is_not_finite_is_nan_alone(backend, shape):
    x = torch.randn(4, *shape, device=DEVICE)
    x[0, 1, 2], x[2, -1, -1], x[3, 0, 0] = torch.nan, torch.inf, -torch.inf
    for factor, alone in zip([*ops.svd(x), ops.svdvals(x)], [*ops.svd(x[1]), ops.svdvals(x[1])], strict=True):
        assert factor[[0, 2, 3]].isnan().all()
        torch.testing.assert_close(factor[1], alone)


@pytest.mark.parametrize("shape", [SMALL, LONG], ids=["on chip", "blocks"])
def test_a_matrix_that_does_not_converge_is_nan_alone(kernels, shape):
    x = torch.stack([graded(*shape, 6).float(), torch.eye(*shape)]).to(DEVICE)
    with (
        mock.patch.object(svd_on_chip, "MOST_SWEEPS", 1),
        mock.patch.object(svd_blocks, "LONE_ROUNDS", 2),
        mock.patch("mhc_res_ops.kernels.svd.launches.plan_on_chip", svd_on_chip.plan_on_chip.__wrapped__),
        mock.patch("mhc_res_ops.kernels.svd.launches._plan_blocks", svd_launches._plan_blocks.__wrapped__),
    ):
        factors = ops.svd(x)
    assert all(factor[0].isnan().all() and factor[1].isfinite().all() for factor in factors)


def test_extreme_scales(backend):
    x = torch.randn(SMALL).clamp(-1, 1) / 8
    assert_decomposes(torch.stack([x * 1e-37, x * 3e38, torch.eye(*SMALL) * 3e38]).to(DEVICE))


@pytest.mark.parametrize("shape", [(2, 5, 4), (2, 4, 4), (2, 3, 6), (1, 3, LONG[0])], ids=str)
@pytest.mark.parametrize("rank", [None, 2])
def test_values_and_gradients_at_any_rank(backend, shape, rank):
    x = torch.stack([with_spectrum(*shape[1:], torch.arange(min(shape[1:])) + 1.0) for _ in range(shape[0])]).float()
    assert_accurate(ENTRIES["svd"], [x], rank=rank)
    leading = ops.svd(x.to(DEVICE), rank=rank)
    assert_same_bits(leading, [factor.detach() for factor in ops.svd(*on_device(x), rank=rank)])


@pytest.mark.parametrize("wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (1,), (2,)], ids=["whole", "u", "s", "vh"])
def test_gradient_of_factors_that_span_several_tiles(kernels, wide, used):
    """From exact factors, so that no error of the forward hides one of the backward."""
    m, n, rank = (600, 35, 19) if ON_CPU else (5000, 150, 70)
    x = with_spectrum(m, n, torch.arange(n) + 1.0)[None]
    x = (x.mT if wide else x).requires_grad_()
    leading = ops.reference.svd(x, rank=rank)
    grads = [torch.randn(y.shape) if i in used else None for i, y in enumerate(leading)]
    (expected,) = torch.autograd.grad([leading[i] for i in used], x, [grads[i].double() for i in used])
    factors = [y.float().to(DEVICE) for y in ops.reference.svd(x.detach())]
    grads = [None if grad is None else grad.to(DEVICE) for grad in grads]
    assert relative_error(svd_backward.backward(grads, factors, rank, torch.float32), expected) < 1e-5


@pytest.mark.accelerator
def test_gradient_ignores_the_matmul_precision(kernels):
    x = on_device(torch.randn(3, 200, 64))
    expected = forward_backward(ops.svd, x)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_bits(forward_backward(ops.svd, x), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradient_at_any_scale(kernels, scale):
    x = with_spectrum(5, 3, torch.tensor([3.0, 2, 1])).float()
    *_, expected = forward_backward(lambda x: ops.svd(x)[::2], on_device(x))
    *_, gradient = forward_backward(lambda x: ops.svd(x)[::2], on_device(x * scale))
    assert relative_error(gradient * scale, expected) < 1e-5


def test_gradient_is_that_of_torch_linalg_svd(backend):
    def loss(svd, x):
        u, s, vh = svd(x)
        return ((u * s.sqrt() @ vh) * weights.to(x)).sum() + (u.square() * weights.to(x)).sum()

    x, weights = with_spectrum(7, 4, torch.tensor([4.0, 3, 2, 1])), torch.randn(7, 4)
    (ours,), exact = on_device(x.float()), x.requires_grad_()
    loss(ops.svd, ours).backward()
    loss(lambda x: torch.linalg.svd(x, full_matrices=False), exact).backward()
    assert relative_error(ours.grad, exact.grad) < 1e-5


def product(u, s, vh):
    return u * s[..., None, :] @ vh


def gradient_of_product(svd, x, weights):
    (x,) = on_device(x)
    return torch.autograd.grad(product(*svd(x)), x, weights.to(x))[0]


def padded(m, n, rows, columns):
    return torch.nn.functional.pad(noise(rows, columns), (0, n - columns, 0, m - rows))


@pytest.mark.parametrize("shape", [(12, 6), (6, 12), (5, 5)], ids=str)
def test_gradient_of_the_whole_product_at_short_rank(backend, shape):
    """U S Vh is x, so the gradient is the weights."""
    x = torch.stack([of_rank(*shape, 2), padded(*shape, 3, 2), noise(*shape) * 0, noise(*shape) * 0 + 1]).float()
    weights = torch.randn(x.shape)
    for svd in ops.svd, ops.reference.svd, torch.vmap(ops.svd), torch.vmap(ops.reference.svd):
        for actual, expected in zip(gradient_of_product(svd, x, weights), weights, strict=True):
            assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("matrix", "rank"),
    [(lambda: torch.ones(5, 5), 1), (lambda: padded(6, 5, 3, 2), 2), (lambda: padded(4, 7, 2, 4), 2)],
    ids=["ones", "padded", "wide"],
)
def test_gradient_of_the_leading_product_ignores_the_zero_values(backend, matrix, rank):
    """It is the projection of the weights onto the tangent space of the matrices of that rank."""
    x = matrix().float()
    weights, (u, _, vh) = noise(*x.shape), torch.linalg.svd(x.double())
    expected = weights - u[:, rank:] @ u[:, rank:].T @ weights @ vh[rank:].T @ vh[rank:]

    def sliced(x):
        u, s, vh = ops.svd(x)
        return u[:, :rank], s[:rank], vh[:rank]

    for svd in sliced, lambda x: ops.svd(x, rank=rank), lambda x: ops.reference.svd(x, rank=rank):
        assert relative_error(gradient_of_product(svd, x, weights), expected) < 1e-5


@pytest.mark.parametrize("shape", [(12, 6), (6, 12)], ids=str)
def test_gradient_of_the_whole_product_at_short_rank_in_float16(backend, shape):
    """Float32's floor under S would round to 0, or to one bit, and the gradient would be about half wrong."""
    x = torch.stack([padded(*shape, 3, 2) * scale for scale in (0, 0.05, 1, 100)]).half()
    weights = torch.randn(x.shape).half()
    for svd in ops.svd, torch.vmap(ops.svd):
        for actual, expected in zip(gradient_of_product(svd, x, weights), weights, strict=True):
            assert relative_error(actual, expected) < 1e-2


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 1, 1e4])
def test_the_floor_in_float16_is_positive_and_within_rounding(backend, scale):
    (x,) = on_device((padded(6, 5, 3, 2) * scale).half())
    s = ops.svd(x)[1].float()
    assert (s > 0).all()
    assert (s[2:] <= s[0] * 2**-10 + 2**-23).all()


def test_gradient_of_the_values_at_short_rank(backend):
    """The gradient of half the sum of S squared is x."""
    (x,) = on_device(torch.stack([of_rank(6, 4, 2), padded(6, 4, 2, 2), torch.eye(6, 4)]).float())
    for s in ops.svdvals(x), ops.svd(x)[1]:
        assert relative_error(torch.autograd.grad(s, x, s)[0], x) < 1e-5


def test_equal_values_whose_vectors_the_loss_sees_give_no_finite_gradient(backend):
    """The gradients of the factors no longer hold the answer, and torch gives NaN too."""
    assert not gradient_of_product(ops.svd, torch.eye(3), torch.randn(3, 3)).isfinite().all()


def test_gradient_of_a_matrix_that_is_not_finite_is_nan_alone(backend):
    (x,) = on_device(torch.stack([torch.randn(SMALL), torch.randn(SMALL).fill_diagonal_(torch.inf)]))
    for function in ops.svd, ops.svdvals:
        good, bad = forward_backward(function, [x])[-1]
        assert good.isfinite().all()
        assert bad.isnan().all()


def test_gradient_at_short_rank_with_sides_over_1024(kernels):
    x, weights = padded(1025, 1025, 3, 2).float(), torch.randn(1025, 1025)
    assert relative_error(gradient_of_product(ops.svd, x, weights), weights) < 3e-4


@pytest.mark.parametrize("shape", [(4, 3), (3, 4), (3, 3)], ids=str)
def test_higher_derivatives_of_the_reference(shape):
    x = with_spectrum(*shape, torch.tensor([3.0, 2, 1])).requires_grad_()
    assert torch.autograd.gradcheck(ops.reference.svd, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ops.reference.svd, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("shape", [(2, 1, 3, 4, 3), (3, 2), (2, 0, 3), (2, 3, 0), (0, 2, 300, 70)], ids=str)
def test_batch_dims_and_empty_sides(backend, shape):
    x = torch.randn(shape)
    expected = torch.linalg.svd(x, full_matrices=False)
    assert [y.shape for y in ops.svd(x.to(DEVICE))] == [y.shape for y in expected]
    torch.testing.assert_close(ops.svdvals(x.to(DEVICE)).cpu(), expected.S)


def test_sides_over_1024_take_torch_linalg(kernels):
    x = torch.eye(1025, device=DEVICE)
    torch.testing.assert_close(ops.svdvals(x), x.diagonal())


@pytest.mark.parametrize(("rank", "error"), [(0, ValueError), (4, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_rank(rank, error):
    with pytest.raises(error, match=r"^rank must .* got "):
        ops.svd(torch.ones(5, 3), rank=rank)


def test_sparse_matrices_with_exact_cancellations(kernels):
    x = torch.randint(-1, 2, (200, 4, 4)) * (torch.rand(200, 4, 4) < 0.4)
    assert_decomposes(x.float().to(DEVICE))


@pytest.mark.parametrize("seed", range(1 if ON_CPU else 8))
def test_equal_values_stay_in_order(kernels, seed):
    """A one-hot matrix has many. A root that is not exact must not be taken after they are sorted."""
    torch.manual_seed(seed)
    m, n = LONG if ON_CPU else (300, 96)
    x = torch.nn.functional.one_hot(torch.randint(n, (1 if ON_CPU else 16, m)), n).float()
    assert (ops.svdvals(x.to(DEVICE)).diff() <= 0).all()


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs an NVIDIA GPU")
def test_a_part_of_the_gpu_is_enough():
    """Eight multiprocessors hold only some of the programs that share the last matrix."""
    pytest.importorskip("torch.cuda.green_contexts")
    program = """if True:
        import torch, mhc_res_ops
        batches = [torch.randn(shape, device="cuda") for shape in [(512, 128, 128), (1, 2048, 512)]]
        expected = [mhc_res_ops.svd(x) for x in batches]
        torch.cuda.synchronize()
        part = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
        part.set_context()
        found = [mhc_res_ops.svd(x) for x in batches]
        torch.cuda.current_stream().synchronize()
        part.pop_context()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    """
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
