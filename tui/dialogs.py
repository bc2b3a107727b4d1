"""The help, and the box for a new prompt."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Size
from textual.screen import ModalScreen
from textual.widgets import Input

from tui.panes.base import Lines

NAMES_WIDTH = 9
NOTE = "Times are measured. Bytes and FLOPs are counted from shapes."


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


class KeyList(Lines):
    """The keys and their meanings, laid out for the width that there is."""

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.entries = [Text.assemble((f"{names:>{NAMES_WIDTH}} ", "bold"), meaning) for names, meaning in keys]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        note = Text(NOTE, "dim").wrap(self.app.console, max(1, width))
        self.lines = [*in_columns(self.entries, width), *note]
        return len(self.lines)


class Help(ModalScreen[None]):
    """Lists the keys. It hides the dashboard, since dimming every cell behind it would take a tenth of a second."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark", "dismiss")]

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.keys = keys

    def compose(self) -> ComposeResult:
        with VerticalScroll() as box:
            box.border_title, box.border_subtitle = "Keys", "escape closes"
            yield KeyList(self.keys)


class PromptBox(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def compose(self) -> ComposeResult:
        box = Input(placeholder="Type a prompt")
        box.border_title, box.border_subtitle = "New prompt", "enter runs it · escape cancels"
        yield box

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.is_active:
            self.dismiss(event.value)
