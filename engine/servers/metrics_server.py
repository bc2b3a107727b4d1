"""Polls a server of which llmtop knows only /metrics: vLLM or SGLang."""

import logging
from typing import NamedTuple

from llmtop.engine.adapters.adapter import Adapter
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import PolledProgress, ServerCounters
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.http import Client, Unanswered
from llmtop.engine.servers.metrics import CounterGrowth, Scrape, parse_metrics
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
        self.progress = PolledProgress()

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
        if poll is None:
            return []
        before = self.latest
        self.latest = poll
        if poll.scrape is None:
            return []
        self.growth.add(poll.scrape.counters)
        if before and before.scrape:
            self.measure(before.scrape, poll.scrape, poll.at_ns - before.at_ns)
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

    def measure(self, then: Scrape, now: Scrape, ns: int) -> None:
        """A speed comes only from the time between two scrapes that both saw requests running."""
        if then.decoded is None or now.decoded is None or now.decoded < then.decoded:
            return
        if not then.running or not now.running:
            return
        tokens = now.decoded - then.decoded
        grown = {name: total - then.counters.get(name, 0) for name, total in now.counters.items()}
        if grown.get("generation_ns", 0) > 0 and self.names.decoded == self.names.counters["generated_tokens"]:
            # These gaps between tokens leave out the time for prompts. They are seconds, summed over the requests.
            tokens -= grown.get("requests", 0)
            ns = min(ns, round(1e9 * grown["generation_ns"] / ((then.running + now.running) / 2)))
        self.progress.decoded_tokens += max(0, round(tokens))
        self.progress.decode_ns += ns

    def counters(self) -> ServerCounters:
        """Give the server's state, and its work since the last call."""
        progress = self.progress
        self.progress = PolledProgress()
        counters = ServerCounters(counted=self.growth.take(), progress=progress if progress.decode_ns else None)
        if self.latest and (scrape := self.latest.scrape):
            counters.running = scrape.running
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
