"""Gradients that reach an op in FRACTAL_NZ. test_on_stand_in.py starts these tests on the stand-in.

The stand-in has none of CANN's built-in kernels, so the conversion is mocked: it hands back the plain twin of a blocked
tensor, whose own memory holds no values.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch_npu

import mhc_res_ops
from mhc_res_ops.cli.compare import as_tuple
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.kernels.runtime import Launch

ND, FRACTAL_NZ = 2, 29


@contextlib.contextmanager
def as_blocked(plain):
    torch.npu.config.allow_internal_format = True
    blocked = [torch_npu.empty_with_format(x.shape, dtype=x.dtype, device="npu", acl_format=FRACTAL_NZ) for x in plain]
    assert all(torch_npu.get_npu_format(x) == FRACTAL_NZ for x in blocked)
    twins = {(x.data_ptr(), ND): twin for x, twin in zip(blocked, plain, strict=True)}
    with mock.patch.object(torch.ops.npu, "npu_format_cast", lambda x, to: twins[x.data_ptr(), to]):
        yield blocked


def test_mhc_res_gives_the_gradient_of_a_plain_one():
    generator = torch.Generator().manual_seed(0)
    grad, h_res = (torch.randint(-3, 4, shape, generator=generator).float() for shape in [(8, 5, 33), (4, 4)])
    x = grad.npu().requires_grad_()
    with as_blocked([grad.npu()]) as grads:
        (found,) = torch.autograd.grad(mhc_res_ops.mhc_res(x, h_res.npu()), x, grads)
    assert torch.equal(found.cpu(), mhc_res_ops.mhc_res_einsum(grad, h_res.T))


@pytest.mark.parametrize("name", [name for name in ENTRIES if "svd" not in name])  # those need built-in kernels
def test_kernels_read_the_plain_gradients(name):
    def note(launch, *tensors, **named):
        read.update(x.data_ptr() for x in (*tensors, *named.values()) if x is not None)

    entry, read = ENTRIES[name], set()
    arguments = [x.npu() if isinstance(x, torch.Tensor) else x for x in entry.sample(5, torch.float32)]
    arguments[0].requires_grad_()
    with mhc_res_ops.backend("triton"), mock.patch.object(Launch, "run", note):
        outputs = [y for y in as_tuple(entry.function(*arguments)) if y.requires_grad]
        plain = [torch.empty_like(y) for y in outputs]
        with as_blocked(plain) as blocked:
            read.clear()
            torch.autograd.grad(outputs, arguments[0], blocked)
    assert {x.data_ptr() for x in plain} <= read
    assert not {x.data_ptr() for x in blocked} & read
