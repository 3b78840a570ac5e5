"""Fits out the stand-in NPU, whose memory is the host's, with what CANN and a card would bring.

PyTorch's built-in ops run as their CPU kernels. A Triton kernel goes through triton-ascend's real JIT, launcher and
task queue; its "binary" is the compiler's linalg IR, which runs on the CPU from the bytes that the launcher packed.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

acl = ctypes.CDLL("libascendcl.so")
_library = torch.library.Library("aten", "IMPL")
# Ops that launch nothing, which torch_npu can do here by itself.
_LEFT_ALONE = re.compile(r"aten::(empty|resize_|set_|is_set_to|is_pinned|_?pin_memory|record_stream|_has_compat)")


def _on_host(value):
    """A CPU tensor on an NPU tensor's memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != "npu":
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def _built_in(op, *arguments, **keywords):
    flat = [x for each in (*arguments, *keywords.values()) for x in (each if isinstance(each, list) else [each])]
    devices = [x.device for x in flat if isinstance(x, torch.Tensor) and x.device.type == "npu"]
    device = keywords.get("device") or devices[0]
    for each in devices:
        torch.npu.synchronize(each)
    outs = {each.name: keywords.pop(each.name) for each in op._schema.arguments if each.is_out}
    fresh = {name: torch.empty(0, dtype=out.dtype, device="cpu") for name, out in outs.items()}
    results = op(*tree_map(_on_host, arguments), **tree_map(_on_host, keywords), **fresh)
    if outs:
        for name, out in outs.items():
            _on_host(out.resize_(fresh[name].shape)).copy_(fresh[name])
        return tuple(outs.values()) if len(outs) > 1 else out
    if op._schema.is_mutable:
        return None if results is None else arguments[0]

    def on_device(x):
        if not isinstance(x, torch.Tensor) or device.type == "cpu":
            return x
        torch.npu.synchronize(device)  # queued work may still use the memory that this gets
        moved = torch.empty(x.shape, dtype=x.dtype, device=device)
        _on_host(moved).copy_(x)
        return moved

    return tree_map(on_device, tuple(results) if isinstance(results, tuple) else results)


def _matmul_backward(grad, a, b, wanted):
    """torch_npu differentiates matmul through this op, which has no CPU kernel."""
    return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape)


def add_built_in_ops():
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, packet, overload = re.fullmatch(r"(\w+)::(\w+)\.?(\w*)", name).groups()
            if namespace == "aten" and not _LEFT_ALONE.match(name):
                op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
                if op and not op.is_view:
                    kernel = _matmul_backward if packet == "matmul_backward" else functools.partial(_built_in, op)
                    _library.impl(op, kernel, "PrivateUse1")


def _for_the_stand_in(linalg):
    """What triton_runtime.cpp loads: the address of the kernel's code for the CPU, and a letter for each argument."""
    from ascend.on_cpu import host_function

    parameters = re.search(r"func\.func @\w+\((.*)\) attributes", linalg)[1]
    letters = {"memref": "p", "i32": "i", "i64": "l", "f32": "f"}
    kinds = "".join(letters[kind] for kind in re.findall(r"%\w+: (\w+)", parameters))
    return f"{ctypes.cast(host_function(linalg), ctypes.c_void_p).value} {kinds[:-3]}"  # less the program's indices


def add_triton_kernels(run=True):
    """Without `run`, a launch does nothing once it has reached the runtime."""
    from triton.backends.ascend import compiler, driver  # the rest of this file serves a machine without Triton too

    def keep_linalg(command, environment, options, metadata, folder, binary, **_):
        Path(binary).write_bytes(Path(folder, "kernel.ttadapter.mlir").read_bytes())
        return subprocess.CompletedProcess(command, 0, b"", b"")

    def load_binary(utilities, name, linalg, *rest, load=driver.NPUUtils.load_binary):
        return load(utilities, name, (_for_the_stand_in(linalg.decode()) if run else "0").encode(), *rest)

    compiler._run_vendor_npubin = keep_linalg  # the compile gate covers the stages from here on
    driver.NPUUtils.load_binary = load_binary


@contextlib.contextmanager
def mhc_ops():
    """torch_npu's three mHC ops, from their documented formulas."""

    def pre(x, phi, alpha, bias, *, out_flag=0):
        n, flat = x.shape[-2], x.flatten(-2).float()
        mixes = F.rms_norm(flat, flat.shape[-1:], eps=1e-6) @ phi.T
        parts = zip(mixes.split([n, n, n * n], -1), alpha, bias.split([n, n, n * n]), strict=True)
        pre, post, res = (mix * scale + base for mix, scale, base in parts)
        y = ((pre.sigmoid() + 1e-6)[..., None] * x).sum(-2).to(x.dtype)
        return y, 2 * post.sigmoid(), res.unflatten(-1, (n, n)), pre, pre, pre

    def sinkhorn(x, *, out_flag=0):
        x = x.softmax(-1)
        for axis in [-2, -1] * 19 + [-2]:
            x = x / x.sum(axis, keepdim=True)
        return x, x, x

    def post(x, h_res, h_out, h_post):
        return (h_res.mT @ x.float() + h_post[..., None] * h_out[..., None, :]).to(x.dtype)

    with torch.library._scoped_library("npu", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        for op in pre, sinkhorn, post:
            library.impl(f"npu_mhc_{op.__name__}", op, "AutogradPrivateUse1")
        yield


def launches(field):
    """The count of launches so far, or the last one's device, stream or cores."""
    torch.npu.synchronize()
    query = getattr(acl, f"stand_in_launch_{field}")
    query.restype = ctypes.c_int64
    return query()
