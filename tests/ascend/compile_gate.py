"""Lists the faults of a recorded launch, from what triton-ascend's compiler makes of it."""

import math
import re

from triton.compiler.errors import TritonError

from ascend.vendor_compiler import back_end, front_end

MAX_GRID = 65535
BLOCK_BYTES = 32  # the copy engine's unit in the Unified Buffer

_GATHERED = re.compile("ExtractedLoadOrStore|indirect_(load|store)")
# Accesses without a mask. The 910B drops a mask that it cannot analyse, and so reads and writes out of bounds.
# A mask that is always true is dropped too, and counts as a fault.
_UNMASKED_IN_TRITON = re.compile(r"tt\.load %[\w#]+ [^,\n]*: tensor|tt\.store %[\w#]+, %[\w#]+ ")
_UNMASKED_IN_LINALG = re.compile(r"memref\.copy %reinterpret_cast|in writable %reinterpret_cast")
_SCALAR = {
    "scalar read": re.compile(r"memref\.load\b.*address_space<gm>"),
    "scalar write": re.compile(r"memref\.store\b.*address_space<gm>"),
    "scalar buffer access": re.compile(r"memref\.(load|store)\b.*address_space<ub>"),
    "scalar arithmetic": re.compile(r"\bcall @\w+_by_scalar\b"),
}
_CAST = re.compile(r"(%\w+) = memref\.cast %\w+ : memref<((?:[\d?]+x)+)[a-z]+(\d+)(?:, strided<\[(.*?)\])?.*?<ub>> to")
_COPY = re.compile(r"call @(?:load_gm_to_ubuf|store_ubuf_to_gm)\w*\((%\w+), (%\w+)")


def _is_ragged(shape, bits, strides):
    """Whether a tile in the Unified Buffer has rows that do not start on a block."""
    sizes = shape.split("x")[:-1]
    if strides:
        strides = strides.split(", ")
    else:
        strides = [math.prod(map(int, sizes[axis + 1 :])) for axis in range(len(sizes))]
    pitches = [int(stride) for size, stride in zip(sizes, strides, strict=True) if size != "1" and stride != "?"]
    return any(pitch > 1 and pitch * int(bits) // 8 % BLOCK_BYTES for pitch in pitches)


def _has_ragged_copy(lowered):
    """The vendor's library finds out at run time that it must copy such a tile one value at a time."""
    ragged = {}
    for line in lowered.splitlines():
        if cast := _CAST.search(line):
            ragged[cast[1]] = _is_ragged(*cast.groups()[1:])
        elif "= memref.cast" in line:
            ragged[line.split()[0]] = False
        elif (copy := _COPY.search(line)) and any(map(ragged.get, copy.groups())):
            return True
    return False


def scalar_work(linalg, lowered):
    """The kinds of work that the kernel does one value at a time."""
    kinds = {kind for kind, pattern in _SCALAR.items() if pattern.search(lowered)}
    if _GATHERED.search(linalg):
        kinds.add("gathered access")
    loop = None  # indentation of the outermost open loop; the lowered form for the 950 has branches instead
    for line in linalg.splitlines():
        indent = len(line) - len(line.lstrip())
        if loop is not None and indent <= loop and not line.lstrip().startswith(("} do {", "^bb")):
            loop = None
        if loop is None and re.search(r"\bscf\.(for|while)\b", line):
            loop = indent
        if loop is not None and "memref.load" in line:
            kinds.add("scalar read in a loop")
    return kinds


def faults(chip, launch, allowed=()):
    """Why `launch` is unfit for `chip`; empty if it is fit. `allowed` lists the kinds of scalar work that may stay."""
    found = [f"grid of {launch.grid} programs"] if launch.grid > MAX_GRID else []
    try:
        kernel = front_end(chip, launch)
    except TritonError as error:
        return [*found, f"does not compile: {error.__cause__ or error}"]
    compiled = back_end(kernel)
    if not compiled.ok:
        errors = [line for line in compiled.log.splitlines() if "error" in line.lower()]
        return [*found, "does not compile: " + "\n".join(errors[:3])]
    assert compiled.lowered
    if len(_UNMASKED_IN_LINALG.findall(kernel.linalg)) > len(_UNMASKED_IN_TRITON.findall(kernel.triton)):
        found.append("dropped mask")
    if "Ub overflow detected" in compiled.log:
        found.append("fits the Unified Buffer only without double buffering")
    if _has_ragged_copy(compiled.lowered):
        found.append("copies a tile one value at a time")
    return found + [f"unlisted {kind}" for kind in sorted(scalar_work(kernel.linalg, compiled.lowered) - set(allowed))]
