"""`mhc_res` where the AscendC extension is built and no Triton can be used. The reference stands in for the kernel."""

import importlib
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mhc_res_ops
from mhc_res_ops import reference
from mhc_res_ops.cli.compare import errors, placed, rounding
from support import each_dtype

PIECE = 64


@pytest.fixture(autouse=True)
def _ascendc_alone(monkeypatch):
    op, library = (importlib.import_module(f"mhc_res_ops.ops.{name}") for name in ("mhc_res", "library"))
    extension = mock.Mock(mhc_res=lambda x, h_res: reference.mhc_res(x, h_res).detach())
    monkeypatch.setitem(sys.modules, "mhc_res_ops._ascendc", extension)
    monkeypatch.setattr(mhc_res_ops, "_ascendc", extension, raising=False)
    monkeypatch.setitem(sys.modules, "mhc_res_ops.kernels.mhc_res", None)  # importing it raises
    for module in op, library:
        monkeypatch.setattr(module, "resolve", lambda name, device, has_ascendc=False: {True: "ascendc"}[has_ascendc])
    monkeypatch.setattr(op, "triton_serves", lambda device: False)
    monkeypatch.setattr(op, "PIECE", PIECE)
    with mhc_res_ops.backend("ascendc"):
        yield


@each_dtype
@pytest.mark.parametrize("shape", [(4, 1, 3), (44, 2, 3), (8, 11, 5), (8, 3, 37)], ids=["whole", "B", "S", "D"])
def test_both_gradients_in_pieces_along_each_dim(shape, dtype):
    x = torch.randn(shape[::-1]).to(dtype).permute(2, 1, 0)
    with torch.autocast("cpu"):
        _, of_gradients = errors(mhc_res_ops.mhc_res, reference.mhc_res, [x, torch.randn(4, 4)], "cpu")
    assert all(error <= 1e-5 + rounding(kind) for error, kind in of_gradients)


def test_no_temporary_is_larger_than_a_piece():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "mhc_res_ops":
                with self:
                    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                sizes.append(result.numel())
            return result

    sizes, x, (h_res,) = [], torch.randn(8, 3, 37).bfloat16(), placed([torch.randn(4, 4)], "cpu")
    out = mhc_res_ops.mhc_res(x, h_res)
    with Sizes():
        out.backward(x)
    assert max(sizes) == PIECE
