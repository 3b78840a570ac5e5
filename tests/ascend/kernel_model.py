"""Builds the AscendC kernel for the host model and runs it. As a script, prints the figures in docs/ascendc.md."""

import dataclasses
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from ascend.native import CHIPS, HOST_MODEL, ROOT, SANITIZERS, WARNINGS, gxx, plant, run

DTYPES = [torch.float32, torch.float16, torch.bfloat16]  # in the order of mhc_res::Dtype


class ModelError(Exception):
    """The kernel broke a rule of the model, or a sanitizer's."""


@dataclasses.dataclass
class Counts:
    """What each core did. All but `x_bytes` have one entry per core."""

    x_bytes: int
    loaded_bytes: np.ndarray
    stored_bytes: np.ndarray
    scalar_bytes: np.ndarray
    copies: np.ndarray
    vector_cycles: np.ndarray
    copy_cycles: np.ndarray
    elapsed_cycles: np.ndarray

    @classmethod
    def parse(cls, x_bytes, text):
        return cls(x_bytes, *np.array([line.split() for line in text.splitlines()], dtype=np.int64).T)

    @property
    def moved_bytes(self):
        return self.loaded_bytes + self.stored_bytes + self.scalar_bytes

    @property
    def traffic(self):
        """Bytes moved, over those of one read of x and one write of out."""
        return self.moved_bytes.sum() / (2 * self.x_bytes)

    def imbalance(self, chip):
        """Bytes that the busiest core moves, over the mean of all the chip's cores, idle ones included."""
        return self.moved_bytes.max() * chip.vector_cores / self.moved_bytes.sum()

    @property
    def copy_bytes(self):
        return (self.loaded_bytes + self.stored_bytes).sum() / self.copies.sum()

    @property
    def stall(self):
        """Elapsed time over that of the busiest pipe: 1 if the pipes overlap perfectly."""
        return self.elapsed_cycles.max() / max(self.vector_cycles.max(), self.copy_cycles.max())


class Kernel:
    def __init__(self, program):
        self.program = program

    def mix(self, x, h, chip=CHIPS["910B2"], x_offset=0):
        """out and the counts, for x of [items, streams, length]. h is passed at its own strides."""
        h_span = 1 + sum((size - 1) * stride for size, stride in zip(h.shape, h.stride(), strict=True))
        data = b"".join(t.view(torch.uint8).numpy().tobytes() for t in (x.flatten(), h.as_strided([h_span], [1])))
        output = self._run(chip, x.dtype, x.shape, x_offset, h.dtype, h.stride(), data)
        out = torch.frombuffer(bytearray(output[: x.nbytes]), dtype=x.dtype).view(x.shape)
        return out, Counts.parse(x.nbytes, output[x.nbytes :].decode())

    def count(self, shape, dtype, chip=CHIPS["910B2"]):
        """The counts alone. No data moves, so the shape can be larger than memory."""
        items, streams, length = shape
        output = self._run(chip, dtype, shape, 0, torch.float32, (streams, 1), b"")
        return Counts.parse(items * streams * length * dtype.itemsize, output.decode())

    def _run(self, chip, dtype, shape, x_offset, h_dtype, h_strides, data):
        arguments = [*chip, DTYPES.index(dtype), *shape, x_offset, h_dtype == torch.float32, *h_strides, bool(data)]
        result = subprocess.run([self.program, *(str(int(a)) for a in arguments)], input=data, capture_output=True)
        if result.returncode != 0:
            raise ModelError(result.stderr.decode())
        return result.stdout


class KernelBuilder:
    """Compiles the model once, and the kernel against it as often as asked, all with ASan and UBSan."""

    def __init__(self, directory):
        self.directory = directory
        gxx(*SANITIZERS, "-O2", "-c", HOST_MODEL / "model.cpp", "-o", directory / "model.o")
        self._compile_runner(ROOT / "op_kernel", directory / "run_kernel.o")

    def build(self, fault=None):
        """The kernel in op_kernel/, or a copy of it with a `fault` planted: (file, right text, wrong text)."""
        work = Path(tempfile.mkdtemp(dir=self.directory))
        sources, runner = ROOT / "op_kernel", self.directory / "run_kernel.o"
        if fault is not None:
            name, right, wrong = fault
            sources = shutil.copytree(sources, work / "op_kernel")
            plant(sources / name, right, wrong)
            if name == "tiling.h":
                runner = self._compile_runner(sources, work / "run_kernel.o")
        warnings = [] if fault else WARNINGS
        run(
            HOST_MODEL / "compile_asc.sh",
            sources / "mhc_res.asc",
            *SANITIZERS,
            *warnings,
            "-c",
            "-o",
            work / "kernel.o",
        )
        gxx(*SANITIZERS, work / "kernel.o", runner, self.directory / "model.o", "-o", work / "run_kernel")
        return Kernel(work / "run_kernel")

    @staticmethod
    def _compile_runner(sources, target):
        gxx(*SANITIZERS, "-I", sources, "-c", HOST_MODEL / "run_kernel.cpp", "-o", target)
        return target


def print_figures(kernel, chip):
    print("| B, S, D, N | dtype | Traffic | Busiest core | Mean copy | Vector time / copy time |")
    print("|---|---|---|---|---|---|")
    for (b, s, d, n), dtype in [
        ((1, 4096, 4096, 4), torch.bfloat16),
        ((2, 4096, 4096, 4), torch.bfloat16),
        ((2, 4096, 4096, 4), torch.float32),
        ((3, 1001, 1023, 5), torch.float16),
        ((16, 256, 1024, 8), torch.bfloat16),
        ((4, 256, 1024, 16), torch.bfloat16),
        ((4096, 1, 4096, 4), torch.bfloat16),
        ((65536, 1, 64, 4), torch.bfloat16),
        ((1048576, 1, 3, 4), torch.bfloat16),
    ]:
        counts = kernel.count((b, n, s * d), dtype, chip)
        vector_share = counts.vector_cycles.max() / counts.copy_cycles.max()
        print(
            f"| {b}, {s}, {d}, {n} | {str(dtype).removeprefix('torch.')} | {counts.traffic:.4f} "
            f"| {counts.imbalance(chip):.3f} | {counts.copy_bytes / 1024:.1f} KiB | {vector_share:.2f} |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_figures(KernelBuilder(Path(scratch)).build(), CHIPS["910B2"])
