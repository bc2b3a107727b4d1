"""Where steps come from: a worker process, or a recording played in time."""

import time
from collections import deque
from datetime import datetime
from pathlib import Path

from engine.child import Status
from engine.errors import InputError, LlmtopError
from engine.profiling.launch import start_worker
from engine.profiling.spec import RunSpec
from engine.records.header import Header
from engine.records.recording import Recording
from engine.records.steps import Step
from engine.settings import MAX_THREADS
from engine.stream import messages
from tui.history import History
from tui.text import counted, figure

SLOWEST, FASTEST = 1 / 16, 256
NOTICES_KEPT = 5
LONGEST_WAIT_NS = 2_000_000_000  # a replay shortens longer steps, and leaves out the pauses between them


class Source:
    """Only the app's own thread calls these methods, apart from `listen`."""

    is_live = False

    def __init__(self, history: History) -> None:
        self.history = history
        self.paused = self.finished = False
        self.status: Status | None = Status("Starting", 0, 0)
        self.error: LlmtopError | None = None
        self.notices: list[str] = []
        self.last_notices: deque[str] = deque(maxlen=NOTICES_KEPT)  # for a user who was away while they showed
        self.recording: Path | None = None
        self.recorded: list[Path] = []
        self.speed = 1.0

    def listen(self) -> None:
        """Runs in a background worker for as long as there is something to hear."""

    def poll(self) -> None:
        """Bring the history up to date."""

    def toggle_pause(self) -> None:
        self.paused = not self.paused

    def one_token(self) -> None:
        self.paused = True

    def to_end(self) -> None:
        self.history.selected = None

    def close(self) -> None:
        """Stop whatever makes steps."""

    def summary(self) -> list[str]:
        header = self.history.header
        if header is None:
            return []
        speeds = [
            f"{counted(tokens, 'token')} at {figure(tokens / ns * 1e9, 'tok/s')} on {counted(threads, 'thread')}"
            for threads, (tokens, ns) in self.history.totals.items()
        ]
        first = (
            f"{header.model.name} {header.model.main_type}, {header.engine.title}: {'; '.join(speeds) or 'no tokens'}"
        )
        return [first, *(f"Recorded to {path}" for path in self.recorded), *dict.fromkeys(self.last_notices)]


class Live(Source):
    is_live = True

    def __init__(self, request: RunSpec) -> None:
        super().__init__(History(bounded=True))
        self.worker, self.inbox = start_worker(request), deque[object]()
        self.threads = 0  # as last asked for
        self.wants_recording = request.record is not None

    def listen(self) -> None:
        try:
            for message in self.worker.messages():
                self.inbox.append(message)
        except LlmtopError as error:
            self.inbox.append(error)

    def poll(self) -> None:
        while self.inbox:
            match message := self.inbox.popleft():
                case Step():
                    self.history.add(message)
                    self.finished = False
                    self.status = self.status if message.phase in ("depth", "warmup", "load", "compile") else None
                case Header():
                    self.history.header = message
                    self.threads = message.settings.threads
                case Status():
                    self.status = message
                case messages.Notice(text):
                    self.notices.append(text)
                    self.last_notices.append(text)
                case messages.RecordingTo(path):
                    self.recording, self.wants_recording = path, path is not None
                    self.recorded += [path] if path else []
                case messages.Finished():
                    self.finished, self.status = True, None
                case messages.Ready():
                    self.status = None
                case LlmtopError():
                    self.error, self.recording, self.status = message, None, None

    def toggle_pause(self) -> None:
        super().toggle_pause()
        self.worker.send(messages.Pause(self.paused))

    def one_token(self) -> None:
        self.paused, self.history.selected = True, None
        self.worker.send(messages.OneStep())

    def new_prompt(self, prompt: str) -> None:
        self.history.selected = None
        self.worker.send(messages.NewPrompt(prompt))
        if self.paused:
            self.toggle_pause()

    def change_threads(self, by: int) -> None:
        if self.threads:
            self.threads = min(max(1, self.threads + by), MAX_THREADS)
            self.worker.send(messages.SetThreads(self.threads))

    def toggle_recording(self) -> None:
        self.wants_recording = not self.wants_recording
        path = Path(datetime.now().strftime("llmtop-%Y%m%d-%H%M%S.json"))
        self.worker.send(messages.RecordTo(path if self.wants_recording else None))

    def close(self) -> None:
        self.worker.close()
        self.poll()


class Replay(Source):
    def __init__(self, recording: Recording, speed: float = 1.0) -> None:
        super().__init__(History(bounded=False))
        self.history.header = recording.header
        for step in recording.steps:
            self.history.add(step)
        if not self.history.entries:
            raise InputError("This recording ends before its first measured step. Record again, for longer.")
        self.history.arrived, self.speed, self.status = 1, speed, None
        self.notices += recording.warnings
        self.polled_at, self.credit_ns = time.monotonic_ns(), 0.0

    def poll(self) -> None:
        history = self.history
        before = self.polled_at
        self.polled_at = time.monotonic_ns()
        playing = not self.paused and history.selected is None
        self.credit_ns = self.credit_ns + (self.polled_at - before) * self.speed if playing else 0
        while history.arrived < len(history.entries):
            takes = min(history.entries[history.arrived].step.wall_ns, LONGEST_WAIT_NS)
            if takes > self.credit_ns:
                break
            self.credit_ns -= takes
            history.arrived += 1
        self.finished = history.arrived == len(history.entries)

    def toggle_pause(self) -> None:
        """From a selected token, play on."""
        if self.history.selected is None:
            super().toggle_pause()
        else:
            self.history.arrived = self.history.selected + 1
            self.history.selected = None
            self.paused = False
        self.credit_ns = 0

    def one_token(self) -> None:
        self.history.move(1)
        self.history.arrived = self.history.cursor + 1
        self.history.selected = None
        self.paused = True

    def to_end(self) -> None:
        if self.history.selected is None:
            self.history.arrived = len(self.history.entries)
        super().to_end()

    def change_speed(self, factor: float) -> None:
        self.speed = min(max(SLOWEST, self.speed * factor), FASTEST)
