"""Runs a kernel's control flow and address arithmetic for one core, without data, and lists its instructions.

What is read from memory or is no integer is None, for unknown. A branch on an unknown value is taken, and a `while`
loop on one makes UNKNOWN_TRIPS trips.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .ir import Operation, Region, find

UNKNOWN_TRIPS = 7  # the sweeps that the SVD takes for a typical matrix
_DYNAMIC = -(2**63)  # in a list of static sizes, MLIR's mark for one that an operand gives


class Array(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: float
    space: str  # "gm" is global memory, "ub" the Unified Buffer
    tensor: int | None = None  # in global memory, which of the kernel's arguments it is part of
    offset: int = 0


class Call(NamedTuple):
    """Of the vendor's library: a copy, a vector instruction or a matrix product."""

    name: str
    arguments: list[Any]


class Flag(NamedTuple):
    """Between two pipes of a core."""

    is_set: bool  # or else waited for
    source: str
    target: str
    event: int


class Signal(NamedTuple):
    """A flag between a cube core and its two vector cores."""

    is_set: bool
    pipe: str  # whose work must be done before it is set
    flag: int


class Barrier(NamedTuple):
    pipe: str


class ScalarAccess(NamedTuple):
    array: Array


class Branch(NamedTuple):
    """A loop's trip or an `if`."""


Instruction = Call | Flag | Signal | Barrier | ScalarAccess | Branch

_INTEGER: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: math.trunc(a / b),
    "divui": operator.floordiv,
    "remsi": lambda a, b: int(math.fmod(a, b)),
    "remui": operator.mod,
    "minsi": min,
    "minui": min,
    "maxsi": max,
    "maxui": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": operator.rshift,
    **dict.fromkeys(["extsi", "extui", "index_cast", "index_castui"], int),
}
# By the number of arith.cmpi's predicate. The last four are unsigned.
_COMPARISONS = [operator.eq, operator.ne, *[operator.lt, operator.le, operator.gt, operator.ge] * 2]
_WITHOUT_EFFECT = {"func.return", "hivm.hir.set_mask_norm", "hivm.hir.set_ffts_base_addr", "hivm.hir.dcci"}


@functools.cache
def _integers(name: str, text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", find(name + r" = array<i\d+([^>]*)>", text))))


@functools.cache
def _declared(text: str) -> Array:
    """An operation's result, as far as its type tells."""
    kind = text.rpartition("memref<")[2]
    shape = tuple(0 if size == "?" else int(size) for size in find(r"^((?:[\d?]+x)*)", kind).split("x")[:-1])
    given = re.search(r"strided<\[([\d, ]+)\]", kind)
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    bits = int(find(r"^(?:[\d?]+x)*[a-z]+(\d*)", kind) or 64)
    space = find(r"space<(\w+)>", kind) if "space<" in kind else "registers"
    return Array(shape, tuple(map(int, given[1].split(","))) if given else dense, bits / 8, space)


@functools.cache
def _affine(text: str) -> Callable[..., tuple[int, ...]]:
    """An affine map as a function. Its syntax is Python's, but for the divisions."""
    names = re.findall(r"\w+", find(r"affine_map<(.*?) ->", text))
    body = re.sub(r"(\([^()]*\)|\w+) ceildiv (\w+)", r"(-(-\1 // \2))", find(r"affine_map<.*? -> \((.*?)\)>", text))
    return eval(f"lambda {', '.join(names)}: ({body.replace('floordiv', '//').replace('mod', '%')},)")


def _geometry(text: str, operands: Sequence[Any]) -> list[tuple[int, ...]]:
    """The offsets, sizes and strides of a view. An unknown offset changes no cost, and counts as 0."""
    dynamic = iter(operands)
    lists = [_integers(name, text) for name in ("static_offsets", "static_sizes", "static_strides")]
    return [tuple((next(dynamic) or 0) if value == _DYNAMIC else value for value in values) for values in lists]


def _subview(text: str, array: Array, *operands: Any) -> Array:
    offsets, sizes, steps = _geometry(text, operands)
    axes = list(zip(sizes, map(operator.mul, steps, array.strides), strict=True))
    for _ in range(len(axes) - len(_declared(text).shape)):  # it may drop axes of size 1
        axes.remove(next(axis for axis in axes if axis[0] == 1))
    offset = array.offset + sum(map(operator.mul, offsets, array.strides))
    return array._replace(shape=tuple(size for size, _ in axes), strides=tuple(step for _, step in axes), offset=offset)


def _reinterpreted(text: str, array: Array, *operands: Any) -> Array:
    (offset,), sizes, strides = _geometry(text, operands)
    return array._replace(shape=sizes, strides=strides, offset=offset)


@functools.cache
def _groups(text: str) -> list[list[int]]:
    groups = re.findall(r"\[([\d, ]+)\]", find(r"reassociation = (\[.*?\]\]|\[\])", text))
    return [list(map(int, group.split(","))) for group in groups]


def _collapsed(text: str, array: Array) -> Array:
    shape = tuple(math.prod(array.shape[axis] for axis in group) for group in _groups(text))
    innermost = [max((axis for axis in group if array.shape[axis] > 1), default=group[-1]) for group in _groups(text)]
    return array._replace(shape=shape, strides=tuple(array.strides[axis] for axis in innermost))


def _expanded(text: str, array: Array, *operands: Any) -> Array:
    dynamic = iter(operands)
    shape = tuple(next(dynamic) if size == _DYNAMIC else size for size in _integers("static_output_shape", text))
    groups = zip(_groups(text), array.strides, strict=True)
    strides = [stride * math.prod(shape[axis + 1 : group[-1] + 1]) for group, stride in groups for axis in group]
    return array._replace(shape=shape, strides=tuple(strides) or (1,) * len(shape))


def _constant(text: str) -> int | None:
    value = find(r"value = ([^ }]+)", text)
    is_integer = re.search(r"-> (i\d+|index)$", text)
    return int({"true": "1", "false": "0"}.get(value, value)) if is_integer else None


# The operations that only make a value, from their text and their operands.
_VALUES: dict[str, Callable[..., Any]] = {
    "arith.constant": functools.cache(_constant),
    "arith.select": lambda _, condition, a, b: b if condition == 0 else a,
    "memref.alloca": lambda _: [0],  # a variable of the scalar unit
    "memref.cast": lambda _, array: array,
    "memref.subview": _subview,
    "memref.reinterpret_cast": _reinterpreted,
    "memref.collapse_shape": _collapsed,
    "memref.expand_shape": _expanded,
    "memref.view": lambda text, *_: _declared(text),
    "hivm.hir.pointer_cast": lambda text, *_: _declared(text),
    "hivm.hir.bitcast": lambda _, array: array,
}


def _number(operation: Operation, operands: list[Any]) -> int | None:
    dialect, _, name = operation.name.partition(".")
    if dialect not in ("arith", "affine", "math"):
        raise NotImplementedError(f"the estimator does not know {operation.name}")
    if None in operands:
        return 0 if name == "andi" and 0 in operands else None
    if name in _INTEGER:
        return _INTEGER[name](*operands)
    if dialect == "affine":
        return (max if name == "max" else min)(_affine(operation.text)(*operands))
    if name == "cmpi":
        return int(_COMPARISONS[int(find(r"predicate = (\d+)", operation.text))](*operands))
    if name == "trunci":
        return operands[0] % 2 if operation.text.endswith("-> i1") else operands[0]
    return None


class _Walk:
    def __init__(self, program: int, vector_core: int) -> None:
        self.indices = {"hivm.hir.get_block_idx": program, "hivm.hir.get_sub_block_idx": vector_core}
        self.values: dict[str, Any] = {}
        self.instructions: list[Instruction] = []

    def run(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        """Returns what the region yields."""
        values = self.values
        values.update(zip(region.arguments, arguments, strict=True))
        for operation in region.operations:
            operands = [values[name] for name in operation.operands]
            if make := _VALUES.get(operation.name):
                values[operation.results[0]] = make(operation.text, *operands)
            elif operation.name in ("scf.yield", "scf.condition"):
                return operands
            elif operation.regions:
                values.update(zip(operation.results, self._control(operation, operands), strict=True))
            elif operation.name.startswith(("hivm.", "memref.", "func.")):
                values.update(zip(operation.results, self._effect(operation, operands), strict=False))
            else:
                values[operation.results[0]] = _number(operation, operands)
        return []

    def _enter(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self.instructions.append(Branch())
        return self.run(region, arguments)

    def _control(self, operation: Operation, operands: list[Any]) -> list[Any]:
        if operation.name == "scf.if":
            return self._enter(operation.regions[operands[0] == 0])
        if operation.name == "scf.for":
            start, stop, step, *carried = operands
            for index in range(start, stop, step):
                carried = self._enter(operation.regions[0], [index, *carried])
            return carried
        test, body = operation.regions  # of scf.while
        guesses = 0
        while True:
            again, *carried = self._enter(test, operands)
            guesses += again is None
            if again == 0 or guesses > UNKNOWN_TRIPS:
                return carried
            operands = self.run(body, carried)

    def _effect(self, operation: Operation, operands: list[Any]) -> list[Any]:
        name, text, note = operation.name, operation.text, self.instructions.append
        if name == "func.call":
            note(Call(find(r"callee = @(\w+)", text), operands))
            return [None]
        if name in ("hivm.hir.set_flag", "hivm.hir.wait_flag"):
            pipes = find(r"set_pipe = \S+PIPE_(\w+)", text), find(r"wait_pipe = \S+PIPE_(\w+)", text)
            note(Flag("set" in name, *pipes, operands[0] if operands else int(find(r"EVENT_ID(\d+)", text))))
        elif name in ("hivm.hir.sync_block_set", "hivm.hir.sync_block_wait"):
            flag = int(find(r"static_flag_id = (\d+)", text)) if "static_flag_id" in text else operands[0]
            note(Signal("set" in name, find(r"tpipe = \S+PIPE_(\w+)", text), flag))
        elif name == "hivm.hir.pipe_barrier":
            note(Barrier(find(r"PIPE_(\w+)", text)))
        elif name in ("memref.load", "memref.store"):
            return self._scalar(operands[name == "memref.store"], operands[:1] if name == "memref.store" else [])
        elif name == "memref.extract_strided_metadata":
            return [operands[0], operands[0].offset, *operands[0].shape, *operands[0].strides]
        elif name in self.indices:
            return [self.indices[name]]
        elif name not in _WITHOUT_EFFECT:
            raise NotImplementedError(f"the estimator does not know {name}")
        return []

    def _scalar(self, place: Array | list[Any], stored: list[Any]) -> list[Any]:
        """Only the scalar unit's own variables keep their values."""
        if isinstance(place, Array):
            self.instructions.append(ScalarAccess(place))
            return [None]
        place[:] = stored or place
        return place


def instructions(function: Region, arguments: Sequence[Any], program: int, vector_core: int) -> list[Instruction]:
    walk = _Walk(program, vector_core)
    walk.run(function, arguments)
    return walk.instructions
