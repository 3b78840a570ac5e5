"""What the tests of the C++ share: where it is, how it is compiled, and the chips and shapes to try."""

import math
import subprocess
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

ROOT = Path(__file__).resolve().parents[2]
HOST_MODEL = ROOT / "tests/ascend/host_model"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
KIB, MIB = 2**10, 2**20


class Chip(NamedTuple):
    vector_cores: int
    ub_bytes: int


# For A2 and A3, CANN reports 256 bytes less than the 192 KiB there are.
CHIPS = {
    "910B2": Chip(48, 192 * KIB - 256),
    "910B4": Chip(40, 192 * KIB - 256),
    "950-56": Chip(56, 248 * KIB),
    "950-72": Chip(72, 248 * KIB),
}


def run(*command, **options):
    """Runs a step that has to succeed, and shows its output if it does not."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def gxx(*arguments):
    run("g++", "-std=c++17", *WARNINGS, *arguments)


def plant(path, right, wrong):
    """Puts a fault into a copy of a source file."""
    source = path.read_text()
    assert right in source, f"{path.name} no longer holds {right!r}"
    path.write_text(source.replace(right, wrong))


def log_uniform(low, high):
    """Integers from low to high, with each power of two as likely as the next."""
    octaves = st.integers(low.bit_length() - 1, high.bit_length() - 1)
    return octaves.flatmap(lambda octave: st.integers(max(low, 2**octave), min(high, 2 ** (octave + 1) - 1)))


@st.composite
def shapes(draw, min_elements, max_elements):
    """(items, streams, length), from one long item to very many short ones, with about that many elements."""
    streams = draw(st.integers(1, 16))
    columns = math.ceil(draw(log_uniform(min_elements, max_elements)) / streams)
    length = draw(log_uniform(1, columns))
    return math.ceil(columns / length), streams, length
