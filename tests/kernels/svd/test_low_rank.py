"""svd_lowrank where it searches for the range. The entry's sample is so small that `svd` serves it."""

import functools
import runpy

import pytest
import torch

import mhc_res_ops as ops
from matrices import KINDS, batch, graded, noise, of_rank, with_spectrum
from mhc_res_ops import range_finder
from mhc_res_ops.cli.compare import relative_error
from mhc_res_ops.cli.entries import ENTRIES
from support import DEVICE, ROOT, assert_accurate, assert_close, assert_same_bits, captured, forward_backward, on_device

ENTRY = ENTRIES["svd_lowrank"]
# Few directions and steps, for Triton's interpreter.
FEW = {"oversample": 2, "iters": 1}
rank_two = functools.partial(ops.svd_lowrank, rank=2, **FEW)


def product(u, s, vh):
    return u * s[..., None, :] @ vh


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 19, 7), torch.float32), ((9, 21), torch.bfloat16), ((1, 1, 8, 8), torch.float16)], ids=str
)
def test_values_and_gradients(backend, shape, dtype):
    x = graded(*shape[-2:], 2).expand(shape).to(dtype)
    assert_accurate(ENTRY, (x, 2), **FEW, seed=5)


@pytest.mark.parametrize("output", range(3))
def test_the_gradient_of_each_factor_alone(kernels, output):
    x = graded(9, 6, 2).float()
    ours = forward_backward(lambda x: rank_two(x, iters=0)[output], on_device(x))
    exact = forward_backward(
        lambda x: ops.reference.svd_lowrank(x, 2, oversample=2, iters=0)[output], [x.double().requires_grad_()]
    )
    assert relative_error(ours[-1], exact[-1]) < ENTRY.tolerance[1]


def test_the_references_derivatives_are_those_of_its_values():
    x, function = graded(7, 9, 1).requires_grad_(), functools.partial(ops.reference.svd_lowrank, rank=2, **FEW)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_any_finite_matrix_has_orthonormal_factors(backend):
    m, n, rank = (7, 6, 2) if DEVICE.type == "cpu" and backend == "triton" else (200, 120, 20)
    x = batch(KINDS, m, n, scales=(1.0, 1e-30, 1e30))
    u, s, vh = (factor.cpu().double() for factor in ops.svd_lowrank(x, rank, **FEW))
    for gram in u.mT @ u, vh @ vh.mT:
        assert (gram - torch.eye(rank)).abs().max() <= 5e-5
    assert (s.diff() <= 0).all()
    assert (vh.amax(-1) >= -vh.amin(-1)).all()
    exact = x.cpu().double()
    assert ((u.mT @ exact - s[..., None] * vh).norm(dim=(1, 2)) <= 2e-5 * exact.norm(dim=(1, 2))).all()


def test_a_matrix_of_that_rank_comes_back_with_its_gradient(backend):
    """Near such a matrix the op is the projection on matrices of that rank, whatever the spare directions do."""
    x = of_rank(9, 12, 2).float()
    ours = forward_backward(lambda x: product(*rank_two(x)), on_device(x))
    exact = forward_backward(lambda x: product(*ops.reference.svd(x, rank=2)), [x.double().requires_grad_()])
    for found, expected, limit in zip(ours, exact, ENTRY.tolerance, strict=True):
        assert relative_error(found, expected) < limit


def test_a_lower_rank_has_a_finite_gradient_and_a_bad_matrix_spoils_no_other(backend):
    x = batch(["rank 1", "zero", "random", "random"], 6, 7)
    x[2, 1, 1], x[3, 0, 0] = torch.nan, torch.inf
    for result in forward_backward(lambda x: product(*rank_two(x, iters=0)), on_device(x)):
        assert result[:2].isfinite().all()
        assert result[2:].isnan().all()


@pytest.mark.parametrize("decay", [0.0, 0.5, 1.0])
def test_the_error_is_no_larger_than_that_of_pytorch(decay):
    x = with_spectrum(300, 400, torch.arange(1, 301, dtype=torch.float64) ** -decay).float()
    u, s, v = torch.svd_lowrank(x, 28, niter=2)
    theirs = relative_error(product(u[:, :20], s[:20], v[:, :20].T), x)
    assert relative_error(product(*ops.svd_lowrank(x.to(DEVICE), 20)), x) < 1.01 * theirs


def test_the_seed_alone_decides_the_start():
    x, state = noise(40, 30).float().to(DEVICE), torch.get_rng_state()
    values = [ops.svd_lowrank(x, 2, seed=seed)[1] for seed in (0, 0, 1, 2**30, 2**63 - 1)]
    assert_same_bits(values[0], values[1])
    assert len({tuple(each.tolist()) for each in values}) == 4
    assert_same_bits(torch.get_rng_state(), state)


def test_sketches_are_like_random_matrices():
    """Those of near seeds too, side by side. The limits are those of Marchenko and Pastur, with a margin."""
    a = torch.empty(1, 4096, device=DEVICE)
    values = torch.linalg.svdvals(torch.cat([range_finder.sketch(a, 64, seed).cpu() for seed in range(4)], 1))
    assert 0.73 < values[-1] / (4096 / 3) ** 0.5 < values[0] / (4096 / 3) ** 0.5 < 1.27


def test_a_view_under_autocast_gives_the_same(backend):
    x = noise(12, 7).float().to(DEVICE)[::2].T
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = forward_backward(functools.partial(rank_two, iters=0), on_device(x))
    assert_close(found, forward_backward(functools.partial(rank_two, iters=0), on_device(x.contiguous())))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [0, 2])
def test_opcheck(backend, tokens):
    x = on_device(torch.randn(tokens, 4, 3))[0]
    torch.library.opcheck(torch.ops.mhc_res_ops.svd_lowrank.default, (x, 1, 1, 0, 0, backend))


@pytest.mark.accelerator
def test_a_graph_replays_on_new_values(kernels):
    x, other = batch(["random", "graded"], 300, 200)
    expected = ops.svd_lowrank(other, 20)
    graph, results = captured(lambda: ops.svd_lowrank(x, 20))
    x.copy_(other)
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.parametrize(
    ("name", "value"), [("rank", 0), ("rank", 31), ("oversample", -1), ("iters", 101), ("seed", -1)]
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be from"):
        ops.svd_lowrank(torch.ones(30, 40), **{"rank": 2, name: value})


@pytest.mark.exhaustive
def test_the_example_runs(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=24, n_head=2, vocab_size=50)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "compress.py"))["main"](["--model", str(tmp_path), "--rank", "4"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 5
    assert all(float(row[4]) <= float(row[5]) < 1.02 * float(row[4]) for row in rows)
