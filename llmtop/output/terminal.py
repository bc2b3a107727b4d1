"""Progress and warnings, which go to standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmtop.engine.common.progress import Progress, silent
from llmtop.tui.pace import Pace
from llmtop.tui.palette import DARK
from llmtop.tui.text import printable

SECONDS_BETWEEN_REDRAWS = 0.25  # drawing competes with the model for a core


def warn(message: str) -> None:
    """Print one line on standard error, with control characters made harmless."""
    print(f"llmtop: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show the work's progress on one line, which is wiped at the end. Only a terminal gets it."""
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.live import Live

    from llmtop.tui.progress_line import progress_line

    console = Console(stderr=True)
    pace = Pace()
    drawn_at = 0.0
    with Live("Starting…", console=console, transient=True, auto_refresh=False) as live:

        def report(what: str, done: int, total: int) -> None:
            nonlocal drawn_at
            now = time.monotonic()
            is_new = what != pace.what
            pace.note(what, done, now)
            if is_new or now > drawn_at + SECONDS_BETWEEN_REDRAWS:
                live.update(progress_line(what, done, total, pace, console.width, DARK), refresh=True)
                drawn_at = now

        yield report
