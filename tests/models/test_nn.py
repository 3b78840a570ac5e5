"""The modules, and the example that trains with them."""

import re
import runpy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mhc_res_ops import hc_post, reference
from mhc_res_ops.cli.compare import relative_error
from mhc_res_ops.nn import HyperConnection, HyperHead, ShiftedHyperConnection
from support import DEVICE, ROOT, assert_same_bits, forward_backward

each_module = pytest.mark.parametrize("kind", [HyperConnection, HyperHead])


def test_state_dicts_are_a_stored_format():
    def layout(module):
        return [(name, tuple(value.shape), value.dtype) for name, value in module.state_dict().items()]

    f32 = torch.float32
    assert layout(HyperConnection(10)) == [("fn", (24, 40), f32), ("base", (24,), f32), ("scale", (3,), f32)]
    assert layout(HyperHead(10)) == [("hc_fn", (4, 40), f32), ("hc_base", (4,), f32), ("hc_scale", (1,), f32)]
    assert layout(ShiftedHyperConnection(10)) == layout(HyperConnection(10))
    assert layout(HyperConnection(10, matrix=False)) == [
        ("fn", (8, 40), f32),
        ("base", (8,), f32),
        ("scale", (2,), f32),
    ]


def shaken(module):
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter)
    return module


def test_options_reach_the_ops():
    shared, norm = {"eps": 0.02, "rms_eps": 0.5}, {"norm_weight": torch.randn(10), "norm_eps": 0.3}
    options = {**shared, "sinkhorn_iters": 2, "convention": "mindspeed"}
    hc, head = shaken(HyperConnection(10, 3, **options)), shaken(HyperHead(10, 3, **shared))
    x, weights = torch.randn(2, 5, 3, 10), (hc.fn, hc.scale, hc.base)
    f, post, comb = first = hc(x, **norm)
    assert_same_bits(first, reference.hc_pre(x, *weights, **options, **norm))
    assert_same_bits(hc(x, after=first), reference.hc_post_pre(f, x, post, comb, *weights, **options))
    assert_same_bits(head(x), reference.hc_head(x, head.hc_fn, head.hc_scale, head.hc_base, **shared))


def test_options_reach_the_shifted_ops():
    options = {"eps": 0.02, "rms_eps": 0.5, "sinkhorn_iters": 2, "post_scale": 1.5, "rms_eps_outside": True}
    hc, norm = shaken(ShiftedHyperConnection(10, 3, **options)), {"norm_weight": torch.randn(10), "norm_eps": 0.3}
    x, given, weights = torch.randn(2, 5, 3, 10), torch.rand(2, 5, 3), (hc.fn, hc.scale, hc.base)
    f, pre, post, comb = first = hc(x, given, **norm)
    assert_same_bits(first, reference.hc_shifted_pre(x, given, *weights, **options, **norm))
    expected = reference.hc_shifted_post_pre(f, x, pre, post, comb, *weights, **options)
    assert_same_bits(hc(x, pre, after=(f, post, comb)), expected)


def test_a_fresh_connection_without_a_matrix_is_nearly_a_plain_residual():
    hc, x = HyperConnection(64, matrix=False), torch.randn(50, 1, 64).expand(-1, 4, -1)
    out, _, _, comb = hc(x, after=hc(x))
    assert comb is None
    assert relative_error(out, 2 * x) < 0.02
    assert "matrix=False" in repr(hc)


@pytest.mark.parametrize("n", [2, 4, 8])
def test_fresh_modules_are_nearly_plain_residuals_whose_streams_can_part(n):
    plain = torch.randn(50, 64)
    x = plain[:, None].expand(-1, n, -1)
    for sublayer in [torch.nn.Linear(64, 64) for _ in range(8)]:
        y, post, comb = HyperConnection(64, n)(x)
        x, plain = hc_post(sublayer(y), x, post, comb), plain + sublayer(plain)
    assert relative_error(HyperHead(64, n)(x), plain) < 0.02
    assert comb.diagonal(dim1=-2, dim2=-1).min() > 0.85
    assert relative_error(x[:, 0], x[:, 1]) > 1e-3


@each_module
@pytest.mark.parametrize("n", [1, 4])
def test_reset_parameters_after_the_meta_device(kind, n):
    with torch.device("meta"):
        module = kind(16, n, dtype=torch.bfloat16)
    for parameter in module.to_empty(device=DEVICE).parameters():
        parameter.data.fill_(torch.nan)
    torch.manual_seed(1)
    module.reset_parameters()
    torch.manual_seed(1)
    assert_same_bits(module.state_dict(), kind(16, n, device=DEVICE, dtype=torch.bfloat16).state_dict())
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_compiles_whole():
    hc, head, x = shaken(HyperConnection(8)), shaken(HyperHead(8)), torch.randn(3, 4, 8)

    def model(x):
        return head(hc(x, after=hc(x))[0])

    assert_same_bits(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.exhaustive
def test_compiles_with_dynamic_shapes_over_checkpoints():
    """Each float, a default argument too, starts as a symbol, and belongs to the first checkpoint that reads it."""
    first, second = (shaken(HyperConnection(8, sinkhorn_iters=2)) for _ in range(2))
    head = shaken(HyperHead(8))

    def sublayer(hc, x):
        y, post, comb = hc(x)
        return hc_post(y * head(x), x, post, comb)

    def model(x):
        for hc in first, second, first:
            x = checkpoint(sublayer, hc, x, use_reentrant=False)
        return x

    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend="aot_eager")
    for tokens, eps, stance in (3, 1e-6, "default"), (5, 1e-6, "fail_on_recompile"), (5, 0.1, "default"):
        second.eps, x = eps, torch.randn(tokens, 4, 8, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(forward_backward(compiled, [x]), forward_backward(model, [x]))


@each_module
def test_bad_input_is_named(kind):
    for arguments, message in ((0,), "hidden_size must be"), ((8, 9), "hc_mult must be from 1 to 8, got 9"):
        with pytest.raises(ValueError, match=message):
            kind(*arguments)
    with pytest.raises(ValueError, match="rms_eps must be"):
        kind(8, rms_eps=-1.0)
    with pytest.raises(ValueError, match=r"x must have shape \[..., 4, 8\], got \[2, 5, 8\]"):
        kind(8)(torch.randn(2, 5, 8))


def test_bad_options_of_a_connection_are_named():
    with pytest.raises(ValueError, match="convention must be"):
        HyperConnection(8, convention="other")
    with pytest.raises(TypeError, match="after must be"):
        HyperConnection(8)(torch.randn(3, 4, 8), after=torch.randn(3, 8))


def test_example_learns(capsys):
    main = runpy.run_path(str(ROOT / "examples" / "train.py"))["main"]
    assert main(["--steps", "20"]) > 0.5  # guessing gets 0.1
    assert "20/20" in capsys.readouterr().err


def test_the_manuals_examples_run():
    section = (ROOT / "docs" / "models.md").read_text().partition("## Your own model")[2].partition("\n## ")[0]
    names, (usual, shifted) = {}, re.findall(r"```python\n(.*?)```", section, re.S)
    for code in usual, shifted:
        exec(code, names)
        assert names.pop("out").shape == (2, 10, 64)
