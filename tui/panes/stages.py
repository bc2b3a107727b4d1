"""The stage table."""

from collections.abc import Callable

import numpy as np
from rich.text import Text

from engine.analysis.devices import ggml_name
from engine.analysis.totals import stage_matrix
from engine.records.stages import HOST
from tui.glyphs import bar, buckets, fit, graph
from tui.moment import Moment
from tui.panes.base import Pane, scrolled_to
from tui.panes.stage_rows import ORDERS, STAGE_DEPTH, Path, Row, colour_group, table_rows
from tui.text import figure, percent, printable, size

# heading: width, the least width of a pane that has it, and its text
COLUMNS: dict[str, tuple[int, int, Callable[[Row], str]]] = {
    "GB/s": (6, 38, lambda row: figure(row.figures.gb_s)),
    "GFLOP/s": (9, 78, lambda row: figure(row.figures.gflop_s)),
    "bytes*": (9, 94, lambda row: size(row.figures.bytes_per_token)),
    "roof": (6, 66, lambda row: percent(row.figures.efficiency)),
    "bound": (9, 104, lambda row: row.figures.bound or "n/a"),
}
DEVICE_WIDTH = 9


def devices_of(row: Row) -> str:
    """Name a row's device, or count them if it has several."""
    names = row.figures.device.split(" + ")
    if len(names) > 1:
        return f"on {len(names)}"
    return fit(printable(ggml_name(names[0])), DEVICE_WIDTH - 1).rstrip()


class Stages(Pane):
    TITLE = "Stages"
    NEEDS = ("steps", "stages")

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.parent_path: Path = ()
        self.trail: list[tuple[Path, Path]] = []  # the parents and selections that `back` returns to
        self.selected: Path = ()
        self.rows: list[Row] = []
        self.order, self.first, self.shown_focus = "time", 0, "all"

    @property
    def cursor(self) -> int:
        return next((number for number, row in enumerate(self.rows) if row.path == self.selected), 0)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        if moment.focus != self.shown_focus:
            self.shown_focus = moment.focus
            self.parent_path = ()
            self.trail = []
            self.selected = ()
        crumbs = dict.fromkeys(([moment.focus] if moment.focus != "all" else []) + list(self.parent_path))
        self.heading = " › ".join([self.TITLE, *crumbs])
        self.footnote = f"{moment.scope} · by {self.order}"
        at_top = not crumbs
        hint = [Text(fit(f" {printable(moment.how_to_step)}", width), moment.palette.dim)] if moment.how_to_step else []
        room = max(1, height - 1 - at_top - len(hint))
        self.rows = table_rows(moment, self.parent_path, self.order, room)
        if not self.rows:
            return self.say(f"No stage of {moment.focus} ran." if moment.totals.steps else moment.nothing_traced)
        self.first = scrolled_to(self.first, self.cursor, len(self.rows), room)
        if len(self.rows) > room:
            self.footnote += f" · {self.cursor + 1}/{len(self.rows)}"
        return self.table(moment, self.rows[self.first :][:room], width, at_top) + hint

    def table(self, moment: Moment, rows: list[Row], width: int, at_top: bool) -> list[Text]:
        palette = moment.palette
        totals = moment.totals
        change_width = 7 * bool(moment.baseline)
        has_devices = any(stage.device != HOST for stage in totals.stages)
        room = width - change_width - (DEVICE_WIDTH if has_devices else 0)
        columns = {name: (cells, text) for name, (cells, least, text) in COLUMNS.items() if room >= least}
        if has_devices:
            columns = {"device": (DEVICE_WIDTH, devices_of), **columns}
        if "bytes*" in columns:
            self.footnote += " · *counted"
        name_width = 13 if width < 60 else 22
        spare = width - name_width - 14 - change_width - sum(cells for cells, _ in columns.values())
        history_width = max(7, spare // 2 - 1) if spare >= 12 else 0
        bar_width = max(0, spare - 1 - history_width - bool(history_width))
        subject = " median of" if len(self.parent_path) == STAGE_DEPTH else " stage"
        heading = f"{subject:<{name_width}} ms/tok  share {'':<{bar_width}}" + (" change" if change_width else "")
        heading += "".join(name.rjust(cells) for name, (cells, _) in columns.items())
        if history_width:
            heading += " history"
        lines = [Text(heading[:width], palette.dim)]
        largest = max(row.figures.share for row in self.rows)
        per_token = stage_matrix(totals.steps, len(totals.stages)) / [[max(1, step.tokens)] for step in totals.steps]
        history = np.array([per_token[part].mean(0) for part in buckets(len(per_token), max(1, history_width))])
        for row in rows:
            colour = palette.group(colour_group(totals.stages[row.members[0]]))
            chosen = row is self.rows[self.cursor]
            times = history[:, row.members].sum(1)
            if not history[:, row.members].any(0).all():  # A device's stage is known only from stepped passes.
                times = np.zeros_like(times)
            change = moment.baseline.change(moment.phase, totals, row.members) if moment.baseline else None
            line = Text.assemble(
                ("▸" if chosen else " ", palette.accent),
                (
                    fit((" " if row.indented else "") + printable(row.path[-1]), name_width - 1),
                    colour + (" bold" if len(row.path) == 1 else ""),
                ),
                f"{figure(row.figures.ms_per_token):>7}{percent(row.figures.share, 1):>7} ",
                (bar(row.figures.share / largest, bar_width), palette.shade(colour, 0.6 if row.indented else 1)),
                (
                    percent(change, 0, "+").rjust(7) * bool(change_width),
                    palette.warm if (change or 0) > 0.05 else palette.text,
                ),
                "".join(text(row).rjust(cells) for cells, text in columns.values()),
                (
                    " " + graph(times.tolist(), history_width, top=max(times.max(), 2.5 * times.mean()))[0],
                    palette.shade(colour, 0.7),
                ),
            )
            if chosen and self.has_focus:
                line.stylize_before(f"on {palette.shade(palette.faint, 0.6)}")
            lines.append(line)
        rest = totals.unattributed_share
        ms = figure(totals.unattributed_ns / totals.tokens / 1e6 if totals.tokens else None)
        if at_top:
            lines.append(Text(f"{' unattributed':<{name_width}}{ms:>7}{percent(rest, 1):>7}", palette.dim))
        return lines

    def move(self, across: int, down: int) -> None:
        if across:
            (self.drill if across > 0 else self.back)()
        elif self.rows:
            self.selected = self.rows[min(max(self.cursor + down, 0), len(self.rows) - 1)].path

    def drill(self) -> None:
        if self.rows and len(path := self.rows[self.cursor].path) < 3:
            self.trail.append((self.parent_path, path))
            self.parent_path, self.selected = path, ()

    def back(self) -> None:
        if self.trail:
            self.parent_path, self.selected = self.trail.pop()

    def cycle(self) -> None:
        orders = list(ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]

    def pick(self, x: int, y: int) -> None:
        if y and self.first + y <= len(self.rows):
            if self.selected == (path := self.rows[self.first + y - 1].path):
                self.drill()
            else:
                self.selected = path
