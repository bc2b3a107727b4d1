"""Columns of time, stacked by group: against position, and against layer."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from rich.text import Text

from engine.analysis.focus import in_focus
from engine.analysis.hotspots import gather
from engine.analysis.totals import stage_matrix
from engine.records.stages import GROUPS
from tui.glyphs import buckets, spread, those_that_fit
from tui.moment import Moment
from tui.palette import Palette
from tui.panes.base import Pane
from tui.text import figure

AXIS = 6
ORDER: tuple[str, ...] = tuple(dict.fromkeys(("mlp", "attn", "head", *GROUPS)))


def whole_levels(bars: np.ndarray) -> np.ndarray:
    """Rounds [bar, group] by largest remainder, so that a tiny group does not take the level that is left over."""
    floors = np.floor(bars)
    spare = np.round(bars.sum(1)) - floors.sum(1)
    places = (floors - bars).argsort(1).argsort(1)
    rounded: np.ndarray = floors + (places < spare[:, None])
    return rounded


def stacked(ms: dict[str, np.ndarray], ends: Sequence[str], width: int, height: int, palette: Palette) -> list[Text]:
    """Each cell holds two levels, as half blocks."""
    names, rows = list(ms), max(1, height - 1)
    table = np.array(list(ms.values()))
    bars = np.array([table[:, part].mean(1) for part in buckets(table.shape[1], width - AXIS)]).reshape(-1, len(ms))
    top = float(bars.sum(1).max(initial=1e-9))
    tops = whole_levels(bars * (2 * rows / top)).cumsum(1)
    each = max(1, min(6, (width - AXIS) // max(1, len(tops))))
    levels = np.arange(2 * rows)[::-1] + 0.5
    colours = [*map(palette.group, names), ""]
    lines = []
    for y, (uppers, lowers) in enumerate((levels[:, None, None] > tops).sum(2).reshape(rows, 2, -1).tolist()):
        line = Text.assemble((f"{figure(top) if y == 0 else 'ms' if y == 1 else '':>{AXIS - 1}} ", palette.dim))
        for (upper, lower), alike in groupby(zip(uppers, lowers, strict=True)):
            above, below = colours[upper], colours[lower]
            glyph = " " if not below else "█" if above == below else "▄"
            style = below + (f" on {above}" if above and above != below else "")
            count = len([*alike])
            if each == 1:
                line.append(glyph * count, style)
            else:
                line.append_tokens([(glyph * (each - 1), style), (" ", None)] * count)
        lines.append(line)
    legend = those_that_fit(
        [Text(f"■ {name}", palette.group(name)) for name in names], width - AXIS - len("".join(ends)) - 4, " "
    )
    left = Text.assemble(" " * AXIS, (ends[0], palette.dim), "  ", legend)
    return [
        *lines,
        spread(left, Text(ends[1], palette.dim), min(width, max(left.cell_len + 8, AXIS + each * len(tops)))),
    ]


class LatencyByPosition(Pane):
    TITLE = "Latency by position"
    NEEDS = ("steps", "stages")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        header = moment.window.header
        alike = (e.step for e in moment.window.past if e.header.settings is header.settings)
        run = moment.window.now.step.run
        steps = [step for step in alike if step.run == run and step.phase == "decode" and step.stage_ns is not None]
        steps = steps[:: len(steps) // (4 * width) + 1]
        chosen = {
            group: [stage.group == group and in_focus(stage, moment.focus) for stage in header.stages]
            for group in ORDER
        }
        if not steps or not any(map(any, chosen.values())):
            return self.say("No traced token in this run yet.")
        matrix = stage_matrix(steps, len(header.stages)) / 1e6
        self.footnote = f"{len(steps):,} traced tokens of this run"
        ms = {group: matrix[:, mask].sum(1) for group, mask in chosen.items() if any(mask)}
        return stacked(
            ms, (f"position {steps[0].position:,}", f"{steps[-1].position:,}"), width, height, moment.palette
        )


class TimeByLayer(Pane):
    TITLE = "Time by layer"
    NEEDS = ("steps", "stages")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals = moment.totals
        members = gather(
            totals, lambda s: (str(s.group), s.layer or 0), lambda s: s.layer is not None and in_focus(s, moment.focus)
        )
        self.heading = self.TITLE
        if not members and moment.how_to_step:
            return self.say("A device's layers are timed as a whole.")
        if not members:
            return self.say("No layer has a stage in this focus." if totals.steps else moment.nothing_traced)
        layers = range(1 + max(layer for _, layer in members))
        stage_ms = totals.median_ns / 1e6 / max(1, totals.tokens)
        ms = {group: np.array([stage_ms[members.get((group, n), [])].sum() for n in layers]) for group in ORDER}
        self.footnote = f"medians · {moment.scope}"
        if moment.how_to_step:
            self.heading += ", on the processor only"
        ms = {group: times for group, times in ms.items() if times.any()}
        return stacked(ms, ("layer 0", str(layers[-1])), width, height, moment.palette)
