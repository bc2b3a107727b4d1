"""Keeps track of the processes and addresses at which a server's models run."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import psutil
from msgspec.structs import replace

from llmtop.engine.adapters.llama_server import ADAPTER as LLAMA_SERVER
from llmtop.engine.adapters.ollama import MLX_FLAG
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.announcer import Announcer
from llmtop.engine.servers.contact import Contact
from llmtop.engine.servers.discovery import Server, command_of, kind_of, local_server_at, runners_of, url_of, workers_of
from llmtop.engine.servers.http import Client
from llmtop.engine.servers.llama_server import LlamaPoller
from llmtop.engine.servers.meters import cpu_seconds
from llmtop.engine.servers.metrics_server import MetricsPoller
from llmtop.engine.servers.ollama import OllamaList
from llmtop.engine.servers.polling import MOST_RUNNERS, Numbering, Poller
from llmtop.engine.servers.program import is_alive
from llmtop.engine.servers.router import RouterList, query_for
from llmtop.engine.servers.runner import ModelRunner
from llmtop.engine.servers.sight import ProbeSight
from llmtop.engine.servers.silent_server import SilentPoller

SECONDS_BETWEEN_LOOKS = 0.9  # so every second poll


class Runners:
    """A llama-server is its own runner. Ollama and llama-server's router start one for each model."""

    def __init__(
        self, contact: Contact, key: str | None, numbering: Numbering, *, is_probed: bool, was_started: bool = False
    ) -> None:
        """`was_started` says that llmtop started the server. Another that takes its address is not followed then."""
        self.server = contact.server
        self.version = contact.version
        self.key = key
        self.numbering = numbering
        self.is_probed = is_probed
        self.was_started = was_started
        self.root = process_or_none(self.server.pid)
        self.is_router = bool(contact.props and contact.props.role == "router")
        self.router_list: RouterList | None = None
        self.by_key: dict[int | str, ModelRunner] = {}  # by pid, or by the name of a model elsewhere
        self.announcer = Announcer(self.by_key, numbering)
        self.looked_at: float | None = None
        self.seconds_between_scrapes = 0.0  # of a llama-server's /metrics; 0 for whenever only that can tell
        self.closed: list[Poller] = []  # whose last counters have not been taken

    @property
    def is_lost(self) -> bool:
        """Whether the server has ended, and has no address at which it could be found again."""
        return not self.was_started and self.server.url is None and self.is_gone

    @property
    def is_gone(self) -> bool:
        if self.server.pid:
            return self.root is None or not is_alive(self.root)
        listing = self.announcer.ollama or self.router_list
        return listing is not None and listing.is_gone

    @property
    def is_locked(self) -> bool:
        """Whether a runner refuses the polls for want of its API key."""
        return any(poller.state == "locked" for poller in self.llama_pollers())

    @property
    def has_blind_probe(self) -> bool:
        return any(poller.sight and poller.sight.is_blind for poller in self.llama_pollers())

    @property
    def is_resting(self) -> bool:
        """Whether an idle runner elsewhere is being left alone, so that it can fall asleep."""
        return any(poller.is_resting for poller in self.llama_pollers())

    @property
    def busiest(self) -> ModelRunner | None:
        """The runner that works most, or of idle ones the latest."""

        def work(runner: ModelRunner) -> tuple[float, int]:
            running = runner.poller.running if isinstance(runner.poller, LlamaPoller) else None
            return round(runner.load, 1), running or 0

        return max(reversed(self.by_key.values()), key=work, default=None)

    def cpu_seconds(self) -> float:
        """Give the processor time that the server and its runners have used."""
        total = 0.0
        for process in filter(None, {self.root, *(runner.process for runner in self.by_key.values())}):
            with suppress(psutil.Error):
                total += cpu_seconds(process)
        return total

    def llama_pollers(self) -> list[LlamaPoller]:
        return [runner.poller for runner in self.by_key.values() if isinstance(runner.poller, LlamaPoller)]

    def poll(self, seconds: float, *, is_last: bool = False) -> Iterator[Record]:
        """Give what has happened. All runners together get some seconds to answer."""
        if is_last or self.looked_at is None or time.monotonic() >= self.looked_at + SECONDS_BETWEEN_LOOKS:
            yield from self.look_for_runners(seconds)
        for runner in self.by_key.values():
            runner.look()
            self.connect(runner)
            yield from self.completed(runner, self.poll_one(runner, seconds / len(self.by_key), is_last=is_last))
            if not self.is_probed and (settled := self.announcer.settled(runner, seconds)):
                runner.loaded = settled
                yield settled

    def hear_from_probes(self, running: Mapping[int, int]) -> Iterator[Record]:
        """Let the polls take over where a probe is blind. `running` has the requests of each process with a pass."""
        for runner in self.by_key.values():
            if isinstance(runner.poller, LlamaPoller) and runner.process:
                pid = runner.process.pid
                records = runner.poller.hear_from_probe(has_seen_a_pass=pid in running, running=running.get(pid, 0))
                yield from self.completed(runner, records)

    def completed(self, runner: ModelRunner, records: Iterable[Record]) -> Iterator[Record]:
        """Give a runner's records, with each model completed and noted."""
        for record in records:
            if isinstance(record, ModelLoaded):
                runner.loaded = self.complete(record)
                yield runner.loaded
            else:
                yield record

    def poll_one(self, runner: ModelRunner, seconds: float, *, is_last: bool) -> Iterator[Record]:
        """Poll one runner. Of one that cannot be polled, only the model is announced."""
        if runner.poller is None:
            is_unseen = not self.is_probed or MLX_FLAG in runner.command.flags
            if runner.loaded is None and is_unseen and (loaded := self.announcer.announce(runner, seconds)):
                yield replace(loaded, is_polled=self.is_probed)
            return
        if is_last:
            records = runner.poller.finish(seconds)
        else:
            records = runner.poller.poll(is_at_work=runner.is_at_work or runner.is_stopped, seconds=seconds)
        runner.model = runner.poller.model or runner.model
        yield from records

    def complete(self, loaded: ModelLoaded) -> ModelLoaded:
        """Add what the server says of a model to what its runner, or the probe in it, has shown."""
        return self.announcer.complete(loaded, self.server.pid)

    def look_for_runners(self, seconds: float) -> Iterator[Record]:
        """Add the runners that have appeared, and give the last records of those that have gone."""
        is_new = self.was_started or self.looked_at is not None
        self.looked_at = time.monotonic()
        self.follow_the_server()
        if self.server.api == "ollama" and self.announcer.ollama is None and self.server.url:
            self.announcer.ollama = OllamaList(Client(self.server.url, self.key), self.version)
        present = self.present_runners(seconds)
        gone = [key for key in self.by_key if key not in present]
        for key in gone:
            if poller := self.by_key.pop(key).poller:
                yield from poller.close()
                self.closed.append(poller)
        for key, process in list(present.items())[:MOST_RUNNERS]:
            if key not in self.by_key:
                self.by_key[key] = self.new_runner(key, process, is_new=is_new)
        if self.root is None:
            yield from self.announcer.announce_unseen(seconds)

    def follow_the_server(self) -> None:
        """A server that has ended may come back at the same address."""
        if any(poller.props and poller.props.role == "router" for poller in self.llama_pollers()):
            self.is_router = True
        is_missed = not self.was_started and self.server.pid and self.is_gone
        if is_missed and self.server.url and (found := local_server_at(self.server.url)):
            self.server = found
            self.root = process_or_none(found.pid)
            self.is_router = False
            self.announcer.ollama = None
            self.version = ""

    def look_for_the_address(self) -> None:
        """A server that is starting has no address yet."""
        if self.root and self.server.url is None and self.server.kind and not self.is_gone:
            with suppress(psutil.Error):
                self.server = self.server._replace(url=url_of(self.root, self.server.kind))

    def present_runners(self, seconds: float) -> dict[int | str, psutil.Process | None]:
        """List the runners that exist now, by the keys of `by_key`. One elsewhere has no process."""
        if self.server.pid is None:
            return dict.fromkeys(self.runners_elsewhere(seconds))
        if self.root is None or self.is_gone:
            return {}
        if self.server.api == "ollama" or self.is_router:
            return {child.pid: child for child in runners_of(self.root.pid)}
        if self.server.api == "openai":
            return {worker.pid: worker for worker in workers_of(self.root)}
        return {self.root.pid: self.root}

    def runners_elsewhere(self, seconds: float) -> list[str]:
        """A router's runners go by their models' names, and a single server by none. Ollama's cannot be reached."""
        if self.is_router:
            self.router_list = self.router_list or RouterList(Client(self.server.url or "", self.key))
            return self.router_list.refresh(seconds)
        return [] if self.server.api == "ollama" else [""]

    def new_runner(self, key: int | str, process: psutil.Process | None, *, is_new: bool) -> ModelRunner:
        """Make a runner. One elsewhere is polled at once, and one on this machine when it listens."""
        if process is None:
            # A router's first list may come late, so a model that is new in it may have served before.
            has_listed_before = self.router_list is not None and self.router_list.lists > 1
            runner = ModelRunner(None, command_of(self.server), is_new and has_listed_before)
            runner.poller = self.new_poller(runner, self.server)
            if isinstance(runner.poller, LlamaPoller) and key:
                runner.poller.query = query_for(str(key))
            return runner
        if self.announcer.ollama:
            self.announcer.ollama.residents = []  # The list may still show the runner that this one replaces.
        kind = self.server.kind if process is self.root or self.is_router else None
        return ModelRunner(process, command_of(Server(kind, process.pid, None)), is_new)

    def connect(self, runner: ModelRunner) -> None:
        """Begin to poll a runner once it listens. Those of Ollama before 0.30 have nothing to poll."""
        if runner.poller or runner.process is None:
            return
        with suppress(psutil.Error):
            server = self.server
            is_a_child = runner.process is not self.root
            if is_a_child and (self.is_router or kind_of(runner.process.cmdline()) == LLAMA_SERVER.name):
                server = Server(LLAMA_SERVER.name, runner.process.pid, url_of(runner.process, LLAMA_SERVER.name))
            elif is_a_child and server.api != "openai":
                return
            if server.url and server.kind:
                runner.poller = self.new_poller(runner, server)

    def new_poller(self, runner: ModelRunner, server: Server) -> Poller:
        """Make the poller that suits a runner's kind of server."""
        if server.adapter and server.api == "openai" and runner.process:
            pid = runner.process.pid
            return SilentPoller(pid, server.adapter, runner.command, self.numbering, is_probed=self.is_probed)
        # A router's children inherit a key that it has from its environment. Ollama's have none.
        client = Client(server.url or "", None if self.server.api == "ollama" else self.key)
        if server.adapter and server.api == "metrics":
            return MetricsPoller(client, server.adapter, runner.command, self.numbering, is_new=runner.is_new)
        poller = LlamaPoller(client, server.pid, runner.command, self.numbering, is_new=runner.is_new)
        poller.seconds_between_scrapes = self.seconds_between_scrapes
        poller.sight = ProbeSight(is_new=runner.is_new) if self.is_probed else None
        return poller


def process_or_none(pid: int | None) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid) if pid else None
    return None
