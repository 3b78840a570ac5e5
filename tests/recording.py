"""Records the kernels that public calls would launch on a chip that is not here, specialised as its JIT would."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from unittest import mock

import triton
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import mhc_res_ops
from mhc_res_ops import backends
from mhc_res_ops.kernels.runtime import chip


@dataclass
class Launch:
    source: ASTSource
    options: dict
    grid: int
    key: tuple  # the same for launches that share their compiled kernel

    @property
    def name(self):
        return self.source.fn.__name__

    def __str__(self):
        names = self.source.fn.arg_names
        pointers = " ".join(kind for kind in self.source.signature.values() if kind.startswith("*"))
        constants = " ".join(f"{names[path[0]]}={value}" for path, value in self.source.constants.items())
        return f"{self.name}({pointers} {constants})"


def _forget_plans():
    for name, module in list(sys.modules.items()):
        if name.startswith("mhc_res_ops."):
            for value in vars(module).values():
                getattr(value, "cache_clear", lambda: None)()


@contextlib.contextmanager
def cpu_as_chip(cores):
    """Within it, the Triton backend takes CPU tensors, and plans for them as for a chip with this many cores."""
    _forget_plans()
    with mock.patch.object(chip, "CPU_CORES", cores), mock.patch.object(backends, "interpreted", lambda: True):
        yield
    _forget_plans()


@contextlib.contextmanager
def intercepted(cores, on_launch):
    """Calls `on_launch(kernel, args, keywords, grid)` in the place of each launch. No kernel runs."""

    def run(kernel, *args, grid, warmup, **keywords):
        on_launch(kernel, args, keywords, grid)

    with cpu_as_chip(cores), mock.patch.object(triton.JITFunction, "run", run), mhc_res_ops.backend("triton"):
        yield


@functools.cache
def _binder(target, kernel):
    compiler = make_backend(target)
    return compiler, create_function_from_signature(kernel.signature, kernel.params, compiler)


def specialise(target, kernel, args, keywords, grid):
    """The Launch that the target's JIT would compile, and each of its run-time arguments with its type."""
    compiler, bind = _binder(target, kernel)
    bound, specialisation, options = bind(*args, **keywords)
    _, signature, constants, attributes = kernel._pack_args(compiler, keywords, bound, specialisation, options)
    key = kernel.fn.__qualname__, str(specialisation), str(options)
    launch = Launch(ASTSource(kernel, signature, constants, attributes), options, max(grid), key)
    return launch, [(bound[name], kind) for name, kind in signature.items() if kind != "constexpr"]


@contextlib.contextmanager
def record(target, cores):
    """Yield a dict that fills with one Launch per specialisation, at its largest grid. No kernel runs."""
    launches = {}

    def note(*call):
        launch, _ = specialise(target, *call)
        known = launches.setdefault(launch.key, launch)
        known.grid = max(known.grid, launch.grid)

    with intercepted(cores, note):
        yield launches
