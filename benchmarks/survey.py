"""Times every op in every way that it can be called, to find the worst gaps: python benchmarks/survey.py

Each op and dtype has a process, so that they all compile at once. Then they take turns on the GPU. Each case
gets three times in microseconds: eager, compiled, and in a graph.
"""

import argparse
import itertools
import json
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from cases import sample
from mhc_res_ops.cli.entries import ENTRIES
from run import hash_kernels
from timing import Call, device_time, eager_time, forward, training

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
}


def calls(name: str, dtype: str, compiled: Any, counts: tuple[int, ...]) -> Iterator[tuple[str, Call, Call]]:
    """Each case's name, its call, and that call compiled."""
    for tokens in counts:
        arguments = sample(name, tokens, getattr(torch, dtype), **SIZES[name][0])
        for way, mode in ("forward", forward), ("with backward", training):
            yield (
                f"{name} | {dtype} | {tokens} | {way}",
                mode(ENTRIES[name].function, *arguments),
                mode(compiled, *arguments),
            )


def times(plain: Call, compiled: Call) -> list[float]:
    return [round(time, 1) for time in (eager_time(plain), eager_time(compiled), device_time(plain, runs=3))]


def survey(name: str, dtype: str, ready: Any, turn: Any) -> dict[str, list[float]]:
    hash_kernels()
    compiled, usual = torch.compile(ENTRIES[name].function, fullgraph=True, dynamic=True), SIZES[name][1]
    try:
        for _, *both in calls(name, dtype, compiled, (1, 300)):
            for call in both:
                call()
    finally:
        torch.cuda.empty_cache()
        ready.wait()
    with turn:
        results = {case: times(*both) for case, *both in calls(name, dtype, compiled, (1, usual, 10 * usual))}
        torch.cuda.empty_cache()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="cases whose 'op | dtype' matches this; others keep their saved figures"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("survey_results.json"))
    arguments = parser.parse_args()
    cases = [case for case in itertools.product(ENTRIES, DTYPES) if re.search(arguments.only, " | ".join(case))]
    results = json.loads(arguments.out.read_text()) if arguments.only and arguments.out.exists() else {}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, turn = manager.Barrier(len(cases)), manager.Lock()
        for done in as_completed([pool.submit(survey, *case, ready, turn) for case in cases]):
            results |= done.result()
            arguments.out.write_text(json.dumps(results, sort_keys=True).replace("], ", "],\n ") + "\n")


if __name__ == "__main__":
    main()
