"""Prints estimates for an Ascend card as Markdown tables. None is a measurement."""

import argparse
from collections.abc import Iterable, Sequence

from .cases import LAYER, LAYER_VARIANTS, OTHER_OPS, Case, passes
from .chip import CHIPS, Chip
from .launches import Estimate, estimates, recorded, total, walk
from .published import PUBLISHED
from .vendor import vendor_microseconds

COUNTS = ["Launches", "Bytes over least", "Mean burst, bytes", "Barriers", "Cores at work", "Estimate, us"]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


def counts(estimate: Estimate, least_bytes: int) -> list[str]:
    return [
        str(estimate.launches),
        f"{estimate.memory_bytes / least_bytes:.2f}",
        f"{estimate.burst_bytes:,.0f}",
        f"{estimate.barriers:,}",
        f"{estimate.working:.0%}",
        f"{estimate.microseconds:,.0f}",
    ]


def print_cases(cases: Iterable[Case], chip: Chip, each_launch: bool) -> None:
    print_head("Call", *COUNTS, "Guesses halved, doubled", "Memory limit, us")
    for case in cases:
        for name, (launches, least_bytes) in zip((case, "its backward"), passes(case, chip), strict=False):
            found = estimates(launches, chip)
            others = [total(estimates(launches, chip.with_guesses(factor))).microseconds for factor in (0.5, 2)]
            limit = least_bytes / chip.memory_gb_per_s / 1e3
            print_row(name, *counts(total(found), least_bytes), "{:,.0f}, {:,.0f}".format(*others), f"{limit:,.0f}")
            for walked, estimate in zip(launches, found, strict=True) if each_launch else ():
                print_row(f"- {walked.launch.name}", *counts(estimate, least_bytes), "", "")


def print_calibration(chip: Chip) -> None:
    print_head(
        "Kernel", "Tokens", "D", "Published, us", "Estimate over published", "triton-ascend's model over published"
    )
    for kernel in PUBLISHED:
        for (tokens, width), published in kernel.microseconds.items():
            with recorded(chip) as launches:
                for choice in kernel.choices:
                    kernel.launch(tokens, width, choice)
            ours = min(estimates([walk(launch, chip)], chip)[0].microseconds for launch in launches)
            theirs = min(filter(None, (vendor_microseconds(launch, chip) for launch in launches)))
            ratios = f"{ours / published:.2f}", f"{theirs / published:.2f}"
            print_row(kernel.launch.__name__, tokens, width, f"{published:,}", *ratios)


def print_comparison(cases: Sequence[Case], chip: Chip) -> None:
    print_head("Call", "Kernel", "Estimate, us", "triton-ascend's model, us")
    for case in cases:
        for launches, _ in passes(case, chip):
            for walked, estimate in zip(launches, estimates(launches, chip), strict=True):
                if theirs := vendor_microseconds(walked.launch, chip):
                    print_row(case, walked.launch.name, f"{estimate.microseconds:,.0f}", f"{theirs:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    parser.add_argument(
        "table",
        nargs="?",
        default="ops",
        choices=["ops", "variants", "calibration", "vendor"],
        help="every op; the layer at other sizes; the published kernels; the layer beside triton-ascend's own model",
    )
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--chip", default="910B", choices=CHIPS)
    parser.add_argument("--launches", action="store_true", help="add a row for each launch")
    arguments = parser.parse_args()
    chip = CHIPS[arguments.chip]
    listed = {"ops": LAYER + OTHER_OPS, "variants": LAYER_VARIANTS}.get(arguments.table, LAYER)
    cases = [case for case in listed if not arguments.op or case.op in arguments.op]
    if arguments.table == "calibration":
        print_calibration(chip)
    elif arguments.table == "vendor":
        print_comparison(cases, chip)
    else:
        print_cases(cases, chip, arguments.launches)


if __name__ == "__main__":
    main()
