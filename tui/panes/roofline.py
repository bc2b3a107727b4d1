"""Each stage's speed against its arithmetic intensity, under the measured roofs."""

from collections import defaultdict
from functools import partial
from math import log10
from typing import NamedTuple

from rich.text import Text

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.report_format import Hotspot
from llmtop.engine.records.descriptions import Peaks
from llmtop.tui.glyphs import spread
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.scatter import Cell, Range, Scatter
from llmtop.tui.text import figure, percent, printable

LEAST_SHARE = 0.005  # Smaller stages would crowd the plot, and are shown only in a focus.
MARKERS = {"decode": "●", "prefill": "▲"}
OTHER_MARKER = "■"
LEAST_WIDTH = 30
LEAST_HEIGHT = 7
CAPTION_ROWS = 2

# The margins around the dots and roofs, in powers of ten. The right one holds labels.
LEFT_MARGIN = 0.4
RIGHT_MARGIN = 0.9
BOTTOM_MARGIN = 0.2
TOP_MARGIN = 0.15


class Point(NamedTuple):
    """A stage in one phase. Its coordinates are the logarithms of its FLOP/byte and of its GFLOP/s."""

    x: float
    y: float
    stage: Hotspot
    phase: str


def is_shown(row: Hotspot, focus: str) -> bool:
    """Tell whether a stage gets a dot. The roofs are the processor's, so a stage on a device gets none."""
    if row.device != "cpu" or not in_focus(row, focus):
        return False
    return row.share >= LEAST_SHARE or focus != "all"


def points_of(moment: Moment) -> list[Point]:
    """List the stages to plot, the largest first."""
    points = [
        Point(log10(row.intensity), log10(row.gflop_s), row, phase)
        for phase, figures in moment.window.report.measured_phases().items()
        for row in figures.stages
        if row.intensity and row.gflop_s and is_shown(row, moment.focus)
    ]
    return sorted(points, key=lambda point: -point.stage.share)


def plot_roofs(points: list[Point], peaks: Peaks, width: int, height: int, palette: Palette) -> Scatter:
    """Begin a plot that holds the points and both roofs, with a margin for labels."""
    bandwidth = log10(peaks.gb_s)
    roofs = [log10(peaks.integer_gop_s), log10(peaks.gflop_s)]
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    ridge = max(roofs) - bandwidth  # where the slope of memory meets the higher roof
    x_range = Range(min(*xs, 0) - LEFT_MARGIN, max(*xs, ridge) + RIGHT_MARGIN)
    y_range = Range(min(*ys, bandwidth) - BOTTOM_MARGIN, max(*ys, *roofs) + TOP_MARGIN)
    plot = Scatter(x_range, y_range, width, height)

    def roof_at(peak: float, x: float) -> float:
        return min(peak, x + bandwidth)

    for roof in roofs:
        plot.curve(partial(roof_at, roof), palette.dim)
    return plot


def plot_stages(plot: Scatter, points: list[Point], palette: Palette) -> None:
    """Draw and label the dots. Stages in one cell share the dot of the largest, whose label counts the others."""
    by_cell: dict[Cell, list[Point]] = defaultdict(list)
    for point in points:
        by_cell[plot.cell(point.x, point.y)].append(point)
    for cell, (largest, *_) in by_cell.items():
        plot.dot(cell, MARKERS.get(largest.phase, OTHER_MARKER), palette.group(largest.stage.group))
    for cell, (largest, *others) in by_cell.items():
        name = printable(largest.stage.name)
        if others:
            name += f" +{len(others)}"
        plot.label(cell, name, palette.group(largest.stage.group))


def name_roofs(plot: Scatter, peaks: Peaks, palette: Palette) -> None:
    """Write each peak at the right end of its roof, or just above that if a stage is in the way."""
    for name, peak in (("integer", peaks.integer_gop_s), ("float", peaks.gflop_s)):
        text = f" {name} {figure(peak)}"
        row = plot.cell(plot.x.high, log10(peak)).row
        column = plot.columns - len(text)
        if not plot.write(Cell(column, row), text, palette.dim):
            plot.write(Cell(column, row - 1), text, palette.dim)


class Roofline(Pane):
    """Shows how far each stage is from the roof above it."""

    TITLE = "Roofline"
    NEEDS = ("steps", "stages")
    TERMS = ("roof", "grade", "slope", "FLOP/byte", "GFLOP/s", "decode", "prefill", "output", "*")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        peaks = moment.window.header.peaks
        palette = moment.palette
        points = points_of(moment)
        self.footnote = ""
        if peaks is None:
            return self.say("There are no roofs to draw yet.")
        if not points:
            return self.say("No traced stage in this focus does arithmetic on the processor.")
        if height < LEAST_HEIGHT or width < LEAST_WIDTH:
            return self.say("The plot needs a larger terminal.")

        plot = plot_roofs(points, peaks, width, height - CAPTION_ROWS, palette)
        plot_stages(plot, points, palette)
        name_roofs(plot, peaks, palette)

        phases = sorted({point.phase for point in points})
        legend = Text("  ".join(f"{MARKERS.get(phase, OTHER_MARKER)} {phase}" for phase in phases), palette.dim)
        slope = Text(f"slope {figure(peaks.gb_s, 'GB/s')}", palette.dim)
        roofline = moment.window.report.roofline
        self.footnote = f"decode at {percent(roofline.efficiency)} of its roof, grade {roofline.grade or 'n/a'}"
        return [
            spread(Text("↑ GFLOP/s"), legend, width),
            *plot.lines(palette.dim),
            spread(Text("→ FLOP/byte (counted)"), slope, width),
        ]
