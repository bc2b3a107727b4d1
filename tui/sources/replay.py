"""A source that plays a recording."""

import time
from functools import cache

from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.recording import Recording
from llmtop.tui.history import History
from llmtop.tui.sources.base import Source

SLOWEST = 1 / 16
FASTEST = 256
LONGEST_WAIT_NS = 2_000_000_000  # a replay shortens longer steps, and leaves out the pauses between them


class Replay(Source):
    """A recording, whose records arrive at the pace at which they were made."""

    def __init__(self, recording: Recording, speed: float = 1.0) -> None:
        super().__init__(History(bounded=False))
        self.history.header = recording.header
        self.history.whole_report = cache(lambda: build_report(recording))
        for record in recording.records():
            self.history.add(record)
        if not self.history.length and not self.history.readings:
            raise InputError("This recording ends before its first measured step. Record again, for longer.")
        self.history.arrived = min(1, self.history.length)
        self.speed = speed
        self.status = None
        self.notices += recording.warnings
        self.polled_at = time.perf_counter_ns()
        self.credit_ns = 0.0  # recorded time that has been played, and has brought no record yet

    @property
    def abilities(self) -> set[str]:
        return super().abilities | {"step", "speed"}

    def poll(self) -> None:
        now_ns = time.perf_counter_ns()
        if self.paused or self.history.selected is not None:
            self.credit_ns = 0
        else:
            self.play((now_ns - self.polled_at) * self.speed)
        self.polled_at = now_ns
        self.finished = self.history.arrived == self.history.length

    def play(self, ns: float) -> None:
        """Let the records arrive that were made in this much more of the recording's time."""
        history = self.history
        self.credit_ns += ns
        while history.arrived < history.length:
            duration_ns = min(history.duration_ns(history.arrived), LONGEST_WAIT_NS)
            if duration_ns > self.credit_ns:
                break
            self.credit_ns -= duration_ns
            history.arrived += 1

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
