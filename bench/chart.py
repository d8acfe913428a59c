"""chart.py REPORT.json... OUT.svg: draws the decode shares in reports that compare.py wrote.

Where several have measured a line, the last counts.
"""

import json
import sys
from html import escape
from pathlib import Path

from measure import Figures

OURS, PEER, INK = "#1f6feb", "#9aa4b2", "#24292f"
WIDTH, LEFT, SCALE, TOP = 760, 250, 4.0, 64  # pixels; SCALE is for one per cent

Bar = tuple[str, float, str, str]  # label, share, note, colour


def read_bars(reports: list[Figures]) -> list[Bar]:
    sections = (part for report in reports for part in report["sections"].values())
    by_name = {line["name"]: line for part in sections for line in part if line["measured"]}
    bars: list[Bar] = []
    for line in (line for line in by_name.values() if line["unit"] == "%"):
        label, rate = line["name"].partition(", ")[0], line["detail"].partition(";")[0]
        bars.append((label, line["measured"], rate, OURS))
        if against := by_name.get(f"{label}, against tuned PyTorch"):
            rate = against["detail"].partition("against ")[2]
            bars.append(("tuned PyTorch", line["measured"] / against["measured"], rate, PEER))
    return bars


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def heading(title: str) -> str:
    return text(16, 28, title, 'font-size="15" font-weight="bold"')


def document(shapes: list[str], height: int) -> str:
    """It has a background of its own, so that it reads the same on light and dark pages."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def draw(bars: list[Bar], device: str) -> str:
    title = f"Decode at batch 1 on an {device}, as a share of the read bandwidth"
    shapes, y = [heading(title)], TOP
    for label, share, note, colour in bars:
        y += 8 * (colour == OURS)
        width = SCALE * share
        shapes += [
            text(LEFT - 10, y + 13, label, 'text-anchor="end"'),
            f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="17" fill="{colour}"/>',
            text(LEFT + 6, y + 13, f"{share:.0f}%", 'fill="white" font-weight="bold"'),
            text(LEFT + 100 * SCALE + 10, y + 13, note),
        ]
        y += 19
    ceiling = LEFT + 100 * SCALE
    shapes += [
        f'<path d="M{ceiling:.0f} {TOP}V{y}" stroke="{INK}" stroke-dasharray="3"/>',
        text(ceiling, TOP - 6, "ceiling", 'text-anchor="middle"'),
    ]
    return document(shapes, y + 16)


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    reports = [json.loads(Path(name).read_text()) for name in sys.argv[1:-1]]
    bars = read_bars(reports)
    if not bars:
        sys.exit("there is no share of the ceiling to draw; run the decode section")
    device = next(f["device"] for f in reports[0]["measurements"].values() if "device" in f)
    Path(sys.argv[-1]).write_text(draw(bars, device))


if __name__ == "__main__":
    main()
