"""Plays a program's instructions on its cores, and finds when the last one ends.

A core's scalar unit issues instructions to pipes that run side by side: V for vectors, MTE2 for copies in, MTE3 and FIX
for copies out, and MTE1 and M for the cube. Nothing orders two pipes but the compiler's flags, and nothing orders an
instruction's result before the next one's start but its barriers.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .chip import LINE_BYTES, VECTOR_BYTES, Chip, vector_cost
from .walk import Array, Barrier, Branch, Call, Flag, Instruction, ScalarAccess, Signal

CUBE_SIDE = 16  # the cube multiplies 16 rows by 16 columns at a time, over 32 bytes of each


class Transfer(NamedTuple):
    """A copy to or from global memory."""

    tensor: int | None
    is_read: bool
    bursts: int  # runs of adjacent values
    burst_bytes: float


class Access(NamedTuple):
    """When a copy used a tensor."""

    tensor: int | None
    start: float
    end: float


def transfer_of(call: Call) -> Transfer | None:
    arrays = [argument for argument in call.arguments[:2] if isinstance(argument, Array)]
    array = next((array for array in arrays if array.space == "gm"), None)
    if array is None:
        return None
    run = 1
    for size, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        if size != 1 and stride != run:
            break
        run *= size
    return Transfer(array.tensor, array is arrays[0], math.prod(array.shape) // max(run, 1), run * array.itemsize)


def _vector_cycles(call: Call, chip: Chip) -> float:
    cycles, steps = vector_cost(call.name)
    arrays = [argument for argument in call.arguments if isinstance(argument, Array)]
    # An instruction of several steps has its working memory after its source and its result.
    widest = max(arrays[:2] if steps > 1 else arrays, key=lambda array: math.prod(array.shape) * array.itemsize)
    *outer, length = widest.shape or (1,)
    rows, spread = math.prod(outer), min(max(widest.strides[-1:] or (1,)), 8)  # at worst, one value in each block
    if call.name.endswith("_by_scalar"):
        return rows * length * chip.scalar_hit
    repeats = math.ceil(length * widest.itemsize * spread / VECTOR_BYTES)  # of a row
    total: float = rows * repeats * cycles
    if "reduce" in call.name:  # the library halves the reduced axis, and waits each time
        steps += math.ceil(math.log2(max(rows if "_ra_" in call.name else repeats, 1)))
        total += rows * chip.row_reduction * ("_ar_" in call.name)
    return total + (steps - 1) * chip.vector_latency


class Core:
    """`now` is the scalar unit's clock. A pipe is `free` for its next instruction before its last one is `done`."""

    def __init__(self, chip: Chip, from_memory: Mapping[int | None, float]) -> None:
        self.chip, self.from_memory = chip, from_memory
        self.now = 0.0
        self.free: dict[str, float] = defaultdict(float)
        self.done: dict[str, float] = defaultdict(float)
        self.starts: dict[str, deque[float]] = defaultdict(lambda: deque([0.0] * round(chip.queue)))
        self.flags: dict[tuple[str, str, int], deque[float]] = defaultdict(deque)
        self.signals: dict[tuple[Core, int], deque[float]] = defaultdict(deque)
        self.cached_lines: set[tuple[int | None, float]] = set()
        self.accesses: list[Access] = []

    @property
    def end(self) -> float:
        return max([self.now, *self.done.values()])

    def _issue(self, pipe: str, cycles: float, latency: float) -> float:
        """Returns when it starts. The scalar unit waits while the pipe's queue is full."""
        self.now = max(self.now + self.chip.issue, self.starts[pipe].popleft())
        start = max(self.free[pipe], self.now)
        self.starts[pipe].append(start)
        self.free[pipe], self.done[pipe] = start + cycles, max(self.done[pipe], start + cycles + latency)
        return start

    def _hold(self, pipe: str, time: float) -> None:
        self.now = max(self.now + 1, time if pipe in ("S", "ALL") else 0)
        self.free[pipe] = max(self.free[pipe], time)

    def _finished(self, pipe: str) -> float:
        return max(self.now, self.free[pipe], self.done[pipe])

    def _flag(self, flag: Flag) -> None:
        times = self.flags[flag.source, flag.target, flag.event]
        if flag.is_set:
            times.append(self._finished(flag.source))
        else:
            self._hold(flag.target, times.popleft() if times else 0)

    def _copy(self, name: str, transfer: Transfer) -> None:
        latency, rate = self.chip.to_memory
        if transfer.is_read:
            far, near, share = self.chip.from_memory, self.chip.from_l2, self.from_memory.get(transfer.tensor, 0)
            latency = share * far.latency + (1 - share) * near.latency
            rate = 1 / (share / far.rate + (1 - share) / near.rate)
        if name.startswith("nd2nz"):  # a cube core has the share of two vector cores
            rate *= 2
        pipe = "MTE2" if transfer.is_read else "FIX" if name.startswith("fixpipe") else "MTE3"
        start = self._issue(pipe, transfer.bursts * max(transfer.burst_bytes, self.chip.shortest_burst) / rate, latency)
        self.accesses.append(Access(transfer.tensor, start, self.done[pipe]))

    def _multiply(self, call: Call) -> None:
        """The library moves both operands from L1 to the cube, and itself waits for and sets their copies' flags."""
        left, _right, _clear, m, k, n, _result, _bias, *events = call.arguments
        for event in events[:2]:
            self._flag(Flag(False, "MTE2", "MTE1", event))
        self._issue("MTE1", (m / 256 + n / 128) * k * left.itemsize, self.chip.cube_latency)  # the vendor's two rates
        for event in events[2:4]:
            self._flag(Flag(True, "MTE1", "MTE2", event))
        self._hold("M", self.done["MTE1"])
        steps = math.ceil(m / CUBE_SIDE) * math.ceil(n / CUBE_SIDE) * math.ceil(k * left.itemsize / 32)
        self._issue("M", steps * left.itemsize / 2, self.chip.cube_latency)

    def _call(self, call: Call) -> None:
        if transfer := transfer_of(call):
            self._copy(call.name, transfer)
        elif call.name.startswith("mma_tile"):
            self._multiply(call)
        elif not call.name.startswith("set_l1"):  # it clears an operand for the last, ragged tile alone
            self._issue("V", _vector_cycles(call, self.chip), self.chip.vector_latency)

    def _scalar(self, array: Array) -> None:
        line = array.tensor, array.offset * array.itemsize // LINE_BYTES
        self.now += (
            self.chip.scalar_miss if array.space == "gm" and line not in self.cached_lines else self.chip.scalar_hit
        )
        if array.space == "gm":
            self.cached_lines.add(line)

    def play(self, instructions: Sequence[Instruction], peers: Sequence["Core"]) -> Iterator[bool]:
        """Yields False while it waits for a peer, and True when it has signalled them."""
        for instruction in instructions:
            match instruction:
                case Flag():
                    self._flag(instruction)
                case Call():
                    self._call(instruction)
                case Barrier(pipe):
                    self._hold(pipe, self.end if pipe == "ALL" else self.done[pipe])
                case ScalarAccess(array):
                    self._scalar(array)
                case Branch():
                    self.now += self.chip.branch
                case Signal(True, pipe, flag):
                    for peer in peers:
                        peer.signals[self, flag].append(self._finished(pipe) + self.chip.signal)
                    yield True
                case Signal(False, _, flag):
                    for peer in peers:
                        while not self.signals[peer, flag]:
                            yield False
                        self._hold("S", self.signals[peer, flag].popleft())


def play(
    program: Sequence[Sequence[Instruction]], chips: Sequence[Chip], from_memory: Mapping[int | None, float]
) -> list[Core]:
    """One core, or a cube core and then its two vector cores, each with its instructions and its costs.

    `from_memory` is the share of each tensor's reads that miss L2.
    """
    cores = [Core(chip, from_memory) for chip in chips]
    running = [
        core.play(own, cores[:1] if k else cores[1:]) for k, (core, own) in enumerate(zip(cores, program, strict=True))
    ]
    while running:
        states = [next(each, None) for each in running]
        if all(state is False for state in states):
            raise RuntimeError("the cube and the vector cores wait for each other")
        running = [each for each, state in zip(running, states, strict=True) if state is not None]
    return cores
