"""Times every op beside its peers on an NVIDIA GPU, and writes the results as JSON.

python benchmarks/run.py [--only REGEX] [--jobs N] [--out FILE]
"""

import argparse
import functools
import importlib
import json
import multiprocessing
import pkgutil
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

import mhc_res_ops as ops
import peers
from mhc_res_ops import kernels
from mhc_res_ops.cli.entries import ENTRIES
from timing import Call, device_time, forward, host_time, peak_memory, training

BF16, F32 = torch.bfloat16, torch.float32
SUBLAYERS = 8
PEER_SIZES = {
    "TileKernels": [(8192, 4096), (8192, 7168), (32, 4096)],
    "Liger": [(8192, 4096)],  # at D = 7168 its first call takes over a minute
    "torch.compile": [(8192, 4096), (8192, 7168)],
}


class Case(NamedTuple):
    work: str
    size: str
    who: str
    make: Callable[[], Call]
    measure: Callable[[Call], float] = device_time
    per: int = 1

    def __str__(self) -> str:
        return f"{self.work} | {self.size} | {self.who}"


def sample(name: str, tokens: int, dtype: torch.dtype, *sizes: int, **more: int) -> tuple[Any, ...]:
    with torch.device("cuda"):
        return ENTRIES[name].sample(tokens, dtype, *sizes, **more)


def call_of(mode: Callable[..., Call], function: peers.Function, inputs: Callable[[], Any]) -> Callable[[], Call]:
    return lambda: mode(function, *inputs())


def both_ways(work: str, size: str, who: str, function: peers.Function, inputs: Callable[[], Any]) -> Iterator[Case]:
    yield Case(work, size, who, call_of(forward, function, inputs))
    yield Case(f"{work} + backward", size, who, call_of(training, function, inputs))


def mhc_res_cases() -> Iterator[Case]:
    shapes = (2, 4096, 4096, 4), (16, 256, 1024, 8), (3, 1001, 3001, 4), (2, 1001, 3001, 8), (100003, 1, 101, 4)
    for batch, tokens, width, n in (*shapes, (1500000, 1, 3, 8)):
        size, inputs = (
            f"{batch}, {tokens}, {width}, {n}",
            functools.partial(sample, "mhc_res", tokens, BF16, batch, n, width),
        )
        yield from both_ways("mhc_res", size, "ours", ops.mhc_res, inputs)
        yield Case("mhc_res", size, "matmul", call_of(forward, peers.matmul_mhc_res, inputs))
        yield Case("mhc_res", size, "copy", call_of(forward, lambda x, _: x.clone(), inputs))


def small_op_cases() -> Iterator[Case]:
    flag_gems = functools.cache(peers.flag_gems_split_sinkhorn)
    for tokens, n in (8192, 4), (50000, 4), (262144, 4), *[(262144, n) for n in (2, 3, 5, 6, 8)]:
        size, inputs = f"{tokens}, n = {n}", functools.partial(sample, "hc_split_sinkhorn", tokens, F32, n)
        yield from both_ways("hc_split_sinkhorn", size, "ours", ops.hc_split_sinkhorn, inputs)
        if n == 4:
            yield Case("hc_split_sinkhorn", size, "FlagGems", call_of(forward, lambda *xs: flag_gems()(*xs), inputs))
            yield from both_ways("hc_split_sinkhorn", size, "TileKernels", peers.tile_kernels_split_sinkhorn, inputs)
    for count, side in (262144, 4), (160000, 5), (4096, 16), (4096, 33), (1024, 64), (256, 128), (132, 256):
        size, inputs = f"{count}, {side}, {side}", functools.partial(sample, "sinkhorn", count, F32, side, side)
        yield from both_ways("sinkhorn", size, "ours", ops.sinkhorn, inputs)
        if side <= 128:
            yield Case(
                "sinkhorn", size, "hyper-connections", call_of(forward, peers.hyper_connections_sinkhorn, inputs)
            )
    for tokens in 8192, 40000, 131072:
        inputs = functools.partial(sample, "hash_topk", tokens, F32, vocabulary=129280)
        yield from both_ways("hash_topk", str(tokens), "ours", ops.hash_topk, inputs)
        yield Case(
            "hash_topk", str(tokens), "torch.compile", call_of(forward, peers.compiled(ops.reference.hash_topk), inputs)
        )


def layer_inputs(tokens: int, width: int, part: slice, sublayers: int = 1) -> list[Tensor]:
    """A part of f, x, post and comb, and then fn, scale and base of each sublayer."""
    arguments = sample("hc_post_pre", tokens, BF16, 4, width)
    return [*(x[None] for x in arguments[:4]), *(x.clone() for x in arguments[4:] * sublayers)][part]


def chain(layer: peers.Layer, x: Tensor, *weights: Tensor) -> Tensor:
    """Sublayers that return their input."""
    y, post, comb = layer.pre(x, *weights[:3])
    for first in range(3, len(weights), 3):
        x, y, post, comb = layer.post_pre(y, x, post, comb, *weights[first : first + 3])
    return layer.post(y, x, post, comb)


def normed_pre(tokens: int, width: int) -> Call:
    pre = functools.partial(ops.hc_pre, norm_weight=torch.randn(width, dtype=BF16, device="cuda"))
    return forward(pre, *sample("hc_pre", tokens, BF16, 4, width))


def layer_cases() -> Iterator[Case]:
    def without_sources(tokens: int, width: int, sublayers: int) -> list[Tensor]:
        _, x, _, _, *weights = layer_inputs(tokens, width, slice(None), sublayers)
        return [x, *weights]

    untuned = (1, 4096), (300, 4096), (2500, 4096), (40000, 4096), (30001, 1024), (9000, 2560), (6000, 5000)
    for tokens, width in (8192, 4096), (8192, 7168), (32, 4096), *untuned, (4000, 8192), (8192, 4099):
        size = f"{tokens}, D = {width}"
        for who, layer in peers.LAYERS.items():
            if who != "ours" and (tokens, width) not in PEER_SIZES[who]:
                continue
            inputs = functools.partial(layer_inputs, tokens, width)
            yield Case(
                "hc_pre", size, who, call_of(forward, layer.pre, functools.partial(without_sources, tokens, width, 1))
            )
            yield Case("hc_post", size, who, call_of(forward, layer.post, functools.partial(inputs, slice(4))))
            yield Case(
                "hc_post_pre", size, who, call_of(forward, layer.post_pre, functools.partial(inputs, slice(None)))
            )
            if who == "ours" and (tokens, width) in PEER_SIZES["TileKernels"]:
                yield Case("hc_pre with norm", size, who, functools.partial(normed_pre, tokens, width))
            if tokens > 32:
                step = call_of(
                    training,
                    functools.partial(chain, layer),
                    functools.partial(without_sources, tokens, width, SUBLAYERS),
                )
                yield Case("training, per sublayer", size, who, step, per=SUBLAYERS)
                if tokens == 8192:
                    yield Case("training, peak MiB", size, who, step, peak_memory)


def host_cases() -> Iterator[Case]:
    for name, entry in ENTRIES.items():
        yield Case("host time", name, "ours", functools.partial(eager_call, name, entry.function), host_time)


def eager_call(name: str, function: peers.Function) -> Call:
    return functools.partial(function, *sample(name, 32, BF16))


def cases(pattern: str) -> list[Case]:
    every = *host_cases(), *mhc_res_cases(), *small_op_cases(), *layer_cases()
    return [case for case in every if re.search(pattern, str(case))]


def hash_kernels() -> None:
    """Triton's cache key for a kernel depends on which ones it has hashed before, so all are hashed in turn."""
    for module in pkgutil.iter_modules(kernels.__path__):
        for value in vars(importlib.import_module(f"{kernels.__name__}.{module.name}")).values():
            if isinstance(value, triton.JITFunction):
                _ = value.cache_key


def kernel_set(case: Case) -> tuple[str, str, bool]:
    """The same for cases that differ only in their token count, and so share their kernels."""
    return case.who, case.size.partition(", ")[2], case.work.startswith("training")


def compile_set(pattern: str, name: tuple[str, str, bool]) -> None:
    """Fill the compilers' caches."""
    for case in cases(pattern):
        if kernel_set(case) == name:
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
        results[str(case)] = round(case.measure(case.make()) / case.per, 1)
        print(f"{case} | {results[str(case)]}", flush=True)
        arguments.out.write_text(json.dumps({"setup": setup, "results": results}, indent=1) + "\n")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
