"""A session takes in what a worker sends, and gives the recording of it. It knows no terminal.

The dashboard, the reports, the Python API and `tune` all watch through one. It imports numpy only with the first
record, so that a worker can start before that.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from llmtop.engine.common.child import Child, Status
from llmtop.engine.common.errors import EngineError, LlmtopError
from llmtop.engine.common.redaction import without_known_secrets
from llmtop.engine.stream import messages

if TYPE_CHECKING:
    from llmtop.engine.analysis.whole_run import WholeRun
    from llmtop.engine.records.header import Header
    from llmtop.engine.records.recording import Recording
    from llmtop.engine.servers.program import Program

POLL_SECONDS = 0.25
SECONDS_FOR_LAST_RECORDS = 30.0


class Session:
    """A worker that runs any producer. If llmtop started the program that is watched, `program` is it."""

    def __init__(
        self, worker: Child, program: "Program | None" = None, seconds: float | None = None, *, for_report: bool = True
    ) -> None:
        self.worker = worker
        self.program = program
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.for_report = for_report
        self.header: Header | None = None
        self.whole_run: WholeRun | None = None  # kept only for a report
        self.records = 0
        self.has_steps = False
        self.status: Status | None = Status("Starting", 0, 0)
        self.awaited_url: str | None = None  # at which a server waits for its first request
        self.notices: list[str] = []  # that the user has yet to see
        self.finished = False
        self.error: LlmtopError | None = None
        self.worker_has_failed = False
        self.was_told_to_finish = False
        self.echo: BinaryIO | None = None  # where the program's output is repeated
        self.log_bytes = 0  # that the program has printed
        self.on_message: Callable[[object], None] = lambda _: None
        self.inbox = deque[object]()
        self.has_last_word = threading.Event()  # The inbox holds the worker's end, which nobody should wait to learn.
        self.listener = threading.Thread(target=self.listen, daemon=True)

    @property
    def has_ended(self) -> bool:
        """Whether there is nothing more to watch. A program runs on even if the worker has failed."""
        return self.program.has_ended if self.program else self.worker_has_failed or self.finished

    @property
    def is_time_up(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    @property
    def failure(self) -> LlmtopError | None:
        """What went wrong. The program's failure comes first, since the worker's may follow from it."""
        return (self.program.failure() if self.program else None) or self.error

    def start_listening(self) -> None:
        if self.listener.ident is None:
            self.listener.start()

    def listen(self) -> None:
        """Move the worker's messages to the inbox, on a thread of its own. `take` raises what fails here."""
        try:
            for message in self.worker.messages():
                self.inbox.append(message)
                if isinstance(message, messages.Finished):
                    self.has_last_word.set()
        except Exception as error:
            self.inbox.append(error)
        self.has_last_word.set()

    def poll(self) -> None:
        """Take in what has come."""
        self.has_last_word.clear()
        while self.inbox:
            self.take(self.inbox.popleft())
        if self.program:
            self.read_log(self.program)
            if self.program.has_ended:
                self.ask_to_finish()
                self.error = self.error or self.program.failure()

    def take(self, message: object) -> None:
        """Act on one message from the worker."""
        match message:
            case Status():
                self.status = message if message.what else None
            case messages.AwaitingRequests(url):
                self.awaited_url = url
            case messages.Notice(text):
                self.notices.append(text)
            case messages.Finished():
                self.finished = True
                self.status = None
            case messages.Ready():
                self.status = None
            case LlmtopError():
                self.error = message
                self.worker_has_failed = True
                self.status = None
                if self.program and not self.program.has_ended:
                    self.notices.append(f"{message} {self.program.name} runs on, unwatched.")
            case Exception():
                raise message
            case _:
                self.take_record(message)
        self.on_message(message)

    def take_record(self, message: object) -> None:
        from llmtop.engine.records.header import Header
        from llmtop.engine.records.recording import Record
        from llmtop.engine.records.steps import SETUP_PHASES, Step

        if isinstance(message, Header):
            self.header = message
            if self.for_report:
                from llmtop.engine.analysis.whole_run import WholeRun

                self.whole_run = WholeRun(message)
        elif isinstance(message, Record):
            self.records += 1
            if self.whole_run:
                self.whole_run.add(message)
        if isinstance(message, Step):
            self.has_steps = True
            self.finished = False
            if message.phase not in SETUP_PHASES:
                self.status = None

    def read_log(self, program: "Program") -> None:
        """Take a piece of the program's output, or all that is left once it has ended."""
        while output := program.read_output():
            self.log_bytes += len(output)
            if self.echo:
                with suppress(OSError):  # A full disk or a closed pipe must not end the watch.
                    text = without_known_secrets(output.decode(errors="surrogateescape"))
                    self.echo.write(text.encode(errors="surrogateescape"))
                    self.echo.flush()
            if not program.has_ended:
                break

    def follow(self, is_enough: Callable[[], object] = lambda: False) -> None:
        """Take in records until the end or the deadline, or until `is_enough`, which is asked after each poll."""
        self.start_listening()
        while True:
            self.poll()
            if is_enough() or self.has_ended or self.is_time_up:
                return
            self.has_last_word.wait(POLL_SECONDS)

    def ask_to_finish(self) -> None:
        """Have the worker give its last records."""
        if not self.was_told_to_finish:
            self.was_told_to_finish = True
            self.worker.send(messages.Finish())

    def finish(self) -> None:
        """Stop the program that llmtop started, and wait for the last records."""
        self.start_listening()
        if self.program:
            self.program.stop()
        self.ask_to_finish()
        deadline = time.monotonic() + SECONDS_FOR_LAST_RECORDS
        while not self.finished and not self.worker_has_failed and time.monotonic() < deadline:
            self.has_last_word.wait(POLL_SECONDS)
            self.poll()
        self.close()

    def close(self) -> None:
        """End the worker, and take in what it had sent."""
        self.worker.close()
        if self.listener.is_alive():
            self.listener.join()
        self.poll()

    def recording(self) -> "Recording":
        """Give all that was seen."""
        if self.whole_run is None:
            raise EngineError("llmtop was stopped before it had seen anything. Let it run for longer.")
        return self.whole_run.recording()
