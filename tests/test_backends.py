"""Backend choice and its errors."""

import threading
from unittest import mock

import pytest
import torch

import mhc_res_ops
from mhc_res_ops import backends, override
from support import on_device, python

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
NPU = mock.Mock(type="npu")  # torch knows this device type only once torch_npu is loaded


def resolve(name, device, triton, *, has_ascendc=False, built=False):
    with (
        mock.patch.object(backends, "installed_triton", lambda: triton),
        mock.patch("importlib.util.find_spec", lambda _: built),
    ):
        return backends.resolve.__wrapped__(name, device, has_ascendc)


def test_the_device_decides():
    assert resolve(None, CPU, None) == "reference"
    assert resolve(None, CUDA, "cuda", has_ascendc=True, built=True) == "triton"
    assert resolve(None, NPU, None, has_ascendc=True, built=True) == "ascendc"
    assert resolve(None, NPU, "npu", has_ascendc=True) == "triton"
    assert resolve(None, NPU, "npu", built=True) == "triton"


def test_a_request_overrides_the_device():
    assert resolve("reference", CUDA, None) == "reference"
    assert resolve("triton", NPU, "npu", has_ascendc=True, built=True) == "triton"
    assert resolve("ascendc", NPU, "npu", built=True) == "triton"


@pytest.mark.parametrize(
    ("device", "triton", "command"),
    [(CUDA, None, "triton`"), (CUDA, "npu", "triton`"), (NPU, None, "triton-ascend`"), (NPU, "cuda", "triton-ascend`")],
)
def test_missing_triton_names_the_install_command(device, triton, command):
    with pytest.raises(RuntimeError, match="pip install " + command):
        resolve(None, device, triton)


def test_impossible_requests_raise():
    with pytest.raises(RuntimeError, match=r"bash build\.sh"):
        resolve("ascendc", NPU, "npu", has_ascendc=True)
    with pytest.raises(ValueError, match="needs tensors on an npu"):
        resolve("ascendc", CPU, "cuda")
    with pytest.raises(ValueError, match="npu, cuda or cpu"):
        resolve(None, torch.device("mps"), "cuda")
    with mock.patch.object(backends, "interpreted", lambda: False), pytest.raises(ValueError, match="TRITON_INTERPRET"):
        resolve("triton", CPU, "cuda")
    with pytest.raises(ValueError, match="got 'cuda'"), mhc_res_ops.backend("cuda"):
        pass


def test_context_nests_over_the_variable_and_stays_in_its_thread(monkeypatch):
    monkeypatch.setenv(override.VARIABLE, "ascendc")
    seen = []
    with mhc_res_ops.backend("triton"):
        with mhc_res_ops.backend("reference"):
            seen.append(override.requested())
        seen.append(override.requested())
        thread = threading.Thread(target=lambda: seen.append(override.requested()))
        thread.start()
        thread.join()
    assert [*seen, override.requested()] == ["reference", "triton", "ascendc", "ascendc"]


def test_a_mistyped_variable_is_named(monkeypatch):
    monkeypatch.setenv(override.VARIABLE, "tritron")
    with pytest.raises(ValueError, match=r"MHC_RES_OPS_BACKEND must be one of .* got 'tritron'"):
        mhc_res_ops.mhc_res(torch.ones(1, 1, 1), torch.ones(1, 1))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(fullgraph=True, backend="eager")], ids=["eager", "compiled"]
)
def test_a_failing_kernel_raises(wrap):
    function = wrap(lambda x, h: mhc_res_ops.mhc_res(x, h))
    arguments = on_device(torch.ones(1, 1, 1), torch.ones(1, 1))
    with mock.patch("mhc_res_ops.kernels.runtime.Launch.__call__", side_effect=OSError("planted")):
        with mhc_res_ops.backend("reference"):
            assert function(*arguments) == 1
        with mhc_res_ops.backend("triton"), pytest.raises(OSError, match="planted"):
            function(*arguments)


def test_import_needs_no_triton_and_starts_no_device():
    done = python(
        "-c",
        "import sys, torch; sys.modules['triton'] = None; import mhc_res_ops;"
        "assert mhc_res_ops.mhc_res(torch.ones(2, 1, 1), torch.ones(2, 2)).sum() == 4;"
        "assert not any(getattr(torch, d).is_initialized() for d in ('cuda', 'npu') if hasattr(torch, d))",
    )
    assert done.returncode == 0, done.stderr
