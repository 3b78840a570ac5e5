"""The check command: every op, forward and backward, against a known answer and float64."""

import multiprocessing
import traceback
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor

import torch

from ..override import backend
from .cases import Case
from .compare import as_tuple, errors, placed, relative_error, rounding
from .entries import ENTRIES, Entry
from .machine import describe

KNOWN_ANSWER_TOLERANCE = 1e-5
SUMMARY_WIDTH = 200  # characters of an error message, at most


def _known_answer(entry: Entry, device: torch.device) -> tuple[list[float], bool]:
    arguments, index, answer = entry.known()
    error = relative_error(as_tuple(entry.function(*placed(arguments, device)))[index], answer)
    return [error], error <= KNOWN_ANSWER_TOLERANCE


def _against_float64(entry: Entry, case: Case, device: torch.device) -> tuple[list[float], bool]:
    torch.default_generator.manual_seed(0)
    # A CPU has no schedules for the copies to reach.
    function = (case.bound if device.type == "cpu" else case.on_copies)(entry.function)
    measured = errors(function, case.bound(entry.exact(case.dtype)), case.arguments(entry.sample), device)
    # Of the values, then of the gradients: the error that takes the largest share of what its dtype allows.
    worst = [
        max((error / (limit + rounding(dtype)), error) for error, dtype in group)
        for group, limit in zip(measured, entry.tolerance, strict=True)
    ]
    return [error for _, error in worst], all(share <= 1 for share, _ in worst)


def measure(op: str, case: Case | None, device: torch.device, served_by: str) -> tuple[list[float], bool]:
    """The worst errors of values and gradients, and whether all are within tolerance. No case is the known answer."""
    # Autograd's own thread can still be cleaning up when Python exits, which aborts the process.
    with (
        backend(served_by),
        torch.accelerator.device_index(device.index),
        torch.autograd.set_multithreading_enabled(False),
    ):
        return _against_float64(ENTRIES[op], case, device) if case else _known_answer(ENTRIES[op], device)


def _new_worker() -> Executor:
    """A process for the cases. A fault on the device spoils all later work of its process, and may end it."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:SUMMARY_WIDTH]}"


def check(entries: Sequence[Entry], device: torch.device) -> bool:
    """Print each op's relative errors and a summary, and return whether all are within tolerance."""
    machine = describe(device)
    print(f"{machine}\n\n{'op':<21}{'backend':<11}{'case':<19}{'values':>11}{'gradients':>11}")
    passes = 0
    failures: dict[str, list[str]] = defaultdict(list)  # what went wrong -> where
    worker = _new_worker()
    for entry in entries:
        try:
            served_by = entry.backend(device)
        except (RuntimeError, ValueError, ImportError) as error:
            print(f"{entry.name:<21}{'none':<54}FAILED")
            failures[str(error)].append(entry.name)
            continue
        for case in None, *entry.cases:
            name = case.name if case else "known answer"
            print(f"{entry.name:<21}{served_by:<11}{name:<19}", end="", flush=True)  # shows where a kernel hangs
            try:
                worst, passed = worker.submit(measure, entry.name, case, device, served_by).result()
                problem = f"wrong results on {served_by}"
            except Exception as error:
                worst, passed, problem = [], False, _in_a_line(error)
                if problem not in failures:
                    traceback.print_exception(error)
                worker.shutdown()
                worker = _new_worker()
            print(f"{''.join(f'{error:>11.1e}' for error in worst):<22}  {'ok' if passed else 'FAILED'}")
            passes += passed
            if not passed:
                failures[problem].append(f"{entry.name} ({name}{''.join(f', {error:.1e}' for error in worst)})")
    worker.shutdown()
    print(f"\nSummary, for a bug report:\n{machine}\n{passes} passed, {sum(map(len, failures.values()))} failed")
    for problem, places in failures.items():
        print(f"- {problem}\n  in {', '.join(places)}")
    return not failures
