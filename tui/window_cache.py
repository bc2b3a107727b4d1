"""Keeps the analysis that is on screen for as long as it holds."""

from tui.moment import Window
from tui.sources import Source


class WindowCache:
    """Holds the latest `Window` of a source, and makes a new one only when that would show something else."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.window: Window | None = None
        self.window_key: object = None  # what the window was made from
        self.choice: tuple[int | None, int | None] = (None, None)  # the selected place and the chosen model

    def moment_key(self) -> tuple[object, ...]:
        """Give a value that changes whenever there is something new to show."""
        history = self.source.history
        return history.added, history.arrived, history.selected, history.chosen_model, self.source.log_bytes

    def has_moved(self) -> bool:
        """Tell whether the user has chosen another place or model since `note_choice`."""
        history = self.source.history
        return self.choice != (history.selected, history.chosen_model)

    def note_choice(self) -> None:
        history = self.source.history
        self.choice = (history.selected, history.chosen_model)

    def can_answer_a_key(self) -> bool:
        """A key does not wait for an analysis of the steps that came since the last redraw, unless it moves in time."""
        return self.source.is_live and self.window is not None and not self.has_moved()

    def update(self) -> None:
        """Work out new figures, unless those on screen still hold."""
        history = self.source.history
        header = history.shown_header
        if header is None or not (history.entries or history.readings):
            return
        if history.selected is None:
            key: object = self.moment_key()
        else:  # What arrives later changes nothing at a selected place.
            key = (history.now_ns, history.selected, history.chosen_model)
        self.note_choice()
        if key != self.window_key:
            self.window_key = key
            self.window = Window(history, header, self.window)
