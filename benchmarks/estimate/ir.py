"""Reads HIVM IR, the last form of a kernel before LLVM's: buffers are planned, and flags and barriers are in place.

In MLIR's generic syntax every operation has one form, and regions open and close on lines of their own:

    %result = "dialect.name"(%operand, ...) <{properties}> ({ ...regions... }) {attributes} : (types) -> types
"""

import functools
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field

from ascend.vendor_compiler import PROGRAMS

_OPERATION = re.compile(
    r'(?:(?P<result>%\w+)(?::(?P<count>\d+))? = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)(?P<rest>.*)'
)
_VALUE = re.compile(r"%[\w#]+")
_MAP = re.compile(r"^(#map\d*) = (affine_map<.*>)$", re.M)


@dataclass
class Region:
    arguments: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # its properties, attributes and types
    regions: list[Region]


def _regions(lines: Iterator[str]) -> tuple[list[Region], str]:
    """The regions of an operation whose first line has been read, and the text that follows them."""
    regions = [Region()]
    for line in lines:
        if line.startswith("})"):
            return regions, line
        if line == "}, {":
            regions.append(Region())
        elif line.startswith("^bb"):
            regions[-1].arguments = _VALUE.findall(line)
        elif found := _OPERATION.fullmatch(line):
            inner, after = _regions(lines) if line.endswith("({") else ([], "")
            name, count = found["result"], found["count"]
            results = [f"{name}#{k}" for k in range(int(count))] if count else [name] if name else []
            operands = _VALUE.findall(found["operands"])
            regions[-1].operations.append(Operation(found["name"], results, operands, found["rest"] + after, inner))
    return regions, ""


@functools.cache
def entry_functions(lowered: str) -> dict[str, Region]:
    """A kernel's body for each kind of core that it uses: "AIC" is a cube core, and "AIV" a vector core."""
    command = [PROGRAMS / "bishengir-opt", "--mlir-print-op-generic"]
    text = subprocess.run(command, input=lowered, capture_output=True, text=True, check=True).stdout
    maps = dict(_MAP.findall(text))
    text = re.sub(r"#map\d*", lambda name: maps[name[0]], _MAP.sub("", text))
    (file,), _ = _regions(line.strip() for line in text.splitlines())
    (module,) = file.operations
    entries = [function for function in module.regions[0].operations if "hacc.entry" in function.text]
    return {find(r"func_core_type<(AI.)>", function.text): function.regions[0] for function in entries}


@functools.cache
def find(pattern: str, text: str) -> str:
    """The first group of the pattern, which must be there."""
    found = re.search(pattern, text)
    if found is None:
        raise ValueError(f"no {pattern!r} in {text[:200]!r}")
    return found[1]
