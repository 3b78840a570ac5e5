"""What the benchmark times: each op beside its peers, at the sizes that it was tuned for and at others."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mhc_res_ops as ops
import peers
from mhc_res_ops.cli.compare import relative_error
from mhc_res_ops.cli.entries import ENTRIES
from timing import Call, device_time, eager_time, forward, host_time, peak_memory, training

BF16, F32 = torch.bfloat16, torch.float32
SUBLAYERS = 8
WAYS: dict[str, Callable[..., Call]] = {"": forward, " + backward": training}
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
    measure: Callable[[Call], float | None] = device_time
    per: int = 1
    compiles: bool = True

    def __str__(self) -> str:
        return f"{self.work} | {self.size} | {self.who}"


def sample(name: str, tokens: int, dtype: torch.dtype, *sizes: int, **more: int) -> tuple[Any, ...]:
    with torch.device("cuda"):
        return ENTRIES[name].sample(tokens, dtype, *sizes, **more)


def call_of(mode: Callable[..., Call], function: peers.Function, inputs: Callable[[], Any]) -> Callable[[], Call]:
    return lambda: mode(function, *inputs())


def both_ways(work: str, size: str, who: str, function: peers.Function, inputs: Callable[[], Any]) -> Iterator[Case]:
    for way, mode in WAYS.items():
        yield Case(work + way, size, who, call_of(mode, function, inputs))


def mhc_res_cases() -> Iterator[Case]:
    shapes = (2, 4096, 4096, 4), (16, 256, 1024, 8), (3, 1001, 3001, 4), (2, 1001, 3001, 8), (100003, 1, 101, 4)
    for batch, tokens, width, n in (
        *shapes,
        (1500000, 1, 3, 8),
        (400003, 1, 33, 3),
        (150001, 1, 33, 8),
        (50001, 1, 101, 8),
    ):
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


def normed(mode: Callable[..., Call], name: str, tokens: int, width: int) -> Call:
    """As a patched model calls the op."""

    def op(*arguments: Tensor) -> Any:
        return ENTRIES[name].function(*arguments[:-1], norm_weight=arguments[-1])

    return mode(op, *sample(name, tokens, BF16, 4, width), torch.randn(width, dtype=BF16, device="cuda"))


def layer_cases() -> Iterator[Case]:
    def without_sources(tokens: int, width: int, sublayers: int) -> list[Tensor]:
        _, x, _, _, *weights = layer_inputs(tokens, width, slice(None), sublayers)
        return [x, *weights]

    untuned = (1, 4096), (300, 4096), (2500, 4096), (40000, 4096), (30001, 1024), (9000, 2560), (6000, 5000)
    for tokens, width in (8192, 4096), (8192, 7168), (32, 4096), *untuned, (4000, 8192), (8192, 4099), (30000, 1100):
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
            if who == "ours" and width % 512 == 0:
                for name, (way, mode) in itertools.product(("hc_pre", "hc_post_pre"), WAYS.items()):
                    yield Case(
                        f"{name} with norm{way}", size, who, functools.partial(normed, mode, name, tokens, width)
                    )
            if tokens > 32:
                step = call_of(
                    training,
                    functools.partial(chain, layer),
                    functools.partial(without_sources, tokens, width, SUBLAYERS),
                )
                yield Case("training, per sublayer", size, who, step, per=SUBLAYERS)
                if tokens == 8192:
                    yield Case("training, peak MiB", size, who, step, peak_memory)


def stream_cases() -> Iterator[Case]:
    """Other dtypes and stream counts."""
    for dtype, n in (torch.float16, 4), (F32, 4), *[(BF16, n) for n in (2, 3, 4, 6, 8)]:
        size = f"8192, D = 4096, n = {n}, {str(dtype).removeprefix('torch.')}"
        for name in "hc_pre", "hc_post_pre":
            inputs = functools.partial(sample, name, 8192, dtype, n, 4096)
            yield from both_ways(name, size, "ours", ENTRIES[name].function, inputs)
        inputs = functools.partial(sample, "hc_pre", 8192, dtype, n, 4096)
        if n == 8 or dtype == F32:
            yield from both_ways("hc_pre", size, "torch.compile", peers.LAYERS["torch.compile"].pre, inputs)


def with_condition(condition: float) -> Tensor:
    """Four float32 matrices [512, 256] whose singular values fall evenly in the logarithm; of rank 128 if infinite."""
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(4, side, 256, dtype=torch.float64)).Q for side in (512, 256))
    index = torch.arange(256, dtype=torch.float64)
    values = (index < 128) if condition == torch.inf else condition ** (-index / 255)
    return (left * values @ right.mT).float().cuda()


def svd_error(what: str, condition: float, svd: peers.Function) -> float | None:
    """In relative norm for S and the product, and the largest entry for orthogonality. None if the call raises."""
    x = with_condition(condition)
    try:
        u, s, vh = (factor.cpu().double() for factor in svd(x))
    except torch.linalg.LinAlgError:
        return None
    exact = x.cpu().double()
    if what == "error of S":
        return relative_error(s, torch.linalg.svdvals(exact))
    if what == "error of U S Vh":
        return relative_error(u * s[:, None] @ vh, exact)
    return max((gram - torch.eye(256)).abs().max().item() for gram in (u.mT @ u, vh @ vh.mT))


def svd_cases() -> Iterator[Case]:
    small = (16384, 4, 4), (4096, 16, 16), (1024, 32, 32), (1000, 60, 3), (256, 64, 64)
    large = (64, 128, 128), (16, 256, 256), (64, 512, 256), (8, 512, 4096), (1, 1024, 1024)
    untuned = (1000, 33, 33), (1000, 300, 8), (100, 40, 500), (16, 65, 65), (140, 72, 72), (300, 96, 96), (16, 100, 200)
    for count, rows, columns in *small, *large, *untuned, (50, 150, 333), (200, 256, 256):
        size, inputs = f"{count}, {rows}, {columns}", functools.partial(sample, "svd", count, F32, rows, columns)
        for who, svd in peers.SVDS.items():
            if who != "default driver" or (count, rows, columns) in small + large:
                measure = functools.partial(eager_time, runs=1 if who == "default driver" else 7)
                yield Case("svd", size, who, call_of(forward, svd, inputs), measure, compiles=who == "ours")
        yield Case("svdvals", size, "ours", call_of(forward, ops.svdvals, inputs), eager_time)
        yield Case("svd + backward", size, "ours", call_of(training, ops.svd, inputs), eager_time)
    for name, condition in (
        ("condition 10", 10),
        ("condition 1e4", 1e4),
        ("condition 1e8", 1e8),
        ("rank 128", torch.inf),
    ):
        for (who, svd), what in itertools.product(
            peers.SVDS.items(), ("error of S", "error of U S Vh", "orthogonality")
        ):
            make = functools.partial(functools.partial, svd_error, what, condition, svd)
            yield Case(what, name, who, make, lambda call: call(), compiles=False)
        repeated = functools.partial(lambda condition: [with_condition(condition).repeat(4, 1, 1)], condition)
        yield Case("time for 16", name, "ours", call_of(forward, ops.svd, repeated), eager_time)


def host_cases() -> Iterator[Case]:
    for name, entry in ENTRIES.items():
        inputs = functools.partial(sample, name, 32, BF16)
        yield Case("host time", name, "ours", call_of(functools.partial, entry.function, inputs), host_time)
        yield Case("host time + backward", name, "ours", call_of(training, entry.function, inputs), host_time)


def cases(pattern: str) -> list[Case]:
    every = *host_cases(), *mhc_res_cases(), *small_op_cases(), *layer_cases(), *stream_cases(), *svd_cases()
    return [case for case in every if re.search(pattern, str(case))]
