"""Compiles a recorded launch for an H100 without one, and lists its faults."""

import ast
import re

import triton
from triton.backends.compiler import GPUTarget

H100 = GPUTarget("cuda", 90, 32)
MULTIPROCESSORS = 132
SHARED_MEMORY = 227 * 1024

_LINEAR_LAYOUT = re.compile(r"^(#linear\d*) = .*\blane = (\[.*?\]\]), warp", re.M)
_REDUCTION = re.compile(r'"tt\.reduce"\(.*?<\{axis = (\d).*?\}\) : \(tensor<(\S+), (.*?)>(?:\)|, tensor)', re.S)


def scattered_reductions(ttgir):
    """The types of the tiles that are reduced along an axis whose bits of the lane index are not adjacent.

    Triton 3.6 exchanges values between lanes as if they were, and so sums the wrong ones. Only a linear layout, as a
    reshape makes them, can have such an axis.
    """
    steps_by_lane_bit = {name: ast.literal_eval(steps) for name, steps in _LINEAR_LAYOUT.findall(ttgir)}
    found = []
    for axis, tile, layout in _REDUCTION.findall(ttgir):
        if linear := re.search(r"#linear\d*", layout):
            axis = int(axis)
            for removed in re.findall(r"dim = (\d)", layout):  # a slice of a layout lacks one of its axes
                axis += int(removed) <= axis
            bits = "".join("1" if step[axis] else "0" for step in steps_by_lane_bit[linear[0]])
            if "0" in bits.strip("0"):
                found.append(tile)
    return found


def faults(launch):
    kernel = triton.compile(launch.source, H100, launch.options)
    found = [f"reduces {tile} over scattered lanes" for tile in scattered_reductions(kernel.asm["ttgir"])]
    if kernel.metadata.shared > SHARED_MEMORY:
        found.append(f"needs {kernel.metadata.shared} bytes of shared memory")
    if re.search(r"\b(atom|red)\.\S*f(16|32)", kernel.asm["ptx"]):
        found.append("adds floats atomically, so in no fixed order")
    return found
