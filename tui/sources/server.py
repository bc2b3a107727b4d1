"""A server as the source of the dashboard, or of a report at the end."""

import time
from contextlib import suppress
from typing import BinaryIO

from llmtop.engine.analysis.whole_run import WholeRun
from llmtop.engine.common.child import Child
from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.common.redaction import without_known_secrets
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.program import Program
from llmtop.engine.stream import messages
from llmtop.tui.sources.live import Live

# A server's threads wait for each other at every node, so all of them lose the time that llmtop takes from one.
SHARE_OF_A_CORE = 0.02
POLL_SECONDS = 0.25


class ServerSource(Live):
    """A worker that watches a server. If llmtop started that server, `program` is it."""

    share_of_a_core = SHARE_OF_A_CORE
    poll_seconds = POLL_SECONDS
    longest_redraw_seconds = 5.0

    def __init__(self, worker: Child, program: Program | None, seconds: float | None, *, for_report: bool) -> None:
        super().__init__(worker)
        self.program = program
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.for_report = for_report
        self.latest: WholeRun | None = None  # kept only for a report
        self.was_told_to_finish = False
        self.echo: BinaryIO | None = None  # where the program's output is repeated
        if program:
            self.log = program.lines

    @property
    def abilities(self) -> set[str]:
        return super().abilities | ({"log"} if self.program else set())

    @property
    def is_over(self) -> bool:
        """A watch ends at its deadline, or when the server has gone and left no step to look at."""
        if self.deadline is not None and time.monotonic() >= self.deadline:
            return True
        return self.has_ended and not self.history.entries and (self.finished or self.worker_has_failed)

    @property
    def has_ended(self) -> bool:
        """Whether there is nothing more to watch. A program runs on even if the worker has failed."""
        return self.program.has_ended if self.program else self.worker_has_failed or self.finished

    def leave(self) -> None:
        """The command stops the program and takes the last records, once the terminal is restored."""

    def take(self, message: object) -> None:
        super().take(message)
        if isinstance(message, LlmtopError) and self.program and not self.program.has_ended:
            self.notices.append(f"{message} {self.program.name} runs on, unwatched.")
        if self.for_report and isinstance(message, Header):
            self.latest = WholeRun(message)
        elif self.latest and isinstance(message, Step | ModelLoaded | Request | Reading):
            self.latest.add(message)

    def poll(self) -> None:
        super().poll()
        if self.program:
            self.read_log()
            if self.program.has_ended:
                self.ask_to_finish()
                self.error = self.error or self.program.failure()

    def read_log(self) -> None:
        """Take a piece of the program's output, or all that is left once it has ended."""
        assert self.program is not None
        while output := self.program.read_output():
            self.log_bytes += len(output)
            if self.echo:
                with suppress(OSError):  # A full disk or a closed pipe must not end the watch.
                    text = without_known_secrets(output.decode(errors="surrogateescape"))
                    self.echo.write(text.encode(errors="surrogateescape"))
                    self.echo.flush()
            if not self.program.has_ended:
                break

    def ask_to_finish(self) -> None:
        """Have the worker give its last records."""
        if not self.was_told_to_finish:
            self.was_told_to_finish = True
            self.worker.send(messages.Finish())
