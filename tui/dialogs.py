"""The box for a new prompt."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Input


class PromptBox(ModalScreen[str]):
    """Asks for a prompt, and gives it to its caller unless the user cancels."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def compose(self) -> ComposeResult:
        box = Input(placeholder="Type a prompt")
        box.border_title = "New prompt"
        box.border_subtitle = "enter runs it · escape cancels"
        yield box

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self.is_active:
            self.dismiss(event.value)
