"""Polls a server of which llmtop knows only /metrics: vLLM or SGLang."""

import logging
from typing import NamedTuple

from llmtop.engine.adapters.adapter import Adapter
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import ServerCounters
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.http import Client, Unanswered
from llmtop.engine.servers.metrics import CounterGrowth, Scrape, parse_metrics
from llmtop.engine.servers.metrics_progress import ProgressMeter
from llmtop.engine.servers.models import LONGEST_NAME, OutsideModel
from llmtop.engine.servers.polling import InFlight, Numbering

logger = logging.getLogger(__name__)


class Poll(NamedTuple):
    """One scrape, or None if the server gave none."""

    at_ns: int
    scrape: Scrape | None
    is_unanswered: bool = False


class MetricsPoller:
    """These servers do not sleep by themselves, so they are polled all the time."""

    def __init__(
        self, client: Client, adapter: Adapter, command: CommandLine, numbering: Numbering, *, is_new: bool
    ) -> None:
        self.client = client
        assert adapter.metrics is not None
        self.names = adapter.metrics
        self.kind = adapter.name
        self.command = command
        self.numbering = numbering
        self.in_flight: InFlight[Poll] = InFlight()
        self.growth = CounterGrowth(self.names, starts_from_zero=is_new)
        self.model: OutsideModel | None = None
        self.loaded: ModelLoaded | None = None
        self.latest: Poll | None = None
        self.progress = ProgressMeter()

    def ask(self) -> Poll:
        """Scrape /metrics once. This runs on the poll's own thread."""
        try:
            body = self.client.get("/metrics").body
        except InputError as error:
            logger.info("%s", error)
            return Poll(self.numbering.now_ns(), None, is_unanswered=isinstance(error, Unanswered))
        scrape = parse_metrics(body, self.names)
        if scrape and not scrape.counters and scrape.running is None:  # It holds no metric that llmtop knows.
            scrape = None
        return Poll(self.numbering.now_ns(), scrape)

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        """Scrape the server, and give a record if it names another model than before."""
        self.in_flight.begin(self.ask)
        poll = self.in_flight.result(seconds)
        return [] if poll is None else self.take(poll)

    def take(self, poll: Poll) -> list[Record]:
        """Take in one answer."""
        self.latest = poll
        if poll.scrape is None:
            return []
        self.growth.add(poll.scrape.counters)
        self.progress.add(poll.scrape, poll.at_ns)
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

    def finish(self, seconds: float) -> list[Record]:
        """Scrape twice, since the first answer may be to an earlier question, and so lack the last tokens."""
        return self.poll(is_at_work=True, seconds=seconds) + self.poll(is_at_work=True, seconds=seconds)

    def counters(self) -> ServerCounters:
        """Give the server's state, and its work since the last call."""
        counters = ServerCounters(counts_live=True, counted=self.growth.take(), progress=self.progress.take())
        if self.latest and (scrape := self.latest.scrape):
            counters.running = scrape.running
            if self.progress.is_advancing:  # SGLang updates its gauge only once in 40 passes.
                counters.running = max(1, scrape.running or 0)
            counters.queued = scrape.queued
            counters.cache_use = scrape.cache_use
        elif self.latest:
            counters.state = "unanswering" if self.latest.is_unanswered else "gone"
        if self.in_flight.is_overdue:
            counters.state = "unanswering"
        return counters

    def close(self) -> list[Record]:
        self.in_flight.close()
        return []
