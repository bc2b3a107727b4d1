"""Makes Textual's input thread report the escape key soon, and tell a redraw that a key is waiting."""

import os
import selectors
import sys
import threading
from types import SimpleNamespace

from textual import constants

# Arrow keys and others begin with the escape key's byte, and their other bytes follow at once. Textual waits 0.1 s.
ESCAPE_SECONDS = 0.01
# How long the input and output threads wait for Python's lock while the app draws, several times for each key.
THREAD_SWITCH_SECONDS = 0.001

# The input thread sets this. A redraw checks it between panes, and lets the key go first.
INPUT_HAS_ARRIVED = threading.Event()


class InputSelector(selectors.SelectSelector):
    """Waits for the terminal's input in place of Textual's own selector.

    Textual notices that an escape stood alone only when a wait ends. So the wait that follows any input is short.
    """

    has_just_read = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(constants.ESCAPE_DELAY if self.has_just_read else timeout)
        self.has_just_read = bool(ready)
        if ready:
            INPUT_HAS_ARRIVED.set()
        return ready


def read_keys_promptly() -> None:
    """Shorten the waits between a press and its event. ESCDELAY, in milliseconds, still sets that of escape."""
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    if sys.platform != "win32":  # Windows has another driver, which uses no selector.
        from textual.drivers import linux_driver

        # Textual has no settings for these two, so they are replaced in its modules. Only the driver's view of
        # `selectors` changes, and not the module that the rest of Python uses.
        if "ESCDELAY" not in os.environ:
            vars(constants)["ESCAPE_DELAY"] = ESCAPE_SECONDS
        with_our_selector = vars(selectors) | {"SelectSelector": InputSelector}
        vars(linux_driver)["selectors"] = SimpleNamespace(**with_our_selector)
