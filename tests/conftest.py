"""Tests use the NPU or GPU if there is one.

Without one, the kernels run on the CPU: as triton-ascend compiles them if that is installed, or else in Triton's
interpreter.
"""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import mhc_res_ops
from support import DEVICE, INTERPRETED

ACCELERATED = DEVICE.type != "cpu"
ASCEND_ON_CPU = not ACCELERATED and not INTERPRETED
HAS_ASCENDC = DEVICE.type == "npu" and importlib.util.find_spec("mhc_res_ops._ascendc") is not None

if INTERPRETED:
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from triton.runtime import interpreter

    patched = set()

    def call_device_function(self, *args, patch_and_call=interpreter.InterpretedFunction.__call__, **kwargs):
        """The interpreter patches triton.language anew at each call, which takes most of its time. Only Triton's own
        functions need that, once for each module: ours see the module that was patched at the launch."""
        if self.fn.__module__.startswith("mhc_res_ops") or self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return patch_and_call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_device_function
    # Without its debug option, the interpreter repeats all integer arithmetic in 64 bits and then ignores the result.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=ASCEND_ON_CPU)
def _ascend_on_cpu():
    from ascend.on_cpu import compiled_for_ascend

    with compiled_for_ascend():
        yield


def pytest_collection_modifyitems(items):
    """Each of these tests compiles kernels of its own for Ascend. The quick run has time only for the plans.

    It also leaves the ops that share most of their code with another to their own test files, and leaves out the tests
    that only try sizes.
    """
    for item in items:
        if (
            any(op in item.name for op in ("hc_shifted", "hc_collapse", "svd_lowrank"))
            or item.get_closest_marker("sizes")
            or (ASCEND_ON_CPU and item.path.name != "test_plans.py")
        ):
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    torch.manual_seed(0)
    if item.get_closest_marker("accelerator") and not ACCELERATED:
        pytest.skip("needs an NPU or a GPU")
    if item.get_closest_marker("sizes") and ASCEND_ON_CPU:
        pytest.skip("test_plans.py reaches all of its plans")


@pytest.fixture(params=[*["reference"] * (not ASCEND_ON_CPU), "triton", *["ascendc"] * HAS_ASCENDC])
def backend(request):
    """Runs the test once on each backend."""
    with mhc_res_ops.backend(request.param):
        yield request.param


@pytest.fixture(params=["triton", *["ascendc"] * HAS_ASCENDC])
def kernels(request):
    """Runs the test once on each backend that has kernels."""
    with mhc_res_ops.backend(request.param):
        yield request.param
