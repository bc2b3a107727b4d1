"""The base of llmtop's apps, which restores the terminal however they end, and leaves their failures to the caller."""

import asyncio
import encodings.utf_8
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TypeVar

from rich.console import Console, RenderableType
from textual.app import App
from textual.worker import WorkerFailed

from llmtop.tui.keyboard import read_keys_promptly

Result = TypeVar("Result")
INTERRUPTED = 130
# Textual makes a dozen containers for each line. At Python's default, a new view sets off many collections. With many
# more objects than these, one collection takes as long as a key's answer.
OBJECTS_BETWEEN_COLLECTIONS = 4_000
COLLECTIONS_BEFORE_A_DEEPER_ONE = (2, 50)  # of the youngest generation, and of the middle one


def tolerate_any_input() -> None:
    """Make Textual read a byte that is not UTF-8 as U+FFFD, where its input thread would die of it.

    Such bytes come from a Latin-1 keyboard, and from the old X10 mouse protocol beyond column 95. They are replaced
    and not dropped, since a mouse report has a fixed length and would swallow the next key. Textual has no setting for
    this, so a test in a real terminal covers the name that is replaced here.
    """
    if sys.platform != "win32":  # a Windows console gives characters, not bytes
        from textual.drivers import linux_driver

        lenient_decoder = partial(encodings.utf_8.IncrementalDecoder, errors="replace")
        vars(linux_driver)["getincrementaldecoder"] = lambda _encoding: lenient_decoder


def ending_signals() -> list[signal.Signals]:
    """List the signals that ask an app to end. Under nohup, SIGHUP is not among them."""
    if sys.platform == "win32":
        return []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def job_control_signals() -> list[signal.Signals]:
    """List the signals of ctrl+z and fg. Textual's handlers for them would outlast the app, and then fail."""
    return [] if sys.platform == "win32" else [signal.SIGTSTP, signal.SIGCONT]


class RaisingApp(App[Result]):
    """Textual would print a traceback with the value of every variable, and exit with 1, as a failed gate does.

    It has no public hook for this, so the private names below are covered by tests in a real terminal.
    """

    after_hangup: Callable[[], None] | None = None  # what must still be done when the terminal has been closed
    owns_the_signals = False  # `is_headless` cannot tell yet when the app loads, since there is no driver then.

    def run_or_raise(self) -> Result | None:
        """Run the app. If it fails, raise its exception once the terminal is restored."""
        tolerate_any_input()
        read_keys_promptly()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS, *COLLECTIONS_BEFORE_A_DEEPER_ONE)
        earlier_handlers = {number: signal.getsignal(number) for number in ending_signals() + job_control_signals()}
        self.owns_the_signals = True
        try:
            result = self.run()
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)
        if isinstance(self._exception, WorkerFailed):
            raise self._exception.error
        if self._exception is not None:
            raise self._exception
        return result

    def on_load(self) -> None:
        """Take over the signals before the first thing is drawn."""
        if self.owns_the_signals:
            # The loop's own `add_signal_handler` would not run while a write to a closed terminal blocks the loop.
            for number in ending_signals():
                signal.signal(number, partial(self.end_on_signal, asyncio.get_running_loop()))

    def on_mount(self) -> None:
        """Prepare to be stopped and continued. Textual's driver has set its own signal handlers by now."""
        if self.is_headless or sys.platform == "win32":
            return
        signal.signal(signal.SIGCONT, partial(self.continue_on_signal, asyncio.get_running_loop()))
        # After fg the screen is empty, and Textual would paint only what changes from then on.
        self.app_resume_signal.subscribe(self, lambda _app: self.refresh(layout=True))

    def on_ready(self) -> None:
        """Spare later collections the widgets and their styles, which last as long as the app."""
        if not self.is_headless:
            gc.freeze()

    def continue_on_signal(self, loop: asyncio.AbstractEventLoop, _number: int, _frame: FrameType | None) -> None:
        """Take the terminal again.

        After ctrl+z, Textual has given it up. After SIGSTOP it has not, and would start its threads a second time and
        remember the raw mode as the one to restore.
        """
        if self._driver and getattr(self._driver, "_must_signal_resume", False):
            self._driver.resume_application_mode()
        elif not loop.is_closed():
            loop.call_soon_threadsafe(self.retake_terminal)

    def retake_terminal(self) -> None:
        """Give the terminal up and take it again, since a shell may have reset it while the app was stopped."""
        if self.is_running:
            with self.suspend():
                pass

    def end_on_signal(self, loop: asyncio.AbstractEventLoop, number: int, _frame: FrameType | None) -> None:
        """Exit in order. If the terminal is gone there is nothing to restore, and the signal ends the process."""
        if not os.isatty(0):
            for each in ending_signals():  # The shell and the system each send a SIGHUP.
                signal.signal(each, signal.SIG_IGN)
            try:
                if self.after_hangup:
                    self.after_hangup()
            finally:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        if not loop.is_closed():
            loop.call_soon_threadsafe(self.action_interrupt)

    def action_interrupt(self) -> None:
        self.exit(return_code=INTERRUPTED)

    def panic(self, *renderables: RenderableType) -> None:
        """Keep an exception for a failure of Textual's input thread, which comes as a drawn traceback alone."""
        if self._exception is None:
            details = io.StringIO()
            Console(file=details, color_system=None).print(*renderables)
            self._exception = RuntimeError("the terminal could not be read")
            self._exception.add_note(details.getvalue())
        super().panic(*renderables)

    def _print_error_renderables(self) -> None:
        if self._exception is None:
            super()._print_error_renderables()
