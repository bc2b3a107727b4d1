"""One stage of one layer: what it is, and how its times are spread."""

import numpy as np
from rich.text import Text

from engine.analysis.hotspots import hotspot
from tui.glyphs import buckets, fit, graph, labelled, those_that_fit
from tui.moment import Moment
from tui.palette import Palette
from tui.panes.base import Pane
from tui.text import figure, percent, printable, scaled, size

AXIS_WIDTH = 7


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
    TITLE = "Stage"
    NEEDS = ("steps", "stages")
    identity: tuple[str, int | None, str] | None = None

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals, palette = moment.totals, moment.palette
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
        lines = [those_that_fit([labelled(k, printable(v), palette) for k, v in some.items()], width) for some in facts]
        return (
            lines + self.plots(moment, number, width, height - len(lines) - 1) if height >= 8 and width >= 40 else lines
        )

    def plots(self, moment: Moment, number: int, width: int, height: int) -> list[Text]:
        """Draw a histogram of the stage's calls, and their times in order."""
        palette, half = moment.palette, width // 2 - 1
        colour = palette.group(moment.totals.stages[number].group)
        ran = [
            (s.position, s.stage_ns[number] / 1e3)
            for s in moment.totals.steps
            if s.stage_ns is not None and s.stage_ns[number:][:1].any()
        ]
        positions, times = np.array(ran).T
        low = times.min()
        high = min(times.max(), 3 * float(np.median(times)))
        columns = half - AXIS_WIDTH
        counts, edges = np.histogram(np.minimum(times, high), columns, (low, max(high, low + 0.01)))
        ends = (figure(edges[0]), figure(edges[-1], "µs"))
        left = column_chart(counts.tolist(), f"{counts.max():,}", ends, height, colour, palette)
        calls = np.repeat(times, -(-columns // len(times)))  # Each of a few calls takes several columns.
        longest = [float(calls[part].max()) for part in buckets(len(calls), columns)]
        ends = (f"{positions[0]:,.0f}", f"{positions[-1]:,.0f}")
        right = column_chart(longest, figure(max(longest)), ends, height, colour, palette)
        caption = "calls by µs" + (", slower ones in the last bar" if times.max() > high else "")
        captions = Text(f"{fit(caption, half)}  {fit('µs of each call, by position', half)}", palette.dim)
        return [captions, *(Text.assemble(a, "  ", b) for a, b in zip(left, right, strict=True))]
