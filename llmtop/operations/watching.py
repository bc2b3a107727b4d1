"""Ends a watch on a server or a program, for `run` and `attach` as commands and as Python functions."""

import sys
import time
from typing import TYPE_CHECKING

from llmtop.engine.common.errors import EngineError
from llmtop.tui.text import printable

if TYPE_CHECKING:
    from llmtop.engine.records.recording import Recording
    from llmtop.engine.servers.program import Program
    from llmtop.tui.sources.server import ServerSource

POLL_SECONDS = 0.25
LAST_RECORDS_POLL_SECONDS = 0.02  # The user is waiting for the report by then.
SECONDS_FOR_LAST_RECORDS = 30.0
MOST_TRACE_EVERY = 1_000_000


def finish(source: "ServerSource") -> None:
    """Stop the program that llmtop started, and wait for the last records."""
    if source.program:
        source.program.stop()
    source.ask_to_finish()
    deadline = time.monotonic() + SECONDS_FOR_LAST_RECORDS
    while not source.finished and not source.worker_has_failed and time.monotonic() < deadline:
        time.sleep(LAST_RECORDS_POLL_SECONDS)
        source.poll()
    source.close()


def recording_from(source: "ServerSource") -> "Recording":
    """Return all that was seen of the server as a recording."""
    if source.latest is None:
        raise EngineError("llmtop was stopped before it had seen anything. Let it run for longer.")
    return source.latest.recording()


def print_last_lines(program: "Program") -> None:
    """Show what a program that failed wrote last, on standard error."""
    for line in program.last_lines():
        print(printable(line), file=sys.stderr)
