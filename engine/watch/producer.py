"""A server as a producer of records, for both `run` and `attach`."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.analysis.symptoms import is_busy
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.probe.reader import ProbeReader
from llmtop.engine.probe.ring import Doorbell, find_ring
from llmtop.engine.records.bookkeeper import Bookkeeper
from llmtop.engine.records.header import Feature, ModelLoaded, Source
from llmtop.engine.records.recording import Record
from llmtop.engine.records.steps import SETUP_PHASES, Step
from llmtop.engine.servers.builds import spellings_of
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.contact import Contact
from llmtop.engine.servers.headers import server_header
from llmtop.engine.servers.llama_server import LlamaPoller
from llmtop.engine.servers.models import LONGEST_NAME
from llmtop.engine.servers.ollama import has_llama_servers, with_unseen_gpu
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.servers.runner import WORKING_SHARE
from llmtop.engine.servers.runners import Runners
from llmtop.engine.servers.sockets import listening_urls
from llmtop.engine.stream.messages import AwaitingRequests, Command, Finish, Notice, Remark, StepDevices
from llmtop.engine.watch.readings import ReadingTaker

# Each time llmtop wakes, it takes a core from one of the server's threads, for which all the others wait.
SECONDS_BETWEEN_PROBE_READS = 0.25
SECONDS_BETWEEN_POLLS = 0.5
SECONDS_BETWEEN_LOOKS = 0.1  # at the connections
SECONDS_BETWEEN_READINGS = 0.9  # so every second poll
SECONDS_FOR_AN_ANSWER = 0.1  # A later one is taken up in the next round.
SECONDS_FOR_FIRST_AND_LAST_ANSWERS = 1.0
SPARING_ROUND_SECONDS: dict[str | None, float] = {"probe": 1.0, "metrics": 5.0}  # by how the server is seen
SPARING_SCRAPE_SECONDS = 15.0  # of a llama-server, whose rates each scrape resets
SECONDS_BETWEEN_IDLE_LOOKS = 1.0
SECONDS_BETWEEN_IDLE_ROUNDS = 10.0
BLIND_PROBE = "The probe does not see the server's work, so llmtop shows what can be seen from outside."
RESTING = "The server is idle, so llmtop asks ever more rarely and lets it sleep. Its next requests may show late."


class Subject(NamedTuple):
    """What is watched, and how."""

    contact: Contact
    command: CommandLine
    is_probed: bool
    notes: list[str]
    key: str | None = None
    doorbell: Doorbell | None = None  # at which the probes of a program that llmtop started ring
    was_started: bool = False  # by llmtop
    step_every: int = 0  # One pass in so many is stepped through on devices.
    shows_prompts: bool = False
    is_sparing: bool = False  # Nobody is looking, so it is asked seldom, and left alone while it rests.


def features_of(subject: Subject) -> list[Feature]:
    """List what the records will hold."""
    server = subject.contact.server
    features: list[Feature] = ["server"]
    if server.pid:
        features.append("memory")
    if subject.is_probed:
        features += ["steps", "stages", "requests"]
    elif subject.contact.shows_requests:
        features.append("requests")
    return features


class ServerProducer:
    """Reads the probe where there is one, polls what it does not tell, and takes a reading each second."""

    def __init__(self, subject: Subject, numbering: Numbering, progress: Progress) -> None:
        self.subject = subject
        self.progress = progress
        server = subject.contact.server
        source = Source(
            kind="probe" if subject.is_probed else "server",
            program=server.kind if server.api in ("metrics", "openai") else subject.command.program,
            version=subject.contact.version[:LONGEST_NAME] or None,
            pid=server.pid,
            url=server.url,
        )
        engine = server.adapter.engine if server.adapter else subject.command.engine
        self.header = server_header(source, engine, features_of(subject), subject.notes, numbering.now_ns())
        self.obeys: frozenset[type[Command]] = frozenset({Finish, StepDevices} if subject.is_probed else {Finish})
        self.finished = False
        self.is_finishing = False
        self.round_seconds = SECONDS_BETWEEN_PROBE_READS if subject.is_probed else SECONDS_BETWEEN_POLLS
        if subject.is_sparing:
            self.round_seconds = SPARING_ROUND_SECONDS.get(
                "probe" if subject.is_probed else server.api, self.round_seconds
            )
        self.rest_seconds = self.round_seconds
        self.next_round_at = 0.0
        self.is_idle = False  # as of the latest reading
        self.cpu_seconds = 0.0  # of the server's processes, as of the latest look
        self.bookkeeper = Bookkeeper()
        self.runners = Runners(
            subject.contact, subject.key, numbering, is_probed=subject.is_probed, was_started=subject.was_started
        )
        self.runners.seconds_between_scrapes = SPARING_SCRAPE_SECONDS if subject.is_sparing else 0
        self.probes = ProbeReader(numbering)
        self.probes.step_every = subject.step_every
        self.probes.shows_prompts = subject.shows_prompts
        self.readings = ReadingTaker(self.runners, self.probes if subject.is_probed else None, numbering)
        self.read_at: float | None = None
        self.probed_pids: set[int] = set()
        self.on_unseen_gpu: set[int] = set()  # the ids of such models
        self.has_had_a_step = False
        self.has_told_its_url = False
        self.was_locked = False
        self.said: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        return self.finished

    def obey(self, command: Command) -> None:
        if isinstance(command, StepDevices):
            self.probes.step_every = command.every
        else:
            self.is_finishing = True

    def may_be_left_alone(self) -> bool:
        """Tell whether a server on this machine still rests, by its connections and its processor time alone."""
        if not self.subject.is_sparing or not self.runners.server.pid or self.is_finishing:
            return False
        before = self.cpu_seconds
        self.cpu_seconds = self.runners.cpu_seconds()
        stirs = self.cpu_seconds - before > WORKING_SHARE * self.rest_seconds or self.readings.clients.waits.waited_ns
        self.is_idle = self.is_idle and not stirs and not self.probes.has_news
        return self.is_idle and time.monotonic() < (self.read_at or 0) + SECONDS_BETWEEN_IDLE_ROUNDS

    def produce(self) -> Iterator[Record | Remark]:
        """Do one round, and book its passes to their requests."""
        self.runners.look_for_the_address()
        self.readings.look_at_clients()
        if self.may_be_left_alone():
            self.rest_seconds = SECONDS_BETWEEN_IDLE_LOOKS
            return
        if time.monotonic() >= self.next_round_at or self.is_finishing:
            for message in self.round():
                if isinstance(message, Record):
                    self.bookkeeper.take(message)
                yield message
            self.next_round_at = time.monotonic() + self.round_seconds - SECONDS_BETWEEN_LOOKS / 2
        # Only its first byte tells when Ollama gave a first token.
        awaits_a_token = self.runners.server.api == "ollama" and self.readings.clients.awaits_a_stream
        self.rest_seconds = SECONDS_BETWEEN_LOOKS if awaits_a_token else self.round_seconds
        if not awaits_a_token:
            self.next_round_at = 0

    def round(self) -> Iterator[Record | Remark]:
        """Poll the server, read the probes, and take a reading if one is due."""
        is_first = self.read_at is None
        if is_first and self.subject.step_every and not self.subject.is_probed:
            yield Notice("--trace-every needs the probe, which this server lacks, so no pass is stepped through.")
        if is_first and self.subject.shows_prompts and not self.subject.is_probed:
            yield Notice("--show-prompts needs the probe, which this server lacks. Start it with llmtop run.")
        is_first_or_last = is_first or self.is_finishing
        is_reading_due = is_first_or_last or time.monotonic() >= (self.read_at or 0) + SECONDS_BETWEEN_READINGS
        if is_reading_due or not self.subject.is_probed or self.runners.has_blind_probe:
            seconds = SECONDS_FOR_FIRST_AND_LAST_ANSWERS if is_first_or_last else SECONDS_FOR_AN_ANSWER
            yield from self.runners.poll(seconds, is_last=self.is_finishing)
        if self.subject.is_probed:
            yield from self.open_rings()
            taps = list(self.probes.taps)  # The last read closes them.
            yield from self.read_probes()
            yield from self.runners.hear_from_probes(
                {tap.ring.pid: tap.probed.lanes.running for tap in taps if tap.probed.graphs}
            )
        if is_reading_due:
            self.read_at = time.monotonic()
            reading = self.readings.take()
            self.is_idle = not is_first and not is_busy(reading) and not reading.pace
            yield reading
            yield from self.say_what_is_awaited()
        else:
            self.readings.meters.note_size()
        yield from self.explain_missing_records()
        # A program without an address cannot be found again.
        self.finished = self.is_finishing or (self.runners.is_lost and not self.probes.taps)

    def explain_missing_records(self) -> Iterator[Notice]:
        """Say when the polls are refused, rest or take over, and at the end if no probe ever saw a pass."""
        if self.runners.is_locked and not self.was_locked and not self.subject.is_probed:
            yield Notice("The server refuses the polls. Attach with its key, in --api-key or LLMTOP_API_KEY.")
        self.was_locked = self.runners.is_locked
        for is_so, text in ((self.runners.has_blind_probe, BLIND_PROBE), (self.runners.is_resting, RESTING)):
            if is_so and text not in self.said:
                self.said.add(text)
                yield Notice(text)
        if self.is_finishing and self.subject.doorbell and not self.probed_pids:
            program = self.subject.command.program
            yield Notice(f"{program} ran no model through a shared ggml library, so no pass was timed.")

    def open_rings(self) -> Iterator[Notice]:
        """Begin to read new probes. Those of `run` send their rings, and those of `attach` are looked for."""
        if doorbell := self.subject.doorbell:
            try:
                while ring := doorbell.next_ring():
                    self.probes.add(ring, self.subject.command)
                    self.probed_pids.add(ring.pid)
            except InputError as error:  # The ring is another version's.
                yield Notice(str(error))
            return
        for runner in self.runners.by_key.values():
            if runner.process is None or runner.process.pid in self.probed_pids:
                continue
            try:
                ring = find_ring(runner.process.pid)
            except InputError as error:
                self.probed_pids.add(runner.process.pid)
                yield Notice(str(error))
                continue
            if ring:
                is_older = not runner.is_new and self.read_at is None
                self.probes.add(ring, runner.command, from_now_on=is_older)
                self.probed_pids.add(ring.pid)

    def read_probes(self) -> Iterator[Record | Remark]:
        """Give the probes' records, with each new model completed by what the server says of it."""
        for message in self.probes.read(for_the_last_time=self.is_finishing):
            if isinstance(message, Step):
                self.readings.note_step(message)
                self.has_had_a_step = self.has_had_a_step or message.phase not in SETUP_PHASES
                if message.model in self.on_unseen_gpu:
                    message = with_unseen_gpu(message)
            yield self.complete(message) if isinstance(message, ModelLoaded) else message

    def complete(self, loaded: ModelLoaded) -> ModelLoaded:
        """Add what the server says of a model, and of itself, to what the probe saw."""
        runner = self.runners.by_key.get(loaded.pid or 0)
        if runner and isinstance(runner.poller, LlamaPoller) and runner.poller.props and loaded.engine:
            # The server may answer only after its first pass. ggml's version stays, so two runs always share one.
            versions = runner.poller.props.build_info[:LONGEST_NAME], loaded.engine.version
            version = ", ".join(filter(None, versions))
            loaded = replace(loaded, engine=replace(loaded.engine, version=version))
        if loaded.pid and loaded.role == "main":
            loaded = replace(loaded, spellings=spellings_of(loaded.pid))
        loaded = self.runners.complete(loaded)
        ollama = self.runners.announcer.ollama
        if ollama and not has_llama_servers(ollama.version) and loaded.engine and loaded.engine.device_bytes:
            self.on_unseen_gpu.add(loaded.id)
        return loaded

    def say_what_is_awaited(self) -> Iterator[AwaitingRequests]:
        """Until the first real step, tell the user why there is nothing to show yet."""
        if self.has_had_a_step or self.is_finishing or self.subject.is_sparing:
            return
        server = self.runners.server
        if not self.subject.is_probed or self.runners.has_blind_probe:
            self.progress("", 0, 0)
        elif self.probes.running:
            self.progress("Reading the first prompt", 0, 0)
        elif url := server.url or next(iter(listening_urls(server.pid or 0)), None):
            self.progress(f"Waiting for the first request at {url}", 0, 0)
            if not self.has_told_its_url:
                self.has_told_its_url = True
                yield AwaitingRequests(url)
        else:
            self.progress(f"Waiting for {self.subject.command.program} to run a model", 0, 0)
