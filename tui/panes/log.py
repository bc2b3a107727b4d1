"""What the program that llmtop started has printed."""

from collections.abc import Sequence
from functools import lru_cache

from rich.cells import chop_cells
from rich.text import Text

from llmtop.engine.analysis.wording import counted
from llmtop.engine.common.redaction import redacted
from llmtop.tui.keys import PLACES_A_PAGE
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane, clamp
from llmtop.tui.text import printable


@lru_cache(maxsize=256)
def rows_of(line: str, width: int) -> list[str]:
    """Make a line safe to show and to share in a screenshot, and break it to fit."""
    return chop_cells(printable(redacted(line).expandtabs()), max(2, width)) or [""]


class Log(Pane):
    """Follows the end of the output. Once it is scrolled back, it holds still."""

    TITLE = "Log"
    NEEDS = ("log",)
    TERMS = ("log",)
    IS_QUICK = True

    def __init__(self, output: Sequence[str], classes: str = "") -> None:
        super().__init__(classes)
        self.output = output
        self.held: list[str] = []  # the output as it was when scrolling began
        self.lines_back = 0

    def content(self, moment: Moment | None, waiting: str, width: int, height: int) -> list[Text]:
        """The log needs no moment: it is most wanted when nothing has been measured."""
        lines = self.held[: -self.lines_back] if self.lines_back else self.output
        self.footnote = f"{counted(self.lines_back, 'line')} back" if self.lines_back else "following"
        if not lines:
            return self.say("The program has printed nothing yet.")
        rows: list[str] = []
        for line in reversed(lines):
            rows = rows_of(line, width) + rows
            if len(rows) >= height:
                break
        return [Text(row) for row in rows[-height:]]

    def move(self, across: int, down: int) -> None:
        if not self.lines_back:
            self.held = list(self.output)
        # The first lines of the output should fill the pane, and not stand alone in it.
        most_lines_back = len(self.held) - max(1, self.lines_on_first_page())
        self.lines_back = clamp(self.lines_back - down, 0, most_lines_back)

    def lines_on_first_page(self) -> int:
        """Count the lines at the start of the held output that fit in the pane once they are broken into rows."""
        rows = 0
        for count, line in enumerate(self.held):
            rows += len(rows_of(line, self.size.width))
            if rows > self.size.height:
                return count
        return len(self.held)

    def jump(self, places: int) -> None:
        """Scroll for a key that elsewhere moves through time: by a line, by a page, or to either end."""
        if 1 < abs(places) <= PLACES_A_PAGE:
            page = max(1, self.size.height // 2)
            places = page if places > 0 else -page
        self.move(0, places)
