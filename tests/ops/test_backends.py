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
A2 = "dav-2201"


def resolve(name, device, triton, *, has_ascendc=False, built=None, version=(3, 6), chip="Ascend910B2"):
    """`built` is the architecture of the AscendC extension, if there is one."""
    with (
        mock.patch.object(backends, "installed_triton", lambda: triton),
        mock.patch.object(backends, "_triton_version", lambda: version),
        mock.patch.object(backends, "chip_name", lambda _: chip),
        mock.patch.dict("sys.modules", {"mhc_res_ops._ascendc": built and mock.Mock(architecture=built, __spec__=1)}),
    ):
        return backends.resolve.__wrapped__(name, device, has_ascendc)


def test_the_device_decides():
    assert resolve(None, CPU, None) == "reference"
    assert resolve(None, CUDA, "cuda", has_ascendc=True, built=A2) == "triton"
    assert resolve(None, NPU, None, has_ascendc=True, built=A2) == "ascendc"
    assert resolve(None, NPU, "npu", has_ascendc=True) == "triton"
    assert resolve(None, NPU, "npu", built=A2) == "triton"


def test_a_request_overrides_the_device():
    assert resolve("reference", CUDA, None) == "reference"
    assert resolve("triton", NPU, "npu", has_ascendc=True, built=A2) == "triton"
    assert resolve("ascendc", NPU, "npu", built=A2) == "triton"


@pytest.mark.parametrize(
    ("device", "triton", "version", "found", "needed"),
    [
        (CUDA, None, (), "no Triton", "triton"),
        (CUDA, "npu", (3, 6), "triton-ascend 3.6", "triton"),
        (CUDA, "cuda", (3, 4), "triton 3.4", "triton"),
        (NPU, None, (), "no Triton", "triton-ascend"),
        (NPU, "cuda", (3, 6), "triton 3.6", "triton-ascend"),
        (NPU, "npu", (3, 2), "triton-ascend 3.2", "triton-ascend"),
    ],
)
def test_an_unusable_triton_names_the_install_command_and_the_reference(device, triton, version, found, needed):
    with pytest.raises(RuntimeError, match=f"{found} is installed: .* install '{needed}>=3.6'`.*BACKEND=reference"):
        resolve(None, device, triton, version=version)


def test_mhc_res_does_without_triton_only_with_the_extension():
    assert resolve(None, NPU, "npu", version=(3, 2), has_ascendc=True, built=A2) == "ascendc"
    with pytest.raises(RuntimeError, match=r"bash build\.sh.* triton-ascend 3.2 is installed"):
        resolve(None, NPU, "npu", version=(3, 2), has_ascendc=True)


@pytest.mark.parametrize(
    ("device", "chip"), [(NPU, "Ascend310P3"), (NPU, "Ascend910B"), (NPU, "Ascend960"), (CUDA, "AMD Instinct MI300X")]
)
def test_an_unknown_chip_is_refused_by_name(device, chip):
    with mock.patch("torch.version.hip", "7.0"):
        assert resolve("reference", device, device.type, chip=chip) == "reference"
        with pytest.raises(RuntimeError, match=f"no kernels for {chip}:.*BACKEND=reference"):
            resolve(None, device, device.type, has_ascendc=True, built=A2, chip=chip)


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
    with mock.patch("mhc_res_ops.kernels.runtime.Launch.run", side_effect=OSError("planted")):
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
