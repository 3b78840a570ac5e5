"""The ops on npu tensors, through triton-ascend's real launch path. test_on_stand_in.py starts them in a process."""

import dataclasses
import inspect
import os
from unittest import mock

import pytest
import torch
import torch_npu
import triton

if "WITH_TRANSFER_TO_NPU" in os.environ:
    os.environ["TORCH_NPU_DEVICE_CAPABILITY"] = "8.0"  # or Dynamo fails on any function
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

import host_npu
from host_npu import launches

import mhc_res_ops
from mhc_res_ops.cli import bench, check
from mhc_res_ops.cli.cases import Case
from mhc_res_ops.cli.compare import placed
from mhc_res_ops.cli.entries import ENTRIES
from mhc_res_ops.kernels.runtime import launch, private
from support import assert_same_bits, captured, forward_backward

NPU = torch.device("npu", 0)
ND, FRACTAL_NZ = 2, 29  # torch_npu's plain storage format, and a blocked one
CASE = Case("", 5, torch.bfloat16)

host_npu.add_built_in_ops()
host_npu.add_triton_kernels()


@pytest.fixture(autouse=True)
def _triton():
    torch.default_generator.manual_seed(0)
    with mhc_res_ops.backend("triton"):
        yield


def sample(name, device=NPU):
    return placed(CASE.arguments(ENTRIES[name].sample), device)


def on_cpu(tensors):
    return [x.detach().cpu() for x in tensors]


@pytest.mark.parametrize("name", ENTRIES)
def test_every_op_is_right_and_its_next_call_goes_straight_to_the_launcher(name):
    assert torch.empty(1, device=NPU).is_cuda == ("WITH_TRANSFER_TO_NPU" in os.environ)
    errors, passed = check.measure(name, CASE, NPU, "triton")
    assert passed, errors
    before = launches("count")
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("through Triton's JIT")):
        assert check.measure(name, CASE, NPU, "triton") == (errors, True)
    assert launches("count") >= before + 2


def test_the_private_calls_are_still_there():
    """Without them all still works, only more slowly: kernels/runtime/private.py then needs their new names."""
    mhc_res_ops.hc_post(*(arguments := sample("hc_post")))
    with mock.patch.object(launch, "hooked", lambda: True), mock.patch.object(launch, "direct") as direct:
        direct.side_effect = private.direct
        mhc_res_ops.hc_post(*arguments)
    launcher, stream, _ = private.direct(*direct.call_args.args)
    assert inspect.isbuiltin(launcher)
    assert inspect.isbuiltin(stream)
    x = private.bare_allocator()((2, 3), (3, 1), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype, x.device) == ((2, 3), (3, 1), torch.bfloat16, NPU)
    assert torch.ops.npu.get_npu_format(x) == ND


def test_nothing_else_takes_the_npu_for_a_gpu():
    """transfer_to_npu makes `is_cuda` true, and hides `torch.is_autocast_enabled` from Dynamo."""
    x, fn, *rest = sample("hc_head")
    torch.npu.config.allow_internal_format = True
    blocked = torch_npu.empty_with_format(fn.shape, dtype=fn.dtype, device=NPU, acl_format=FRACTAL_NZ)
    torch.npu.config.allow_internal_format = False
    with pytest.raises(ValueError, match="fn must be stored in the ND format"):
        mhc_res_ops.hc_head(x, blocked, *rest)

    with mock.patch("torch.linalg.svd", side_effect=torch.linalg.svd) as svd:
        mhc_res_ops.reference.svd(torch.eye(3).to(NPU))
    assert svd.call_args.args[0].dtype == torch.float32  # an NPU has no float64

    arguments = placed(ENTRIES["mhc_res"].sample(5, torch.float32), NPU)
    compiled = torch.compile(lambda x, h_res: mhc_res_ops.mhc_res(x, h_res), backend="eager", fullgraph=True)
    assert_same_bits(compiled(*arguments).cpu(), mhc_res_ops.mhc_res(*arguments).cpu())


def test_runs_on_the_current_stream():
    arguments, stream = sample("hc_post"), torch.npu.Stream()
    mhc_res_ops.hc_post(*arguments)
    with torch.npu.stream(stream):
        mhc_res_ops.hc_post(*arguments)
    assert launches("stream") == stream.npu_stream
    mhc_res_ops.hc_post(*arguments)
    assert launches("stream") == torch.npu.current_stream().npu_stream != stream.npu_stream


def test_runs_on_the_tensors_device():
    arguments = sample("hc_post")
    expected = mhc_res_ops.hc_post(*arguments).cpu()
    for _ in range(2):
        out = mhc_res_ops.hc_post(*placed(arguments, "npu:1"))
        assert_same_bits(out.cpu(), expected)
        assert (out.device.index, launches("device"), torch.npu.current_device()) == (1, 1, 0)
        assert launches("stream") == torch.npu.current_stream(1).npu_stream


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profiler_hears_of_repeated_launches(hook):
    arguments, heard = sample("hc_post"), []
    mhc_res_ops.hc_post(*arguments)
    with triton.knobs.runtime.scope():
        setattr(triton.knobs.runtime, hook, triton.knobs.HookChain())
        getattr(triton.knobs.runtime, hook).add(lambda launch: heard.append(launch.get()["name"]))
        mhc_res_ops.hc_post(*arguments)
    assert len(heard) == 1
    assert "post" in heard[0]


@pytest.mark.parametrize("name", ["hc_post_pre", "hc_split_sinkhorn", "hash_topk", "mhc_res"])
def test_a_graph_replays_on_new_values(name):
    op, arguments, others = ENTRIES[name].function, sample(name), sample(name)
    with torch.no_grad():
        expected = op(*others)
        graph, outputs = captured(lambda: op(*arguments))
        for x, other in zip(arguments, others, strict=True):
            if isinstance(x, torch.Tensor):
                x.copy_(other)
    graph.replay()
    assert_same_bits(on_cpu(outputs), on_cpu(expected))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "npugraphs", "npugraph_ex"])
def test_torch_compile(backend):
    compiled = torch.compile(lambda *xs: mhc_res_ops.hc_post_pre(*xs), backend=backend, fullgraph=True)
    for _ in range(3):  # a graph is warmed up, captured and replayed
        arguments = sample("hc_post_pre")
        with torch.no_grad():
            assert_same_bits(on_cpu(compiled(*arguments)), on_cpu(mhc_res_ops.hc_post_pre(*arguments)))
    if backend in ("aot_eager", "inductor"):
        results = [on_cpu(forward_backward(op, arguments)) for op in (compiled, mhc_res_ops.hc_post_pre)]
        assert_same_bits(*results)


def test_bench_sets_torch_npus_ops_beside_ours(capsys):
    entry = dataclasses.replace(ENTRIES["hc_post_pre"], timed={"tokens": 5, "dtype": torch.bfloat16})

    def rows():
        with mock.patch.object(bench, "wall_time", lambda call, _: (call(), 1e-3)[1]):
            bench.bench([entry], NPU)
        return [line.split() for line in capsys.readouterr().out.partition("difference\n")[2].splitlines()]

    assert [row[2:5] for row in rows()] == [["torch_npu", "cannot", "run"]] * 2  # the stand-in has none of CANN's ops
    with host_npu.mhc_ops():
        prefill, decode = rows()
    assert (prefill[:6], decode[1]) == (["hc_post_pre", "5", *["1,000.0"] * 4], "32")
    assert float(prefill[6]) < 1e-2
