"""One stage of one layer: what it is, and how its times are spread."""

import math

import numpy as np
from rich.text import Text

from llmtop.engine.analysis.hotspots import hotspot
from llmtop.tui.glyphs import buckets, fit, graph, labelled, those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane
from llmtop.tui.text import figure, percent, printable, scaled, size

AXIS_WIDTH = 7
LEAST_WIDTH_FOR_PLOTS = 40
LEAST_HEIGHT_FOR_PLOTS = 8
HISTOGRAM_MEDIANS = 3  # The histogram ends at this many medians, so that one stall does not squeeze it into a bar.
LEAST_SPAN_US = 0.01  # of the histogram, even if all calls took the same time


def column_chart(
    values: list[float], top: str, ends: tuple[str, str], height: int, colour: str, palette: Palette
) -> list[Text]:
    """Draw a column for each value, from zero. `top` names the largest value, and `ends` the first and last column."""
    rows = graph(values, len(values), height - 1)
    labels = [top, *[""] * (len(rows) - 2), "0"]
    lines = [
        Text.assemble((f"{label} ".rjust(AXIS_WIDTH), palette.dim), (row, colour))
        for label, row in zip(labels, rows, strict=True)
    ]
    first, last = ends
    ruler = fit(first + last.rjust(len(values) - len(first)), len(values))
    return [*lines, Text(" " * AXIS_WIDTH + ruler, palette.dim)]


class Detail(Pane):
    """Describes the stage that the heat map's cursor is on."""

    TITLE = "Stage"
    NEEDS = ("steps", "stages")
    TERMS = ("roof", "bound", "shape", "type", "kernel", "bytes", "GB/s", "GFLOP/s", "position", "*")
    identity: tuple[str, int | None, str] | None = None  # of that stage; the view sets it

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals = moment.totals
        palette = moment.palette
        number = next((n for n, stage in enumerate(totals.stages) if stage.identity == self.identity), None)
        if number is None or not totals.calls[number]:
            return self.say("Choose a cell of the heat map." if totals.steps else moment.nothing_traced)
        stage = totals.stages[number]
        row = hotspot(totals, stage.label, [number], moment.window.header.peaks)
        self.heading = f"Layers › {stage.label}" + ("" if stage.layer is None else f" › layer {stage.layer}")
        self.footnote = f"{moment.scope} · *counted from shapes"
        tensor = stage.tensors[0] if stage.tensors else None
        facts = [
            {
                "shape": " × ".join(map(str, tensor.shape)) if tensor else "no weights",
                "type": tensor.type if tensor else "n/a",
                "kernel": f"{stage.kernel} on {stage.device}",
                "bytes*": size(row.bytes_per_token),
                "FLOPs*": scaled(row.macs_per_token and 2 * row.macs_per_token, ""),
            },
            {
                "mean": figure(row.mean_us, "µs"),
                "min": figure(row.min_us, "µs"),
                "max": figure(row.max_us, "µs"),
                "GB/s": figure(row.gb_s),
                "roof": f"{percent(row.efficiency)} ({row.bound or 'n/a'})",
                "GFLOP/s": figure(row.gflop_s),
            },
        ]
        lines = []
        for line_of_facts in facts:
            parts = [labelled(name, printable(value), palette) for name, value in line_of_facts.items()]
            lines.append(those_that_fit(parts, width))
        if width >= LEAST_WIDTH_FOR_PLOTS and height >= LEAST_HEIGHT_FOR_PLOTS:
            lines += self.plots(moment, number, width, height - len(lines) - 1)
        return lines

    def plots(self, moment: Moment, number: int, width: int, height: int) -> list[Text]:
        """Draw a histogram of the stage's calls, and their times in order, under a line of captions."""
        palette = moment.palette
        colour = palette.group(moment.totals.stages[number].group)
        half = width // 2 - 1
        columns = half - AXIS_WIDTH
        ran = [
            (step.position, step.stage_ns[number] / 1e3)
            for step in moment.totals.steps
            if step.stage_ns is not None and number < len(step.stage_ns) and step.stage_ns[number]
        ]
        positions, times = np.array(ran).T  # The times are in µs.

        low = times.min()
        high = min(times.max(), HISTOGRAM_MEDIANS * float(np.median(times)))
        counts, edges = np.histogram(np.minimum(times, high), columns, (low, max(high, low + LEAST_SPAN_US)))
        ends = (figure(edges[0]), figure(edges[-1], "µs"))
        left = column_chart(counts.tolist(), f"{counts.max():,}", ends, height, colour, palette)

        calls = np.repeat(times, math.ceil(columns / len(times)))  # Each of a few calls takes several columns.
        longest = [float(calls[part].max()) for part in buckets(len(calls), columns)]
        ends = (f"{positions[0]:,.0f}", f"{positions[-1]:,.0f}")
        right = column_chart(longest, figure(max(longest)), ends, height, colour, palette)

        caption = "calls by µs" + (", slower ones in the last bar" if times.max() > high else "")
        captions = Text(f"{fit(caption, half)}  {fit('µs of each call, by position', half)}", palette.dim)
        return [captions, *(Text.assemble(a, "  ", b) for a, b in zip(left, right, strict=True))]
