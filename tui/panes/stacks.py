"""Columns of time, stacked by group: against position, and against layer."""

from itertools import groupby

import numpy as np
from rich.text import Text

from llmtop.engine.analysis.focus import in_focus
from llmtop.engine.analysis.hotspots import gather
from llmtop.engine.analysis.totals import stage_matrix
from llmtop.engine.records.stages import GROUPS, Stage
from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import buckets, spread, those_that_fit
from llmtop.tui.moment import Moment, Window
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane, clamp
from llmtop.tui.text import figure

AXIS_WIDTH = 6
WIDEST_BAR = 6
LEGEND_ROWS = 1
LEGEND_MARGIN = "  "  # on each side, towards the ends of the x axis
LAST_END_WIDTH = 8  # is kept free after the legend, even if the bars end sooner
LEVELS_A_ROW = 2  # A half block splits a cell in two.
TOKENS_A_COLUMN = 4  # A longer run is thinned out to this, which bounds the cost of a redraw.
STACKING_ORDER: tuple[str, ...] = tuple(dict.fromkeys(("mlp", "attn", "head", *GROUPS)))  # from the bottom up

Times = dict[str, np.ndarray]  # for each group, its ms at each point of the x axis


def whole_levels(bars: np.ndarray) -> np.ndarray:
    """Round [bar, group] by largest remainder, so that a tiny group does not take the level that is left over."""
    floors = np.floor(bars)
    spare_levels = np.round(bars.sum(1)) - floors.sum(1)
    rank_of_remainder = (floors - bars).argsort(1).argsort(1)  # 0 for the largest
    rounded: np.ndarray = np.where(rank_of_remainder < spare_levels[:, None], floors + 1, floors)
    return rounded


def mean_bars(ms: Times, most_bars: int) -> np.ndarray:
    """Average neighbouring points until there are few enough, and give [bar, group]."""
    table = np.array(list(ms.values()))  # [group, point]
    means = [table[:, part].mean(1) for part in buckets(table.shape[1], most_bars)]
    return np.array(means).reshape(-1, len(ms))


def groups_by_cell(bars: np.ndarray, top: float, rows: int) -> np.ndarray:
    """Give the group that fills each half of each cell, as [row from the top, upper or lower half, bar].

    Above the end of a bar, the number is one more than that of the last group.
    """
    levels = LEVELS_A_ROW * rows
    group_ends = whole_levels(bars * (levels / top)).cumsum(1)  # [bar, group]
    level_middles = np.arange(levels)[::-1] + 0.5
    groups_below: np.ndarray = (level_middles[:, None, None] > group_ends).sum(2)  # [level, bar]
    return groups_below.reshape(rows, LEVELS_A_ROW, -1)


def half_blocks(upper_colour: str, lower_colour: str) -> tuple[str, str]:
    """Give the glyph and the style of a cell with two colours. An empty half has none."""
    if not lower_colour:
        return " ", ""
    if not upper_colour:
        return "▄", lower_colour
    if upper_colour == lower_colour:
        return "█", lower_colour
    return "▄", f"{lower_colour} on {upper_colour}"


def append_cells(line: Text, uppers: list[int], lowers: list[int], colours: list[str], bar_width: int) -> None:
    """Paint one row of all the bars. Bars that are wider than a cell have a space between them."""
    for (upper, lower), alike in groupby(zip(uppers, lowers, strict=True)):
        glyph, style = half_blocks(colours[upper], colours[lower])
        count = len(list(alike))
        if bar_width == 1:
            line.append(glyph * count, style)
        else:
            line.append_tokens([(glyph * (bar_width - 1), style), (" ", None)] * count)


def x_axis(groups: list[str], ends: tuple[str, str], bars_width: int, width: int, palette: Palette) -> Text:
    """Name the first and the last bar, with the legend between them."""
    first, last = ends
    swatches = [Text(f"■ {group}", palette.group(group)) for group in groups]
    room = width - AXIS_WIDTH - len(first) - len(last) - 2 * len(LEGEND_MARGIN)
    left = Text.assemble(" " * AXIS_WIDTH, (first, palette.dim), LEGEND_MARGIN, those_that_fit(swatches, room, " "))
    wanted_width = max(left.cell_len + LAST_END_WIDTH, AXIS_WIDTH + bars_width)
    return spread(left, Text(last, palette.dim), min(width, wanted_width))


def stacked_chart(ms: Times, ends: tuple[str, str], width: int, height: int, palette: Palette) -> list[Text]:
    """Draw the groups' times on top of each other. `ends` names the first and the last point."""
    rows = max(1, height - LEGEND_ROWS)
    bars = mean_bars(ms, width - AXIS_WIDTH)
    bar_width = clamp((width - AXIS_WIDTH) // max(1, len(bars)), 1, WIDEST_BAR)
    top = float(bars.sum(1).max(initial=1e-9))  # never zero, since it is divided by
    colours = [*map(palette.group, ms), ""]
    label_by_row = {0: figure(top), 1: "ms"}
    lines = []
    for y, (uppers, lowers) in enumerate(groups_by_cell(bars, top, rows).tolist()):
        label = label_by_row.get(y, "") + " "
        line = Text.assemble((label.rjust(AXIS_WIDTH), palette.dim))
        append_cells(line, uppers, lowers, colours, bar_width)
        lines.append(line)
    return [*lines, x_axis(list(ms), ends, bar_width * len(bars), width, palette)]


def traced_tokens(window: Window) -> list[Step]:
    """List the traced decode steps of the present run that have the present settings."""
    run = window.now.step.run
    alike = (entry.step for entry in window.past if entry.header.settings is window.header.settings)
    return [step for step in alike if step.run == run and step.phase == "decode" and step.stage_ns is not None]


class LatencyByPosition(Pane):
    """Shows how a token's time grows as the context fills, and in which group."""

    TITLE = "Latency by position"
    NEEDS = ("steps", "stages")
    TERMS = ("position", "groups", "head", "sample")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        stages = moment.window.header.stages
        steps = traced_tokens(moment.window)
        stride = len(steps) // (TOKENS_A_COLUMN * width) + 1
        steps = steps[::stride]

        members: dict[str, list[int]] = {group: [] for group in STACKING_ORDER}
        for number, stage in enumerate(stages):
            if in_focus(stage, moment.focus):
                members[stage.group].append(number)
        if not steps or not any(members.values()):
            return self.say("No traced token in this run yet.")

        stage_ms = stage_matrix(steps, len(stages)) / 1e6  # [step, stage]
        ms = {group: stage_ms[:, numbers].sum(1) for group, numbers in members.items() if numbers}
        self.footnote = f"{len(steps):,} traced tokens of this run"
        ends = (f"position {steps[0].position:,}", f"{steps[-1].position:,}")
        return stacked_chart(ms, ends, width, height, moment.palette)


class TimeByLayer(Pane):
    """Shows the median time of each layer, by group."""

    TITLE = "Time by layer"
    NEEDS = ("steps", "stages")
    TERMS = ("median", "groups")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals = moment.totals

        def is_shown(stage: Stage) -> bool:
            return stage.layer is not None and in_focus(stage, moment.focus)

        members = gather(totals, lambda stage: (str(stage.group), stage.layer or 0), is_shown)
        self.heading = self.TITLE
        if not members and moment.how_to_step:
            return self.say("A device's layers are timed as a whole.")
        if not members:
            return self.say("No layer has a stage in this focus." if totals.steps else moment.nothing_traced)
        if moment.how_to_step:
            self.heading += ", on the processor only"
        self.footnote = f"medians · {moment.scope}"

        last_layer = max(layer for _, layer in members)
        stage_ms = totals.median_ns / 1e6 / max(1, totals.tokens)
        ms: Times = {}
        for group in STACKING_ORDER:
            times = np.array([stage_ms[members.get((group, layer), [])].sum() for layer in range(last_layer + 1)])
            if times.any():
                ms[group] = times
        return stacked_chart(ms, ("layer 0", str(last_layer)), width, height, moment.palette)
