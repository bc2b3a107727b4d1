"""A source whose records come from a session, and which passes the user's commands to its worker."""

import time
from datetime import datetime
from pathlib import Path
from typing import Self

from llmtop.engine.common.child import Child, Status
from llmtop.engine.common.errors import LlmtopError
from llmtop.engine.common.settings import MAX_THREADS
from llmtop.engine.inference.profiling.launch import start_worker
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.records.header import OWN_FEATURES, Header, ModelLoaded
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.session import Session
from llmtop.engine.stream import messages
from llmtop.tui.history import History
from llmtop.tui.sources.base import Source

KEPT_DIFFERENCES = 1000
STEP_EVERY = 32  # passes, unless --trace-every gave a number
ABILITY_BY_COMMAND: dict[type[messages.Command], str] = {
    messages.OneStep: "step",
    messages.NewPrompt: "prompt",
    messages.SetThreads: "threads",
    messages.RecordTo: "record",
}


class Live(Source):
    """A worker that runs any producer."""

    is_live = True

    def __init__(self, session: Session) -> None:
        super().__init__(History(bounded=True))
        self.session = session
        self.worker = session.worker
        self.notices = session.notices
        session.on_message = self.take
        self.obeys: frozenset[type[messages.Command]] = frozenset()
        self.threads = 0  # as last asked for
        self.wants_recording = False

    @classmethod
    def of_own_loop(cls, spec: RunSpec, worker: Child | None = None) -> Self:
        """Start llmtop's own loop, unless its worker is given. Its panes and keys are there while the model loads."""
        live = cls(Session(worker or start_worker(spec), for_report=False))
        live.expected_features = frozenset(OWN_FEATURES) - {"experts"}
        live.obeys = frozenset({messages.Pause, *ABILITY_BY_COMMAND})
        live.is_endless = spec.load.runs is None
        live.wants_recording = spec.record is not None
        return live

    @property
    def abilities(self) -> set[str]:
        obeyed = {ability for command, ability in ABILITY_BY_COMMAND.items() if command in self.obeys}
        if messages.StepDevices in self.obeys and self.is_offloaded:
            obeyed.add("step devices")
        return super().abilities | obeyed

    def start_listening(self) -> None:
        self.session.start_listening()

    def poll(self) -> None:
        session = self.session
        session.poll()
        self.status = session.status
        self.finished = session.finished
        self.error = session.error
        self.log_bytes = session.log_bytes

    def take(self, message: object) -> None:
        """Keep what the dashboard needs of a message from the worker."""
        match message:
            case Step() | ModelLoaded() | Request() | Reading():
                self.history.add(message)
            case Header():
                self.history.header = message
                self.threads = message.settings.threads
            case messages.Obeys(commands):
                self.obeys = commands
            case Status():
                self.pace.note(message.what, message.done, time.monotonic())
            case messages.Notice(text):
                self.last_notices.append(text)
            case messages.Difference():
                self.differences[message.request] = message
                if len(self.differences) > KEPT_DIFFERENCES:
                    del self.differences[next(iter(self.differences))]
            case messages.RecordingTo(path):
                self.recording = path
                self.wants_recording = path is not None
                if path:
                    self.recorded.append(path)
            case LlmtopError():
                self.recording = None

    def toggle_pause(self) -> None:
        """A server is never paused. Its screen is held at the present moment instead."""
        if self.holds_an_answer:
            self.paused = False
            self.history.selected = None
            self.worker.send(messages.Pause(self.paused))
        elif messages.Pause in self.obeys:
            super().toggle_pause()
            self.worker.send(messages.Pause(self.paused))
        elif self.history.selected is None and self.history.arrived:
            self.history.selected = self.history.cursor
        else:
            self.history.selected = None

    def one_token(self) -> None:
        self.paused = True
        self.history.selected = None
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

    def toggle_stepping(self) -> None:
        """Start or stop timing the stages on devices, in one pass of every few."""
        self.wants_stepping = not self.is_stepping
        header = self.history.shown_header
        chosen = (header.settings.trace_every or 0) if header else 0
        every = chosen if chosen > 1 else STEP_EVERY
        self.worker.send(messages.StepDevices(every if self.wants_stepping else 0))
        self.notices.append(f"Stepping through one pass in {every}." if self.wants_stepping else "Stepping is off.")

    def toggle_recording(self) -> None:
        self.wants_recording = not self.wants_recording
        path = Path(datetime.now().strftime("llmtop-%Y%m%d-%H%M%S.json"))
        self.worker.send(messages.RecordTo(path if self.wants_recording else None))

    def close(self) -> None:
        self.session.close()
        self.poll()
