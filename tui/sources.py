"""Where records come from: a worker process, or a recording played in time."""

import threading
import time
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Self

from engine.child import Child, Status
from engine.errors import InputError, LlmtopError
from engine.inference.profiling.launch import start_worker
from engine.inference.profiling.spec import RunSpec
from engine.records.header import OWN_FEATURES, Header, ModelLoaded
from engine.records.readings import Reading
from engine.records.recording import Recording
from engine.records.requests import Request
from engine.records.stages import HOST
from engine.records.steps import SETUP_PHASES, Step
from engine.settings import MAX_THREADS
from engine.stream import messages
from tui.history import History
from tui.pace import Pace
from tui.text import counted, figure

SLOWEST = 1 / 16
FASTEST = 256
NOTICES_KEPT = 5
STEP_EVERY = 32  # passes, unless --trace-every gave a number
LONGEST_WAIT_NS = 2_000_000_000  # a replay shortens longer steps, and leaves out the pauses between them
ABILITY_BY_COMMAND: dict[type[messages.Command], str] = {
    messages.OneStep: "step",
    messages.NewPrompt: "prompt",
    messages.SetThreads: "threads",
    messages.RecordTo: "record",
}


class Source:
    """Fills a history. Only the app's own thread calls these methods, apart from `Live.listen`."""

    is_live = False
    poll_seconds = 0.1
    share_of_a_core = 0.07  # where drawing costs more, it happens less often
    longest_redraw_seconds = 1.5

    def __init__(self, history: History) -> None:
        self.history = history
        self.expected_features: frozenset[str] = frozenset()  # until the header says
        self.paused = False
        self.finished = False
        self.is_endless = False  # whether llmtop's own loop was given no number of runs
        self.status: Status | None = Status("Starting", 0, 0)
        self.pace = Pace()  # of the work that `status` names
        self.error: LlmtopError | None = None
        self.notices: list[str] = []
        self.last_notices: deque[str] = deque(maxlen=NOTICES_KEPT)  # for a user who was away while they showed
        self.recording: Path | None = None
        self.recorded: list[Path] = []
        self.speed = 1.0
        self.wants_stepping: bool | None = None
        self.log: deque[str] = deque()  # the latest lines of a program that llmtop started; never recorded
        self.log_bytes = 0  # that the program has printed

    @property
    def is_over(self) -> bool:
        """Whether the dashboard should close by itself."""
        return self.error is not None and not self.history.length

    @property
    def holds_an_answer(self) -> bool:
        """Whether a run without end has stopped, so that a short answer can be read."""
        return self.is_endless and self.finished

    @property
    def abilities(self) -> set[str]:
        """What this source can be told to do, as `tui.keys` names it."""
        return {"switch models"} if len(self.history.models) > 1 else set()

    @property
    def offers(self) -> frozenset[str]:
        """The features and abilities that panes and keys may need."""
        header = self.history.shown_header
        if header is None:
            return self.expected_features | self.abilities
        return (header.features - {"devices"}) | self.abilities | self.server_offers(header) | self.device_offers

    @property
    def is_offloaded(self) -> bool:
        """Whether some of the model that is shown lies or runs elsewhere than on the processor."""
        header = self.history.shown_header
        if header is None:
            return False
        has_placement = any(placement.device != "CPU" for placement in header.placements)
        return has_placement or any(stage.device != HOST for stage in header.stages)

    @property
    def device_offers(self) -> set[str]:
        """Devices are offered only once there is something to show of them."""
        history = self.history
        header = history.shown_header
        holds = {
            "devices": self.is_offloaded or history.has_sensors or history.has_device_memory,
            "placements": bool(header and header.placements),
            "sensors": history.has_sensors,
        }
        return {name for name, is_held in holds.items() if is_held}

    @property
    def is_stepping(self) -> bool:
        """Whether the stages on devices are timed. Until the user chooses, the records tell."""
        return self.history.has_stepped if self.wants_stepping is None else self.wants_stepping

    def server_offers(self, header: Header) -> set[str]:
        """Say what a server's records hold, beyond the features that their header promises."""
        if "server" not in header.provides:
            return set()
        history = self.history
        is_polled = not history.has_steps
        loaded = history.models.get(history.model)
        holds = {
            "polled": is_polled,
            "rates": is_polled and (history.has_rates or "requests" in header.provides),
            "flags": bool(loaded and loaded.flags),
            "notes": bool(header.engine.notes),
        }
        return {name for name, is_held in holds.items() if is_held}

    def stands_in_a_pane(self, notice: str) -> bool:
        """Tell whether a notice is one of the header's notes on what cannot be seen of a server."""
        header = self.history.header
        return header is not None and "server" in header.provides and notice in header.engine.notes

    def start_listening(self) -> None:
        """Begin to take in what a worker sends."""

    def leave(self) -> None:
        """React to the dashboard's closing."""
        self.close()

    def poll(self) -> None:
        """Bring the history up to date."""

    def toggle_pause(self) -> None:
        self.paused = not self.paused

    def one_token(self) -> None:
        self.paused = True

    def to_end(self) -> None:
        self.history.selected = None

    def close(self) -> None:
        """Stop whatever makes records."""

    def summary(self) -> list[str]:
        """Give the lines that stay in the terminal after the dashboard has closed."""
        header = self.history.shown_header
        if header is None:
            return []
        speeds = [
            f"{counted(tokens, 'token')} at {figure(tokens / ns * 1e9, 'tok/s')} on {counted(threads, 'thread')}"
            for threads, (tokens, ns) in self.history.totals.items()
        ]
        name = f"{header.model.short_name} {header.model.main_type}".rstrip()
        first = f"{name}, {header.engine.title}: {'; '.join(speeds) or 'no tokens'}"
        program = header.source.program or header.engine.name
        if not self.history.has_steps and self.history.counted_tokens:  # Polls miss some tokens, and counters none.
            first = f"{program}: {counted(self.history.counted_tokens, 'output token')}"
        elif "requests" in header.provides:
            served = {request.model for request in self.history.requests.values()}
            subject = program
            if served == {self.history.model}:
                subject += f", {name}"
            first = f"{subject}: {self.history.tally().describe()}"
        elif "server" in header.provides:
            first = f"{program}: no tokens were seen"
        notices = [notice for notice in dict.fromkeys(self.last_notices) if not self.stands_in_a_pane(notice)]
        return [first, *(f"Recorded to {path}" for path in self.recorded), *notices]


class Live(Source):
    """A worker that runs any producer."""

    is_live = True

    def __init__(self, worker: Child) -> None:
        super().__init__(History(bounded=True))
        self.worker = worker
        self.inbox = deque[object]()
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.worker_has_failed = False
        self.obeys: frozenset[type[messages.Command]] = frozenset()
        self.threads = 0  # as last asked for
        self.wants_recording = False

    @classmethod
    def of_own_loop(cls, spec: RunSpec, worker: Child | None = None) -> Self:
        """Start llmtop's own loop, unless its worker is given. Its panes and keys are there while the model loads."""
        live = cls(worker or start_worker(spec))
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
        if self.listener.ident is None:
            self.listener.start()

    def listen(self) -> None:
        try:
            for message in self.worker.messages():
                self.inbox.append(message)
        except Exception as error:
            self.inbox.append(error)

    def poll(self) -> None:
        while self.inbox:
            self.take(self.inbox.popleft())

    def take(self, message: object) -> None:
        """Act on one message from the worker."""
        match message:
            case Step():
                self.history.add(message)
                self.finished = False
                if message.phase not in SETUP_PHASES:
                    self.status = None
            case ModelLoaded() | Request() | Reading():
                self.history.add(message)
            case Header():
                self.history.header = message
                self.threads = message.settings.threads
            case messages.Obeys(commands):
                self.obeys = commands
            case Status():
                self.status = message if message.what else None
                self.pace.note(message.what, message.done, time.monotonic())
            case messages.Notice(text):
                self.notices.append(text)
                self.last_notices.append(text)
            case messages.RecordingTo(path):
                self.recording = path
                self.wants_recording = path is not None
                if path:
                    self.recorded.append(path)
            case messages.Finished():
                self.finished = True
                self.status = None
            case messages.Ready():
                self.status = None
            case LlmtopError():
                self.error = message
                self.worker_has_failed = True
                self.recording = None
                self.status = None
            case Exception():
                raise message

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
        self.worker.close()
        if self.listener.is_alive():
            self.listener.join()
        self.poll()


class Replay(Source):
    """A recording, whose records arrive at the pace at which they were made."""

    def __init__(self, recording: Recording, speed: float = 1.0) -> None:
        super().__init__(History(bounded=False))
        self.history.header = recording.header
        for record in recording.records():
            self.history.add(record)
        if not self.history.length and not self.history.readings:
            raise InputError("This recording ends before its first measured step. Record again, for longer.")
        self.history.arrived = min(1, self.history.length)
        self.speed = speed
        self.status = None
        self.notices += recording.warnings
        self.polled_at = time.monotonic_ns()
        self.credit_ns = 0.0  # recorded time that has been played, and has brought no record yet

    @property
    def abilities(self) -> set[str]:
        return super().abilities | {"step", "speed"}

    def poll(self) -> None:
        history = self.history
        before = self.polled_at
        self.polled_at = time.monotonic_ns()
        playing = not self.paused and history.selected is None
        self.credit_ns = self.credit_ns + (self.polled_at - before) * self.speed if playing else 0
        while playing and history.arrived < history.length:
            takes = min(history.duration_ns(history.arrived), LONGEST_WAIT_NS)
            if takes > self.credit_ns:
                break
            self.credit_ns -= takes
            history.arrived += 1
        self.finished = history.arrived == history.length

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
            self.history.arrived = self.history.length
        super().to_end()

    def change_speed(self, factor: float) -> None:
        self.speed = min(max(SLOWEST, self.speed * factor), FASTEST)
