"""Times every op beside its peers on an NVIDIA GPU, and writes the results as JSON.

python benchmarks/run.py [--only REGEX] [--jobs N] [--out FILE]
"""

import argparse
import importlib
import json
import multiprocessing
import pkgutil
import time
from pathlib import Path

import torch
import triton

from cases import Case, cases
from mhc_res_ops import kernels


def hash_kernels() -> None:
    """Triton's cache key for a kernel depends on which ones it has hashed before, so all are hashed in turn."""
    names = [module.name for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    for name in (name for name in names if "ascend" not in name):
        for value in vars(importlib.import_module(name)).values():
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


def kernel_set(case: Case) -> tuple[str, str, bool]:
    """The same for cases that differ only in their token count, and so share their kernels."""
    return case.who, case.size.partition(", ")[2], case.work.startswith("training")


def compile_set(pattern: str, name: tuple[str, str, bool]) -> None:
    """Fill the compilers' caches."""
    for case in cases(pattern):
        if kernel_set(case) == name and case.compiles:
            case.make()()
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="cases whose 'work | size | who' matches this; others keep their saved figures"
    )
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile before the timing starts")
    parser.add_argument("--compile-seconds", type=float, default=900, help="how long those processes may take")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.json"))
    arguments = parser.parse_args()
    chosen = cases(arguments.only)
    with multiprocessing.get_context("spawn").Pool(arguments.jobs, hash_kernels) as pool:
        # Whatever fails or is unfinished here, such as a large case short of memory, is compiled when it is timed.
        names = sorted(dict.fromkeys(map(kernel_set, chosen)), key=lambda name: (not name[2], name[0] == "ours"))
        deadline = time.monotonic() + arguments.compile_seconds
        for result in [pool.apply_async(compile_set, (arguments.only, name)) for name in names]:
            result.wait(max(deadline - time.monotonic(), 0))
    hash_kernels()
    setup = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    results = json.loads(arguments.out.read_text())["results"] if arguments.only and arguments.out.exists() else {}
    for case in chosen:
        figure = case.measure(case.make())
        results[str(case)] = None if figure is None else float(f"{figure / case.per:.5g}")
        print(f"{case} | {results[str(case)]}", flush=True)
        arguments.out.write_text(json.dumps({"setup": setup, "results": results}, indent=1) + "\n")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
