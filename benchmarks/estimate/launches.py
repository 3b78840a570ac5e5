"""From a program's instructions to a launch's counts and time, and from launches to those of a call."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ascend.vendor_compiler import MAIN_CHIP, back_end, front_end, target
from recording import intercepted, specialise

from .chip import Chip
from .ir import entry_functions
from .timeline import play, transfer_of
from .walk import Array, Barrier, Call, Instruction, instructions

Program = list[list[Instruction]]  # of each of its cores


class Storage(NamedTuple):
    address: int
    size: int


@dataclass(frozen=True)
class Launch:
    name: str
    triton: str  # the kernel in Triton's own IR
    lowered: str
    grid: int
    arguments: dict[str, Any]  # those that are not compiled in. Holding the tensors keeps their addresses apart.

    def storage(self, tensor: int) -> Storage:
        storage = list(self.arguments.values())[tensor].untyped_storage()
        return Storage(storage.data_ptr(), storage.nbytes())

    def program(self, index: int) -> Program:
        own = [
            Array((), (), value.itemsize, "gm", place)
            if torch.is_tensor(value)
            else value
            if isinstance(value, int)
            else None
            for place, value in enumerate(self.arguments.values())
        ]
        # The vendor's own come first: an address for signals, a lock and a workspace.
        arguments = [0, *[Array((), (), 1, "gm")] * 2, *own, self.grid, 1, 1]
        functions = entry_functions(self.lowered)
        cores = [("AIC", 0), ("AIV", 0), ("AIV", 1)] if len(functions) == 2 else [(kind, 0) for kind in functions]
        return [instructions(functions[kind], arguments, index, core) for kind, core in cores]

    def slots(self, chip: Chip) -> int:
        """How many programs the chip runs at once."""
        return chip.vector_cores // 2 if "AIC" in entry_functions(self.lowered) else chip.vector_cores


@contextlib.contextmanager
def recorded(chip: Chip) -> Iterator[list[Launch]]:
    """A list that fills with the launches of the calls within. They are compiled, and do not run."""
    launches: list[Launch] = []

    def note(kernel: Any, *call: Any) -> None:
        launch, arguments = specialise(target(MAIN_CHIP), kernel, *call)
        handed = front_end(MAIN_CHIP, launch)
        compiled = back_end(handed)
        if not compiled.ok:
            raise RuntimeError(f"{launch} does not compile")
        names = [name for name, kind in launch.source.signature.items() if kind != "constexpr"]
        named = {name: value for name, (value, _) in zip(names, arguments, strict=True)}
        launches.append(Launch(launch.name, handed.triton, compiled.lowered, launch.grid, named))

    with intercepted(chip.vector_cores, note):
        yield launches


@dataclass
class Work:
    """What one program does, or several."""

    read: Counter[int | None] = dataclasses.field(default_factory=Counter)  # bytes, by the tensor
    written: Counter[int | None] = dataclasses.field(default_factory=Counter)
    bursts: int = 0
    calls: int = 0  # of the vendor's library
    barriers: int = 0  # of the core that has most

    @classmethod
    def of(cls, program: Program) -> "Work":
        work = cls(barriers=max(sum(isinstance(each, Barrier) for each in core) for core in program))
        for call in (each for core in program for each in core if isinstance(each, Call)):
            work.calls += 1
            if transfer := transfer_of(call):
                work.bursts += transfer.bursts
                moved = work.read if transfer.is_read else work.written
                moved[transfer.tensor] += round(transfer.bursts * transfer.burst_bytes)
        return work


@dataclass(frozen=True)
class Walked:
    """A launch's work, and the programs that may take longest."""

    launch: Launch
    works: list[Work]  # for each core or group of cores that has a program
    programs: list[Program]


def walk(launch: Launch, chip: Chip) -> Walked:
    """Programs between two that do the same are taken to do it too, so only a few are walked."""
    works: dict[int, Work] = {}
    distinct: dict[int, Program] = {}

    def work_of(index: int) -> Work:
        if index not in works:
            works[index] = Work.of(program := launch.program(index))
            distinct.setdefault(works[index].calls, program)
        return works[index]

    def between(first: int, last: int) -> list[Work]:
        if work_of(first) == work_of(last):
            return [work_of(first)] * (last - first + 1)
        middle = (first + last) // 2
        return between(first, middle) + between(middle + 1, last)

    every = between(0, min(launch.grid, launch.slots(chip)) - 1)
    return Walked(launch, every, list(distinct.values()))


class Estimate(NamedTuple):
    """Of a launch, or the sum of several."""

    launches: int = 0
    microseconds: float = 0
    memory_bytes: float = 0  # that pass to or from memory, and not only L2
    copied_bytes: float = 0  # all that the cores copy
    bursts: int = 0
    barriers: int = 0  # of the busiest core
    working_microseconds: float = 0  # the time, times the share of the cores that work

    @property
    def burst_bytes(self) -> float:
        return self.copied_bytes / self.bursts

    @property
    def working(self) -> float:
        return self.working_microseconds / self.microseconds


def total(estimates: Sequence[Estimate]) -> Estimate:
    return Estimate(*map(sum, zip(*estimates, strict=True)))


def _estimate(walked: Walked, chip: Chip, in_l2: Sequence[Storage]) -> Estimate:
    """A byte passes to or from memory at most once in a launch, and not at all if L2 holds its whole tensor."""
    launch, works = walked.launch, walked.works
    read, written = sum((work.read for work in works), Counter()), sum((work.written for work in works), Counter())
    missed = {
        tensor: min(launch.storage(tensor).size, count)
        for tensor, count in read.items()
        if tensor is not None and tensor not in written and launch.storage(tensor) not in in_l2
    }
    stored = [min(launch.storage(tensor).size, count) for tensor, count in written.items() if tensor is not None]
    memory_bytes, copied_bytes = sum(missed.values()) + sum(stored), read.total() + written.total()
    from_memory: dict[int | None, float] = {tensor: count / read[tensor] for tensor, count in missed.items()}
    cycles = max(core.end for program in walked.programs for core in play(program, [chip] * len(program), from_memory))
    bounds = cycles / chip.mhz, memory_bytes / chip.memory_gb_per_s / 1e3, copied_bytes / chip.l2_gb_per_s / 1e3
    time = chip.launch / chip.mhz + max(bounds)
    working = sum(work.calls for work in works) / (max(1, *(work.calls for work in works)) * launch.slots(chip))
    bursts, barriers = sum(work.bursts for work in works), max(work.barriers for work in works)
    return Estimate(1, time, memory_bytes, copied_bytes, bursts, barriers, time * working)


def estimates(launches: Sequence[Walked], chip: Chip) -> list[Estimate]:
    """Of launches that follow each other. L2 starts empty, and keeps the tensors of those last launches that fit it."""
    history: list[set[Storage]] = []
    results = []
    for walked in launches:
        in_l2: set[Storage] = set()
        for used in reversed(history):
            if sum(storage.size for storage in in_l2 | used) > chip.l2_bytes:
                break
            in_l2 |= used
        results.append(_estimate(walked, chip, list(in_l2)))
        tensors = {tensor for work in walked.works for tensor in [*work.read, *work.written] if tensor is not None}
        history.append({walked.launch.storage(tensor) for tensor in tensors})
    return results
