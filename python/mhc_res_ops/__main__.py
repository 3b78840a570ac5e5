"""python -m mhc_res_ops check | bench"""

import argparse
import sys

import torch

from .cli.bench import bench
from .cli.check import check
from .cli.entries import ENTRIES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mhc_res_ops")
    parser.add_argument(
        "command", choices=["check", "bench"], help="check: compare with known answers and float64; bench: time"
    )
    parser.add_argument("--op", action="append", choices=list(ENTRIES), help="only this op; may be repeated")
    parser.add_argument("--device", type=torch.device, help="default: the NPU or GPU if there is one, else cpu")
    arguments = parser.parse_args()
    device = arguments.device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    entries = [ENTRIES[name] for name in arguments.op or ENTRIES]
    if arguments.command == "check":
        return 0 if check(entries, device) else 1
    with torch.accelerator.device_index(device.index):
        bench(entries, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
