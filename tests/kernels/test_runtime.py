"""Launches and allocation, with the private calls of PyTorch and Triton that they rest on."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

from mhc_res_ops.kernels.runtime import Launch, buffer, empty, private
from support import DEVICE


@triton.jit
def add_kernel(x, y, out, factor, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    values = tl.load(x + columns) * factor
    if y is not None:
        values += tl.load(y + columns)
    tl.store(out + columns, values)


class Allocations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.count += "empty" in op.name()
        return op(*arguments, **keywords or {})


@pytest.fixture
def launch():
    return Launch(add_kernel, 1, WIDTH=256, factor=2.0)


def test_tensors_go_by_name_and_each_dtype_and_alignment_gets_its_kernel(launch):
    for dtype, offset in [(torch.float32, 0), (torch.float16, 0), (torch.float32, 1)] * 2:
        x = torch.arange(257, dtype=dtype, device=DEVICE)[offset:][:256]
        y, out = torch.ones_like(x), torch.empty_like(x)
        for tensors, expected in [
            ({"x": x, "y": y}, 2 * x + y),
            ({"y": x, "x": y}, 2 * y + x),
            ({"y": None, "x": x}, 2 * x),
            ({"x": y}, 2 * y),
        ]:
            launch.run(**tensors, out=out)
            assert torch.equal(out, expected)


def test_wrong_names_are_errors(launch):
    x = torch.ones(256, device=DEVICE)
    launch.run(x=x, out=x)
    with pytest.raises(TypeError, match="add_kernel has no tensor z"):
        launch.run(x=x, z=x, out=x)
    with pytest.raises(TypeError, match="add_kernel has no argument HEIGHT"):
        Launch(add_kernel, 1, factor=2.0, WIDTH=8, HEIGHT=8)
    with pytest.raises(TypeError, match="add_kernel needs a value for WIDTH"):
        Launch(add_kernel, 1, factor=2.0)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_hooks_are_noticed_in_each_form(name):
    chain = getattr(triton.knobs.runtime, name)
    assert not private.hooked()
    chain.add(print)
    try:
        assert private.hooked()
    finally:
        chain.remove(print)
    for hook in print, None:
        with mock.patch.object(triton.knobs.runtime, name, hook):
            assert private.hooked() == bool(hook)


def test_a_dispatch_mode_sees_allocations():
    x = torch.ones(1, device=DEVICE)
    assert private.dispatch_modes() == 0
    with Allocations() as allocations:
        assert private.dispatch_modes() == 1
        empty(x, 2, 3)
    assert allocations.count == 1


def test_a_buffer_suits_the_bare_allocator():
    """Its twin for the CPU takes the same arguments."""
    x = torch._C._dynamo.guards._empty_strided_cpu(*buffer(torch.Size([7, 0, 5]), torch.float16))
    assert (x.shape, x.dtype, x.is_contiguous()) == ((7, 0, 5), torch.float16, True)


@pytest.mark.accelerator
def test_the_bare_allocator_is_still_there():
    x = private.bare_allocator()((2, 3), (3, 1), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (3, 1), torch.bfloat16, DEVICE.type)


@pytest.mark.accelerator
def test_a_repeated_launch_skips_tritons_jit_unless_a_profiler_listens(launch):
    x, heard = torch.ones(256, device=DEVICE), []
    launch.run(x=x, out=x)
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("through Triton's JIT")):
        launch.run(x=x, out=x)
    with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", lambda about: heard.append(about.get()["name"])):
        launch.run(x=x, out=x)
    assert heard == ["add_kernel"]
    assert (x == 8).all()
