"""Gives each case a process, so that they all compile at once. Then they take turns on the GPU."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch

Step = Callable[..., Any]


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _run(warm_up: Step, measure: Step, case: tuple[str, ...], ready: Any, turn: Any) -> Any:
    try:
        warm_up(*case)
    finally:
        _free_memory()
        ready.wait()
    with turn:
        figures = measure(*case)
        _free_memory()
    return figures


def in_turns(warm_up: Step, measure: Step, cases: Sequence[tuple[str, ...]]) -> Iterator[Any]:
    """What `measure(*case)` returns, as the cases finish. None starts before all have run `warm_up(*case)`."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, turn = manager.Barrier(len(cases)), manager.Lock()
        for done in as_completed([pool.submit(_run, warm_up, measure, case, ready, turn) for case in cases]):
            yield done.result()
