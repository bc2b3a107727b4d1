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

INPUT_HAS_ARRIVED = threading.Event()


class InputSelector(selectors.SelectSelector):
    """Textual notices that an escape stood alone only when a wait for input ends, so the wait after input is short."""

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
    if sys.platform != "win32":
        from textual.drivers import linux_driver

        if "ESCDELAY" not in os.environ:
            vars(constants)["ESCAPE_DELAY"] = ESCAPE_SECONDS
        vars(linux_driver)["selectors"] = SimpleNamespace(**vars(selectors) | {"SelectSelector": InputSelector})
