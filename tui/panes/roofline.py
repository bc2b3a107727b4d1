"""Each stage's speed against its arithmetic intensity, under the measured roofs."""

from math import log10

from rich.text import Text

from engine.analysis.focus import in_focus
from engine.analysis.results import Hotspot
from tui.glyphs import those_that_fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.text import figure, percent

LEAST_SHARE = 0.005
MARKERS = {"decode": "●", "prefill": "▲"}
AXIS = 6


def is_shown(row: Hotspot, focus: str) -> bool:
    return in_focus(row, focus) and row.device == "cpu" and (row.share >= LEAST_SHARE or focus != "all")


class Roofline(Pane):
    TITLE = "Roofline"
    NEEDS = ("steps", "stages")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        from tui.plots import Canvas  # plotext is slow to import

        peaks = moment.window.header.peaks
        report = moment.window.report
        palette = moment.palette
        points = [
            (log10(row.intensity), log10(row.gflop_s), row, phase)
            for phase, figures in report.measured_phases().items()
            for row in figures.stages
            if row.intensity and row.gflop_s and is_shown(row, moment.focus)
        ]
        if peaks is None or not points or height < 6 or width < 30:
            return self.say(
                report.roofline.note or "No traced stage in this focus does arithmetic, or there is no room."
            )
        slope = log10(peaks.gb_s)
        roofs = {"float": log10(peaks.gflop_s), "integer": log10(peaks.integer_gop_s)}
        xs = [point[0] for point in points]
        ys = [point[1] for point in points]
        left = min(*xs, 0) - 0.2
        right = max(*xs, max(roofs.values()) - slope) + 0.9
        bottom = min(*ys, left + slope) - 0.2
        top = max(*ys, *roofs.values()) + 0.25
        canvas = Canvas(width, height - 1, palette)
        columns = width - AXIS - 1
        rows = height - 3
        canvas.axis("x", left, right, logarithmic=True)
        canvas.axis("y", bottom, top, logarithmic=True)
        for roof in roofs.values():
            canvas.line([left, max(left, roof - slope), right], [min(roof, left + slope), roof, roof], palette.dim)

        def cell(x: float, y: float) -> tuple[int, int]:
            return round((x - left) / (right - left) * columns), round((y - bottom) / (top - bottom) * rows)

        taken = {cell(x, y) for x, y, *_ in points}

        def write(column: int, row: int, text: str, colour: str) -> bool:
            cells = {(column + offset, row) for offset in range(len(text) + 1)}
            if not cells.isdisjoint(taken) or not (0 <= row <= rows and 0 <= column <= columns - len(text)):
                return False
            taken.update(cells)
            canvas.label(left + column / columns * (right - left), bottom + row / rows * (top - bottom), text, colour)
            return True

        for name, roof in roofs.items():
            text = f"{name} {figure(10**roof)}"
            write(columns - len(text), cell(right, roof)[1], text, palette.dim)
        for x, y, row, _ in sorted(points, key=lambda point: -point[2].share):
            column, line = cell(x, y)
            places = (
                (column + 2 + shift, line - down) for down in (0, 1, 2, -1, 3) for shift in (0, 1, -len(row.name) - 3)
            )
            any(write(*place, row.name, palette.group(row.group)) for place in places)
        for x, y, row, phase in points:
            canvas.points([x], [y], palette.group(row.group), MARKERS.get(phase, "■"))
        legend = [f"{MARKERS.get(phase, '■')} {phase}" for phase in dict.fromkeys(point[3] for point in points)]
        legend += ["GFLOP/s against FLOP/byte*", f"slope {figure(peaks.gb_s, 'GB/s')}"]
        efficiency = percent(report.roofline.efficiency)
        grade = report.roofline.grade or "n/a"
        self.footnote = f"decode at {efficiency} of its roof, grade {grade} · *counted"
        return [those_that_fit([Text(words, palette.dim) for words in legend], width), *canvas.lines()]
