"""Records the kernels that public calls would launch on a chip that is not here, specialised as its JIT would."""

import contextlib
import sys
from dataclasses import dataclass, field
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
    name: str = field(init=False)

    def __post_init__(self):
        self.name = self.source.fn.__name__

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
def record(target, cores):
    """Yield a dict that fills with one Launch per specialisation, at its largest grid. No kernel runs."""
    compiler = make_backend(target)
    launches = {}

    def run(kernel, *args, grid, warmup, **keywords):
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        bound, specialisation, options = bind(*args, **keywords)
        _, signature, constants, attributes = kernel._pack_args(compiler, keywords, bound, specialisation, options)
        launch = Launch(ASTSource(kernel, signature, constants, attributes), options, max(grid))
        known = launches.setdefault((kernel.fn.__qualname__, str(specialisation), str(options)), launch)
        known.grid = max(known.grid, launch.grid)

    _forget_plans()
    with (
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(chip, "CPU_CORES", cores),
        mock.patch.object(backends, "interpreted", lambda: True),  # lets cpu tensors stand in for the chip's
        mhc_res_ops.backend("triton"),
    ):
        yield launches
    _forget_plans()
