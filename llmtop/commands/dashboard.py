"""Opens the dashboard and the picker, for every command that shows them."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.garbage import collecting_rarely
from llmtop.options.groups import Looks
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import warn
from llmtop.recordings import one_model_of, read
from llmtop.shell_words import as_argument
from llmtop.tui.text import printable

if TYPE_CHECKING:
    from llmtop.engine.servers.discovery import Server
    from llmtop.tui.raising import RaisingApp
    from llmtop.tui.sources import Source

Result = TypeVar("Result")
DEFAULT_THEME = "dark"


def wants_dashboard(output: Output) -> bool:
    """Say whether there is a terminal to draw on, and neither --format nor -o asks for a report."""
    has_screen = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM") != "dumb"
    return has_screen and not output.is_chosen


def refuse_dashboard_options(looks: Looks, speed: float | None = None) -> None:
    """Refuse the options that would have no effect, for a command that prints a report in place of the dashboard."""
    for flag, value in (("--baseline", looks.baseline), ("--theme", looks.theme), ("--speed", speed)):
        if value is not None:
            raise InputError(f"{flag} is for the dashboard, which needs a terminal. Leave it out.")


def run_app(app: "RaisingApp[Result]") -> Result | None:
    """Give the terminal to an app until it exits. Meanwhile the lines of --verbose go to the log file."""
    from llmtop.engine.common.logs import LOG

    # Textual draws on standard error, so `2> log` would fill the log and leave the screen blank.
    sys.__stderr__ = sys.__stdout__  # type: ignore[misc]
    with LOG.off_screen():
        result = app.run_or_raise()
    if LOG.is_verbose and LOG.path:
        warn(f"The log is in {LOG.path}")
    return result


def pick_model(looks: Looks) -> "str | Server | None":
    """Let the user choose among the servers and models on this machine. Return None if they quit."""
    from llmtop.tui.picker import Picker

    picker = Picker(looks.theme or DEFAULT_THEME)
    model = run_app(picker)
    if picker.return_code:  # a signal ended it
        raise KeyboardInterrupt
    return model


def open_dashboard(
    source: "Source",
    looks: Looks,
    focus: str | None,
    served_model: str | None,
    after_hangup: Callable[[], None] | None = None,
) -> int:
    """Show the dashboard until the user quits. Return the exit code.

    If the terminal is closed, `after_hangup` is called, and then the process ends.
    """
    with collecting_rarely():
        from llmtop.tui.app import Dashboard

    baseline = None if looks.baseline is None else read(looks.baseline, warn)
    with suppress(InputError):  # The baseline may be of another model.
        baseline = baseline and one_model_of(baseline, served_model)
    app = Dashboard(source, focus=focus or "all", theme=looks.theme or DEFAULT_THEME, baseline=baseline)
    app.after_hangup = after_hangup
    gc.freeze()  # or each full collection walks every module and a whole recording, while a key waits
    run_app(app)
    return app.return_code or 0


def suggest_report(source: "Source", otherwise: Sequence[str]) -> None:
    """Name the command for a report: on the latest recording, or else the one whose words after `llmtop` are given."""
    if source.recorded:
        suggest(Output(), "read its report", "profile", as_argument(source.recorded[-1]))
    elif otherwise:
        suggest(Output(), "get a report", *otherwise)


def show_dashboard(
    source: "Source",
    looks: Looks,
    *,
    focus: str | None = None,
    next_words: Sequence[str] = (),
    served_model: str | None = None,
) -> int:
    """Show the dashboard, close the source, and print its summary and the next command. Return the exit code."""
    try:
        code = open_dashboard(source, looks, focus, served_model)
    finally:
        source.close()
    for line in source.summary():
        print(printable(line))
    if source.error:
        raise source.error
    suggest_report(source, next_words)
    return code
