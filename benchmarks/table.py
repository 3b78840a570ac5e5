"""Writes the tables of docs/performance.md from results.json: python benchmarks/table.py"""

import json
import re
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
# <!-- work; work --> in the page stands before a table with those columns.
TABLE = re.compile(r"<!-- (.*?) -->\n(?:\|.*\n)*")


def table(results: dict[str, float], works: list[str]) -> str:
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for case, figure in results.items():
        work, size, who = case.split(" | ")
        if work in works:
            rows[size, who][work] = figure
    lines = [["Size", "", *works], ["---", "---", *["--:"] * len(works)]]
    sizes = [size for size, _ in rows]
    for (size, who), figures in sorted(rows.items(), key=lambda row: sizes.index(row[0][0])):
        cells = [f"{figures[work]:,.{int(figures[work] < 100)}f}" if work in figures else "" for work in works]
        lines.append([size, "**ours**", *cells] if who == "ours" else ["", who, *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    results = json.loads((HERE / "results.json").read_text())["results"]
    PAGE.write_text(TABLE.sub(lambda m: f"<!-- {m[1]} -->\n{table(results, m[1].split('; '))}", PAGE.read_text()))


if __name__ == "__main__":
    main()
