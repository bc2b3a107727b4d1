"""Makes the records that announce a server's models, from what its runners and Ollama's list say."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from llmtop.engine.adapters.ollama import MLX_FLAG
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.servers.models import OutsideModel
from llmtop.engine.servers.ollama import OllamaList, Resident
from llmtop.engine.servers.polling import MOST_RUNNERS, Numbering
from llmtop.engine.servers.runner import ModelRunner

SECONDS_BETWEEN_LISTS = 3.0  # of an Ollama whose runners cannot be seen
SECONDS_FOR_A_LIST = 0.5
SECONDS_TO_FIND_A_NAME = 120.0
SECONDS_TO_SETTLE = 300.0
MLX_NOTE = "This model runs in Ollama's MLX runner, so only its process and its clients' connections can be seen."


class Announcer:
    """A runner knows its model's file. Only Ollama knows the name under which it was asked for."""

    def __init__(self, runners: Mapping[int | str, ModelRunner], numbering: Numbering) -> None:
        self.runners = runners
        self.numbering = numbering
        self.ollama: OllamaList | None = None
        self.residents: set[Resident] = set()  # that were announced without a runner

    def announce(self, runner: ModelRunner, seconds: float) -> ModelLoaded | None:
        """Describe a model by its runner's command line. Give None if it is worth waiting for more to be known."""
        path = runner.command.value("-m", "--model")
        if runner.process is None or not path:
            return None
        if self.ollama:
            if self.is_name_to_come(self.ollama, runner, path, seconds):
                return None
        elif runner.is_new:  # It will listen soon, and then say more.
            return None
        runner.model = OutsideModel(runner.process.pid, runner.command, path, 0)
        loaded = runner.model.loaded(next(self.numbering.models), self.numbering.now_ns())
        if MLX_FLAG in runner.command.flags and loaded.engine:
            return replace(loaded, engine=replace(loaded.engine, notes=(MLX_NOTE,)))
        return loaded

    def settled(self, runner: ModelRunner, seconds: float) -> ModelLoaded | None:
        """Ollama lists a model before its offload is settled. So ask again, ever more rarely, and tell of a change."""
        loaded = runner.loaded
        if not self.ollama or not loaded or not runner.is_new or runner.settling_s > SECONDS_TO_SETTLE:
            return None
        if self.numbering.now_ns() < loaded.at_ns + runner.settling_s * 1e9 or not self.ollama.refresh(0, seconds):
            return None
        runner.settling_s *= 4
        settled = self.ollama.complete(loaded, self.ollama.resident_of(loaded.description.path, len(self.runners)))
        return None if settled == loaded else settled

    def is_name_to_come(self, ollama: OllamaList, runner: ModelRunner, path: str, seconds: float) -> bool:
        """Tell whether to wait for a runner's name, since Ollama lists a model only once it is loaded."""
        ollama.refresh(0, seconds)
        if ollama.resident_of(path, len(self.runners)):
            return False
        is_ambiguous = len(ollama.residents) >= len(self.runners) > 1
        waited = min(runner.age_seconds, self.numbering.now_ns() / 1e9)
        return waited < SECONDS_TO_FIND_A_NAME and not is_ambiguous

    def announce_unseen(self, seconds: float) -> Iterator[ModelLoaded]:
        """Describe the models that have come into the list of an Ollama elsewhere."""
        if self.ollama and self.ollama.refresh(SECONDS_BETWEEN_LISTS, seconds) and not self.ollama.is_gone:
            for resident in self.ollama.residents[:MOST_RUNNERS]:
                if resident not in self.residents:
                    yield self.ollama.announce_unseen(resident, next(self.numbering.models), self.numbering.now_ns())
            self.residents = set(self.ollama.residents)

    def complete(self, loaded: ModelLoaded, server_pid: int | None) -> ModelLoaded:
        """Add how long a model took to load, and give one of Ollama's its name and its context."""
        runner = self.runners.get(loaded.pid or 0)
        if runner and runner.is_new:
            started_ns = self.numbering.now_ns() - int(runner.age_seconds * 1e9)
            loaded = replace(loaded, load_ns=max(0, loaded.at_ns - started_ns), is_restart=loaded.pid == server_pid)
        if self.ollama is None:
            return loaded
        path = loaded.description.path
        if self.ollama.resident_of(path, len(self.runners)) is None:
            self.ollama.refresh(0, SECONDS_FOR_A_LIST)
        completed = self.ollama.complete(loaded, self.ollama.resident_of(path, len(self.runners)))
        return replace(completed, spellings=())
