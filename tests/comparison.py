"""Holds a patched model to its stock twin."""

import torch

from mhc_res_ops.cli.compare import relative_error


def step(model, run):
    """The output of `run(model)`, and the gradient of each parameter that has one."""
    torch.manual_seed(1)
    output = run(model)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output))
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_results(ours, stock):
    """Each is an output, and the parameters' gradients by name."""
    (output, grads), (expected, expected_grads) = ours, stock
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-4)
    assert grads.keys() == expected_grads.keys()
    for name, grad in grads.items():
        assert relative_error(grad, expected_grads[name]) < 5e-3, name


def assert_matches(ours, stock, run):
    assert_same_results(step(ours, run), step(stock, run))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
