"""Draw the results of `make bench` as an SVG: python -m benchmarks.chart runs/bench.json docs/performance.svg"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.contests import Row
from fusefleet.cli.bench.contestant import Workload

WIDTH, TOP, ROW, BAR, LONGEST = 880, 52, 58, 18, 200  # pixels
OURS, THEIRS = "#1f6feb", "#afb8c1"
PANELS = ((190, "Images a second (more is better)", "images_per_s"), (540, "Peak MiB (less is better)", "peak_mib"))


def draw(report: dict) -> str:
    rows = [row for row in report["rows"] if row["contest"] == "speed"]
    bottom = TOP + ROW * len(rows)
    rules = report["rules"]
    setting = f"{report['cpu']}, {rules['threads']} threads, {rules['precision']}, whole training steps"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 32}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(_text(x, 30, title, bold=True) for x, title, _ in PANELS),
        *(part for number, row in enumerate(rows) for part in _case(row, TOP + ROW * number)),
        _bar(16, bottom, BAR, OURS),
        _text(40, bottom + 14, "fusefleet"),
        _bar(116, bottom, BAR, THEIRS),
        _text(140, bottom + 14, "PyTorch at its best"),
        _text(290, bottom + 14, setting),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _case(row: Row, y: int) -> Iterator[str]:
    """Each pair of bars has its own scale: the models differ a hundredfold."""
    model, _, shape = str(Workload(**row["case"])).partition(" ")
    yield _text(16, y + 14, model, bold=True)
    yield _text(16, y + BAR + 16, shape)
    for (x, _, key), ratio in zip(PANELS, (row["ratio"], row["memory_ratio"]), strict=True):
        ours, theirs = (row["runs"][row[side]][key] for side in ("subject", "baseline"))
        for top, value, colour, note in ((y, ours, OURS, f" ({ratio:.2f}×)"), (y + BAR + 2, theirs, THEIRS, "")):
            length = round(LONGEST * value / max(ours, theirs))
            yield _bar(x, top, length, colour)
            yield _text(x + length + 6, top + 14, f"{value:,.{1 if value < 100 else 0}f}{note}", bold=bool(note))


def _bar(x: int, y: int, length: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="{BAR}" rx="2" fill="{colour}"/>'


def _text(x: int, y: int, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}"{weight}>{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    options.svg.write_text(draw(json.loads(options.results.read_text())), encoding="utf-8")
