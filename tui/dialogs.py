"""The help, and the box for a new prompt."""

from collections.abc import Sequence
from typing import ClassVar

from rich.columns import Columns
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark", "dismiss")]

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self.keys = keys

    def compose(self) -> ComposeResult:
        entries = [Text.assemble((f"{names:>9} ", "bold"), meaning) for names, meaning in self.keys]
        with VerticalScroll() as box:
            box.border_title, box.border_subtitle = "Keys", "escape closes"
            yield Static(Columns(entries, column_first=True, padding=(0, 1)))
            yield Static(Text("Times are measured. Bytes and FLOPs are counted from shapes.", "dim"))


class PromptBox(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def compose(self) -> ComposeResult:
        box = Input(placeholder="Type a prompt")
        box.border_title, box.border_subtitle = "New prompt", "enter runs it · escape cancels"
        yield box

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.is_active:
            self.dismiss(event.value)
