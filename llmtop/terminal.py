"""Progress and warnings, which go to standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from engine.progress import Progress, silent
from tui.text import printable

SECONDS_BETWEEN_REDRAWS = 0.25  # drawing competes with the model for a core


def warn(message: str) -> None:
    print(f"llmtop: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task("Starting", total=None)
        shown = ""
        drawn_at = 0.0

        def report(what: str, done: int, total: int) -> None:
            nonlocal task, shown, drawn_at
            if what != shown:
                bar.remove_task(task)
                task = bar.add_task(printable(what), total=total or None)
                shown = what
                drawn_at = 0.0
            if time.monotonic() > drawn_at + SECONDS_BETWEEN_REDRAWS:
                bar.update(task, completed=done, refresh=True)
                drawn_at = time.monotonic()

        yield report
