"""Keeps the analysis that is on screen for as long as it holds."""

import asyncio

from llmtop.tui.moment import Glance, Window
from llmtop.tui.sources import Source


class WindowCache:
    """Holds the latest `Window` of a source, and makes a new one only when that would show something else."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.window: Window | None = None
        self.window_key: object = None  # what the window was made from
        self.glance: Glance | None = None  # at records that are newer than the window
        self.choice: tuple[int | None, int | None] = (None, None)  # the selected place and the chosen model

    @property
    def newest(self) -> Window | None:
        """The window that the quick panes and the top bar show."""
        return self.glance or self.window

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

    def can_glance(self) -> bool:
        """Tell whether the window's analysis still suits the newest records, which must be of its model."""
        history = self.source.history
        window = self.window
        if window is None or history.selected is not None or self.has_moved():
            return False
        if history.has_steps and not window.past:
            return False
        header = history.shown_header
        return header is not None and history.model == window.model and header.settings is window.header.settings

    def take_a_glance(self) -> None:
        """Look at the newest records without analysing them."""
        header = self.source.history.shown_header
        assert header is not None and self.window is not None
        self.glance = Glance(self.source.history, header, self.window)

    async def update_aside(self) -> bool:
        """Analyse the newest records on another thread, so that keys are answered meanwhile from the old figures.

        Tell whether the new figures are shown. They are not if a key has led elsewhere.
        """
        history, earlier = self.source.history, self.window
        header, key = history.shown_header, self.moment_key()
        if header is None or earlier is None:
            return False
        window = Window(history, header, earlier)
        await asyncio.to_thread(window.work_out_what_was_asked_of, earlier)
        if self.window is not earlier or self.has_moved():
            return False
        self.window, self.window_key, self.glance = window, key, None
        return True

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
        self.glance = None
        if key != self.window_key:
            self.window_key = key
            self.window = Window(history, header, self.window)
