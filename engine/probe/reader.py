"""Reads the probes in any number of processes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from llmtop.engine.probe.decoding import read_records
from llmtop.engine.probe.process import ProbedProcess
from llmtop.engine.probe.records import Gap
from llmtop.engine.probe.ring import Ring
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.servers.program import is_alive
from llmtop.engine.stream.messages import Difference, Notice


@dataclass
class Tap:
    """One process's ring, and what has been made of it."""

    ring: Ring
    probed: ProbedProcess
    process: psutil.Process | None  # None if it had ended before its ring arrived

    @property
    def is_alive(self) -> bool:
        return self.process is not None and is_alive(self.process)


class ProbeReader:
    """Joins the records of several probed processes into one stream."""

    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering
        self.taps: list[Tap] = []
        self.busiest: Tap | None = None  # that had the latest pass
        self.dropped_passes = 0
        self.step_every = 0  # One pass in so many is stepped through on devices.
        self.shows_prompts = False

    def add(self, ring: Ring, fallback: CommandLine, *, from_now_on: bool = False) -> None:
        """Begin to read a ring. `fallback` stands in for the command line of a process that is already gone."""
        probed = ProbedProcess(CommandLine.of_process(ring.pid) or fallback, self.numbering)
        if from_now_on:
            ring.skip_the_past()
            probed.take(Gap())
            probed.lanes.silent_since = time.monotonic_ns()
        try:
            process = psutil.Process(ring.pid)
        except psutil.Error:
            process = None
        self.taps.append(Tap(ring, probed, process))

    def read(self, *, for_the_last_time: bool = False) -> Iterator[Record | Notice | Difference]:
        """Give all that has become known since the last call."""
        for tap in list(self.taps):
            yield from self.read_tap(tap, for_the_last_time=for_the_last_time)

    def read_tap(self, tap: Tap, *, for_the_last_time: bool) -> Iterator[Record | Notice | Difference]:
        """Empty one process's ring, and close it if the process has ended."""
        now_ns = time.monotonic_ns()
        tap.ring.step_every(self.step_every)
        if self.shows_prompts:
            tap.ring.ask_for_text()
        data = tap.ring.take()
        has_ended = for_the_last_time or (not data and not tap.is_alive)
        if has_ended:  # It may have written more just before it ended.
            data += tap.ring.take()
        if dropped := tap.ring.take_dropped_passes():
            tap.probed.lanes.silent_since = None
        for record in read_records(data):
            tap.probed.take(record)
        for message in tap.probed.lanes.take_output(now_ns, has_ended=has_ended):
            yield replace(message, pid=tap.ring.pid) if isinstance(message, ModelLoaded) else message
        if data:
            self.busiest = tap
        if every := max((model.stamp_cost.every for model in tap.probed.lanes.models.values()), default=0):
            tap.ring.stamp_every(every)
        self.dropped_passes += dropped + tap.probed.lanes.take_lost_passes()
        if tap.probed.needs_descriptions:
            tap.probed.needs_descriptions = False
            tap.ring.ask_for_descriptions()
        if has_ended:
            tap.ring.close()
            self.taps.remove(tap)

    def take_dropped_passes(self) -> int:
        """Count the passes that were lost since the last call."""
        dropped = self.dropped_passes
        self.dropped_passes = 0
        return dropped

    @property
    def has_news(self) -> bool:
        return any(tap.ring.has_news for tap in self.taps)

    @property
    def running(self) -> int:
        """The number of sequences that are being worked on."""
        return sum(tap.probed.lanes.running for tap in self.taps)
