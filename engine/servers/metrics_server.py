"""Polls a server of which llmtop knows only /metrics: vLLM or SGLang."""

import logging
from typing import NamedTuple

from engine.errors import InputError
from engine.records.descriptions import EngineInfo, ModelInfo
from engine.records.header import ModelLoaded
from engine.records.readings import Progress, ServerCounters
from engine.records.recording import Record
from engine.servers.commands import CommandLine
from engine.servers.discovery import Kind
from engine.servers.http import Client
from engine.servers.metrics import CounterGrowth, Scrape, parse_metrics
from engine.servers.models import LONGEST_NAME, OutsideModel
from engine.servers.polling import InFlight, Numbering

logger = logging.getLogger(__name__)


class Poll(NamedTuple):
    """One scrape, or None if the server gave none."""

    at_ns: int
    scrape: Scrape | None


class MetricsPoller:
    """These servers do not sleep by themselves, so they are polled all the time."""

    def __init__(self, client: Client, kind: Kind, command: CommandLine, numbering: Numbering, *, is_new: bool) -> None:
        self.client = client
        self.kind = kind
        self.command = command
        self.numbering = numbering
        self.in_flight: InFlight[Poll] = InFlight()
        self.growth = CounterGrowth(kind, starts_from_zero=is_new)
        self.model: OutsideModel | None = None
        self.loaded: ModelLoaded | None = None
        self.latest: Poll | None = None
        self.progress = Progress()

    def ask(self) -> Poll:
        """This runs on the poll's own thread."""
        try:
            body = self.client.get("/metrics").body
        except InputError as error:
            logger.info("%s", error)
            return Poll(self.numbering.now_ns(), None)
        scrape = parse_metrics(body, self.kind)
        return Poll(
            self.numbering.now_ns(), scrape if scrape and (scrape.counters or scrape.running is not None) else None
        )

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        self.in_flight.begin(self.ask)
        poll = self.in_flight.result(seconds)
        if poll is None:
            return []
        before = self.latest
        self.latest = poll
        if poll.scrape is None:
            return []
        generated = self.growth.add(poll.scrape.counters)
        # SGLang counts a request's tokens only when it ends, so its counter gives no live speed.
        if self.kind == "vLLM" and before and before.scrape and before.scrape.running and poll.scrape.running:
            self.progress.decoded_tokens += round(generated)
            self.progress.decode_ns += poll.at_ns - before.at_ns
        name = (poll.scrape.model or self.kind)[:LONGEST_NAME]
        if self.loaded and self.loaded.description.name == name:
            return []
        self.loaded = ModelLoaded(
            id=next(self.numbering.models),
            at_ns=poll.at_ns,
            description=ModelInfo(name=name),
            engine=EngineInfo(name=self.kind),
            flags=self.command.flags,
        )
        return [self.loaded]

    def counters(self) -> ServerCounters:
        progress = self.progress
        self.progress = Progress()
        counters = ServerCounters(counted=self.growth.take(), progress=progress if progress.decode_ns else None)
        if self.latest and (scrape := self.latest.scrape):
            counters.running = scrape.running
            counters.queued = scrape.queued
            counters.cache_use = scrape.cache_use
        elif self.latest:
            counters.state = "gone"
        if self.in_flight.is_overdue:
            counters.state = "unanswering"
        return counters

    def close(self) -> list[Record]:
        self.in_flight.close()
        return []
