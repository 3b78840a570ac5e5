"""What the op tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mhc_res_ops.backends import installed_triton
from mhc_res_ops.cli.compare import as_tuple, errors, gradients, placed, random_grads, relative_error, rounding

ROOT = Path(__file__).resolve().parent.parent
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
INTERPRETED = DEVICE.type == "cpu" and installed_triton() != "npu"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_accurate(entry, arguments, **options):
    """Values and gradients are within the op's tolerance of float64, plus one rounding to their dtype."""
    count = len(arguments)
    tensors = {name: value for name, value in options.items() if isinstance(value, torch.Tensor)}

    def with_options(function):
        return lambda *xs: function(*xs[:count], **options | dict(zip(tensors, xs[count:], strict=True)))

    exact = entry.exact(arguments[1 if entry.name.endswith("post_pre") else 0].dtype)
    measured = errors(with_options(entry.function), with_options(exact), [*arguments, *tensors.values()], DEVICE)
    for what, group, limit in zip(("output", "gradient"), measured, entry.tolerance, strict=True):
        for index, (error, dtype) in enumerate(group):
            assert error <= limit + rounding(dtype), f"{what} {index}"


def on_device(*arguments):
    return placed(arguments, DEVICE)


def forward_backward(function, arguments, each_grad=lambda grad: grad):
    """All outputs, then all gradients, under seeded output gradients."""
    outputs = as_tuple(function(*arguments))
    return [*outputs, *gradients(outputs, arguments, [each_grad(grad) for grad in random_grads(outputs)])]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def captured(call):
    """A graph of the call, and the results that its replays fill."""
    module = torch.get_device_module(DEVICE)
    graph = module.NPUGraph() if DEVICE.type == "npu" else module.CUDAGraph()
    with module.graph(graph):
        return graph, call()


def need_memory(gigabytes):
    torch.accelerator.empty_cache()
    if torch.get_device_module(DEVICE).mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of device memory")


def python(*arguments, under=(), **environment):
    """Run a fresh interpreter on the source tree, `under` another command if one is given."""
    path = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.run(
        [*under, sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )


def sample(entry, tokens=5, dtype=torch.float32):
    return on_device(*entry.sample(tokens, dtype))


def assert_close(actual, expected):
    """Equal but for the order of float32 sums."""
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert max(relative_error(a, b) for a, b in zip(actual, expected, strict=True)) < 5e-6
