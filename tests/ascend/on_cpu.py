"""Runs Triton kernels on CPU tensors as triton-ascend compiles them: its linalg IR, lowered for the host.

Unlike an interpreter, this sees the front end's scoping, the vendor's lowering of pointers and masks, and real
bfloat16. It also finds copies that leave their tensor. It does not see buffer planning, synchronisation or races.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir, llvm

from ascend.vendor_compiler import CHIPS, MAIN_CHIP, PROGRAMS, TOOLCHAIN, front_end, target
from caching import cached_file
from recording import cpu_as_chip, specialise

_RUNTIME = Path(__file__).with_suffix(".c")
_TO_LLVM = [
    "--allow-unregistered-dialect",
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16",
    "--convert-math-to-llvm",
    "--finalize-memref-to-llvm",
    "--convert-arith-to-llvm",
    "--convert-index-to-llvm",
    "--convert-cf-to-llvm",
    "--convert-func-to-llvm",
    "--reconcile-unrealized-casts",
    "--cse",  # which halves the time that LLVM takes to read the result
]
# Lines that mean nothing on the host, where a program is one thread.
_CHIP_ONLY = re.compile(r"^\s*(annotation\.mark |gpu\.barrier|func\.func private @triton_gather).*\n", re.M)
_GATHER = re.compile(
    r"%(?P<result>\w+) = (func\.)?call @triton_gather\w*\((?P<source>%\w+), (?P<index>%\w+), %c(?P<axis>\d)_i32\w*\)"
    r" : \((?P<source_type>\S+), (?P<index_type>\S+), i32\) -> (?P<result_type>\S+)"
)
# The front end fills one empty tensor with many values. The host's bufferisation then lets a fill inside a loop
# overwrite the start of a sum that the next trip needs. The chip's does not, so here each fill gets its own.
_FILL = re.compile(r"%(\w+) = (linalg\.fill ins\([^()]*\)) outs\(%\w+ : (tensor<[^?<>]*>)\)")
_OWN_FILL = r"%room_\1 = tensor.empty() : \3\n%\1 = \2 outs(%room_\1 : \3)"
_VECTOR_CORE = re.compile(r"(%\w+) = hivm\.hir\.get_sub_block_idx -> i64")
_SCALARS = {"fp32": ctypes.c_float, "i32": ctypes.c_int32, "i64": ctypes.c_int64}


def _run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


def _spelt_out(gather):
    """The vendor's library call for tl.gather, in upstream operations."""
    name, types = f"%gather_{gather['result']}", gather.groupdict()
    place = [f"{name}_{axis}" for axis in range(types["result_type"].count("x"))]
    source_place = [f"{name}_picked" if str(axis) == gather["axis"] else index for axis, index in enumerate(place)]
    integer, element = (types[key].rstrip(">").rpartition("x")[2] for key in ("index_type", "result_type"))
    return f"""%{gather["result"]} = tensor.generate {{
        ^bb0({", ".join(f"{index}: index" for index in place)}):
        {name}_entry = tensor.extract {gather["index"]}[{", ".join(place)}] : {types["index_type"]}
        {name}_picked = arith.index_cast {name}_entry : {integer} to index
        {name}_value = tensor.extract {gather["source"]}[{", ".join(source_place)}] : {types["source_type"]}
        tensor.yield {name}_value : {element}
    }} : {types["result_type"]}"""


def _on_one_core(linalg):
    """A cube core's two vector cores share out a loop that starts at their index. Here one thread makes both trips."""
    for core in _VECTOR_CORE.findall(linalg):
        linalg, loops = re.subn(rf"= {core} (to %\w+) step %\w+", r"= %first_core \1 step %next_core", linalg)
        assert loops, "a vector core's index may only start a loop"
    return _VECTOR_CORE.sub("%first_core = arith.constant 0 : i64\n%next_core = arith.constant 1 : i64", linalg)


def _shared_library(language, source, *options):
    with tempfile.TemporaryDirectory() as work:
        _run("gcc", "-O2", "-shared", "-fPIC", "-x", language, "-", "-o", f"{work}/out.so", *options, text=source)
        return Path(work, "out.so").read_bytes()


@functools.cache
def _runtime():
    source = _RUNTIME.read_text()
    return ctypes.CDLL(cached_file("runtime.so", source, lambda: _shared_library("c", source)), ctypes.RTLD_GLOBAL)


def _assembly(linalg):
    passes = "--inline-scope=force-inline", "--execution-engine-convert-hfusion-to-upstream"
    upstream = _run(PROGRAMS / "bishengir-opt", *passes, text=_on_one_core(linalg))
    upstream = re.sub(r"^module attributes .*\{$", "module {", _CHIP_ONLY.sub("", upstream), flags=re.M)
    upstream = _FILL.sub(_OWN_FILL, upstream)
    with tempfile.NamedTemporaryFile(suffix=".mlir") as lowered:
        _run(PROGRAMS / "bishengir-opt", *_TO_LLVM, "-o", lowered.name, text=_GATHER.sub(_spelt_out, upstream))
        context, llvm_context = ir.context(), llvm.context()
        ir.load_dialects(context)
        module = llvm.to_module(ir.parse_mlir_module(lowered.name, context), llvm_context)
    llvm.init_targets()
    return llvm.translate_to_asm(str(module), f"{os.uname().machine}-linux-gnu", "", "", [], False, False)


@functools.cache
def host_function(linalg):
    """The kernel as a C function for one program.

    Its arguments are two buffers of the vendor's, the kernel's own, the grid's three sizes and the program's three
    indices. A buffer takes five: its allocation, its first value, an offset, a length and a stride.
    """

    def build():
        return _shared_library("assembler", _assembly(linalg), "-lm", "-Wl,--wrap=malloc")

    _runtime()
    library = ctypes.CDLL(cached_file("kernel.so", (TOOLCHAIN, Path(__file__).read_text(), linalg), build))
    return getattr(library, re.search(r"func\.func @(\w+)", linalg)[1])


def _c_arguments(arguments):
    bounds = (ctypes.c_int64 * 2 * len(arguments)).in_dll(_runtime(), "tensor_bounds")
    flat = []
    for index, (value, kind) in enumerate(arguments):
        if isinstance(value, torch.Tensor):
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            length = last + 1 if value.numel() else 0
            bounds[index][:] = value.data_ptr(), value.data_ptr() + length * value.itemsize
            flat += map(ctypes.c_int64, (ctypes.addressof(bounds[index]), value.data_ptr(), 0, length, 1))
        else:
            flat.append(_SCALARS[kind](value))
    return flat


@contextlib.contextmanager
def compiled_for_ascend():
    """Within it, the Triton backend takes CPU tensors, and plans for a 910B."""
    functions = {}

    def run(kernel, *args, grid, warmup, **keywords):
        launch, arguments = specialise(target(MAIN_CHIP), kernel, args, keywords, grid)
        if launch.key not in functions:
            functions[launch.key] = host_function(front_end(MAIN_CHIP, launch).linalg)
        flat = _c_arguments([(torch.empty(0), "*i8")] * 2 + arguments)
        stray = ctypes.c_int64.in_dll(_runtime(), "stray_values")
        stray.value = 0
        for program in reversed(range(launch.grid)):  # no program may count on those before it
            functions[launch.key](*flat, launch.grid, 1, 1, program, 0, 0)
        assert stray.value == 0, f"{launch} copies {stray.value} values outside its tensors"

    with cpu_as_chip(CHIPS[MAIN_CHIP]), mock.patch.object(triton.JITFunction, "run", run):
        yield
