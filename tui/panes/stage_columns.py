"""The columns of the stage table: which of them fit a pane, and how a row is painted in them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rich.text import Text

from llmtop.engine.analysis.devices import ggml_name
from llmtop.engine.analysis.totals import Totals, stage_matrix
from llmtop.engine.records.stages import HOST
from llmtop.tui.glyphs import bar, buckets, fit, graph
from llmtop.tui.moment import Moment
from llmtop.tui.panes.stage_rows import GROUP_DEPTH, Row, colour_group
from llmtop.tui.text import figure, percent, printable, size

WIDE_PANE = 60
NAME_WIDTH = 13  # with the cursor's mark
WIDE_NAME_WIDTH = 22
TIME_WIDTH = 7
SHARE_WIDTH = 7
CHANGE_WIDTH = 7
DEVICE_WIDTH = 9
LEAST_HISTORY_WIDTH = 7  # that of its heading
LEAST_SPARE_FOR_HISTORY = 12  # With less, the bar takes all the spare width.
HISTORY_HEADROOM = 2.5  # The scale reaches this many means at least, so that a steady stage looks flat and low.
NOTABLE_SLOWDOWN = 0.05  # against the baseline


class Column(NamedTuple):
    """A column of figures that is left out of a narrow pane."""

    heading: str
    width: int
    least_pane_width: int
    text: Callable[[Row], str]


def devices_of(row: Row) -> str:
    """Name a row's device, or count them if it has several."""
    names = row.figures.device.split(" + ")
    if len(names) > 1:
        return f"on {len(names)}"
    return fit(printable(ggml_name(names[0])), DEVICE_WIDTH - 1).rstrip()


DEVICE = Column("device", width=DEVICE_WIDTH, least_pane_width=0, text=devices_of)
BYTES = Column("bytes*", width=9, least_pane_width=94, text=lambda row: size(row.figures.bytes_per_token))
COLUMNS = (
    Column("GB/s", width=6, least_pane_width=38, text=lambda row: figure(row.figures.gb_s)),
    Column("GFLOP/s", width=9, least_pane_width=78, text=lambda row: figure(row.figures.gflop_s)),
    BYTES,
    Column("roof", width=6, least_pane_width=66, text=lambda row: percent(row.figures.efficiency)),
    Column("bound", width=9, least_pane_width=104, text=lambda row: row.figures.bound or "n/a"),
)


def columns_that_fit(totals: Totals, width: int) -> list[Column]:
    """Choose the columns for a width. The device comes first, once any stage runs off the processor."""
    columns = []
    if any(stage.device != HOST for stage in totals.stages):
        columns.append(DEVICE)
        width -= DEVICE.width
    return columns + [column for column in COLUMNS if width >= column.least_pane_width]


def stage_history(totals: Totals, width: int) -> np.ndarray:
    """Give the mean time for a token over the steps, as [stretch of steps, stage], in at most `width` stretches."""
    tokens = [[max(1, step.tokens)] for step in totals.steps]
    per_token = stage_matrix(totals.steps, len(totals.stages)) / tokens
    return np.array([per_token[part].mean(0) for part in buckets(len(per_token), max(1, width))])


class TableLayout:
    """Lays the table out for one moment and width, and paints its lines.

    From the left: name, ms/tok, share, the share's bar, change against a baseline, the columns that fit, and history.
    """

    def __init__(self, moment: Moment, rows: list[Row], width: int) -> None:
        self.moment = moment
        self.width = width
        self.name_width = NAME_WIDTH if width < WIDE_PANE else WIDE_NAME_WIDTH
        change_width = CHANGE_WIDTH if moment.baseline else 0
        self.columns = columns_that_fit(moment.totals, width - change_width)

        # The bar and the history share what is left, and a space stands before each.
        spare = width - self.name_width - TIME_WIDTH - SHARE_WIDTH - change_width
        spare -= sum(column.width for column in self.columns)
        self.history_width = 0
        if spare >= LEAST_SPARE_FOR_HISTORY:
            self.history_width = max(LEAST_HISTORY_WIDTH, spare // 2 - 1)
            spare -= self.history_width + 1
        self.bar_width = max(0, spare - 1)

        self.largest_share = max(row.figures.share for row in rows)
        self.history = stage_history(moment.totals, self.history_width)

    def heading(self, subject: str) -> Text:
        """Paint the line of headings. `subject` stands above the names."""
        text = f" {subject}".ljust(self.name_width) + "ms/tok".rjust(TIME_WIDTH) + "share".rjust(SHARE_WIDTH)
        text += " " + " " * self.bar_width
        if self.moment.baseline:
            text += "change".rjust(CHANGE_WIDTH)
        text += "".join(column.heading.rjust(column.width) for column in self.columns)
        if self.history_width:
            text += " history"
        return Text(text[: self.width], self.moment.palette.dim)

    def line(self, row: Row, *, is_chosen: bool) -> Text:
        palette = self.moment.palette
        colour = palette.group(colour_group(self.moment.totals.stages[row.members[0]]))
        name = (" " if row.indented else "") + printable(row.path[-1])
        name_style = f"{colour} bold" if len(row.path) == GROUP_DEPTH else colour
        share_bar = bar(row.figures.share / self.largest_share, self.bar_width)
        return Text.assemble(
            ("▸" if is_chosen else " ", palette.accent),
            (fit(name, self.name_width - 1), name_style),
            time_and_share(row.figures.ms_per_token, row.figures.share) + " ",
            (share_bar, palette.shade(colour, 0.6 if row.indented else 1)),
            self.change(row),
            "".join(column.text(row).rjust(column.width) for column in self.columns),
            (" " + self.sparkline(row), palette.shade(colour, 0.7)),
        )

    def unattributed(self) -> Text:
        """Paint the line of the time that no stage accounts for."""
        totals = self.moment.totals
        ms = totals.unattributed_ns / totals.tokens / 1e6 if totals.tokens else None
        text = " unattributed".ljust(self.name_width) + time_and_share(ms, totals.unattributed_share)
        return Text(text, self.moment.palette.dim)

    def change(self, row: Row) -> tuple[str, str]:
        """Give the text and the style of a row's change against the baseline, if there is a baseline."""
        moment = self.moment
        if not moment.baseline:
            return "", ""
        change = moment.baseline.change(moment.phase, moment.totals, row.members)
        is_slower = change is not None and change > NOTABLE_SLOWDOWN
        return percent(change, 0, "+").rjust(CHANGE_WIDTH), moment.palette.warm if is_slower else moment.palette.text

    def sparkline(self, row: Row) -> str:
        """Draw a row's time over the steps."""
        by_member = self.history[:, row.members]
        times = by_member.sum(1)
        if not by_member.any(0).all():  # A device's stage is known only from stepped passes.
            times = np.zeros_like(times)
        top = max(times.max(), HISTORY_HEADROOM * times.mean())
        return graph(times.tolist(), self.history_width, top=top)[0]


def time_and_share(ms: float | None, share: float | None) -> str:
    return figure(ms).rjust(TIME_WIDTH) + percent(share, 1).rjust(SHARE_WIDTH)
