"""Writes the tables and the chart of docs/performance.md from results.json: python benchmarks/table.py"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs" / "performance.md", HERE.parent / "docs" / "speed.svg"
Results = dict[str, float | None]

LAYER_SIZES = ["8192, D = 4096", "8192, D = 7168"]
# The rows of the table. The chart shows the first size of each work.
SHOWN = {
    "training, per sublayer": LAYER_SIZES,
    "training, peak MiB": LAYER_SIZES,
    **{work: [*LAYER_SIZES, "32, D = 4096"] for work in ("hc_post_pre", "hc_pre", "hc_post")},
    "mhc_res": ["2, 4096, 4096, 4", "16, 256, 1024, 8", "3, 1001, 3001, 4", "1500000, 1, 3, 8"],
    "hc_split_sinkhorn": ["262144, n = 4", "8192, n = 4"],
    "sinkhorn": ["1024, 64, 64", "4096, 16, 16"],
    "hash_topk": ["131072", "8192"],
    "svd": [
        *["64, 512, 256", "16, 256, 256", "64, 128, 128", "256, 64, 64", "1024, 32, 32", "4096, 16, 16"],
        *["16384, 4, 4", "1000, 60, 3", "8, 512, 4096", "1, 1024, 1024"],
    ],
}
ERRORS = "error of S", "error of U S Vh", "orthogonality"


class Row(NamedTuple):
    work: str
    size: str
    ours: float
    peer: str
    theirs: float


def figures_of(results: Results, work: str, size: str) -> dict[str, float]:
    prefix = f"{work} | {size} | "
    return {case.removeprefix(prefix): figure for case, figure in results.items() if case.startswith(prefix) and figure}


def row_of(results: Results, work: str, size: str) -> Row:
    figures = figures_of(results, work, size)
    peer = min(figures.keys() - {"ours", "copy"}, key=figures.__getitem__)
    return Row(work, size, figures["ours"], peer, figures[peer])


def markdown(header: list[str], alignment: str, rows: list[list[str]]) -> str:
    lines = header, ["--:" if side == "r" else "---" for side in alignment], *rows
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def speed_table(results: Results) -> str:
    def number(figure: float) -> str:
        return f"{figure:,.{int(figure < 100)}f}"

    lines = []
    for work, sizes in SHOWN.items():
        for size in sizes:
            row, name = row_of(results, work, size), work if size == sizes[0] else ""
            lines.append([name, size, number(row.ours), number(row.theirs), row.peer, f"{row.theirs / row.ours:.2f}"])
    return markdown(["Work", "Size", "Ours", "Fastest peer timed", "", "Ratio"], "llrrlr", lines)


def accuracy_table(results: Results) -> str:
    lines = []
    for case in results:
        work, size, who = case.split(" | ")
        if work == ERRORS[0]:
            errors = [results[f"{error} | {size} | {who}"] for error in ERRORS]
            lines.append([size, who, *("raises" if error is None else f"{error:.0e}" for error in errors)])
    return markdown(["Matrices", "", *ERRORS], "llrrr", lines)


def draw(results: Results) -> None:
    rows = [row_of(results, work, sizes[0]) for work, sizes in reversed(SHOWN.items()) if "MiB" not in work]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    ratios = [row.theirs / row.ours for row in rows]
    bars = axes.barh([f"{row.work} ({row.size})" for row in rows], ratios)
    axes.bar_label(bars, [f"{ratio:.1f}x {row.peer}" for ratio, row in zip(ratios, rows, strict=True)], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed on an H100, where the fastest peer timed is 1", xlim=(0, 1.4 * max(ratios)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    results = json.loads((HERE / "results.json").read_text())["results"]
    tables = {"speed": speed_table(results), "svd accuracy": accuracy_table(results)}
    PAGE.write_text(re.sub(r"(<!-- (.*?) -->\n)(?:\|.*\n)*", lambda m: m[1] + tables[m[2]], PAGE.read_text()))
    draw(results)


if __name__ == "__main__":
    main()
