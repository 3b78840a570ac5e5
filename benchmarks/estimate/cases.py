"""The calls of the public ops that are estimated, at the sizes of real models."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from mhc_res_ops.cli.compare import as_tuple, is_floating
from mhc_res_ops.cli.entries import ENTRIES

from .chip import Chip
from .launches import Launch, Walked, recorded, walk


class Case(NamedTuple):
    op: str
    sizes: dict[str, Any]  # for the `sample` of the op's entry
    norm: bool = False
    backward: bool = True

    def __str__(self) -> str:
        sizes = ["no matrix" if size is False else str(size).removeprefix("torch.") for size in self.sizes.values()]
        return f"{self.op} ({', '.join(sizes)}){' with a norm' * self.norm}"

    def run(self, after_forward: Callable[[], None] = lambda: None) -> list[int]:
        """Make the call, whose kernels must not run, and return the least bytes of each pass.

        Its tensors are never written, and so take no memory.
        """
        entry = ENTRIES[self.op]
        with torch.device("meta"):
            sample = entry.sample(**self.sizes)
        arguments = [
            torch.empty(x.shape, dtype=x.dtype, requires_grad=x.is_floating_point()) if torch.is_tensor(x) else x
            for x in sample
        ]
        options = {"norm_weight": torch.empty(self.sizes["width"], requires_grad=True)} if self.norm else {}
        inputs = [*arguments, *options.values()]
        outputs = as_tuple(entry.function(*arguments, **options))
        after_forward()
        read = entry.bytes_read(*arguments) if entry.bytes_read else _bytes(inputs)
        if not self.backward:
            return [read + _bytes(outputs)]
        used, leaves = [y for y in outputs if y.requires_grad], list(filter(is_floating, inputs))
        torch.autograd.grad(used, leaves, [torch.empty_like(y) for y in used])
        return [read + _bytes(outputs), read + _bytes(used) + _bytes(leaves)]


class Pass(NamedTuple):
    """A call's forward or backward."""

    launches: list[Walked]
    least_bytes: int  # each input and each result, once


def layer(
    op: str, tokens: int = 8192, n: int = 4, width: int = 4096, dtype: torch.dtype = torch.bfloat16, **options: bool
) -> Case:
    without = {} if options.pop("matrix", True) else {"matrix": False}
    return Case(op, {"tokens": tokens, "n": n, "width": width, "dtype": dtype} | without, **options)


LAYER = [
    *map(layer, ["hc_pre", "hc_post", "hc_post_pre", "hc_head"]),
    layer("hc_post_pre", norm=True),
    layer("hc_shifted_post_pre", width=5120, norm=True),
    layer("hc_post_pre", width=6144, matrix=False, norm=True),
    layer("hc_collapse"),
    layer("hc_post_pre", tokens=32, backward=False),
]
OTHER_OPS = [
    *(
        Case(name, entry.timed)
        for name, entry in ENTRIES.items()
        if name in ("mhc_res", "hc_split_sinkhorn", "sinkhorn", "hash_topk")
    ),
    Case("hc_split_sinkhorn", {"tokens": 8192, "dtype": torch.float32}),
    *(
        Case("sinkhorn", {"tokens": count, "rows": rows, "columns": columns, "dtype": torch.float32})
        for count, rows, columns in [(16, 257, 257), (8, 1024, 1024), (1, 16384, 64), (1, 4096, 3000)]
    ),
    # The time of a larger matrix depends on how many of its queued rounds run, which only its values can tell.
    Case("svd", {"tokens": 384, "rows": 32, "columns": 32, "dtype": torch.float32}),
]
# To show that the layer has no cliff.
LAYER_VARIANTS = [
    *(layer("hc_post_pre", tokens, width=width, norm=True) for tokens in (2000, 8192) for width in (2560, 4096, 7168)),
    *(layer("hc_post_pre", n=n) for n in (1, 2, 3, 6, 8)),
    *(layer("hc_post_pre", dtype=dtype) for dtype in (torch.float16, torch.float32)),
    layer("hc_post_pre", width=4100),
]


def _bytes(values: Iterable[Any]) -> int:
    return sum(value.nbytes for value in values if torch.is_tensor(value))


def passes(case: Case, chip: Chip) -> list[Pass]:
    """The forward and, if the case has one, the backward."""
    forward: list[Launch] = []
    with recorded(chip) as launches:
        least_bytes = case.run(after_forward=lambda: forward.extend(launches))
    found = zip((forward, launches[len(forward) :]), least_bytes, strict=False)
    return [Pass([walk(launch, chip) for launch in each], least) for each, least in found]
