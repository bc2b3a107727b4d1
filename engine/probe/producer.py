"""The probe as a producer of records."""

import time
from collections.abc import Iterator

from engine.probe.lanes import Numbering
from engine.probe.memory import total_bytes
from engine.probe.reader import ProbeReader
from engine.probe.ring import Doorbell
from engine.progress import Progress
from engine.records.header import Feature, Source
from engine.records.readings import Reading, ServerCounters
from engine.records.recording import Record
from engine.records.steps import SETUP_PHASES, Step
from engine.servers.commands import CommandLine
from engine.servers.headers import server_header
from engine.servers.meters import ServerMeters
from engine.servers.sockets import listening_urls
from engine.stream.messages import Command, Finish, Notice

PROBE_FEATURES: tuple[Feature, ...] = ("steps", "stages", "memory", "requests")
# Each time llmtop wakes, it takes a core from one of the server's threads, for which all the others wait.
SECONDS_BETWEEN_READS = 0.25
SECONDS_BETWEEN_READINGS = 1.0


class ProbeProducer:
    """Gives the records of a program that llmtop started, and of the processes that it starts in turn."""

    def __init__(self, pid: int, command: CommandLine, doorbell: Doorbell, origin_ns: int, progress: Progress) -> None:
        self.pid = pid
        self.command = command
        self.doorbell = doorbell
        self.origin_ns = origin_ns
        self.progress = progress
        self.header = server_header(
            Source(kind="probe", program=command.program, pid=pid), command.engine, PROBE_FEATURES
        )
        self.obeys: frozenset[type[Command]] = frozenset({Finish})
        self.finished = False
        self.is_finishing = False
        self.rest_seconds = SECONDS_BETWEEN_READS
        self.reader = ProbeReader(Numbering(origin_ns))
        self.meters = ServerMeters()
        self.meters.follow(pid)
        self.read_at = 0.0
        self.has_had_a_ring = False
        self.has_had_a_step = False
        self.was_busy = False  # since the latest reading
        self.url: str | None = None

    @property
    def is_waiting(self) -> bool:
        return self.finished

    def obey(self, command: Command) -> None:
        self.is_finishing = True

    def produce(self) -> Iterator[Record | Notice]:
        while ring := self.doorbell.next_ring():
            self.reader.add(ring, self.command)
            self.has_had_a_ring = True
        for message in self.reader.read(for_the_last_time=self.is_finishing):
            if isinstance(message, Step):
                self.was_busy = True
                self.has_had_a_step = self.has_had_a_step or message.phase not in SETUP_PHASES
            yield message
        self.follow_the_work()
        if self.is_finishing or time.monotonic() >= self.read_at + SECONDS_BETWEEN_READINGS:
            yield self.reading()
            self.say_what_is_awaited()
        if self.is_finishing:
            if not self.has_had_a_ring:
                yield Notice(
                    f"{self.command.program} ran no model through a shared ggml library, so no pass was timed."
                )
            self.finished = True

    def follow_the_work(self) -> None:
        """Ollama and llama-server's router do their work in child processes."""
        tap = self.reader.busiest
        if tap and tap in self.reader.taps:
            files = [path for model in tap.probed.lanes.models.values() if model.file for path in model.file.paths]
            self.meters.follow(tap.ring.pid, files)
        else:
            self.meters.follow(self.pid)

    def reading(self) -> Reading:
        self.read_at = time.monotonic()
        running = self.reader.running
        counters, load = self.meters.sample(is_busy=self.was_busy or running > 0)
        self.was_busy = False
        if counters and (tap := self.reader.busiest):
            held = total_bytes(tap.probed.lanes.holdings())
            counters.state_bytes = held["CPU", "state"] or None
            counters.scratch_bytes = held["CPU", "scratch"] or None
        return Reading(
            at_ns=time.monotonic_ns() - self.origin_ns,
            process=counters,
            system=load,
            server=ServerCounters(running=running),
            dropped_passes=self.reader.take_dropped_passes(),
        )

    def say_what_is_awaited(self) -> None:
        if self.has_had_a_step or self.is_finishing:
            return
        self.url = self.url or next(iter(listening_urls(self.pid)), None)
        if self.reader.running:
            self.progress("Reading the first prompt", 0, 0)
        elif self.url:
            self.progress(f"Waiting for the first request at {self.url}", 0, 0)
        else:
            self.progress(f"Waiting for {self.command.program} to run a model", 0, 0)
