"""triton-ascend's own cost model. It reads Triton's IR, so it sees neither buffers nor synchronisation."""

import math
import re

import torch
from triton._C.libtriton import ascend

from .chip import Chip
from .ir import find
from .launches import Launch


def vendor_microseconds(launch: Launch, chip: Chip) -> float | None:
    """Its time for the first program, times the programs that a core runs, and the launch as our model has it.

    None for a kernel with the vendor's own slice operations, which that model cannot read.
    """
    if re.search(r"\btensor\.(extract|insert)", launch.triton):
        return None
    values = [0 if torch.is_tensor(value) else value for value in launch.arguments.values()]
    bindings = [f"arg{place}={value}" for place, value in enumerate(values) if isinstance(value, int)]
    bindings += ["pid_x=0", f"num_programs_x={launch.grid}"]
    options = ["-ascend-perf-model", f"arg-bindings={','.join(bindings)}", "-allow-unregistered-dialect"]
    report = ascend.run_costmodel_inproc(re.sub(r"^\s*gpu\.barrier.*\n", "", launch.triton, flags=re.M), options)
    one = float(find(r"Estimated Time: ([\d.]+) us", report))
    return chip.launch / chip.mhz + one * math.ceil(launch.grid / launch.slots(chip))
