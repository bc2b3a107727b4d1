"""The pane of the stage table. `stage_rows.py` selects its rows, and `stage_columns.py` lays them out."""

from rich.text import Text

from llmtop.tui.glyphs import fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane, clamp, next_after, scrolled_to
from llmtop.tui.panes.stage_columns import BYTES, TableLayout
from llmtop.tui.panes.stage_rows import LAYER_DEPTH, ORDERS, STAGE_DEPTH, Path, Row, table_rows
from llmtop.tui.text import printable

HEADING_ROWS = 1


class Stages(Pane):
    """Shows where a token's time goes, and drills from a group to its stages and on to their layers."""

    TITLE = "Stages"
    NEEDS = ("steps", "stages")
    TERMS = (
        "ms/tok", "share", "roof", "groups", "head", "output", "sample", "unattributed", "GB/s", "GFLOP/s", "bytes",
        "bound", "history", "median", "change", "*",
    )  # fmt: skip

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.parent_path: Path = ()  # of the row that the user has drilled into
        self.trail: list[tuple[Path, Path]] = []  # the parents and selections that `back` returns to
        self.selected: Path = ()
        self.rows: list[Row] = []
        self.first = 0  # the first row on screen
        self.order = "time"
        self.shown_focus = "all"

    @property
    def cursor(self) -> int:
        """The place of the selected row, which is kept by its path because the rows change their order."""
        return next((number for number, row in enumerate(self.rows) if row.path == self.selected), 0)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        self.follow_focus(moment.focus)
        breadcrumbs = self.breadcrumbs()
        self.heading = " › ".join([self.TITLE, *breadcrumbs])
        self.footnote = f"{moment.scope} · by {self.order}"

        shows_unattributed = not breadcrumbs
        room = height - HEADING_ROWS
        if shows_unattributed:
            room -= 1
        if moment.how_to_step:
            room -= 1
        room = max(1, room)

        self.rows = table_rows(moment, self.parent_path, self.order, room)
        if not self.rows:
            return self.say(f"No stage of {moment.focus} ran." if moment.totals.steps else moment.nothing_traced)
        self.first = scrolled_to(self.first, self.cursor, len(self.rows), room)
        if len(self.rows) > room:
            self.footnote += f" · {self.cursor + 1}/{len(self.rows)}"

        layout = TableLayout(moment, self.rows, width)
        if BYTES in layout.columns:
            self.footnote += " · *counted"
        lines = self.paint_rows(moment, layout, room)
        if shows_unattributed:
            lines.append(layout.unattributed())
        if moment.how_to_step:
            lines.append(Text(fit(f" {printable(moment.how_to_step)}", width), moment.palette.dim))
        return lines

    def follow_focus(self, focus: str) -> None:
        """Go back to the top of the table when the focus changes."""
        if focus != self.shown_focus:
            self.shown_focus = focus
            self.parent_path = ()
            self.trail = []
            self.selected = ()

    def breadcrumbs(self) -> list[str]:
        """Name the focus and the rows that were drilled into. A group that is also the focus is named once."""
        focus = [] if self.shown_focus == "all" else [self.shown_focus]
        return list(dict.fromkeys([*focus, *self.parent_path]))

    def paint_rows(self, moment: Moment, layout: TableLayout, room: int) -> list[Text]:
        """Paint the headings, and the rows that are on screen."""
        palette = moment.palette
        chosen = self.rows[self.cursor]
        lists_layers = len(self.parent_path) == STAGE_DEPTH
        lines = [layout.heading("median of" if lists_layers else "stage")]
        for row in self.rows[self.first :][:room]:
            line = layout.line(row, is_chosen=row is chosen)
            if row is chosen and self.has_focus:
                line.stylize_before(f"on {palette.shade(palette.faint, 0.6)}")
            lines.append(line)
        return lines

    def move(self, across: int, down: int) -> None:
        if across > 0:
            self.drill()
        elif across < 0:
            self.back()
        elif self.rows:
            self.selected = self.rows[clamp(self.cursor + down, 0, len(self.rows) - 1)].path

    def drill(self) -> None:
        if not self.rows:
            return
        path = self.rows[self.cursor].path
        if len(path) < LAYER_DEPTH:
            self.trail.append((self.parent_path, path))
            self.parent_path = path
            self.selected = ()

    def back(self) -> None:
        if self.trail:
            self.parent_path, self.selected = self.trail.pop()

    def cycle(self) -> None:
        self.order = next_after(self.order, list(ORDERS))

    def pick(self, x: int, y: int) -> None:
        number = self.first + y - HEADING_ROWS
        if y < HEADING_ROWS or number >= len(self.rows):
            return
        path = self.rows[number].path
        if path == self.selected:  # A second click opens the row.
            self.drill()
        else:
            self.selected = path
