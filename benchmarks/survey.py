"""Times every op in every way that it can be called, to find the worst gaps: python benchmarks/survey.py

Each case gets three times in microseconds: eager, compiled, and in a graph. The case "sin" is one small PyTorch op,
and shows what PyTorch itself costs in each.
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from cases import sample
from mhc_res_ops.cli.entries import ENTRIES
from run import hash_kernels
from timing import Call, device_time, eager_time, forward, training
from turns import in_turns

DTYPES = ("bfloat16", "float16", "float32")
# Sizes that nothing was tuned for, and a usual token count.
_LAYER = {"width": 3584}, 8200
SIZES: dict[str, tuple[dict[str, int], int]] = {
    "mhc_res": ({"width": 3584}, 4100),
    "hc_split_sinkhorn": ({}, 82000),
    "hc_pre": _LAYER,
    "hc_post": _LAYER,
    "hc_post_pre": _LAYER,
    "hc_head": _LAYER,
    "sinkhorn": ({"rows": 24, "columns": 30}, 2000),
    "hash_topk": ({"experts": 384, "vocabulary": 129280}, 82000),
    "svd": ({"rows": 200, "columns": 120}, 50),
    "svdvals": ({"rows": 200, "columns": 120}, 50),
    "sin": ({}, 100),
}


@functools.cache
def functions(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The op, plain and compiled."""
    function = ENTRIES[name].function if name in ENTRIES else getattr(torch, name)
    return function, torch.compile(function, fullgraph=True, dynamic=True)


def calls(name: str, dtype: str, counts: tuple[int, ...]) -> Iterator[tuple[str, list[Call]]]:
    """Each case's name, and its call in both forms."""
    for tokens in counts:
        if name in ENTRIES:
            arguments = sample(name, tokens, getattr(torch, dtype), **SIZES[name][0])
        else:
            arguments = (torch.randn(tokens, dtype=getattr(torch, dtype), device="cuda"),)
        for way, mode in ("forward", forward), ("with backward", training):
            yield f"{name} | {dtype} | {tokens} | {way}", [mode(function, *arguments) for function in functions(name)]


def warm_up(name: str, dtype: str) -> None:
    hash_kernels()
    for _, both in calls(name, dtype, (1, 300)):
        for call in both:
            call()


def times(plain: Call, compiled: Call) -> list[float]:
    return [round(time, 1) for time in (eager_time(plain, 9), eager_time(compiled, 9), device_time(plain, runs=3))]


def measure(name: str, dtype: str) -> dict[str, list[float]]:
    usual = SIZES[name][1]
    return {case: times(*both) for case, both in calls(name, dtype, (1, usual, 10 * usual))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="cases whose 'op | dtype' matches this; others keep their saved figures"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("survey_results.json"))
    arguments = parser.parse_args()
    every = [*itertools.product(ENTRIES, DTYPES), ("sin", "float32")]
    cases = [case for case in every if re.search(arguments.only, " | ".join(case))]
    results = json.loads(arguments.out.read_text()) if arguments.only and arguments.out.exists() else {}
    for figures in in_turns(warm_up, measure, cases):
        results |= figures
        arguments.out.write_text(json.dumps(results, sort_keys=True).replace("], ", "],\n ") + "\n")


if __name__ == "__main__":
    main()
