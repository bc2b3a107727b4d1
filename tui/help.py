"""The help: what the figures of one pane mean, and the keys."""

import textwrap
from collections.abc import Sequence

from rich.text import Text

from llmtop.tui.glossary import MEANINGS
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane

NAMES_WIDTH = 9
LONGEST_LINE = 130


def in_columns(entries: Sequence[Text], width: int) -> list[Text]:
    """Fill as many columns as fit, each from top to bottom. Rich's `Columns` takes longer than a key may."""
    for rows in range(1, len(entries) + 1):
        columns = [entries[first : first + rows] for first in range(0, len(entries), rows)]
        widths = [max(entry.cell_len for entry in column) + 1 for column in columns]
        if sum(widths) - 1 <= width:
            break
    lines = [Text() for _ in range(rows)]
    for column, column_width in zip(columns, widths, strict=True):
        for line, entry in zip(lines, column, strict=False):
            line.append_text(entry)
            line.append(" " * (column_width - entry.cell_len))
    return lines


def definitions(terms: Sequence[str], width: int) -> list[Text]:
    """Lay out terms in a column, with their meanings wrapped beside them."""
    term_width = max(map(len, terms), default=0)
    lines = []
    for term in terms:
        for number, row in enumerate(textwrap.wrap(MEANINGS[term], max(1, width - term_width - 2))):
            label = term if number == 0 else ""
            lines.append(Text.assemble((label.rjust(term_width), "bold"), "  ", row))
    return lines


class Help(Pane, can_focus=False):
    """Covers the dashboard while it is open. A screen of its own would take longer to mount than a key may."""

    TITLE = "Help"
    NEEDS = ()

    def __init__(self) -> None:
        super().__init__()
        self.display = False
        self.panes: list[Pane] = []  # those on screen, beginning with the one that is explained
        self.keys: Sequence[tuple[str, str]] = []
        self.first_key_row = 0

    def open(self, panes: list[Pane], keys: Sequence[tuple[str, str]]) -> None:
        """Explain the first of these panes, and list the keys, each as its names and its meaning."""
        self.panes = panes
        self.keys = keys
        self.offset_rows = 0
        self.display = True

    def content(self, moment: Moment | None, waiting: str, width: int, height: int) -> list[Text]:
        """Give the terms of the first pane, and then the keys. The help needs no moment."""
        width = min(width, LONGEST_LINE)
        lines = []
        if self.panes:
            pane = self.panes[0]
            self.heading = f"{self.TITLE} › {pane.TITLE}"
            lines = [*definitions(pane.TERMS, width), Text()]
        self.first_key_row = len(lines)
        self.footnote = "k keys · tab next pane · arrows scroll · escape closes"
        entries = [Text.assemble((f"{names:>{NAMES_WIDTH}} ", "bold"), meaning) for names, meaning in self.keys]
        return [*lines, Text("Keys", "bold underline"), *in_columns(entries, width)]

    def press(self, key: str) -> None:
        """Act on a key. While the help is open, no key reaches the panes."""
        match key:
            case "escape" | "q" | "question_mark":
                self.display = False
            case "k":
                self.offset_rows = self.first_key_row
            case "tab":
                self.panes = self.panes[1:] + self.panes[:1]
                self.offset_rows = 0
            case "shift+tab":
                self.panes = self.panes[-1:] + self.panes[:-1]
                self.offset_rows = 0
            case "down":
                self.offset_rows += 1
            case "up":
                self.offset_rows -= 1
            case "pagedown" | "space":
                self.offset_rows += self.size.height
            case "pageup":
                self.offset_rows -= self.size.height
