"""Keeps track of the processes and addresses at which a server's models run."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

import psutil
from msgspec import Struct
from msgspec.structs import replace

from engine.errors import InputError
from engine.records.header import ModelLoaded
from engine.records.recording import Record
from engine.servers.commands import CommandLine
from engine.servers.contact import Contact
from engine.servers.discovery import Server, kind_of, local_server_at, runners_of, url_of
from engine.servers.http import Client
from engine.servers.llama_server import LlamaPoller
from engine.servers.meters import cpu_seconds
from engine.servers.metrics_server import MetricsPoller
from engine.servers.models import OutsideModel
from engine.servers.ollama import OllamaList, Resident
from engine.servers.polling import InFlight, Numbering, Poller
from engine.servers.program import is_alive

WORKING_SHARE = 0.03  # of a core; answering llmtop's own polls takes less
SECONDS_BETWEEN_LOOKS = 1.0
SECONDS_BETWEEN_LISTS = 3.0  # of a server whose runners cannot be seen
SECONDS_TO_FIND_A_NAME = 120.0
MOST_RUNNERS = 64


class RouterStatus(Struct):
    value: str = ""


class RouterEntry(Struct):
    id: str
    status: RouterStatus


class RouterList(Struct):
    """The answer of a router's /models."""

    data: list[RouterEntry]


@dataclass
class Runner:
    """Where one model runs: a process on this machine, or an address, or both."""

    process: psutil.Process | None
    command: CommandLine
    is_new: bool  # it began after llmtop did
    poller: Poller | None = None
    model: OutsideModel | None = None
    loaded: ModelLoaded | None = None
    load: float = 0.0  # the cores that it used since the look before
    cpu_seconds: float | None = None
    looked_at: float = 0.0

    def look(self) -> None:
        """Measure the process's load."""
        now = time.monotonic()
        with suppress(psutil.Error):
            if self.process:
                used = cpu_seconds(self.process)
                before = self.cpu_seconds
                self.load = 0.0 if before is None else (used - before) / max(now - self.looked_at, 1e-3)
                self.cpu_seconds = used
        self.looked_at = now

    @property
    def is_at_work(self) -> bool:
        """A process that cannot be seen may always be."""
        return self.process is None or self.load >= WORKING_SHARE


class Runners:
    """A llama-server is its own runner. Ollama and llama-server's router start one for each model."""

    def __init__(self, contact: Contact, key: str | None, numbering: Numbering, *, is_probed: bool) -> None:
        self.server = contact.server
        self.key = key
        self.numbering = numbering
        self.is_probed = is_probed
        self.began_at = time.time() - numbering.now_ns() / 1e9
        self.root = process_or_none(self.server.pid)
        self.is_router = bool(contact.props and contact.props.role == "router")
        self.version = contact.version
        self.ollama: OllamaList | None = None
        self.router_list: InFlight[list[str]] = InFlight()
        self.by_key: dict[int | str, Runner] = {}  # by pid, or by the name of a model elsewhere
        self.residents: set[Resident] = set()  # of an Ollama whose runners cannot be seen
        self.looked_at = 0.0
        self.follows_restarts = True

    @property
    def is_lost(self) -> bool:
        """Whether the server has ended, and has no address at which it could be found again."""
        return self.follows_restarts and self.server.url is None and self.is_gone

    @property
    def is_gone(self) -> bool:
        if self.server.pid:
            return self.root is None or not is_alive(self.root)
        return bool(self.ollama and self.ollama.is_gone)

    @property
    def busiest(self) -> Runner | None:
        """The runner that works most, or of idle ones the latest."""
        return max(reversed(self.by_key.values()), key=lambda runner: round(runner.load, 1), default=None)

    def poll(self, seconds: float, *, is_last: bool = False) -> Iterator[Record]:
        """Give what has happened. Each runner gets some seconds to answer."""
        if is_last or time.monotonic() >= self.looked_at + SECONDS_BETWEEN_LOOKS:
            yield from self.look_for_runners(seconds)
        for runner in self.by_key.values():
            runner.look()
            self.connect(runner)
            if runner.poller:
                for record in runner.poller.poll(is_at_work=runner.is_at_work or is_last, seconds=seconds):
                    if isinstance(record, ModelLoaded):
                        runner.model = runner.poller.model
                        runner.loaded = self.complete(record)
                        yield runner.loaded
                    else:
                        yield record
            elif runner.loaded is None and not self.is_probed:
                yield from self.announce(runner, seconds)

    def look_for_runners(self, seconds: float) -> Iterator[Record]:
        self.looked_at = time.monotonic()
        self.follow_the_server()
        if self.server.kind == "Ollama" and self.ollama is None and self.server.url:
            self.ollama = OllamaList(Client(self.server.url, self.key), self.version)
        present = self.present_runners(seconds)
        for key in [key for key in self.by_key if key not in present]:
            runner = self.by_key[key]
            if runner.poller:
                yield from runner.poller.close()
            del self.by_key[key]
        for key, process in list(present.items())[:MOST_RUNNERS]:
            if key not in self.by_key:
                self.by_key[key] = self.new_runner(key, process)
        if self.ollama and not self.by_key and self.root is None:
            yield from self.announce_unseen(self.ollama, seconds)

    def follow_the_server(self) -> None:
        """A server that has ended may come back at the same address. One that is starting has no address yet."""
        is_missed = self.follows_restarts and self.server.pid and self.is_gone
        if is_missed and self.server.url and (found := local_server_at(self.server.url)):
            self.server = found
            self.root = process_or_none(found.pid)
            self.is_router = False
        if self.root and self.server.url is None and self.server.kind and not self.is_gone:
            with suppress(psutil.Error):
                self.server = self.server._replace(url=url_of(self.root, self.server.kind))

    def present_runners(self, seconds: float) -> dict[int | str, psutil.Process | None]:
        if self.root is None:
            if self.is_router:
                return dict.fromkeys(self.models_of_router(seconds))
            return {} if self.server.kind == "Ollama" or self.server.pid else {"": None}
        if self.is_gone:
            return {}
        if self.server.kind == "llama-server" and not self.by_key and not self.is_router:
            self.is_router = is_router(CommandLine.of_process(self.root.pid))
        if self.server.kind == "Ollama" or self.is_router:
            return {child.pid: child for child in runners_of(self.root.pid)}
        return {self.root.pid: self.root}

    def models_of_router(self, seconds: float) -> list[str]:
        """List the loaded models of a router elsewhere. Until it answers, those that are known stand."""

        def ask() -> list[str]:
            with suppress(InputError):
                if listed := Client(self.server.url or "", self.key).get("/models").json(RouterList):
                    return [entry.id for entry in listed.data if entry.status.value == "loaded"]
            return []

        self.router_list.begin(ask)
        names = self.router_list.result(seconds)
        return [str(key) for key in self.by_key] if names is None else names

    def new_runner(self, key: int | str, process: psutil.Process | None) -> Runner:
        command = CommandLine.of_process(process.pid) if process else None
        is_new = False
        with suppress(psutil.Error):
            is_new = process is not None and process.create_time() >= self.began_at
        runner = Runner(process, command or CommandLine((self.server.kind or "server").lower()), is_new)
        if process is None and self.server.url:
            runner.poller = self.new_poller(runner, self.server)
            if isinstance(runner.poller, LlamaPoller) and key:
                # Without `autoload=false`, a question about a model would load it.
                runner.poller.query = f"?model={quote(str(key), safe='')}&autoload=false"
        if self.ollama:
            self.ollama.residents = []  # The list may still show the runner that this one replaces.
        return runner

    def connect(self, runner: Runner) -> None:
        """Begin to poll a runner once it listens. Those of Ollama before 0.30 have nothing to poll."""
        if runner.poller or runner.process is None:
            return
        with suppress(psutil.Error):
            if runner.process is self.root:
                server = self.server
            elif kind_of(runner.process.cmdline()) == "llama-server":
                server = Server("llama-server", runner.process.pid, url_of(runner.process, "llama-server"))
            else:
                return
            if server.url and server.kind:
                runner.poller = self.new_poller(runner, server)

    def new_poller(self, runner: Runner, server: Server) -> Poller:
        # The key is the server's own. Its children have none.
        client = Client(server.url or "", self.key if server is self.server else None)
        if server.kind in ("vLLM", "SGLang"):
            return MetricsPoller(client, server.kind, runner.command, self.numbering, is_new=runner.is_new)
        poller = LlamaPoller(client, server.pid, runner.command, self.numbering, is_new=runner.is_new)
        poller.is_probed = self.is_probed
        return poller

    def announce(self, runner: Runner, seconds: float) -> Iterator[ModelLoaded]:
        """Describe a model by its runner's command line. Ollama's is described once Ollama lists it as loaded."""
        path = runner.command.value("-m", "--model")
        if runner.process is None or not path:
            return
        if self.ollama:
            self.ollama.refresh(0, seconds)
            is_patient = time.time() < max(self.began_at, created_at(runner.process)) + SECONDS_TO_FIND_A_NAME
            is_ambiguous = len(self.ollama.residents) >= len(self.by_key) > 1
            if self.ollama.resident_of(path, len(self.by_key)) is None and is_patient and not is_ambiguous:
                return
        elif runner.is_new:  # It will listen soon, and then say more.
            return
        runner.model = OutsideModel(runner.process.pid, runner.command, path, 0)
        runner.loaded = self.complete(runner.model.loaded(next(self.numbering.models), self.numbering.now_ns()))
        yield runner.loaded

    def announce_unseen(self, ollama: OllamaList, seconds: float) -> Iterator[ModelLoaded]:
        if ollama.refresh(SECONDS_BETWEEN_LISTS, seconds):
            for resident in ollama.residents[:MOST_RUNNERS]:
                if resident not in self.residents:
                    yield ollama.announce_unseen(resident, next(self.numbering.models), self.numbering.now_ns())
            self.residents = set(ollama.residents)

    def complete(self, loaded: ModelLoaded) -> ModelLoaded:
        """Add how long a model took to load, and give one of Ollama's its name and its context."""
        runner = self.by_key.get(loaded.pid or 0)
        if runner and runner.process and runner.is_new:
            started_ns = int((created_at(runner.process) - self.began_at) * 1e9)
            loaded = replace(loaded, load_ns=max(0, loaded.at_ns - started_ns))
        if runner and runner.process is self.root:
            loaded = replace(loaded, is_restart=runner.is_new)
        if self.ollama is None:
            return loaded
        path = loaded.description.path
        if self.ollama.resident_of(path, len(self.by_key)) is None:
            self.ollama.refresh(0, 0.5)
        completed = self.ollama.complete(loaded, self.ollama.resident_of(path, len(self.by_key)))
        return replace(completed, spellings=())


def process_or_none(pid: int | None) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid) if pid else None
    return None


def created_at(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        return process.create_time()
    return 0.0


def is_router(command: CommandLine | None) -> bool:
    """A llama-server that is given no model starts a child for each one that is asked for."""
    if command is None:
        return False
    router_flags = ("--models-dir", "--models-preset", "LLAMA_ARG_MODELS_DIR", "LLAMA_ARG_MODELS_PRESET")
    return command.value(*router_flags) is not None and command.value("-m", "--model", "LLAMA_ARG_MODEL") is None
