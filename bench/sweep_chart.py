"""sweep_chart.py REPORT.json... OUT.svg: draws share against batch, from reports of sweep.py.

Where several have measured a model, the last counts.
"""

import json
import math
import sys
from pathlib import Path

from chart import INK, OURS, PEER, WIDTH, document, heading, text
from measure import Figures

# After the first, Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = (OURS, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK)
DASHES = ("none", "7 4", "2 3")  # for each round of the colours
LEFT, RIGHT, TOP, BOTTOM, LEGEND_ROW = 64, WIDTH - 32, 52, 352, 20  # pixels


class Axes:
    """The batch on a log scale, and the share from 0 to the ceiling, or beyond it if any is."""

    def __init__(self, rows: list[Figures]) -> None:
        self.batches = sorted({row["batch"] for row in rows})
        self.fifths = max(5, math.ceil(5 * max(row["ceiling_share"] for row in rows)))

    def x(self, batch: int) -> float:
        span = math.log(self.batches[-1] / self.batches[0])
        return LEFT + (RIGHT - LEFT) * (math.log(batch / self.batches[0]) / span if span else 0.5)

    def y(self, share: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * 5 * share / self.fifths

    def shapes(self) -> list[str]:
        middle = 'text-anchor="middle"'
        shapes = [text(self.x(batch), BOTTOM + 20, str(batch), middle) for batch in self.batches]
        shapes.append(text((LEFT + RIGHT) / 2, BOTTOM + 40, "sequences in a batch", middle))
        for share in (fifth / 5 for fifth in range(self.fifths + 1)):
            y, ceiling = self.y(share), f'"{INK}" stroke-dasharray="3"'
            stroke = ceiling if share == 1 else f'"{PEER}" stroke-opacity="0.5"'
            shapes.append(f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke={stroke}/>')
            shapes.append(text(LEFT - 10, y + 4, f"{share:.0%}", 'text-anchor="end"'))
        return shapes


def line(run: Figures, index: int, axes: Axes) -> list[str]:
    """A model's line, with its row in the legend."""
    colour, dashes = COLOURS[index % len(COLOURS)], DASHES[index // len(COLOURS) % len(DASHES)]
    stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
    points = [(axes.x(row["batch"]), axes.y(row["ceiling_share"])) for row in run["decode"]]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    last, legend = run["decode"][-1], BOTTOM + 64 + LEGEND_ROW * index
    rate = f"{last['decode_tok_s']:,.0f} tok/s at batch {last['batch']}"
    return [
        f'<polyline points="{path}" {stroke}/>',
        *(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points),
        f'<path d="M{LEFT} {legend - 4}h28" {stroke}/>',
        text(LEFT + 38, legend, run["name"]),
        text(RIGHT, legend, rate, 'text-anchor="end"'),
    ]


def draw(runs: list[Figures]) -> str:
    runs = list({run["name"]: run for run in runs if run.get("decode")}.values())
    if not runs:
        sys.exit("there is no share of the ceiling to draw; measure some batches")
    axes = Axes([row for run in runs for row in run["decode"]])
    devices = " and ".join(dict.fromkeys(run["device"] for run in runs))
    shapes = [heading(f"Decode as a share of the read bandwidth: {devices}"), *axes.shapes()]
    shapes += [shape for index, run in enumerate(runs) for shape in line(run, index, axes)]
    return document(shapes, BOTTOM + 64 + LEGEND_ROW * len(runs))


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    runs = [run for name in sys.argv[1:-1] for run in json.loads(Path(name).read_text())["runs"]]
    Path(sys.argv[-1]).write_text(draw(runs))


if __name__ == "__main__":
    main()
